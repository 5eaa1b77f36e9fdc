package stream

import "time"

// deadline is guarded by its Conn's mu.
type deadline struct {
	timer   *time.Timer
	expired bool
}

func (d *deadline) setLocked(c *Conn, t time.Time) {
	if d.timer != nil {
		d.timer.Stop()
		d.timer = nil
	}
	d.expired = false
	if t.IsZero() {
		return
	}
	left := time.Until(t)
	if left <= 0 {
		d.expired = true
		c.wakeLocked()
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(left, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if d.timer == timer { // else it fired while it was being replaced
			d.expired = true
			c.wakeLocked()
		}
	})
	d.timer = timer
}
