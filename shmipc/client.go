//go:build linux

package shmipc

import (
	"context"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/wait/spin"
)

// client is how a member's callers wait. Each spins on its own nodes, and then
// sleeps on a channel, while one goroutine sleeps on the futex for all of them.
type client struct {
	segment  *Segment
	batches  sync.Pool
	spinner  spin.Waiter
	room     waitQueue
	backlogs []waitQueue // by server

	mu        sync.Mutex
	sleepers  []*batch
	abandoned []flight
	needed    chan struct{} // there are sleepers or abandoned calls
}

func (c *client) init(s *Segment) {
	c.segment = s
	c.batches.New = func() any { return newBatch(s) }
	c.spinner.Budget = s.cfg.Spin
	c.needed = make(chan struct{}, 1)
	c.room.init()
	c.backlogs = make([]waitQueue, s.size.Members)
	for i := range c.backlogs {
		c.backlogs[i].init()
	}
}

// await returns nil once every call has been answered or has lost its server.
func (b *batch) await(ctx context.Context) error {
	s := b.segment
	waiting := b.flights
	if s.client.spinner.Until(func() bool {
		for len(waiting) > 0 && waiting[0].node.load().phase() == phaseDone {
			waiting = waiting[1:]
		}
		return len(waiting) == 0
	}) {
		return nil
	}
	return b.sleep(ctx)
}

func (b *batch) sleep(ctx context.Context) error {
	s := b.segment
	if len(b.flights) > 1 {
		nodes := s.slotNodes(b.slot)
		for i := range b.flights {
			nodes[i].Store(uint32(b.flights[i].index))
		}
		s.slot(b.slot).calls.Store(uint32(len(b.flights)))
	}
	for i := range b.flights {
		// The server ends a call by swapping this same word, so either it sees
		// the flag, or the check in addSleeper sees its answer.
		b.flights[i].node.state.Or(uint64(flagAsleep))
	}
	step(stepAsleep)
	if !s.client.addSleeper(b) {
		return nil
	}
	err := b.receive(ctx, b.answered)
	if err != nil {
		s.client.removeSleeper(b)
	}
	return err
}

// receive waits for c under all that bounds a call. The default timeout starts
// only here, so that a prompt call never reads the clock.
func (b *batch) receive(ctx context.Context, c <-chan struct{}) error {
	s := b.segment
	var expired <-chan time.Time
	if _, bounded := ctx.Deadline(); !bounded && s.cfg.Timeout > 0 {
		if b.timeout == nil {
			b.timeout = time.NewTimer(s.cfg.Timeout)
		} else if !b.timing {
			b.timeout.Reset(s.cfg.Timeout)
		}
		b.timing, expired = true, b.timeout.C
	}
	select {
	case <-c:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	case <-expired:
		return fmt.Errorf("Config.Timeout of %v passed: %w", s.cfg.Timeout, context.DeadlineExceeded)
	case <-s.Done():
		return s.Err()
	}
}

func (s *Segment) settled(f *flight) bool {
	return !f.node.load().open(s.id) || !s.alive(f.server)
}

func (b *batch) settled() bool {
	for i := range b.flights {
		if !b.segment.settled(&b.flights[i]) {
			return false
		}
	}
	return true
}

func (c *client) addSleeper(b *batch) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if b.settled() {
		return false
	}
	b.sleeper = len(c.sleepers)
	c.sleepers = append(c.sleepers, b)
	signal(c.needed)
	return true
}

func (c *client) removeSleeper(b *batch) {
	c.mu.Lock()
	defer c.mu.Unlock()
	select {
	case <-b.answered: // wakeFinished got there first
	default:
		c.removeSleeperLocked(b)
	}
}

func (c *client) removeSleeperLocked(b *batch) {
	last := c.sleepers[len(c.sleepers)-1]
	c.sleepers[b.sleeper], last.sleeper = last, b.sleeper
	c.sleepers = c.sleepers[:len(c.sleepers)-1]
}

// keepAbandoned keeps an abandoned call's node and blocks until its server is done.
func (c *client) keepAbandoned(f flight) {
	c.mu.Lock()
	c.abandoned = append(c.abandoned, f)
	c.mu.Unlock()
	c.wakeFinished() // the server may have answered already
	signal(c.needed)
}

// wakeFinished wakes the sleepers whose calls have all ended and frees abandoned
// calls that have. It reports whether it woke any, and whether any wait remains.
func (c *client) wakeFinished() (woke, waiting bool) {
	s := c.segment
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := len(c.sleepers) - 1; i >= 0; i-- {
		if b := c.sleepers[i]; b.settled() {
			c.removeSleeperLocked(b)
			b.answered <- struct{}{}
			woke = true
		}
	}
	c.abandoned = slices.DeleteFunc(c.abandoned, func(f flight) bool {
		if !s.settled(&f) {
			return false
		}
		s.acknowledge(&f)
		c.room.notify()
		return true
	})
	return woke, len(c.sleepers)+len(c.abandoned) > 0
}

func (c *client) wakeSleepers() {
	s := c.segment
	for {
		select {
		case <-s.Done():
			return
		case <-c.needed:
		}
		for waiting := true; waiting && !s.hasEnded.Load(); {
			var woke bool
			s.self.replies.sleep(func() bool {
				woke, waiting = c.wakeFinished()
				return woke || !waiting || s.hasEnded.Load()
			})
			if !woke && waiting {
				woke, waiting = c.wakeFinished()
			}
			if woke && waiting {
				runtime.Gosched() // sooner than another thread could wake up to run them
			}
		}
	}
}
