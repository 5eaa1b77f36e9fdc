package capture

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/ringbuf/capture/internal/place"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A queueStream takes packets from a queue pair: RC, UD or raw.
//
// A sender that made a handshake gets credits: the number of packets that it
// may have sent in all. A lost datagram uses up a credit and no receive, so a
// sender that has run out reports its count, and the difference is made good.
type queueStream struct {
	*assembler
	link   *link
	copies bool // receives go to scratch memory, since packets are only pieces
	paced  bool // the sender waits for us

	requests []work.Recv
	scatter  []work.Local
	slot     int    // of the prefix for the next receive
	header   []byte // joins the two parts of a packet's header

	posted, filled, vanished, granted uint32 // these wrap
}

func newQueueStream(r *Receiver, l *link) (stream, error) {
	depth := r.layout.depth
	q := &queueStream{
		link: l, copies: r.format.PlaceSize > 0, paced: l.control != nil,
		requests: make([]work.Recv, 0, depth), scatter: make([]work.Local, 0, 3*depth),
	}
	placerDepth := depth
	if q.copies {
		placerDepth = 1
	}
	q.assembler = newAssembler(r, placerDepth, l.memory.scratch.Bytes()[:r.layout.scratchSlots*r.layout.stored])
	q.addresses = q.addresses[:1] // all share the queue
	q.connected = q.paced
	q.indexed = l.indexed && !q.numbered
	if l.control != nil && l.control != l.data {
		if err := l.expectControl(controlDepth); err != nil {
			return nil, err
		}
	}
	return q, q.refill()
}

func (q *queueStream) state() (ended, hasRoom bool) { return q.ended, q.posted != q.filled }

func (q *queueStream) step(ctx context.Context, wait bool) (bool, error) {
	if err := q.refill(); err != nil {
		return false, err
	}
	if _, hasRoom := q.state(); wait && !hasRoom && !q.link.halted {
		if err := q.sink.await(q.ticker.next(ctx)); err != nil {
			return false, err
		}
		wait = false
	}
	completions, err := q.link.poll(q.ticker.next(ctx), wait)
	var arrived time.Duration
	if !q.paced {
		arrived = steadyNow()
	}
	before := q.filled
	for i := 0; i < len(completions) && err == nil; i++ {
		err = q.take(&completions[i], arrived)
	}
	if err != nil {
		return false, err
	}
	busy := q.filled != before
	return busy, q.advance(ctx, busy)
}

func (q *queueStream) prefixAt(slot int) int {
	return q.layout.scratchSlots*q.layout.stored + slot*q.layout.prefix
}

func (q *queueStream) scratchTarget(slot int) place.Target {
	offset := slot * q.layout.stored
	return place.Target{Data: q.link.memory.scratch.Bytes()[offset:][:q.layout.stored], Slot: place.InScratch, Offset: offset}
}

func (q *queueStream) nextTarget() (place.Target, bool, error) {
	if !q.copies {
		return q.placer.Post()
	}
	pending := int(q.posted-q.filled) + len(q.requests)
	return q.scratchTarget(q.slot), pending < q.layout.depth && !q.placer.Backlogged(), nil
}

func (q *queueStream) refill() error {
	for !q.link.halted {
		target, ok, err := q.nextTarget()
		if !ok {
			return errors.Join(err, q.flush())
		}
		q.post(target)
	}
	return nil
}

func (q *queueStream) post(t place.Target) {
	scratch, start := q.link.memory.scratch, len(q.scatter)
	if q.layout.prefix > 0 {
		q.scatter = append(q.scatter, scratch.Local(q.prefixAt(q.slot), q.layout.prefix))
	}
	if t.Slot == place.InScratch {
		q.scatter = append(q.scatter, scratch.Local(t.Offset, len(t.Data)))
	} else {
		q.scatter = append(q.scatter, q.link.memory.region.Local(t.Slot, t.Offset, len(t.Data)))
	}
	q.scatter = append(q.scatter, scratch.Local(q.prefixAt(q.layout.depth), excessSize))
	q.requests = append(q.requests, work.Recv{ID: uint64(q.slot), Local: q.scatter[start:]})
	q.slot = (q.slot + 1) % q.layout.depth
}

// flush hands the receives to the device, and the sender its credits.
func (q *queueStream) flush() error {
	if len(q.requests) > 0 {
		n, err := q.link.data.PostRecv(q.requests)
		q.requests, q.scatter = q.requests[:0], q.scatter[:0]
		q.posted += uint32(n)
		if err != nil {
			return err
		}
	}
	limit, quarter := q.posted+q.vanished, int32(q.layout.depth/4)
	fresh, left := int32(limit-q.granted), int32(q.granted-q.filled-q.vanished)
	if q.link.conn == nil || !q.link.canSendControl() || fresh <= 0 || fresh < quarter && left > quarter {
		return nil
	}
	q.granted = limit
	return q.link.sendControl(work.Send{Op: work.OpSendImm, Imm: limit})
}

func (q *queueStream) take(c *work.Completion, arrived time.Duration) error {
	if c.ID == controlID {
		q.vanished = c.Imm - q.filled
		return q.link.expectControl(1)
	}
	q.filled++
	var stored []byte
	if q.copies {
		stored = q.scratchTarget(int(c.ID)).Data
	} else {
		stored = q.placer.Oldest().Data
	}
	length := max(int(c.Length)-q.layout.framing, 0)
	if c.Op != work.OpRecv { // a Write with immediate put nothing here
		length = 0
	}
	var p receivedPacket
	p.Arrived = arrived
	q.read(&p, length, q.headerOf(int(c.ID), stored, length), stored)
	if q.indexed && p.err == nil {
		q.next += uint64(int32(c.Imm - uint32(q.next)))
	}
	ok, err := q.admit(&p)
	switch {
	case ok && q.copies:
		err = q.placer.Put(&p.Packet)
		q.noteSending(0)
	case ok:
		err = q.placer.Arrive(&p.Packet)
		q.noteSending(0)
	case !q.copies:
		q.placer.Discard()
	}
	return err
}

// headerOf returns the leading bytes of a packet in one piece.
func (q *queueStream) headerOf(slot int, stored []byte, length int) []byte {
	length = min(length, q.cfg.PacketSize)
	stripped := q.layout.prefix - q.layout.framing
	if stripped <= 0 {
		return stored[-stripped:][:length]
	}
	if size := q.format.HeaderSize; size > 0 {
		length = min(length, max(size, endMarkSize))
	}
	prefix := q.link.memory.scratch.Bytes()[q.prefixAt(slot)+q.layout.framing:][:stripped]
	if length <= stripped {
		return prefix[:length]
	}
	q.header = append(append(q.header[:0], prefix...), stored[:length-stripped]...)
	return q.header
}

func (q *queueStream) finish(ctx context.Context) error {
	started := q.placer.Started()
	switch {
	case q.failure != nil:
	case q.connected && !started && q.placer.OutOfStep():
		q.failure = q.explainBreak(place.ErrRestarted)
	case started && q.cfg.Mode == ModeUD && !q.numbered && !q.indexed && !q.verified && !q.cfg.ArrivalOrder:
		q.failure = fmt.Errorf("%w: the datagrams had no sequence numbers, and no end mark counted them, so a loss would not show", ErrTimeUnknown)
	}
	return q.assembler.finish(ctx)
}
