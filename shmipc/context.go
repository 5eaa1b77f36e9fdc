//go:build linux

package shmipc

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// handlerKey marks a handler's context, and all that derive from it.
type handlerKey struct{}

// A callContext is a handler's context. A worker uses the same one for call
// after call, until a handler asks for Done or Err. That makes a real context,
// which ends with the call and stays ended for whatever was derived from it.
type callContext struct {
	server   *server
	node     atomic.Pointer[node]
	deadline atomic.Int64

	once sync.Once
	real atomic.Pointer[cancelable]
}

type cancelable struct {
	context.Context
	cancel context.CancelFunc
}

// begin avoids stores, which are costly, where the last call left the same values.
func (c *callContext) begin(n *node, deadline int64) {
	if c.node.Load() != n {
		c.node.Store(n)
	}
	if c.deadline.Load() != deadline {
		c.deadline.Store(deadline)
	}
}

// end reports whether the context is spent.
func (c *callContext) end() bool {
	made := c.real.Load()
	if made != nil {
		made.cancel()
	}
	return made != nil
}

func (c *callContext) made() *cancelable {
	c.once.Do(func() {
		var made cancelable
		if deadline, ok := c.Deadline(); ok {
			made.Context, made.cancel = context.WithDeadline(c.server.segment.ended, deadline)
		} else {
			made.Context, made.cancel = context.WithCancel(c.server.segment.ended)
		}
		c.real.Store(&made)
		c.server.wakeWatchdog()
	})
	return c.real.Load()
}

// cancelIfAbandoned reports whether the context still needs watching.
func (c *callContext) cancelIfAbandoned() bool {
	made := c.real.Load()
	if made == nil {
		return false
	}
	if c.node.Load().load()&flagAbandoned != 0 {
		made.cancel()
	}
	return made.Err() == nil
}

func (c *callContext) Deadline() (time.Time, bool) {
	if deadline := c.deadline.Load(); deadline != 0 {
		return time.Unix(0, deadline), true
	}
	return time.Time{}, false
}

func (c *callContext) Done() <-chan struct{} { return c.made().Done() }

func (c *callContext) Err() error { return c.made().Err() }

func (c *callContext) Value(key any) any {
	if key == (handlerKey{}) {
		return c
	}
	if made := c.real.Load(); made != nil {
		return made.Value(key)
	}
	return nil
}
