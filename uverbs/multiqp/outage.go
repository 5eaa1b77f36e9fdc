package multiqp

import (
	"fmt"
	"time"
)

// An outage starts when a queue pair fails with chunks on it, or leaves no other
// working. It ends when a chunk gets through. A probe that passes ends it only if
// no chunk waits, or a path that passes probes and fails chunks would be rebuilt
// for ever.

func (c *Conn) startOutageLocked() {
	if c.outage != nil {
		return
	}
	limit := c.group.config.OutageTimeout
	var timer *time.Timer
	timer = time.AfterFunc(limit, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.outage == timer {
			c.endLocked(c.group.onPath(fmt.Errorf("no QP has worked for %v (Config.OutageTimeout): %w", limit, c.lastFailure)))
		}
	})
	c.outage = timer
}

func (c *Conn) endOutageLocked() {
	if c.outage != nil {
		c.outage.Stop()
		c.outage = nil
	}
}
