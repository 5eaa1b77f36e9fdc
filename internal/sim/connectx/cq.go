package connectx

import (
	"errors"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// A cq is a completion queue.
type cq struct {
	cqRing
	card            *Card
	number, uar, eq uint32
	record          record
	ignoresOverrun  bool

	produced             uint32
	solicited            uint32 // what produced was after the last solicited entry
	armed, solicitedOnly bool
	overrun              bool
}

// A cqRing is what resizing replaces.
type cqRing struct {
	buffer
	logSize, stride uint64
}

func (c *Card) newCQRing(context, addresses []byte) (r cqRing, err error) {
	r.logSize = ifc.CQCLogCQSize.Get(context)
	r.stride = entrySize << min(ifc.CQCCQESz.Get(context), 1)
	if err := checkSize(r.logSize, logMaxCQSize); err != nil {
		return r, err
	}
	r.buffer, err = c.newBuffer(addresses, ifc.CQCLogPageSize.Get(context), ifc.CQCPageOffset.Get(context), r.stride<<r.logSize)
	return r, err
}

func (c *Card) createCQ(in, out []byte) error {
	context := ifc.CreateCQInCQContext.From(in)
	q := &cq{
		card:           c,
		uar:            ifc.CQCUARPage.Get32(context),
		eq:             ifc.CQCCEQNOrAPUElement.Get32(context),
		ignoresOverrun: ifc.CQCOI.IsSet(context),
	}
	var ringErr, err error
	q.cqRing, ringErr = c.newCQRing(context, ifc.CreateCQInPAS.From(in))
	q.record, err = c.newRecord(ifc.CQCDbrAddr.Get(context))
	if err := errors.Join(ringErr, err, c.eqs.check(q.eq)); err != nil {
		return err
	}
	q.number, err = c.cqs.add(q, out)
	return err
}

// modifyCQ resizes a CQ. It accepts a moderation too, and never delays an event.
func (c *Card) modifyCQ(in, _ []byte) error {
	const resize = 1
	q, err := c.cqs.find(numberIn.Get32(in))
	if err != nil || modifierIn.Get(in) != resize {
		return err
	}
	ring, err := c.newCQRing(ifc.ModifyCQInCQContext.From(in), ifc.ModifyCQInPAS.From(in))
	if err != nil {
		return err
	}
	if waiting := q.waiting(); waiting >= 1<<min(ring.logSize, q.logSize) {
		return refuse(ifc.StatusBadSizeOutsCQEsErr, "CQ %#x holds %d completions", q.number, waiting)
	}
	// The driver moves the entries before this one to the new ring.
	q.write(&completion{kind: ifc.KindResizeCQ})
	q.cqRing = ring
	return nil
}

func (c *Card) destroyCQ(in, _ []byte) error {
	doomed := c.cqs.items[numberIn.Get32(in)]
	for number, q := range c.queues.items {
		if doomed != nil && q.uses(doomed) {
			return refuse(ifc.StatusBadResStateErr, "queue %#x still uses CQ %#x", number, doomed.number)
		}
	}
	return c.cqs.remove(in)
}

// A completion is a CQE in the making.
type completion struct {
	bytes     [entrySize]byte
	kind      uint64
	solicited bool
	holdsData bool
}

func (e *completion) set(f ifc.Field, value uint32) { f.Set32(e.bytes[:], value) }

func (e *completion) failed() bool { return e.kind == ifc.KindReqErr || e.kind == ifc.KindRespErr }

func (q *cq) waiting() uint32 { return (q.produced - q.record.load(entriesPolled)) & mask24 }

func (q *cq) post(e *completion) {
	if q.overrun {
		return
	}
	if q.waiting() >= 1<<q.logSize && !q.ignoresOverrun {
		q.reportOverrun()
		return
	}
	if !e.failed() {
		now := q.card.clock()
		e.set(ifc.CQE64TimestampH, uint32(now>>32))
		e.set(ifc.CQE64TimestampL, uint32(now))
	}
	q.write(e)
	urgent := e.solicited || e.failed()
	if urgent {
		q.solicited = q.produced
	}
	if urgent || !q.solicitedOnly {
		q.notify()
	}
}

func (q *cq) write(e *completion) {
	const dataInEntry = 1 << 2
	last := uint32(e.kind)<<4 | q.produced>>q.logSize&1
	if e.holdsData {
		last |= dataInEntry
	}
	e.set(ifc.CQE64OpOwn, last)
	slot := uint64(q.produced) % (1 << q.logSize)
	q.publish((slot+1)*q.stride-entrySize, &e.bytes)
	q.produced++
}

// reportOverrun ends the CQ, and every queue that completes to it.
func (q *cq) reportOverrun() {
	const overrun = 1
	c := q.card
	q.overrun = true
	c.logf("CQ %#x has overrun its %d entries", q.number, 1<<q.logSize)
	c.event(ifc.EventCQError, 0, func(data []byte) {
		ifc.EQECQErrCQN.Set32(data, q.number)
		ifc.EQECQErrSyndrome.Set(data, overrun)
	})
	c.rack.later(func() {
		for _, user := range c.queues.items {
			if user.uses(q) {
				user.abort()
			}
		}
	})
}

// arm asks for one event. It comes at once if an entry that the driver has not
// polled would have caused it.
func (q *cq) arm(polled uint32, solicitedOnly bool) {
	q.solicitedOnly = solicitedOnly && (q.solicitedOnly || !q.armed)
	q.armed = true
	unpolled := (q.produced - polled) & mask24
	if unpolled > 0 && (!q.solicitedOnly || q.produced-q.solicited < unpolled) {
		q.notify()
	}
}

func (q *cq) notify() {
	if e := q.card.eqs.items[q.eq]; q.armed && e != nil {
		q.armed = false
		e.post(ifc.EventComp, 0, func(data []byte) { ifc.EQECompCQN.Set32(data, q.number) })
	}
}
