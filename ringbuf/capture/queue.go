package capture

import (
	"context"

	"github.com/goverbs/goverbs/ringbuf/capture/internal/place"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A queueSource takes packets from a queue pair: RC, UD or raw.
//
// A sender that made a handshake gets credits: the number of packets that it
// may have sent in all. A lost datagram uses up a credit and no receive, so a
// sender that has run out reports its count, and the difference is made good.
type queueSource struct {
	layout layout
	link   *link
	memory *memory

	requests []work.Recv
	scatter  []work.Local
	arrivals []arrival
	next     int // the prefix for the next receive

	posted, filled, lost, granted uint32 // these wrap
}

func newQueueSource(r *Receiver, l *link) (packetSource, error) {
	depth := r.layout.depth
	q := &queueSource{
		layout: r.layout, link: l, memory: r.fabric.memory,
		requests: make([]work.Recv, 0, depth), scatter: make([]work.Local, 0, 3*depth), arrivals: make([]arrival, 0, batchSize),
	}
	if l.control != nil && l.control != l.data {
		return q, l.expectControl(controlDepth)
	}
	return q, nil
}

func (q *queueSource) forgets() bool { return false }

func (q *queueSource) scratch() []byte { return q.memory.scratch.Bytes()[:q.prefixAt(0)] }

func (q *queueSource) prefixAt(i int) int {
	return q.layout.scratchSlots*q.layout.stored + i*q.layout.prefix
}

func (q *queueSource) post(t place.Target) {
	scratch, start := q.memory.scratch, len(q.scatter)
	if q.layout.prefix > 0 {
		q.scatter = append(q.scatter, scratch.Local(q.prefixAt(q.next), q.layout.prefix))
	}
	if t.Slot == place.InScratch {
		q.scatter = append(q.scatter, scratch.Local(t.Offset, len(t.Data)))
	} else {
		q.scatter = append(q.scatter, q.memory.region.Local(t.Slot, t.Offset, len(t.Data)))
	}
	q.scatter = append(q.scatter, scratch.Local(q.prefixAt(q.layout.depth), excessSize))
	q.requests = append(q.requests, work.Recv{ID: uint64(q.next), Local: q.scatter[start:]})
	q.next = (q.next + 1) % q.layout.depth
}

func (q *queueSource) flush() error {
	if len(q.requests) > 0 {
		n, err := q.link.data.PostRecv(q.requests)
		q.requests = q.requests[:0]
		q.scatter = q.scatter[:0]
		q.posted = q.posted + uint32(n)
		if err != nil {
			return err
		}
	}
	limit, quarter := q.posted+q.lost, int32(q.layout.depth/4)
	fresh, left := int32(limit-q.granted), int32(q.granted-q.filled-q.lost)
	if q.link.conn == nil || !q.link.canSendControl() || fresh <= 0 || fresh < quarter && left > quarter {
		return nil
	}
	q.granted = limit
	return q.link.sendControl(work.Send{Op: work.OpSendImm, Imm: limit})
}

func (q *queueSource) receive(ctx context.Context, wait bool) ([]arrival, error) {
	completions, err := q.link.poll(ctx, wait)
	q.arrivals = q.arrivals[:0]
	scratch := q.memory.scratch.Bytes()
	for i := 0; i < len(completions) && err == nil; i++ {
		c := &completions[i]
		if c.ID == controlID {
			q.lost, err = c.Imm-q.filled, q.link.expectControl(1)
			continue
		}
		q.filled++
		length := int(c.Length)
		if c.Op != work.OpRecv { // a Write with immediate put nothing here
			length = 0
		}
		q.arrivals = append(q.arrivals, arrival{length, scratch[q.prefixAt(int(c.ID)):][:q.layout.prefix]})
	}
	return q.arrivals, err
}
