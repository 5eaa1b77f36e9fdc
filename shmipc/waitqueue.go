//go:build linux

package shmipc

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"
)

// A waitQueue is where a process's callers wait for room. They take turns to look,
// so the cost of waiting doesn't grow with their number. Other processes are
// polled, as a queue in the segment could be blocked by a stopped one.
type waitQueue struct {
	turn    chan struct{}
	freed   chan struct{}
	waiting atomic.Bool
	retry   *time.Timer
}

const retryPeriod = time.Millisecond

func (q *waitQueue) init() {
	q.turn = make(chan struct{}, 1)
	q.freed = make(chan struct{}, 1)
	q.turn <- struct{}{}
}

// notify says that this process has freed something.
func (q *waitQueue) notify() {
	if q.waiting.Load() {
		signal(q.freed)
	}
}

func (q *waitQueue) wait(ctx context.Context, b *batch, try func() bool) error {
	for {
		if err := b.receive(ctx, q.turn); err != nil {
			return err
		}
		if q.takeTurn(try) {
			return nil
		}
		// A free turn may win the select above over an ended context.
		if err := ctx.Err(); err != nil {
			return err
		}
	}
}

func (q *waitQueue) takeTurn(try func() bool) bool {
	q.waiting.Store(true)
	defer func() {
		q.waiting.Store(false)
		q.turn <- struct{}{}
	}()
	if try() {
		return true
	}
	// Without jitter, two processes could keep backing off from each other's claims.
	pause := retryPeriod/2 + rand.N(retryPeriod)
	if q.retry == nil {
		q.retry = time.NewTimer(pause)
	} else {
		q.retry.Reset(pause)
	}
	select {
	case <-q.freed:
	case <-q.retry.C:
	}
	return try()
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
