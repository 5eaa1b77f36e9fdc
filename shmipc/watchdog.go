//go:build linux

package shmipc

import "time"

// watchdogPeriod bounds how long a quick handler that blocks holds up other
// calls: at most two periods.
const watchdogPeriod = time.Millisecond

// watchdog takes the baton from a blocked handler, and cancels the contexts of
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
		if due && seen%2 == 1 && v.turn.CompareAndSwap(seen, seen+1) {
			v.passBaton()
		}
		// As with a bell, say so before looking: a worker acts, and then looks here.
		v.watchdogResting.Store(true)
		watched := v.cancelAbandoned()
		switch turn := v.turn.Load(); {
		case turn != seen || turn%2 == 1:
			seen = turn
			v.watchdogResting.Store(false)
			timer.Reset(watchdogPeriod)
		case watched:
			timer.Reset(livenessPeriod) // for when every worker is busy, and none polls
		}
	}
}

func (v *server) rouseWatchdog() {
	if v.watchdogResting.Load() && v.watchdogResting.Swap(false) {
		signal(v.watchdogNeeded)
	}
}

// cancelAbandoned reports whether any handler is watching its context.
func (v *server) cancelAbandoned() (busy bool) {
	v.workersMu.Lock()
	defer v.workersMu.Unlock()
	for _, w := range v.workers {
		if w.ctx.Load().cancelIfAbandoned() {
			busy = true
		}
	}
	return busy
}
