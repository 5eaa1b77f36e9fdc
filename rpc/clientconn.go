package rpc

// The client's half of a connection.
//
// A call or a stream holds a slot from its Request until the server's Reply or
// Abort, even after its caller has given up. So the server never has more than
// it allowed.

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// maxAskingMethods bounds what a server can make a client remember.
const maxAskingMethods = 1024

type clientConn struct {
	conn
	subchannel *subchannel

	slots     []clientSlot
	freeSlots []int
	untimed   []int // slots packed since the last flush, whose timeout has not begun
	inFlight  int   // slots in use
	streams   int   // of those
	allowance int   // bytes of large requests that may still go without asking
	alwaysAsk map[string]bool
	draining  bool
	answered  int // calls that ended since the last Serve

	exposure
}

type clientSlot struct {
	id       wire.ID
	busy     bool
	isStream bool
	call     *Call         // nil once the caller has given up, or its stream is open
	stream   *clientStream // nil once the caller has given up
	out      *outbound     // of the request
	in       *inbound
	charged  int // against the allowance
}

// unsent tells whether the server lacks part of the request.
func (s *clientSlot) unsent() bool { return s.out != nil && s.out.unsent() }

// isSmallCall tells whether the slot holds nothing but a caller who waits.
func (s *clientSlot) isSmallCall() bool {
	return s.call != nil && !s.isStream && s.out == nil && s.in == nil && s.charged == 0
}

func newClientConn(s *subchannel, l link.Link, own, peer wire.Hello) *clientConn {
	c := &clientConn{subchannel: s, allowance: peer.Allowance}
	c.conn = conn{mu: &s.mu, endpoint: &s.client.endpoint, tally: &s.tally, role: c}
	c.sendSums = peer.WantsSums
	c.agree(l, own, peer)
	s.client.running.Add(1)
	return c
}

// Serve implements [link.Sink].
func (c *clientConn) Serve() link.Activity {
	c.mu.Lock()
	c.resumeLocked()
	activity := c.takeActivityLocked(c.offerBytes + c.roomBytes)
	if c.answered == 1 && c.inFlight == 0 {
		activity = link.Lone
	}
	c.answered = 0
	c.mu.Unlock()
	return activity
}

// Resume implements [link.Sink].
func (c *clientConn) Resume() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.resumeLocked()
}

func (c *clientConn) resumeLocked() {
	c.flushLocked()
	if c.draining && c.inFlight == 0 {
		c.failLocked(errDrained)
	}
}

// Detach implements [link.Sink]. A client runs no handlers.
func (*clientConn) Detach() bool { return false }

// Completed implements [link.Sink]. A client makes no Reads or Writes.
func (*clientConn) Completed(int) {}

// sendAndWatchLocked has what is packed sent, and sees to it that somebody polls.
func (c *clientConn) sendAndWatchLocked() {
	switch {
	case c.flushDue:
	case c.inFlight > 1:
		c.sendSoonLocked()
	default:
		c.sendLocked()
	}
	c.port.Watch()
}

func (c *clientConn) fillLocked() {
	s := c.subchannel
	if len(c.untimed) > 0 {
		at := now()
		for _, index := range c.untimed {
			if call := c.slots[index].call; call != nil {
				s.client.startTimeout(call, at)
			}
		}
		c.untimed = c.untimed[:0]
	}
	if s.conn == c && (s.calls.first != nil || s.opening.first != nil) {
		c.packQueueLocked(&s.opening)
		c.packQueueLocked(&s.calls)
		c.port.Watch()
	}
	if c.needRoom.Len() > 0 {
		c.sendRoomsLocked()
	}
}

func (c *clientConn) packQueueLocked(queue *callList) {
	for at := now(); queue.first != nil; {
		call := queue.first
		queue.remove(call)
		if !c.packCallLocked(call, at) {
			queue.pushFront(call)
			return
		}
	}
}

// packCallLocked sends or refuses a call, unless there is no room for it.
func (c *clientConn) packCallLocked(call *Call, at instant) bool {
	if len(call.Request) > c.info.MaxMessageSize {
		c.subchannel.endLocked(call, tooLarge("request", len(call.Request), c.info.MaxMessageSize).unsent())
		return true
	}
	s := c.occupyLocked(call)
	if s == nil {
		return false
	}
	m := wire.Message{Kind: wire.KindRequest, ID: s.id, MethodSize: uint16(len(call.Method))}
	if call.defaultTimeout {
		m.Flags = wire.DefaultTimeout
	}
	switch {
	case call.deadline != 0:
		m.Timeout = max(0, call.deadline.sub(at))
	case call.defaultTimeout:
		m.Timeout = time.Duration(c.endpoint.Timeout)
		c.untimed = append(c.untimed, call.slot)
	default:
		m.Flags |= wire.NoTimeout
	}
	if s.isStream {
		m.Flags |= wire.OpensStream
	}
	size := len(call.head) + len(call.Request)
	if size > c.info.PacketSize-wire.HeaderSize && (size > c.allowance || c.alwaysAsk[call.Method]) {
		m.Flags |= wire.Asks
	}
	c.tally.bytesSent += uint64(len(call.Request))
	if out := c.packLocked(&m, call.head, call.Request); out != nil {
		c.sendLargeLocked(s, out, m.Flags&wire.Asks != 0, size)
	} else if s.isStream {
		c.openedLocked(s)
	}
	return true
}

func (c *clientConn) sendLargeLocked(s *clientSlot, out *outbound, asks bool, size int) {
	id := s.id
	s.out = out
	out.inPlace = true
	out.done = func() {
		if s := c.slotLocked(id); s.isStream {
			c.openedLocked(s)
		}
	}
	if !asks {
		s.charged = size
		c.allowance -= size
		c.startLocked(out)
	}
}

// occupyLocked gives a call a slot, if there is one and room in the output.
func (c *clientConn) occupyLocked(call *Call) *clientSlot {
	isStream := call.opens != nil
	if isStream && c.streams == c.info.MaxStreams || !isStream && c.inFlight-c.streams == c.info.MaxCalls || !c.hasRoomLocked() {
		return nil
	}
	if len(c.freeSlots) == 0 {
		c.freeSlots = append(c.freeSlots, len(c.slots))
		c.slots = append(c.slots, clientSlot{id: wire.ID(len(c.slots))})
	}
	last := len(c.freeSlots) - 1
	call.conn, call.slot = c, c.freeSlots[last]
	c.freeSlots = c.freeSlots[:last]
	s := &c.slots[call.slot]
	s.id, s.call = s.id.Next(), call
	s.busy, s.isStream = true, isStream
	if isStream {
		c.streams++
	}
	c.inFlight++
	if c.inFlight == 1 {
		c.port.Expect(true)
	}
	return s
}

func (c *clientConn) slotLocked(id wire.ID) *clientSlot {
	if i := id.Slot(); i < len(c.slots) && c.slots[i].busy && c.slots[i].id == id {
		return &c.slots[i]
	}
	return nil
}

// cancelLocked tells the server that the caller has given up.
func (c *clientConn) cancelLocked(s *clientSlot, code Code) {
	c.detachLocked(s)
	c.signalLocked(wire.Signal{Kind: wire.KindCancel, ID: s.id, Code: uint16(code)})
	c.sendSoonLocked()
}

// detachLocked makes sure that the caller's memory is not touched again.
func (c *clientConn) detachLocked(s *clientSlot) {
	s.call, s.stream = nil, nil
	c.dropRequestLocked(s)
	if s.in != nil {
		s.in.drop()
		abandonRooms(s.in)
	}
}

func (c *clientConn) dropRequestLocked(s *clientSlot) {
	if s.out != nil {
		c.dropLocked(s.out)
		c.abandonOffersLocked(s.out)
		s.out = nil
	}
}

func (c *clientConn) vacateLocked(s *clientSlot) {
	c.discardLocked(s)
	c.detachLocked(s)
	c.allowance += s.charged
	s.charged = 0
	if s.isStream {
		c.streams--
	}
	c.freeSlotLocked(s)
}

func (c *clientConn) freeSlotLocked(s *clientSlot) {
	s.busy, s.call = false, nil
	c.freeSlots = append(c.freeSlots, s.id.Slot())
	c.inFlight--
	if c.inFlight == 0 {
		c.port.Expect(false)
	}
}

// requeueLocked lets a call that can't have run wait for another turn.
func (c *clientConn) requeueLocked(call *Call) {
	s := c.subchannel
	s.enqueueLocked(call)
	if s.conn != nil {
		s.conn.sendSoonLocked()
	}
}

// tickLocked leaves out calls: each has a deadline, and a server may take its
// time over all but the client's memory.
func (c *clientConn) tickLocked() (underWay, waitsForPeer bool) {
	return c.outbounds.Len() > 0, c.offers.Len()+c.rooms > 0
}

func (c *clientConn) trimLocked() {
	if c.inFlight == 0 {
		c.slots, c.freeSlots = nil, nil
		c.untimed = nil
		c.offers.Trim()
		c.needRoom.Trim()
	}
}

func (c *clientConn) failedLocked() {
	// A server whose Read or Write fails can no longer say so.
	if c.offers.Len()+c.rooms > 0 && errors.Is(c.err, link.ErrPeerClosed) {
		c.err = fmt.Errorf("%w during a large message; if only those fail, the path may drop full-size packets, which rpctool doctor tests", c.err)
	}
	c.subchannel.retireLocked(c)
	lost := errClientClosed
	if !errors.Is(c.err, errClientClosed) {
		lost = newError(Unavailable, "the connection to %s was lost, and the call may have run: %w", c.info.Remote, c.err)
	}
	for i := range c.slots {
		s := &c.slots[i]
		call, stream := s.call, s.stream
		unsent := s.unsent()
		c.detachLocked(s)
		switch {
		case stream != nil:
			stream.endLocked(lost)
		case call == nil:
		case unsent:
			c.requeueLocked(call)
		default:
			c.subchannel.endLocked(call, lost)
		}
	}
	if c.inFlight > 0 {
		c.port.Expect(false)
	}
	go c.release()
}

// release frees a failed connection, its memory only once the device is done.
func (c *clientConn) release() {
	s := c.subchannel
	defer s.client.running.Done()
	c.closeLink(errClientClosed, errDrained)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.releaseOffersLocked(c.offers.Len())
	for i := range c.slots {
		c.discardLocked(&c.slots[i])
	}
	s.conns = slices.DeleteFunc(s.conns, func(other *clientConn) bool { return other == c })
}
