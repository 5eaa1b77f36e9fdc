package rpc

// Running handlers. A method that has been quick lately runs on the poller,
// which saves two goroutine switches and lets replies share packets. Any other
// gets a goroutine. If a handler on the poller turns out slow after all, the
// poller goes on in a new goroutine, and the old one ends with that handler.

import (
	"slices"
	"time"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// maxInlineRuns is how many handlers a connection runs before others get their turn.
const maxInlineRuns = 64

type dispatcher struct {
	ready          pool.Queue[*serverCall]
	handlers       pool.Holder
	awaitsHandlers bool        // it waits at the server's semaphore
	inline         *serverCall // what the poller is running
}

// Serve implements [link.Sink].
func (c *serverConn) Serve() link.Activity {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.flushDue = true
	runs := 0
	for runs < maxInlineRuns && c.mayStartLocked() {
		if m := (*c.ready.At(0)).method; m.record.Quick() {
			n, detached := c.runBatchLocked(m, maxInlineRuns-runs)
			if detached {
				return link.Detached
			}
			runs += n
		} else {
			c.startNextLocked()
		}
	}
	c.flushLocked()
	if runs >= maxInlineRuns && c.ready.Len() > 0 {
		c.sendSoonLocked()
	}
	return c.takeActivityLocked(c.moving)
}

// Resume implements [link.Sink].
func (c *serverConn) Resume() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dispatchLocked()
	c.flushLocked()
}

// dispatchLocked starts a goroutine for each call that may run.
func (c *serverConn) dispatchLocked() {
	c.clock = 0
	for c.mayStartLocked() {
		c.startNextLocked()
	}
}

// mayStartLocked takes one of the server's handlers for the first ready call.
func (c *serverConn) mayStartLocked() bool {
	if c.reconsider {
		c.reconsiderLocked()
	}
	if c.ready.Len() == 0 || c.awaitsHandlers {
		return false
	}
	c.awaitsHandlers = !c.server.handlers.Acquire(&c.handlers, 1)
	return !c.awaitsHandlers
}

// handlerGranted follows a wait at the server's semaphore.
func (c *serverConn) handlerGranted() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.awaitsHandlers, c.clock = false, 0
	c.startNextLocked()
	c.dispatchLocked()
	c.sendLocked()
}

// startNextLocked uses the handler that was taken, or gives it back.
func (c *serverConn) startNextLocked() {
	if call := c.nextLocked(); call != nil {
		go call.runAlone()
	} else {
		c.server.handlers.Release(&c.handlers, 1)
	}
}

// nextLocked takes the first ready call and marks it as running. It returns nil
// if there is none, or if that one can't run now.
func (c *serverConn) nextLocked() *serverCall {
	if c.ready.Len() == 0 {
		return nil
	}
	call, at := c.ready.Pop(), c.nowLocked()
	if call.deadline <= at {
		c.refuseLocked(call, DeadlineExceeded, "the deadline passed before a handler was free")
		return nil
	}
	if !c.admitLocked(call) {
		c.held = append(c.held, call)
		c.tickSoonLocked()
		return nil
	}
	ctx := &call.invocation.ctx
	ctx.deadline = call.deadline
	if call.flags&wire.DefaultTimeout != 0 {
		ctx.deadline = min(call.deadline, at.add(time.Duration(c.endpoint.Timeout)))
	}
	call.state = callRunning
	return call
}

// runBatchLocked runs the calls at the head of the queue that have one quick
// method, as one of the server's handlers and between two readings of the clock.
// It drops the lock during each.
func (c *serverConn) runBatchLocked(m *method, limit int) (runs int, detached bool) {
	start := now()
	c.clock = start
	c.port.BeginInline()
	defer c.server.handlers.Release(&c.handlers, 1)
	for runs < limit && c.ready.Len() > 0 && (*c.ready.At(0)).method == m {
		runs++
		if call := c.nextLocked(); call != nil && !c.runInlineLocked(call) {
			return runs, true
		}
	}
	c.clock = now()
	m.record.Observe(c.clock.sub(start) / time.Duration(runs))
	return runs, false
}

func (c *serverConn) runInlineLocked(call *serverCall) (stillPoller bool) {
	c.inline = call
	c.mu.Unlock()
	returned := false
	defer func() {
		c.mu.Lock()
		stillPoller = c.inline == call
		if stillPoller {
			c.inline = nil
		}
		if stillPoller && !returned { // runtime.Goexit
			c.port.Replace()
		}
		c.returnedLocked(call)
		if !stillPoller {
			c.sendLocked()
		}
	}()
	call.run(c)
	returned = true
	return
}

// Detach implements [link.Sink].
func (c *serverConn) Detach() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.inline == nil {
		return false
	}
	c.inline.method.record.Blocked()
	c.inline = nil
	return true
}

// runAlone is the goroutine of one call or stream.
func (c *serverConn) runAlone(call *serverCall) {
	start := now()
	defer func() {
		call.method.record.Observe(now().sub(start))
		c.mu.Lock()
		defer c.mu.Unlock()
		if call.stream == nil {
			// Under the lock, so that the next handler's start sees this reply.
			c.server.handlers.Release(&c.handlers, 1)
		}
		c.returnedLocked(call)
		c.sendLocked()
	}()
	call.run(c)
}

func (c *serverConn) returnedLocked(call *serverCall) {
	if call.stream != nil {
		call.stream.finishLocked()
	} else {
		c.learnLocked(call)
	}
	c.answerLocked(call)
	c.leaveIfDoneLocked()
}

// unqueueLocked removes a call that waits for a handler.
func (c *serverConn) unqueueLocked(call *serverCall) {
	if c.err == nil { // else both are empty
		isCall := func(other *serverCall) bool { return other == call }
		c.ready.DeleteFunc(isCall)
		c.held = slices.DeleteFunc(c.held, isCall)
	}
}

// withdrawLocked ends the waits of a connection that has failed.
func (c *serverConn) withdrawLocked() {
	c.ready, c.held = pool.Queue[*serverCall]{}, nil
	c.asking = pool.Queue[*inbound]{}
	if c.awaitsHandlers && c.server.handlers.Withdraw(&c.handlers) {
		c.awaitsHandlers = false
	}
}
