package connectx

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

// A responder is the receiving side of a connected QP.
type responder struct {
	expectedPSN uint32
	messages    uint32
	message     message
	established bool
	nakSent     bool // for expectedPSN, so later packets are dropped in silence
	// atomics has the latest results, since an atomic must not run twice.
	atomics []atomicResult
}

// A message is a Send or a Write whose last packet has yet to come.
type message struct {
	traits  frame.Traits // Send, Write, or none between messages
	srq     *srq
	receive *receive
	target  segment // what is left of a Write
	length  uint64  // of a Write
}

// A rejection is why a packet is not accepted.
type rejection struct {
	nak    uint8
	reason error
}

var notReady = &rejection{nak: frame.NotReady}

func invalid(format string, args ...any) *rejection {
	return &rejection{frame.NakInvalidRequest, fmt.Errorf(format, args...)}
}

func (q *qp) receiveRequest(p *frame.Packet) {
	if q.state == ifc.StateRTR && !q.established {
		q.established = true
		q.card.queueEvent(ifc.EventCommEst, q.number)
	}
	if !q.isInSequence(p) {
		return
	}
	if r := q.accept(p); r != nil {
		q.reject(p, r)
		return
	}
	q.nakSent = false
	q.expectedPSN = (p.PSN + 1) & mask24
	if p.Op == frame.ReadRequest {
		q.expectedPSN = (p.PSN + uint32(q.packets(uint64(p.Length)))) & mask24
	}
	if p.Op.Is(frame.Last) {
		q.messages++
		q.endMessage()
	}
	if q.isReliable() && p.AckRequest && p.Op.Is(frame.Send|frame.Write) {
		q.answer(frame.Packet{Op: frame.Ack, PSN: p.PSN, Syndrome: frame.Acknowledged})
	}
}

// isInSequence reports whether p is the next packet, and deals with it if not.
func (q *qp) isInSequence(p *frame.Packet) bool {
	ahead := (p.PSN - q.expectedPSN) & mask24
	if !q.isReliable() {
		// A loss ends the message, and the next one starts anew.
		if ahead != 0 || p.Op.Is(frame.First) {
			q.endMessage()
		}
		return q.message.traits != 0 || p.Op.Is(frame.First)
	}
	switch {
	case ahead == 0:
		return true
	case ahead > mask24/2:
		q.card.counters[ifc.CounterDuplicateRequest]++
		q.repeat(p)
	case !q.nakSent:
		q.card.counters[ifc.CounterOutOfSequence]++
		q.nakSent = true
		q.answer(frame.Packet{Op: frame.Ack, PSN: q.expectedPSN, Syndrome: frame.NakSequence})
	}
	return false
}

// endMessage keeps a receive that the message has not completed for the next one.
func (q *qp) endMessage() { q.message = message{receive: q.message.receive} }

// repeat answers a request that has run before.
func (q *qp) repeat(p *frame.Packet) {
	switch {
	case p.Op == frame.ReadRequest:
		if r := q.serveRead(p); r != nil {
			q.reject(p, r)
		}
	case p.Op.Is(frame.Atomic):
		q.repeatAtomic(p)
	case p.AckRequest:
		q.answer(frame.Packet{Op: frame.Ack, PSN: p.PSN, Syndrome: frame.Acknowledged})
	}
}

func (q *qp) answer(p frame.Packet) {
	p.Route, p.Service = q.route, q.service
	p.DestQP, p.MSN = q.get(ifc.QPCRemoteQPN), q.messages
	q.card.transmit(p.Frame())
}

func (q *qp) accept(p *frame.Packet) *rejection {
	size := uint64(len(p.Payload))
	switch first := p.Op.Is(frame.First); {
	case p.Op.Is(forbidden[q.service]):
		return invalid("this type of QP has no operation %d", p.Op)
	case first && q.message.traits != 0, !first && !p.Op.Is(q.message.traits):
		return invalid("operation %d doesn't follow the packet before", p.Op)
	case size > q.mtu(), size < q.mtu() && !p.Op.Is(frame.Last):
		return invalid("a packet has %d bytes, and the path's MTU is %d", size, q.mtu())
	case p.Op == frame.ReadRequest:
		q.card.counters[ifc.CounterRxReadRequests]++
		return q.serveRead(p)
	case p.Op.Is(frame.Atomic):
		q.card.counters[ifc.CounterRxAtomicRequests]++
		return q.serveAtomic(p)
	case p.Op.Is(frame.Write):
		return q.acceptWrite(p)
	}
	return q.acceptSend(p)
}

func (q *qp) reject(p *frame.Packet, r *rejection) {
	switch {
	case !q.isReliable():
		q.endMessage()
	case r == notReady:
		q.nakSent = true
		q.answer(frame.Packet{Op: frame.Ack, PSN: p.PSN, Syndrome: frame.NotReady | uint8(q.get(ifc.QPCMinRNRNak))})
	default:
		q.card.logf("QP %#x refuses a request: %v", q.number, r.reason)
		q.answer(frame.Packet{Op: frame.Ack, PSN: p.PSN, Syndrome: r.nak})
		if q.state == ifc.StateErr {
			return // A receive's completion has told of it.
		}
		var event uint64 = ifc.EventWQInvalReqError
		if r.nak == frame.NakAccess {
			event = ifc.EventWQAccessError
		}
		q.card.queueEvent(event, q.number)
		q.enterError()
	}
}

// destination returns the SRQ, if any, that a request is for, and who it acts as.
// With XRC each request names an SRQ, whose PD then counts.
func (q *qp) destination(p *frame.Packet) (*srq, access, *rejection) {
	a := q.access()
	if q.service != frame.XRC {
		return q.srq, a, nil
	}
	s := q.card.srqs.items[p.SRQ&mask24]
	if s == nil || s.cq == nil || s.xrcd != q.get(ifc.QPCXRCD) {
		return nil, a, invalid("the QP's XRC domain has no SRQ %#x", p.SRQ)
	}
	a.pd = s.pd
	return s, a, nil
}

// needReceive gives the message a receive, unless it has one.
func (q *qp) needReceive(shared *srq) bool {
	if q.message.receive == nil {
		q.message.receive = q.takeReceive(shared)
		q.message.srq = shared
	}
	return q.message.receive != nil
}

func (q *qp) acceptSend(p *frame.Packet) *rejection {
	shared, a, rejected := q.destination(p)
	if rejected != nil {
		return rejected
	}
	if !q.needReceive(shared) {
		return notReady
	}
	r := q.message.receive
	if p.Op.Is(frame.First) {
		q.message.traits = frame.Send
		r.length = 0
	}
	e := completion{kind: ifc.KindRespSend, solicited: p.Solicited}
	if q.fitsInCompletion(p, r) {
		e.holdsData = true
		r.length = uint64(copy(e.bytes[:], p.Payload))
	} else if f := r.append(p.Payload); f != nil {
		return q.failReceive(f)
	}
	switch {
	case !p.Op.Is(frame.Last):
		return nil
	case p.Op.Is(frame.Imm):
		e.kind = ifc.KindRespSendImm
	case p.Op.Is(frame.Invalidate):
		e.kind = ifc.KindRespSendInv
		if err := q.card.invalidate(p.Imm, a); err != nil {
			return &rejection{frame.NakAccess, err}
		}
	}
	e.set(ifc.CQE64Immediate, p.Imm)
	r.succeed(&e)
	q.message.receive = nil
	return nil
}

// fitsInCompletion reports whether the driver wants this message in the CQE.
func (q *qp) fitsInCompletion(p *frame.Packet, r *receive) bool {
	const room = 32
	size := uint64(len(p.Payload))
	return q.get(ifc.QPCCSRes) != 0 && p.Op.Is(frame.First) && size > 0 && size <= min(room, r.list.length())
}

func (q *qp) failReceive(f *fault) *rejection {
	q.message.receive.fail(f)
	q.message = message{}
	q.enterError()
	if f.syndrome == ifc.SyndromeLocalLengthErr {
		return &rejection{frame.NakInvalidRequest, f.reason}
	}
	return &rejection{frame.NakOperation, f.reason}
}

// authorizeRemote checks a request against the QP's rights and its key's.
func (q *qp) authorizeRemote(target segment, enabled ifc.Field, a access) *rejection {
	var err error
	if q.get(enabled) == 0 {
		err = errors.New("the QP doesn't allow the operation")
	} else if target.length > 0 {
		_, err = q.card.authorize(target, a)
	}
	if err != nil {
		return &rejection{frame.NakAccess, err}
	}
	return nil
}

func (q *qp) acceptWrite(p *frame.Packet) *rejection {
	shared, a, rejected := q.destination(p)
	if rejected != nil {
		return rejected
	}
	a.right = ifc.MKCRW
	m := &q.message
	if p.Op.Is(frame.First) {
		m.target = segment{key: p.RKey, addr: p.Addr, length: uint64(p.Length)}
		m.length = m.target.length
		if rejected := q.authorizeRemote(m.target, ifc.QPCRWE, a); rejected != nil {
			return rejected
		}
		q.card.counters[ifc.CounterRxWriteRequests]++
	}
	size := uint64(len(p.Payload))
	if size > m.target.length || size < m.target.length && p.Op.Is(frame.Last) {
		return invalid("a Write of %d bytes brings more or fewer", m.length)
	}
	if p.Op.Is(frame.Imm) && !q.needReceive(shared) {
		return notReady
	}
	if err := q.card.scatter(list{m.target}, a, 0, p.Payload); err != nil {
		return &rejection{frame.NakAccess, err}
	}
	m.traits = frame.Write
	m.target.addr += size
	m.target.length -= size
	if p.Op.Is(frame.Imm) {
		e := completion{kind: ifc.KindRespWrImm, solicited: p.Solicited}
		e.set(ifc.CQE64Immediate, p.Imm)
		m.receive.length = m.length
		m.receive.succeed(&e)
		m.receive = nil
	}
	return nil
}
