package rpc

// The server's half of a connection. Every request gets exactly one answer,
// which frees its slot; dispatch.go runs the handlers in between.

import (
	"errors"
	"sync"
	"time"
)

// maxAllowance is how many bytes of large requests a connection may have in
// the server without asking.
const maxAllowance = 4 << 20

type callState uint8

const (
	callFree      callState = iota
	callAsking              // waits for the server's memory
	callReceiving           //
	callReady               // waits for a handler
	callRunning             //
	callAnswered            // its answer waits for room
	callSending             // its answer is going in chunks
)

type serverCall struct {
	invocation
	id             uint32
	state          callState
	deadline       instant
	defaultTimeout bool
	notRun         bool
	canceled       Code

	storage  recycled // of the payload
	in       *inbound
	out      *outbound
	charged  int    // against the allowance
	claim    *claim // on the server's memory, waiting or met
	backlog  int    // its part of the connection's
	runAlone func() // bound once, so that starting a goroutine allocates nothing
}

type serverConn struct {
	conn
	lock   sync.Mutex
	server *Server
	peer   hello
	tally  tally

	started, draining, aborted, released, left bool

	slots     []*serverCall
	answers   queue[*serverCall]
	allowance int
	buffered  share // of the server's memory
	receiving int   // calls whose chunks are due
	backlog   int   // bytes of replies that are not yet on their way

	dispatcher
}

func newServerConn(s *Server, link link) *serverConn {
	c := &serverConn{server: s, allowance: min(maxAllowance, s.config.MaxBufferedBytes/128)}
	c.init(&c.lock, &s.endpoint, link, c)
	c.handlerClaim = claim{share: &c.handlerShare, amount: 1, granted: c.handlerGranted}
	return c
}

// start, and the three methods of a session, take the lock.
func (c *serverConn) start() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.agree(c.peer, c.server.config.MaxCallsPerConnection)
	c.established()
	c.started = true
	if c.aborted {
		c.fail(errServerClosed)
	} else if c.draining {
		c.control.push(frame{kind: frameGoAway})
	}
	go c.drive()
}

// drain leaves it to the client to disconnect: only it knows that no request
// is on its way.
func (c *serverConn) drain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.started && !c.draining {
		c.draining = true
		c.control.push(frame{kind: frameGoAway})
		c.send()
	}
	c.draining = true
}

func (c *serverConn) abort() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.aborted = true; c.started {
		c.fail(errServerClosed)
		c.leaveIfDone()
	}
}

func (c *serverConn) report() []ConnectionInfo {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.endpoint.counters.add(&c.tally)
	if !c.started || c.err != nil {
		return nil
	}
	return []ConnectionInfo{c.info}
}

func (c *serverConn) call(id uint32) *serverCall {
	if i := slotOf(id); i < len(c.slots) {
		if call := c.slots[i]; call != nil && call.state != callFree && call.id == id {
			return call
		}
	}
	return nil
}

func (c *serverConn) handle(f *frame, body []byte) error {
	if f.kind == frameCancel {
		if call := c.call(f.id); call != nil {
			c.cancel(call, Code(f.short))
		}
		return nil
	}
	if f.kind != frameMessage && f.kind != frameBegin {
		return violation("an unexpected frame of kind %d", f.kind)
	}
	call, err := c.occupy(f)
	switch {
	case err != nil:
		return err
	case c.draining:
		c.refuse(call, Unavailable, errDrained.Error())
		return nil
	case f.kind == frameBegin:
		return c.begin(call, f)
	}
	call.Payload = call.storage.resize(int(f.size))
	copy(call.Payload, body[f.word:])
	return c.arrived(call, body[:f.word], f)
}

func (c *serverConn) occupy(f *frame) (*serverCall, error) {
	if err := f.checkSizes(c.maxMessage); err != nil {
		return nil, err
	}
	i := slotOf(f.id)
	if i >= c.maxCalls {
		return nil, violation("slot %d of %d", i, c.maxCalls)
	}
	for i >= len(c.slots) {
		c.slots = append(c.slots, nil)
	}
	call := c.slots[i]
	if call == nil {
		call = c.newCall()
		c.slots[i] = call
	} else if call.state != callFree {
		return nil, violation("slot %d is in use", i)
	}
	call.id, call.state, call.canceled, call.notRun = f.id, callReceiving, OK, false
	call.Peer = c.info.Remote
	call.deadline = c.now().add(time.Duration(min(f.wide, uint64(maxTimeout/1000))) * 1000)
	call.defaultTimeout = f.flags&flagDefaultTimeout != 0
	c.tally.begun++
	return call, nil
}

func (c *serverConn) newCall() *serverCall {
	call := new(serverCall)
	call.runAlone = func() { c.runAlone(call) }
	return call
}

func (c *serverConn) begin(call *serverCall, f *frame) error {
	in := newInbound(f)
	if f.word == 0 {
		return violation("a request without a method")
	}
	if f.flags&flagAsk == 0 {
		if in.missing > c.allowance {
			return violation("a request of %d bytes did not ask, with %d allowed", in.missing, c.allowance)
		}
		call.charged = in.missing
		c.allowance -= in.missing
		c.receive(call, in)
		return nil
	}
	claim := &claim{share: &c.buffered, amount: in.missing}
	proceed := func() {
		c.receive(call, in)
		c.control.push(frame{kind: frameProceed, id: call.id})
	}
	claim.granted = func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if call.claim == claim && call.state == callAsking {
			proceed()
			c.send()
		}
	}
	if call.claim, call.state = claim, callAsking; c.server.memory.acquire(claim) {
		proceed()
	}
	return nil
}

func (c *serverConn) receive(call *serverCall, in *inbound) {
	in.head = make([]byte, in.begin.word)
	in.body = call.storage.resize(int(in.begin.size))
	call.in, call.state = in, callReceiving
	c.receiving++
	c.expectProgress()
}

func (c *serverConn) stopReceiving(call *serverCall) {
	if call.in != nil {
		call.in.drop()
		call.in = nil
		c.receiving--
	}
}

func (c *serverConn) incoming(id uint32) *inbound {
	if call := c.call(id); call != nil {
		return call.in
	}
	return nil
}

func (c *serverConn) received(in *inbound) error {
	if in.dropped {
		return nil
	}
	call, head := c.call(in.begin.id), in.head
	call.Payload = in.body
	c.stopReceiving(call)
	return c.arrived(call, head, &in.begin)
}

// arrived queues a whole request for a handler.
func (c *serverConn) arrived(call *serverCall, head []byte, f *frame) error {
	if err := c.server.resolve(&call.invocation, head, int(f.short)); err != nil {
		return err
	}
	c.tally.bytesReceived += uint64(f.size)
	call.state = callReady
	c.ready.push(call)
	return nil
}

func (c *serverConn) cancel(call *serverCall, code Code) {
	if code != DeadlineExceeded {
		code = Canceled
	}
	call.canceled = code
	switch call.state {
	case callAsking, callReceiving:
		c.refuse(call, code, "")
	case callReady:
		c.ready.deleteFunc(func(other *serverCall) bool { return other == call })
		c.refuse(call, code, "")
	case callRunning:
		call.ctx.cancel(code)
	case callSending:
		call.out.drop()
		c.control.push(frame{kind: frameAbort, id: call.id})
		c.vacate(call)
	case callFree, callAnswered:
	}
}

// refuse answers a call without running it.
func (c *serverConn) refuse(call *serverCall, code Code, text string) {
	c.stopReceiving(call)
	call.fail(code, text)
	call.notRun = true
	c.answer(call)
}

// answer sends or queues the answer that call holds.
func (c *serverConn) answer(call *serverCall) {
	if call.canceled != OK {
		call.fail(call.canceled, "") // nobody is waiting for more
	}
	c.tally.finish(call.code)
	if call.code == OK {
		c.tally.bytesSent += uint64(len(call.reply))
	}
	call.state, call.backlog = callAnswered, len(call.reply)
	c.backlog += call.backlog
	if c.err != nil {
		c.vacate(call)
	} else if c.answers.len() > 0 || !c.pack(call) {
		c.answers.push(call)
		c.expectProgress()
	}
}

func (c *serverConn) fill() {
	for c.answers.len() > 0 && c.pack(*c.answers.at(0)) {
		c.answers.pop()
		c.progressed()
	}
}

func (c *serverConn) pack(call *serverCall) bool {
	if call.canceled != OK {
		call.fail(call.canceled, "")
	}
	f := frame{id: call.id, short: uint16(call.code)}
	if call.notRun {
		f.flags = flagNotRun
	}
	large, packed := c.packMessage(&f, call.replyHead, call.reply)
	switch {
	case !packed:
	case large:
		call.state = callSending
		call.out = &outbound{id: call.id, head: call.replyHead, body: call.reply, done: func() { c.vacate(call) }}
		c.outbounds.push(call.out)
		c.expectProgress()
	default:
		c.vacate(call)
	}
	return packed
}

// vacate frees a call's slot and its memory.
func (c *serverConn) vacate(call *serverCall) {
	if claim := call.claim; claim != nil && !c.server.memory.withdraw(claim) {
		c.server.memory.release(&c.buffered, claim.amount)
	}
	wasClogged := c.clogged()
	c.allowance += call.charged
	c.backlog -= call.backlog
	call.state, call.claim, call.out, call.charged, call.backlog = callFree, nil, nil, 0, 0
	call.storage.recycle()
	call.recycle()
	if wasClogged && !c.clogged() {
		c.dispatchLater()
	}
}

// clogged tells whether the client is so far behind with its replies that no
// more should be made.
func (c *serverConn) clogged() bool { return c.backlog > 2*c.maxMessage }

func (c *serverConn) waitsForPeer() bool {
	return c.receiving > 0 || c.answers.len() > 0 || c.outbounds.len() > 0
}

func (c *serverConn) failed() {
	c.ready, c.answers = queue[*serverCall]{}, queue[*serverCall]{}
	for _, call := range c.slots {
		switch {
		case call == nil || call.state == callFree:
		case call.state == callRunning:
			call.ctx.cancel(Canceled)
		case call.state < callRunning:
			c.refuse(call, Unavailable, "")
		default:
			c.vacate(call)
		}
	}
	if c.claiming && c.server.handlers.withdraw(&c.handlerClaim) {
		c.claiming = false
	}
}

// close frees a failed connection, and drops the lock for good.
func (c *serverConn) close() {
	if c.watchdog != nil {
		c.watchdog.Stop()
	}
	c.finish(errors.Is(c.err, errPeerClosed) || errors.Is(c.err, errServerClosed))
	c.mu.Lock()
	defer c.mu.Unlock()
	c.released = true
	c.leaveIfDone()
}

// leaveIfDone ends the session once the connection is freed and its handlers
// have returned. Close does not wait for those.
func (c *serverConn) leaveIfDone() {
	if !c.released {
		return
	}
	c.endpoint.counters.add(&c.tally)
	if !c.left && (c.running == 0 || c.aborted) {
		c.left = true
		c.server.leave(c)
	}
}
