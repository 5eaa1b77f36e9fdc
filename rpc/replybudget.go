package rpc

import "slices"

// The server's memory for large replies. A reply's size is known only once it
// is made, so a handler starts only if there is room for what its method has
// lately returned. Until a method has returned anything, few of its calls run
// at once. Calls of methods with small replies pass those that are held.

const (
	smallReply = 64 << 10 // is not counted
	// admissionStep is how many calls of an unproven method a connection may run.
	admissionStep = 32
	// After so many ticks in which its handlers only wait, as many again may
	// start. For a method that is known to need much, that takes longer.
	unprovenTicks, provenTicks = 1, 20
)

type replyBudget struct {
	expected   int // bytes, of the handlers that run
	unsent     int // bytes, of ReplyBuffers and replies
	unproven   map[*method]int
	held       []*serverCall
	reconsider bool          // there may be room for them
	quietTicks int           // since a counted handler last returned
	roomMade   chan struct{} // closed, if not nil, when unsent falls
}

// A replyCharge is one call's part of the replyBudget.
type replyCharge struct {
	expected, unsent int
	unproven         bool
	admitted         bool // it may start
	counted          bool // any of these is set
}

// replyLimit is for each connection.
func (c *serverConn) replyLimit() int { return c.server.config.MaxBufferedBytes / 4 }

// hasReplyRoomLocked lets a connection that holds nothing have any one reply.
func (c *serverConn) hasReplyRoomLocked(held, size int) bool {
	serverFull := int(c.server.replyMemory.Load())+size > c.server.config.MaxBufferedBytes
	return held == 0 || held+size <= c.replyLimit() && !serverFull
}

// admitLocked tells whether a call's handler may start, and then charges for it.
func (c *serverConn) admitLocked(call *serverCall) bool {
	size := int(call.method.replySize.Load()) - 1
	switch {
	case call.admitted || size >= 0 && size <= smallReply:
		call.admitted = false
		return true
	case size < 0 && c.unproven[call.method] >= admissionStep || size >= 0 && !c.hasReplyRoomLocked(c.expected+c.unsent, size):
		return false
	}
	c.expectReplyLocked(call, size)
	return true
}

func (c *serverConn) expectReplyLocked(call *serverCall, size int) {
	call.counted = true
	if size >= 0 {
		call.expected = size
		c.expected += size
		c.server.replyMemory.Add(int64(size))
		return
	}
	if c.unproven == nil {
		c.unproven = map[*method]int{}
	}
	call.unproven = true
	c.unproven[call.method]++
}

// learnLocked takes the size of a reply into its method's estimate, which falls
// only slowly.
func (c *serverConn) learnLocked(call *serverCall) {
	if call.canceled != OK || call.code == DeadlineExceeded {
		return
	}
	estimate := &call.method.replySize
	old := int(estimate.Load()) - 1
	if old < 0 || old > smallReply || call.size > smallReply {
		estimate.Store(int64(max(call.size, old-old/8)) + 1)
	}
}

// chargeReplyLocked replaces a call's charge by size bytes that are unsent.
func (c *serverConn) chargeReplyLocked(call *serverCall, size int) {
	if size > smallReply || call.counted {
		c.rechargeLocked(call, size)
	}
}

func (c *serverConn) rechargeLocked(call *serverCall, size int) {
	if size <= smallReply {
		size = 0
	}
	if call.unproven {
		c.unproven[call.method]--
	}
	change := size - call.unsent
	c.expected -= call.expected
	c.unsent += change
	c.server.replyMemory.Add(int64(change - call.expected))
	call.replyCharge = replyCharge{unsent: size, counted: size > 0}
	c.quietTicks = 0
	if change < 0 && c.roomMade != nil {
		close(c.roomMade)
		c.roomMade = nil
	}
	if len(c.held) > 0 {
		c.reconsider = true
		c.sendSoonLocked()
	}
}

// reconsiderLocked makes ready the held calls for which there is room now.
func (c *serverConn) reconsiderLocked() {
	c.reconsider = false
	held := c.held[:0]
	for _, call := range c.held {
		if c.admitLocked(call) {
			call.admitted, call.counted = true, true
			c.ready.Push(call)
		} else {
			held = append(held, call)
		}
	}
	clear(c.held[len(held):])
	c.held = held
}

// admitMoreLocked runs at each tick. Handlers that wait, for an event or for
// each other, must not keep the held calls from starting.
func (c *serverConn) admitMoreLocked() {
	if len(c.held) == 0 || c.unsent > 0 {
		c.quietTicks = 0
	}
	more := admissionStep
	c.held = slices.DeleteFunc(c.held, func(call *serverCall) bool {
		size := int(call.method.replySize.Load()) - 1
		if more == 0 || c.quietTicks < unprovenTicks || size >= 0 && c.quietTicks < provenTicks {
			return false
		}
		more--
		c.expectReplyLocked(call, size)
		call.admitted = true
		c.ready.Push(call)
		return true
	})
	c.quietTicks++
	if len(c.held)+c.ready.Len() > 0 {
		c.reconsider = true // other connections may have made room
		c.dispatchLocked()
		c.sendLocked()
	}
}

// awaitReplyRoom charges for a large ReplyBuffer, once there is room for it.
func (c *serverConn) awaitReplyRoom(v *invocation, size int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if v.call != nil {
		size += v.call.unsent // its earlier ReplyBuffers
	}
	for v.call != nil && !c.hasReplyRoomLocked(c.unsent-v.call.unsent, size) && v.ctx.Err() == nil {
		c.chargeReplyLocked(v.call, 0) // or two that each want more would wait for each other
		if c.roomMade == nil {
			c.roomMade = make(chan struct{})
		}
		roomMade := c.roomMade
		c.mu.Unlock()
		select {
		case <-roomMade:
		case <-v.ctx.Done():
		}
		c.mu.Lock()
	}
	if v.call != nil {
		c.chargeReplyLocked(v.call, size)
	}
}
