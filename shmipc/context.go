//go:build linux

package shmipc

import (
	"context"
	"sync/atomic"
	"time"
)

// handlerKey marks a handler's context, and all that derive from it.
type handlerKey struct{}

// A callContext is a handler's context, and serves one call only. Most handlers
// never look at it, so it makes a standard context only when one does.
type callContext struct {
	server   *server
	node     *node
	deadline hostTime
	standard atomic.Pointer[standardContext]
}

type standardContext struct {
	context.Context
	cancel   context.CancelFunc
	deadline time.Time
}

// returned stands in callContext.standard once the handler has returned without
// looking at its context.
var returned = new(standardContext)

// contextsAtOnce is how many contexts a worker allocates together. A context
// that is kept holds that many in memory, 2 KiB.
const contextsAtOnce = 64

func (w *worker) newContext() *callContext {
	if len(w.unusedContexts) == 0 {
		w.unusedContexts = make([]callContext, contextsAtOnce)
	}
	c := &w.unusedContexts[0]
	w.unusedContexts = w.unusedContexts[1:]
	c.server, c.node = w.server, w.node
	c.deadline = w.request.deadline
	return c
}

// end cancels the context for good.
func (c *callContext) end() {
	if !c.standard.CompareAndSwap(nil, returned) {
		c.standard.Load().cancel()
	}
}

// expand returns the standard context, which it makes at first use.
func (c *callContext) expand() *standardContext {
	for {
		old := c.standard.Load()
		if old != nil && old != returned {
			return old
		}
		running := old == nil
		made := c.newStandard(running)
		if c.standard.CompareAndSwap(old, made) {
			if running {
				c.server.watchContext(c)
			}
			return made
		}
		made.cancel()
	}
}

func (c *callContext) newStandard(running bool) *standardContext {
	made := new(standardContext)
	if c.deadline != noDeadline {
		made.deadline = c.deadline.local()
	}
	switch {
	case !running:
		made.Context, made.cancel = context.WithCancel(context.Background())
		made.cancel()
	case c.deadline == noDeadline:
		made.Context, made.cancel = context.WithCancel(c.server.segment.ended)
	default:
		made.Context, made.cancel = context.WithDeadline(c.server.segment.ended, made.deadline)
	}
	return made
}

func (c *callContext) Deadline() (time.Time, bool) {
	if c.deadline == noDeadline {
		return time.Time{}, false
	}
	return c.expand().deadline, true
}

func (c *callContext) Done() <-chan struct{} { return c.expand().Done() }

func (c *callContext) Err() error { return c.expand().Err() }

func (c *callContext) Value(key any) any {
	if key == (handlerKey{}) {
		return c
	}
	// The context package finds a context's cause and children through Value.
	if made := c.standard.Load(); made != nil && made != returned {
		return made.Value(key)
	}
	return nil
}
