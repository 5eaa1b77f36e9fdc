// Package inline decides which handlers may run on the goroutine that polls.
//
// That saves two goroutine switches, which cost more than a small call. But
// nothing else is polled meanwhile, so a handler must first show that it is
// quick. If it blocks after all, its server starts another poller.
package inline

import (
	"sync/atomic"
	"time"
)

const (
	quickRun = 20 * time.Microsecond
	slowRun  = time.Millisecond

	// How many quick runs a handler needs before it runs inline.
	runsAtFirst       = 8 // and again after a slow run
	runsAfterBlocking = 4096

	// A run between quick and slow may only have been interrupted, so it
	// cancels just this many quick ones.
	mediumRunPenalty = 4
)

// A Record is the recent history of one handler. The zero value is that of a
// new handler. It is safe for concurrent use.
type Record struct {
	// score counts quick runs, up to twice runsAtFirst. Racing updates may be
	// lost, which only delays a decision.
	score atomic.Int32
}

// Quick tells whether the handler may run inline.
func (r *Record) Quick() bool { return r.score.Load() >= runsAtFirst }

// Observe records how long a run took, or the mean of several.
func (r *Record) Observe(took time.Duration) {
	score := r.score.Load()
	switch {
	case took > slowRun:
		r.lowerTo(0)
	case took > quickRun:
		r.lowerTo(max(score-mediumRunPenalty, 0))
	case score < 2*runsAtFirst:
		r.score.Add(1)
	}
}

// Blocked records that an inline run held up its poller.
func (r *Record) Blocked() { r.lowerTo(runsAtFirst - runsAfterBlocking) }

func (r *Record) lowerTo(score int32) {
	if r.score.Load() > score {
		r.score.Store(score)
	}
}
