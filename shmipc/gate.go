//go:build linux

package shmipc

import (
	"context"
	"math/rand/v2"
	"sync/atomic"
	"time"
)

// A gate is where a process's callers wait for room. They take turns to look,
// so the cost of waiting doesn't grow with their number. Other processes are
// polled, as a queue in the segment could be blocked by a stopped one.
type gate struct {
	turn    chan struct{}
	freed   chan struct{}
	waiting atomic.Bool
	retry   *time.Timer
}

const gateRetry = time.Millisecond

func (g *gate) init() {
	g.turn = make(chan struct{}, 1)
	g.freed = make(chan struct{}, 1)
	g.turn <- struct{}{}
}

func (g *gate) poke() {
	if g.waiting.Load() {
		signal(g.freed)
	}
}

func (g *gate) wait(ctx context.Context, b *batch, try func() bool) error {
	for {
		if err := b.receive(ctx, g.turn); err != nil {
			return err
		}
		if g.takeTurn(try) {
			return nil
		}
		// A free turn may win the select above over an ended context.
		if err := ctx.Err(); err != nil {
			return err
		}
	}
}

func (g *gate) takeTurn(try func() bool) bool {
	g.waiting.Store(true)
	defer func() {
		g.waiting.Store(false)
		g.turn <- struct{}{}
	}()
	if try() {
		return true
	}
	// The jitter parts two processes that each back off from the other's claim.
	pause := gateRetry/2 + rand.N(gateRetry)
	if g.retry == nil {
		g.retry = time.NewTimer(pause)
	} else {
		g.retry.Reset(pause)
	}
	select {
	case <-g.freed:
	case <-g.retry.C:
	}
	return try()
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
