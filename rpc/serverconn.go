package rpc

// The server's half of a connection. Every Request gets exactly one answer,
// which frees its slot.

import (
	"context"
	"sync"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

type callState uint8

const (
	callFree      callState = iota
	callPlacing             // its Placer runs
	callReceiving           // or waits for the memory to do so
	callReady               // waits for a handler
	callRunning             //
	callAnswered            // its answer waits for room
	callSending             // its answer is going in pieces
)

// A serverCall is a slot. It serves a call or a stream.
type serverCall struct {
	id         wire.ID
	state      callState
	flags      wire.Flags // of the request
	deadline   instant
	canceled   Code
	method     *method
	invocation *invocation
	lent       *invocation // to Borrowed methods
	stream     *serverStream
	runAlone   func() // bound once, so that starting a goroutine allocates nothing

	in       *inbound
	charged  int    // against the allowance
	reserved int    // of the server's memory
	use      *usage // set if the handler has lent memory

	// The answer.
	code       Code
	replyFlags wire.Flags
	head       []byte   // the encoded metadata
	reply      []byte   // the payload, or the error's text
	slices     [][]byte // in place of reply
	size       int
	out        *outbound
	replyCharge
}

func (call *serverCall) isStream() bool { return call.flags&wire.OpensStream != 0 }

type serverConn struct {
	conn
	lock     sync.Mutex
	ownTally tally
	server   *Server
	origin   *origin

	draining, aborted, released, left bool

	slots          []*serverCall
	calls, streams int // slots in use
	answers        pool.Queue[*serverCall]
	transfers      int // large messages that depend on the client

	intake
	dispatcher
	replyBudget
	mover
}

func newServerConn(s *Server) *serverConn {
	c := &serverConn{server: s}
	c.conn = conn{mu: &c.lock, endpoint: &s.endpoint, tally: &c.ownTally, role: c}
	c.origin = &origin{intercepted: len(s.config.Interceptors) > 0}
	c.origin.ctx, c.origin.cancel = context.WithCancel(context.Background())
	c.origin.conn.Store(c)
	c.allowance = s.endpoint.hello.Allowance
	c.handlers.Granted = c.handlerGranted
	c.memory.Granted = c.memoryGranted
	return c
}

func (c *serverConn) begin(l link.Link, peer wire.Hello) {
	c.agree(l, c.endpoint.hello, peer)
	c.start()
	c.mu.Lock()
	draining := c.draining
	c.mu.Unlock()
	if draining {
		c.drain()
	}
}

// drain leaves it to the client to disconnect: only it knows that no request
// is on its way.
func (c *serverConn) drain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.draining = true
	if c.started {
		c.signalLocked(wire.Signal{Kind: wire.KindGoAway})
		c.sendLocked()
	}
}

func (c *serverConn) abort() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.aborted = true
	if c.started {
		c.failLocked(errServerClosed)
		c.leaveIfDoneLocked()
	} else if c.err == nil {
		c.err = errServerClosed
	}
}

// report brings the server's counters up to date.
func (c *serverConn) report() (_ ConnectionInfo, open bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.endpoint.counters.add(c.tally)
	if !c.started || c.err != nil {
		return ConnectionInfo{}, false
	}
	return c.info, true
}

func (c *serverConn) callLocked(id wire.ID) *serverCall {
	if i := id.Slot(); i < len(c.slots) {
		if call := c.slots[i]; call != nil && call.state != callFree && call.id == id {
			return call
		}
	}
	return nil
}

// cancelLocked ends a call that its client has given up.
func (c *serverConn) cancelLocked(call *serverCall, code Code) {
	if code != DeadlineExceeded {
		code = Canceled
	}
	call.canceled = code
	switch call.state {
	case callReceiving:
		c.refuseLocked(call, code, "")
	case callReady:
		c.unqueueLocked(call)
		c.refuseLocked(call, code, "")
	case callRunning:
		call.invocation.ctx.cancel(code)
		if call.stream != nil {
			call.stream.cancelLocked(code)
		}
	case callSending:
		if call.out.unsent() {
			c.dropLocked(call.out)
			c.signalLocked(wire.Signal{Kind: wire.KindAbort, ID: call.id})
			c.vacateLocked(call)
		}
	case callFree, callPlacing, callAnswered:
	}
}

// refuseLocked answers a call without running it.
func (c *serverConn) refuseLocked(call *serverCall, code Code, text string) {
	c.stopReceivingLocked(call.in)
	call.fail(code, text)
	call.replyFlags |= wire.NotRun
	c.answerLocked(call)
}

// answerLocked sends or queues the answer that call holds.
func (c *serverConn) answerLocked(call *serverCall) {
	if call.canceled != OK {
		call.fail(call.canceled, "") // nobody is waiting for more
	}
	switch {
	case call.isStream():
		c.tally.finishStream(call.code)
	case call.replyFlags&wire.SendAgain != 0:
		c.tally.callsBegun--
	default:
		c.tally.finishCall(call.code)
	}
	if call.code == OK {
		c.tally.bytesSent += uint64(call.size)
	}
	if v := call.invocation; v != nil {
		v.call = nil
		if v.extra != nil && len(v.extra.after) > 0 {
			name, after := call.method.name, v.extra.after
			call.lend().ended = func() { c.runAfter(name, after) }
		}
	}
	c.releaseMemoryLocked(&call.reserved)
	c.chargeReplyLocked(call, call.size)
	call.state = callAnswered
	if c.err != nil {
		c.vacateLocked(call)
	} else if c.answers.Len() > 0 || !c.packAnswerLocked(call) {
		c.answers.Push(call)
	}
}

// runAfter starts the functions of AfterReply.
func (c *serverConn) runAfter(method string, after []func()) {
	for _, f := range after {
		go func() {
			defer func() {
				if value := recover(); value != nil {
					c.server.panicked(method, c.info.Remote, value)
				}
			}()
			f()
		}()
	}
}

// lend returns the call's usage, on which the call itself has a hold.
func (call *serverCall) lend() *usage {
	if call.use == nil {
		call.use = &usage{holds: 1, ended: func() {}}
	}
	return call.use
}

func (c *serverConn) fillLocked() {
	for c.answers.Len() > 0 && c.packAnswerLocked(*c.answers.At(0)) {
		c.answers.Pop()
	}
	if c.fetches.Len() > 0 {
		c.readLocked()
	}
	if c.rooms.Len() > 0 {
		c.fillRoomsLocked()
	}
}

func (c *serverConn) packAnswerLocked(call *serverCall) bool {
	if !c.hasRoomLocked() {
		return false
	}
	if call.canceled != OK {
		call.fail(call.canceled, "")
	}
	m := wire.Message{Kind: wire.KindReply, ID: call.id, Code: uint16(call.code), Flags: call.replyFlags}
	var out *outbound
	if len(call.slices) == 0 {
		out = c.packLocked(&m, call.head, call.reply)
	} else {
		out = c.packSlicesLocked(&m, call)
	}
	if out == nil {
		c.vacateLocked(call)
		return true
	}
	out.asData = out.asData || call.code != OK
	out.inPlace, out.use = true, call.use
	out.done = func() { c.vacateLocked(call) }
	call.state, call.out = callSending, out
	c.transfers++
	c.startLocked(out)
	return true
}

func (c *serverConn) packSlicesLocked(m *wire.Message, call *serverCall) *outbound {
	m.Fit(len(call.head), call.size, c.info.PacketSize)
	if !m.Whole() {
		return c.packLargeLocked(m, call.head, call.slices)
	}
	c.out = m.Append(c.out, call.head, nil)
	for _, part := range call.slices {
		c.out = append(c.out, part...)
	}
	return nil
}

// vacateLocked frees a call's slot and its memory.
func (c *serverConn) vacateLocked(call *serverCall) {
	if call.isStream() {
		c.streams--
	} else {
		c.calls--
	}
	if call.out != nil {
		c.transfers--
	}
	if v := call.invocation; v != nil && v.borrowed != nil {
		v.takeBack()
	}
	c.allowance += call.charged
	c.chargeReplyLocked(call, 0)
	call.use.release()
	call.state, call.charged = callFree, 0
	call.invocation, call.stream = nil, nil
	call.in, call.out = nil, nil
	call.reply, call.slices = nil, nil
	call.use = nil
}

func (c *serverConn) tickLocked() (underWay, waitsForPeer bool) {
	c.evictIfStalledLocked()
	c.admitMoreLocked()
	if c.waiting != nil {
		c.server.requestMemory.Overdraw(tickInterval / 2)
	}
	waitsForPeer = c.transfers > 0 || c.requests.Len() > 0
	return len(c.held)+len(c.arriving) > 0 || c.waiting != nil, waitsForPeer
}

func (c *serverConn) trimLocked() {
	if c.calls+c.streams == 0 {
		c.slots = nil
		c.answers.Trim()
		c.ready.Trim()
		c.asking.Trim()
		c.fetches.Trim()
		c.rooms.Trim()
		c.requests.Trim()
		c.held, c.unproven = nil, nil
	}
}

func (c *serverConn) failedLocked() {
	c.server.disconnect()
	c.origin.cancel()
	c.withdrawLocked()
	c.answers = pool.Queue[*serverCall]{}
	for _, call := range c.slots {
		switch {
		case call == nil || call.state == callFree:
		case call.state < callAnswered:
			c.cancelLocked(call, Canceled)
		default:
			if call.out != nil {
				c.dropLocked(call.out)
			}
			c.vacateLocked(call)
		}
	}
	go c.release()
}

// release frees a failed connection, its memory only once the device is done.
func (c *serverConn) release() {
	c.closeLink(link.ErrPeerClosed, errServerClosed)
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.requests.Len() > 0 {
		c.freeRequestLocked(c.requests.Pop())
	}
	c.released = true
	c.leaveIfDoneLocked()
}

// leaveIfDoneLocked leaves the server once the connection is freed and its
// handlers have returned. Close does not wait for those.
func (c *serverConn) leaveIfDoneLocked() {
	if !c.released {
		return
	}
	c.endpoint.counters.add(c.tally)
	if !c.left && (c.calls+c.streams == 0 || c.aborted) {
		c.left = true
		c.origin.conn.Store(nil)
		c.server.leave(c)
	}
}
