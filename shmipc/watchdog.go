//go:build linux

package shmipc

import (
	"slices"
	"time"
)

// watchdogPeriod bounds how long a quick handler that blocks holds up other
// calls: at most two periods.
const watchdogPeriod = time.Millisecond

// watchdog replaces a poller that is blocked in a handler, and cancels the contexts of
// abandoned calls. It costs nothing while the server is idle.
func (v *server) watchdog() {
	timer := time.NewTimer(watchdogPeriod)
	defer timer.Stop()
	for seen := uint64(0); ; {
		due := false
		select {
		case <-v.segment.Done():
			return
		case <-v.watchdogNeeded:
		case <-timer.C:
			due = true
		}
		if due && seen%2 == 1 && v.inlineSeq.CompareAndSwap(seen, seen+1) {
			v.handOffPolling()
		}
		// Set the flag before looking for work. A worker makes work and then reads the flag.
		v.watchdogIdle.Store(true)
		watched := v.cancelAbandoned()
		switch seq := v.inlineSeq.Load(); {
		case seq != seen || seq%2 == 1:
			seen = seq
			v.watchdogIdle.Store(false)
			timer.Reset(watchdogPeriod)
		case watched:
			timer.Reset(livenessPeriod) // for when every worker is busy, and none polls
		}
	}
}

func (v *server) wakeWatchdog() {
	if v.watchdogIdle.Load() && v.watchdogIdle.Swap(false) {
		signal(v.watchdogNeeded)
	}
}

// watchContext has the watchdog cancel c if its caller gives up.
func (v *server) watchContext(c *callContext) {
	v.contextsMu.Lock()
	v.contexts = append(v.contexts, c)
	v.contextsMu.Unlock()
	v.wakeWatchdog()
}

// cancelAbandoned reports whether any context still needs watching.
func (v *server) cancelAbandoned() bool {
	v.contextsMu.Lock()
	defer v.contextsMu.Unlock()
	v.contexts = slices.DeleteFunc(v.contexts, func(c *callContext) bool {
		// The node may belong to a later call by now, but then c has ended anyway.
		if c.node.load()&flagAbandoned != 0 {
			c.expand().cancel()
		}
		return c.Err() != nil
	})
	return len(v.contexts) > 0
}
