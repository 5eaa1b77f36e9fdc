package stream

import (
	"sync"
	"time"
)

// gate is where the readers, or the writers, of a Conn wait. Its lock is the Conn's.
type gate struct {
	sync.Cond
	timer   *time.Timer
	expired bool
}

// setDeadline needs the lock.
func (g *gate) setDeadline(t time.Time) {
	if g.timer != nil {
		g.timer.Stop()
		g.timer = nil
	}
	if g.expired = false; t.IsZero() {
		return
	}
	left := time.Until(t)
	if left <= 0 {
		g.expired = true
		g.Broadcast()
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(left, func() {
		g.L.Lock()
		defer g.L.Unlock()
		if g.timer == timer { // else it fired while it was being replaced
			g.expired = true
			g.Broadcast()
		}
	})
	g.timer = timer
}
