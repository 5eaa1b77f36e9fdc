package connectx

import (
	"errors"
	"time"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

// A qp is a queue pair.
type qp struct {
	endpoint // of its receives
	requester
	responder

	context []byte // as the driver set it
	kind    uint64
	service frame.Service
	state   uint64

	sq  *sendQueue // each of these may be nil
	rq  *recvQueue
	srq *srq
}

var services = map[uint64]frame.Service{
	ifc.ServiceRC: frame.RC, ifc.ServiceUC: frame.UC, ifc.ServiceUD: frame.UD, ifc.ServiceXRC: frame.XRC,
	ifc.ServiceQP1: frame.UD, ifc.ServiceRegUMR: frame.UD,
}

const gsiQP = 1

func (c *Card) createQP(in, out []byte) (err error) {
	context := ifc.CreateQPInQPC.Copy(in)
	q := &qp{endpoint: endpoint{card: c, userIndex: ifc.QPCUserIndex.Get32(context)}, context: context, kind: ifc.QPCST.Get(context)}
	service, known := services[q.kind]
	if !known {
		return refuse(ifc.StatusBadParamErr, "the card has no QP of type %d", q.kind)
	}
	q.service = service
	// The kernel's QP for UMR gets its PD later.
	if q.kind != ifc.ServiceRegUMR {
		if q.cq, err = c.cqs.find(ifc.QPCCQNRcv.Get32(context)); err == nil {
			err = c.pds.check(ifc.QPCPD.Get32(context))
		}
	}
	if err := errors.Join(err, q.makeQueues(ifc.CreateQPInPAS.From(in))); err != nil {
		return err
	}
	if q.number, err = c.queues.add(q, out); err != nil {
		return err
	}
	if q.sq != nil {
		q.sq.number = q.number
	}
	return nil
}

// makeQueues finds the rings in the QP's buffer, which has the receives first.
func (q *qp) makeQueues(addresses []byte) (err error) {
	c, context := q.card, q.context
	var size uint64
	switch kind := ifc.QPCRQType.Get(context); {
	case q.kind == ifc.ServiceRegUMR:
	case q.kind == ifc.ServiceXRC:
		err = c.xrcds.check(ifc.QPCXRCD.Get32(context))
	case kind == ifc.RQTypeSRQRQ:
		q.srq, err = c.srqs.find(ifc.QPCSRQNRMPNXRQN.Get32(context))
	case kind == ifc.RQTypeNonZeroRQ:
		q.rq = &recvQueue{logSize: ifc.QPCLogRQSize.Get(context), stride: segmentSize << ifc.QPCLogRQStride.Get(context)}
		size = q.rq.stride << q.rq.logSize
		err = q.rq.checkShape()
	}
	if err == nil && !ifc.QPCNoSQ.IsSet(context) {
		q.sq = &sendQueue{endpoint: q.endpoint, owner: q, offset: size, logSize: ifc.QPCLogSQSize.Get(context), uar: ifc.QPCUARPage.Get32(context)}
		size += blockSize << q.sq.logSize
		q.sq.cq, err = c.cqs.find(ifc.QPCCQNSnd.Get32(context))
		err = errors.Join(err, c.uars.check(q.sq.uar))
	}
	if err != nil || size == 0 {
		return err
	}
	buffer, bufferErr := c.newBuffer(addresses, ifc.QPCLogPageSize.Get(context), ifc.QPCPageOffset.Get(context), size)
	record, recordErr := c.newRecord(ifc.QPCDbrAddr.Get(context))
	if q.rq != nil {
		q.rq.buffer, q.rq.record = buffer, record
	}
	if q.sq != nil {
		q.sq.buffer, q.sq.record = buffer, record
	}
	return errors.Join(bufferErr, recordErr)
}

func (c *Card) qpFor(number uint32) *qp {
	if number == gsiQP {
		return c.gsi
	}
	q, _ := c.queues.items[number].(*qp)
	return q
}

func (q *qp) get(f ifc.Field) uint32 { return f.Get32(q.context) }

func (q *qp) access() access { return access{pd: q.get(ifc.QPCPD), qp: q.number, right: ifc.MKCLR} }

func (q *qp) isReliable() bool { return q.service == frame.RC || q.service == frame.XRC }

func (q *qp) sender() *sendQueue { return q.sq }

func (q *qp) uses(c *cq) bool { return q.cq == c || q.sq != nil && q.sq.cq == c }

func (q *qp) stop() {
	q.state = ifc.StateRst
	q.requester, q.responder = requester{}, responder{}
	if q.sq != nil {
		q.sq.rewind()
	}
	if q.rq != nil {
		q.rq.taken = 0
	}
	if q.card.gsi == q {
		q.card.gsi = nil
	}
}

func (q *qp) abort() {
	if q.state != ifc.StateRst && q.state != ifc.StateErr {
		q.card.queueEvent(ifc.EventWQCatasError, q.number)
		q.enterError()
	}
}

func (q *qp) enterError() {
	if q.state == ifc.StateErr {
		return
	}
	q.state = ifc.StateErr
	q.flushSends()
	if r := q.message.receive; r != nil {
		r.fail(flushed)
	}
	q.message = message{}
	if q.rq != nil {
		q.rq.flush(q.endpoint)
		q.card.rack.watched[q] = true
	}
	if q.srq != nil {
		q.card.queueEvent(ifc.EventSRQLastWQE, q.number)
	}
}

func (q *qp) tick(now time.Time) bool {
	if q.state == ifc.StateErr && q.rq != nil {
		q.rq.flush(q.endpoint)
		return true
	}
	if q.deadline.IsZero() {
		return false
	}
	if now.After(q.deadline) {
		q.expire()
	}
	return true
}

// receive takes a packet that names this QP.
func (q *qp) receive(p *frame.Packet) {
	listens := q.state == ifc.StateRTR || q.state == ifc.StateRTS || q.state == ifc.StateSQEr
	switch {
	case !listens || p.Service != q.service:
	case q.service == frame.UD:
		q.receiveDatagram(p)
	case p.Source != q.route.Destination || p.Destination != q.route.Source:
	case !p.Op.Is(frame.Response):
		q.receiveRequest(p)
	case q.isReliable() && q.state == ifc.StateRTS:
		q.receiveResponse(p)
	}
}

// takeReceive returns the next receive for a message, or nil.
func (q *qp) takeReceive(shared *srq) (r *receive) {
	switch {
	case shared != nil:
		r = shared.take(q.endpoint)
	case q.rq != nil:
		r = q.rq.take(q.endpoint, q.access())
	}
	if r == nil {
		q.card.counters[ifc.CounterOutOfBuffer]++
	}
	return r
}
