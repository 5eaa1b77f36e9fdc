package rpc

// The client's half of a connection.
//
// A call holds a slot from its request until the server's answer, even after
// its caller has given up, so the server never has more calls than it allowed.
//
// A lone caller is the driver itself, and polls for its reply with no other
// goroutine involved. The connection's own goroutine drives when there are
// several callers, when a reply takes longer than a spin, and when all is idle.

import (
	"context"
	"errors"
	"runtime"
	"slices"
	"time"
)

// dozeTime is how long the connection's goroutine trusts that callers will go
// on polling, when no call is in flight.
const dozeTime = 20 * time.Millisecond

type driver uint8

const (
	noDriver driver = iota
	callerDrives
	ownerDrives
)

type clientConn struct {
	conn
	lane *lane
	born instant

	slots     []clientSlot
	freeSlots []int
	unstamped []int // slots packed since the last flush
	inFlight  int
	allowance int // bytes of large requests that may still go without asking
	draining  bool
	answered  int // calls that ended in the driver's present turn

	driver      driver
	callerDrove bool          // since the goroutine last looked
	wakeOwner   chan struct{} // ends its doze
}

type clientSlot struct {
	id      uint32
	busy    bool
	call    *Call // nil once the caller has given up
	out     *outbound
	asking  bool // out waits for frameProceed
	in      *inbound
	charged int // against the allowance
}

// unsent tells whether the server lacks part of the request.
func (s *clientSlot) unsent() bool { return s.out != nil && s.out.left() }

// detach makes sure that the call's memory is not touched again.
func (s *clientSlot) detach() {
	s.call = nil
	s.dropRequest()
	if s.in != nil && !s.in.dropped {
		s.in.drop()
		s.in.loan.end()
	}
}

func (s *clientSlot) dropRequest() {
	if s.out != nil {
		s.out.drop()
		s.out.loan.end()
		s.out, s.asking = nil, false
	}
}

func newClientConn(l *lane, link link) *clientConn {
	c := &clientConn{lane: l, wakeOwner: make(chan struct{}, 1)}
	c.init(&l.mu, &l.client.endpoint, link, c)
	return c
}

func (c *clientConn) handshake(ctx context.Context, link activeLink) error {
	lanes := len(c.lane.all)
	if err := c.setUp(func(capacity, _ int) int { return capacity / lanes }); err != nil {
		return err
	}
	answer, err := link.connect(ctx, c.hello(c.lane.maxCalls, 0))
	if err != nil {
		return err
	}
	peer, err := parseHello(answer)
	if err != nil {
		return err
	}
	c.agree(peer, c.lane.maxCalls)
	c.allowance, c.born = peer.allowance, now()
	return nil
}

// run is the connection's goroutine.
func (c *clientConn) run() {
	doze := time.NewTimer(dozeTime)
	defer doze.Stop()
	c.mu.Lock()
	for c.err == nil || c.driver == callerDrives {
		idle := c.inFlight == 0 && c.lane.queue.first == nil && !c.flushDue && !c.draining
		if c.driver == noDriver && (!idle || !c.callerDrove) {
			c.drive()
			continue
		}
		c.callerDrove = false
		c.mu.Unlock()
		doze.Reset(dozeTime)
		select {
		case <-c.wakeOwner:
		case <-doze.C:
		}
		c.mu.Lock()
	}
	c.lane.conns = slices.DeleteFunc(c.lane.conns, func(other *clientConn) bool { return other == c })
	c.finish(errors.Is(c.err, errClientClosed) || errors.Is(c.err, errDrained))
}

var errDrained = errors.New("the server is shutting down")

// drive is the goroutine's time as the driver. It ends when the calls seem to
// come from one caller, one at a time.
func (c *clientConn) drive() {
	c.driver, c.flushDue = ownerDrives, true
	for c.err == nil {
		c.flush(true)
		if c.draining && c.inFlight == 0 {
			c.fail(errDrained)
			break
		}
		c.answered = 0
		if !c.spin() {
			c.park()
		}
		if c.answered == 1 && c.inFlight == 0 && !c.stream && !c.draining {
			c.driver, c.flushDue, c.callerDrove = noDriver, false, true
			c.flush(false)
			return
		}
		if c.answered > 0 && !c.stream {
			// The callers just woken run first, and their next calls go together.
			c.mu.Unlock()
			runtime.Gosched()
			c.mu.Lock()
		}
	}
	c.driver = noDriver
}

// driveFor makes the caller the driver until r is ready, or for a short while.
func (c *clientConn) driveFor(r *result) {
	if c.stream {
		c.sendAndWatch()
		return
	}
	const maxTurns = 16 // the caller must get back to watching its context
	c.driver, c.flushDue, c.callerDrove = callerDrives, true, true
	for turn := 0; turn < maxTurns && !r.ready() && c.err == nil; turn++ {
		if c.flush(true); !c.spin() {
			break
		}
	}
	c.driver, c.flushDue = noDriver, false
	if c.inFlight > 0 || c.err != nil || c.draining || c.lane.queue.first != nil {
		c.summonOwner()
	} else if c.releases > 0 || c.control.len() > 0 || c.owed >= c.receives-1 {
		c.flush(false)
	}
}

func (c *clientConn) summonOwner() {
	c.flushDue = true
	select {
	case c.wakeOwner <- struct{}{}:
	default:
	}
}

// sendAndWatch has what is packed posted, and sees to it that somebody polls.
// It may drop the lock.
func (c *clientConn) sendAndWatch() {
	c.send()
	if c.driver == noDriver && !c.flushDue {
		c.summonOwner()
	}
}

func (c *clientConn) fill() {
	if len(c.unstamped) > 0 {
		at := now()
		for _, index := range c.unstamped {
			if call := c.slots[index].call; call != nil {
				c.lane.client.stamp(call, at)
			}
		}
		c.unstamped = c.unstamped[:0]
	}
	queue := &c.lane.queue
	if queue.first == nil || c.lane.conn != c {
		return
	}
	for at := now(); queue.first != nil; {
		call := queue.first
		queue.remove(call)
		if !c.pack(call, at) {
			queue.pushFront(call)
			return
		}
	}
}

// pack sends or refuses a call, unless there is no room for it.
func (c *clientConn) pack(call *Call, at instant) bool {
	if len(call.Request) > c.maxMessage {
		c.lane.end(call, tooLarge("request", len(call.Request), c.maxMessage).unsent())
		return true
	}
	if len(c.freeSlots) == 0 {
		if len(c.slots) == c.maxCalls {
			return false
		}
		c.freeSlots = append(c.freeSlots, len(c.slots))
		c.slots = append(c.slots, clientSlot{id: uint32(len(c.slots))})
	}
	index := c.freeSlots[len(c.freeSlots)-1]
	s := &c.slots[index]
	timeout := time.Duration(c.endpoint.Timeout)
	if call.deadline != 0 {
		timeout = max(0, call.deadline.sub(at))
	}
	f := frame{id: s.id + 1<<16, short: uint16(len(call.Method)), wide: uint64(timeout+time.Microsecond-1) / 1000}
	if call.defaultTimeout {
		f.flags = flagDefaultTimeout
	}
	size := len(call.head) + len(call.Request)
	ask := size > c.maxBody() && size > c.allowance
	if ask {
		f.flags |= flagAsk
	}
	large, packed := c.packMessage(&f, call.head, call.Request)
	if !packed {
		return false
	}
	c.freeSlots = c.freeSlots[:len(c.freeSlots)-1]
	c.inFlight++
	if call.deadline == 0 {
		c.unstamped = append(c.unstamped, index)
	}
	s.id, s.busy, s.call = f.id, true, call
	call.conn, call.slot = c, index
	c.lane.tally.bytesSent += uint64(len(call.Request))
	if large {
		s.out = &outbound{id: f.id, head: call.head, body: call.Request, loan: c.borrow(call.Request)}
		if s.asking = ask; !ask {
			s.charged = size
			c.allowance -= size
			c.outbounds.push(s.out)
		}
	}
	return true
}

func (c *clientConn) borrow(data []byte) *loan {
	if c.stream {
		return nil
	}
	return c.lane.client.buffers.borrow(c.domain, data)
}

func (c *clientConn) slot(id uint32) *clientSlot {
	if i := slotOf(id); i < len(c.slots) && c.slots[i].busy && c.slots[i].id == id {
		return &c.slots[i]
	}
	return nil
}

func (c *clientConn) handle(f *frame, body []byte) error {
	if f.kind == frameGoAway {
		c.draining = true
		c.lane.retire(c)
		return nil
	}
	s := c.slot(f.id)
	switch {
	case s == nil:
		return violation("a frame of kind %d for a call that is not in flight", f.kind)
	case f.kind == frameProceed:
		if s.asking {
			s.asking = false
			c.outbounds.push(s.out)
		}
		return nil
	case f.kind == frameAbort && s.call == nil:
		c.vacate(s)
		return nil
	case f.kind != frameMessage && f.kind != frameBegin || s.in != nil:
		return violation("an unexpected frame of kind %d", f.kind)
	}
	limit := c.maxMessage
	if Code(f.short) != OK {
		limit = maxErrorMessage
	}
	if err := f.checkSizes(limit); err != nil {
		return err
	}
	s.dropRequest()
	if f.kind == frameBegin {
		return c.begin(s, f)
	}
	payload := body[f.word:]
	if s.call != nil && Code(f.short) == OK {
		payload = append(s.call.Reply, payload...)
	}
	return c.answer(s, f, body[:f.word], payload)
}

func (c *clientConn) begin(s *clientSlot, f *frame) error {
	in := newInbound(f)
	if in.missing == 0 {
		return violation("an empty message in chunks")
	}
	if s.in = in; s.call == nil {
		in.drop()
		return nil
	}
	in.head = make([]byte, f.word)
	if size := int(f.size); size <= cap(s.call.Reply) && Code(f.short) == OK {
		in.body = s.call.Reply[:size]
		in.loan = c.borrow(in.body)
	} else {
		in.body = make([]byte, size)
	}
	return nil
}

func (c *clientConn) incoming(id uint32) *inbound {
	if s := c.slot(id); s != nil {
		return s.in
	}
	return nil
}

func (c *clientConn) received(in *inbound) error {
	s := c.slot(in.begin.id)
	if s == nil || s.in != in {
		return nil // it was aborted
	}
	return c.answer(s, &in.begin, in.head, in.body)
}

// answer ends the call in s. Unless it failed, payload is the caller's to keep.
func (c *clientConn) answer(s *clientSlot, f *frame, head, payload []byte) error {
	md, err := parseMetadata(head)
	if err != nil {
		return err
	}
	call := s.call
	c.vacate(s)
	if call == nil {
		return nil
	}
	c.answered++
	switch code, notRun := Code(f.short), f.flags&flagNotRun != 0; {
	case code == OK:
		call.Reply, call.ReplyMetadata = payload, md
		c.lane.end(call, nil)
	case notRun && code == Unavailable && c.draining:
		c.requeue(call)
	default:
		call.ReplyMetadata = md
		c.lane.end(call, &Error{Code: code, Message: string(payload), notSent: notRun})
	}
	return nil
}

// requeue leaves a call that can't have run for the next connection.
func (c *clientConn) requeue(call *Call) {
	l := c.lane
	call.conn = nil
	l.client.stamp(call, now())
	l.queue.pushBack(call)
	if l.conn == nil {
		l.reconnect(true)
	} else {
		l.conn.prod()
	}
}

// prod has the connection flushed soon, without dropping the lock.
func (c *clientConn) prod() {
	if c.driver == noDriver {
		c.summonOwner()
		return
	}
	c.lane.running.Go(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.sendAndWatch()
	})
}

func (c *clientConn) vacate(s *clientSlot) {
	s.detach()
	c.allowance += s.charged
	s.busy, s.in, s.charged = false, nil, 0
	c.freeSlots = append(c.freeSlots, slotOf(s.id))
	c.inFlight--
}

// waitsForPeer is false: each call has a deadline, and a server may take its
// time over all but offers.
func (c *clientConn) waitsForPeer() bool { return false }

func (c *clientConn) failed() {
	c.lane.retire(c)
	lost := errClientClosed
	if !errors.Is(c.err, errClientClosed) {
		lost = newError(Unavailable, "the connection to %s was lost, and the call may have run: %w", c.info.Remote, c.err)
	}
	for i := range c.slots {
		s := &c.slots[i]
		call, unsent := s.call, s.unsent()
		s.detach()
		switch {
		case call == nil:
		case unsent:
			c.requeue(call)
		default:
			c.lane.end(call, lost)
		}
	}
	c.summonOwner()
}
