package rpc

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// A callContext is a handler's context. It has a channel and a timer only if
// somebody asks for Done.
type callContext struct {
	deadline instant
	state    atomic.Uint32 // the Code that ended it, and the flag below

	mu    sync.Mutex
	done  chan struct{}
	timer *time.Timer
}

const contextObserved = 1 << 16

// reset makes the context of a Borrowed method new, unless somebody has waited
// for it or seen it end. The context package may still be watching such a one.
func (c *callContext) reset() bool {
	state := c.state.Load()
	return state&contextObserved == 0 && c.state.CompareAndSwap(state, 0)
}

// cancel ends the context with Canceled or DeadlineExceeded, unless it has ended.
func (c *callContext) cancel(code Code) {
	if c.state.CompareAndSwap(0, uint32(code)) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state.CompareAndSwap(contextObserved, contextObserved|uint32(code)) && c.done != nil {
		c.timer.Stop()
		close(c.done)
	}
}

func (c *callContext) Deadline() (time.Time, bool) { return c.deadline.time(), true }

func (c *callContext) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.done != nil {
		return c.done
	}
	before := c.state.Or(contextObserved)
	if Code(before) != OK {
		c.done = ended.done
	} else {
		c.done = make(chan struct{})
		c.timer = time.AfterFunc(c.deadline.sub(now()), func() { c.cancel(DeadlineExceeded) })
	}
	return c.done
}

func (c *callContext) Err() error {
	if Code(c.state.Load()) == OK {
		if c.deadline > now() {
			return nil
		}
		c.cancel(DeadlineExceeded)
	}
	c.mu.Lock() // Done is closed by the time that this returns
	defer c.mu.Unlock()
	state := c.state.Or(contextObserved)
	if Code(state) == DeadlineExceeded {
		return context.DeadlineExceeded
	}
	return context.Canceled
}

func (c *callContext) Value(any) any { return nil }
