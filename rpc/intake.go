package rpc

// The server's memory for large requests and items. One that is beyond its
// connection's allowance, or its stream's window, asks first and waits in the
// client. If it then stalls while others wait, its memory is taken back.

import (
	"slices"
	"time"

	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

const (
	// A connection has stalled if it carries less than minProgress in this time.
	// The time doubles with each eviction, so a slow client gets through in the end.
	firstPatience = 300 * time.Millisecond
	minProgress   = 16 << 10
)

type intake struct {
	allowance int
	memory    pool.Holder
	asking    pool.Queue[*inbound]
	waiting   *inbound   // for the server's memory; it was the first of asking
	arriving  []*inbound // those that hold some, and are not whole

	slow      time.Duration // for how long the connection has carried too little
	evictions int
}

func (c *serverConn) expectLocked(in *inbound, payload []byte) {
	in.expect(payload)
	c.transfers++
	c.tickSoonLocked()
}

// requestLocked finds memory for a message that asked.
func (c *serverConn) requestLocked(in *inbound) {
	c.asking.Push(in)
	c.askNextLocked()
}

func (c *serverConn) askNextLocked() {
	for c.waiting == nil && c.asking.Len() > 0 {
		in := c.asking.Pop()
		if c.server.requestMemory.Acquire(&c.memory, in.LaterSize()) {
			c.grantLocked(in)
		} else {
			c.waiting = in
			c.tickSoonLocked()
		}
	}
}

func (c *serverConn) memoryGranted() {
	c.mu.Lock()
	defer c.mu.Unlock()
	in := c.waiting
	c.waiting = nil
	if in.dropped {
		c.server.requestMemory.Release(&c.memory, in.LaterSize())
	} else {
		c.grantLocked(in)
	}
	c.askNextLocked()
}

func (c *serverConn) grantLocked(in *inbound) {
	in.reserved = in.LaterSize()
	c.arriving = append(c.arriving, in)
	call := c.callLocked(in.ID)
	switch v := call.invocation; {
	case v != nil && call.method.place != nil:
		call.state = callPlacing
		go c.place(call)
	case v != nil && v.borrowed != nil:
		c.proceedLocked(in, payloadFor(v, int(in.Size)))
	default:
		go c.allocate(in)
	}
}

// allocate has a goroutine, since the memory may be too large to clear under the lock.
func (c *serverConn) allocate(in *inbound) {
	payload := make([]byte, in.Size)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !in.dropped {
		c.proceedLocked(in, payload)
	}
}

func (c *serverConn) proceedLocked(in *inbound, payload []byte) {
	c.expectLocked(in, payload)
	c.signalLocked(wire.Signal{Kind: wire.KindProceed, ID: in.ID})
	c.sendSoonLocked()
}

// place is the goroutine of a Placer.
func (c *serverConn) place(call *serverCall) {
	v, in := call.invocation, call.in
	name := v.Method
	var err error
	returned := false
	defer func() {
		if !returned {
			c.server.panicked(name, c.info.Remote, recover())
			err = Errorf(Internal, panicText)
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		call.state = callReceiving
		if err == nil && call.canceled == OK {
			in.use = call.lend()
			c.proceedLocked(in, v.Payload)
			return
		}
		c.stopReceivingLocked(in)
		if err != nil {
			call.failWith(err)
		}
		c.answerLocked(call)
		c.leaveIfDoneLocked()
		c.sendLocked()
	}()
	v.Payload = nil
	err = v.place(call.method.place, int(in.Size))
	returned = true
}

// stopReceivingLocked drops a message, if there is one that isn't whole.
func (c *serverConn) stopReceivingLocked(in *inbound) {
	if in == nil || in.dropped || in.missing == 0 {
		return
	}
	if in.expected {
		c.transfers--
	}
	in.drop()
	c.stopWatchingLocked(in)
	c.asking.DeleteFunc(func(other *inbound) bool { return other == in })
	if c.waiting == in && c.server.requestMemory.Withdraw(&c.memory) {
		c.waiting = nil
		c.askNextLocked()
	}
}

// keepMemoryLocked moves the memory of a message that is whole to another account.
func (c *serverConn) keepMemoryLocked(in *inbound, to *int) {
	if in.reserved > 0 {
		c.arriving = slices.DeleteFunc(c.arriving, func(other *inbound) bool { return other == in })
		*to, in.reserved = in.reserved, 0
	}
}

// stopWatchingLocked gives back the memory of a message that is whole or dropped.
func (c *serverConn) stopWatchingLocked(in *inbound) {
	var reserved int
	c.keepMemoryLocked(in, &reserved)
	c.releaseMemoryLocked(&reserved)
}

func (c *serverConn) releaseMemoryLocked(reserved *int) {
	if *reserved > 0 {
		c.server.requestMemory.Release(&c.memory, *reserved)
		*reserved = 0
	}
}

// evictIfStalledLocked runs at each tick. A client may stall in sending a request,
// or in reading the replies that its held requests wait for.
func (c *serverConn) evictIfStalledLocked() {
	holdsMemory := func(call *serverCall) bool { return call.reserved > 0 }
	c.slow += tickInterval
	if len(c.arriving) == 0 && (c.unsent == 0 || !slices.ContainsFunc(c.held, holdsMemory)) || c.carried >= minProgress {
		c.slow, c.carried = 0, 0
	}
	if c.slow < firstPatience<<min(c.evictions, 10) || !c.server.requestMemory.Contended() {
		return
	}
	c.evictions++
	c.slow = 0
	// Those that still wait go first, or they would get the memory of the others.
	var messages []*inbound
	for c.asking.Len() > 0 {
		messages = append(messages, c.asking.Pop())
	}
	if c.waiting != nil {
		messages = append(messages, c.waiting)
	}
	for _, in := range append(messages, c.arriving...) {
		if !in.dropped {
			c.evictLocked(c.callLocked(in.ID))
		}
	}
	for _, call := range slices.Clone(c.held) {
		if holdsMemory(call) {
			c.unqueueLocked(call)
			c.evictLocked(call)
		}
	}
	c.sendLocked()
}

// evictLocked has a call sent again by its client. A stream can't be, and fails.
func (c *serverConn) evictLocked(call *serverCall) {
	const text = "the client stalled in the middle of a message while others waited for the server's memory (max_buffered_byte)"
	switch {
	case call.state == callPlacing:
	case call.stream != nil:
		call.stream.failLocked(newError(ResourceExhausted, text))
	default:
		call.replyFlags |= wire.SendAgain
		c.refuseLocked(call, ResourceExhausted, text)
	}
}
