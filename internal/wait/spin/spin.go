// Package spin is the first phase of every wait in goverbs: poll a condition
// for a short while, before the caller pays for going to sleep.
//
// The loop has no PAUSE instruction, which emulators turn into an exit from
// the virtual CPU, and no sched_yield, which on a busy core gives away a whole
// time slice.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"
)

// DefaultBudget is longer than it takes to wake a sleeping thread, so two
// parties that have both gone to sleep find their way back to spinning.
const DefaultBudget = 50 * time.Microsecond

const (
	// pollsPerRound spaces the readings of the clock, which cost a system
	// call where the kernel can't use the CPU's counter.
	pollsPerRound = 64

	// hold is the time between yields. Each runtime.Gosched may wake an idle
	// thread, which then competes with the peer for a core, so a prompt
	// answer should arrive before the first.
	hold = 4 * time.Microsecond

	// After freeMisses fruitless spins in a row a Waiter sits out twice as
	// many waits after each further one, up to 1<<maxBackoff.
	freeMisses = 2
	maxBackoff = 8
)

var epoch = time.Now()

// Until polls done until it returns true or the budget is spent, and reports
// which. It calls done at least once, and never again after it returned true.
// Other goroutines get the processor every few microseconds.
func Until(budget time.Duration, done func() bool) bool {
	return done() || budget > 0 && poll(budget, hold, done)
}

func poll(budget, hold time.Duration, done func() bool) bool {
	if round(done) {
		return true
	}
	start := time.Since(epoch)
	for yielded := start; ; {
		if round(done) {
			return true
		}
		now := time.Since(epoch)
		if now-start >= budget {
			return false
		}
		if now-yielded >= hold {
			runtime.Gosched()
			yielded = time.Since(epoch)
		}
	}
}

func pollYielding(budget time.Duration, done func() bool) bool {
	for start := time.Since(epoch); ; {
		runtime.Gosched()
		if done() {
			return true
		}
		if time.Since(epoch)-start >= budget {
			return false
		}
	}
}

func round(done func() bool) bool {
	for range pollsPerRound {
		if done() {
			return true
		}
	}
	return false
}

// A Waiter spins only while spinning pays. Where it doesn't, because the peer
// is slow or needs this very core, nearly all waits skip it, and the rest
// notice when that changes. Keep one for each thing waited on.
//
// The zero value is ready, and safe for concurrent use.
type Waiter struct {
	// Budget bounds one spin. Zero means DefaultBudget; negative, no spinning.
	Budget time.Duration
	// Hold, if set, is the time between yields while a processor is left for
	// other goroutines. It suits a device whose prompt answers are slow.
	Hold time.Duration
	// Yields puts a yield between any two polls. It suits a process with one
	// processor, whose other goroutines can run only then.
	Yields bool

	misses atomic.Int32 // fruitless spins in a row
	skips  atomic.Int32 // waits still to sit out
}

// Until is like the function Until, but may give up after a single poll.
func (w *Waiter) Until(done func() bool) bool {
	if done() {
		return true
	}
	budget := w.Budget
	switch {
	case budget < 0:
		return false
	case budget == 0:
		budget = DefaultBudget
	}
	if w.skips.Load() > 0 {
		w.skips.Add(-1)
		return false
	}
	misses := w.misses.Load()
	if w.poll(budget, done) {
		if misses != 0 {
			w.misses.Store(0)
		}
		return true
	}
	misses = min(misses+1, freeMisses+maxBackoff)
	w.misses.Store(misses)
	if misses > freeMisses {
		w.skips.Store(1 << (misses - freeMisses))
	}
	return false
}

// holders counts the spins under way of Waiters that have a Hold.
var holders atomic.Int32

func (w *Waiter) poll(budget time.Duration, done func() bool) bool {
	if w.Yields {
		return pollYielding(budget, done)
	}
	if w.Hold == 0 {
		return poll(budget, hold, done)
	}
	defer holders.Add(-1)
	if int(holders.Add(1)) >= runtime.GOMAXPROCS(0) {
		return poll(budget, hold, done)
	}
	return poll(budget, w.Hold, done)
}
