package connectx

import (
	"time"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

// An ethernetRQ receives frames for the network interface, or for a raw packet QP.
type ethernetRQ struct {
	endpoint
	recvQueue
	pd        uint32
	state     uint64
	keepsVLAN bool
	flushes   bool // in the error state
}

func (c *Card) createRQ(in, out []byte) (err error) {
	context := ifc.CreateRQInCtx.From(in)
	wq := ifc.RQCWQ.From(context)
	r := &ethernetRQ{
		endpoint:  endpoint{card: c, userIndex: ifc.RQCUserIndex.Get32(context)},
		pd:        ifc.WQPD.Get32(wq),
		keepsVLAN: ifc.RQCVSD.IsSet(context),
		flushes:   ifc.RQCFlushInErrorEn.IsSet(context),
	}
	if r.cq, err = c.cqs.find(ifc.RQCCQN.Get32(context)); err != nil {
		return err
	}
	if r.recvQueue, err = c.newRecvQueue(wq); err == nil {
		r.number, err = c.queues.add(r, out)
	}
	return err
}

func (c *Card) modifyRQ(in, _ []byte) error {
	const changesVSD = 1 << 1
	r, err := findQueue[*ethernetRQ](c, numberIn.Get32(in))
	if err != nil {
		return err
	}
	context := ifc.ModifyRQInCtx.From(in)
	to := ifc.RQCState.Get(context)
	if err := checkChange(r.state, to); err != nil {
		return err
	}
	if ifc.ModifyRQInModifyBitmask.Get(in)&changesVSD != 0 {
		r.keepsVLAN = ifc.RQCVSD.IsSet(context)
	}
	switch to {
	case queueReset:
		r.stop()
	case queueError:
		r.abort()
	}
	r.state = to
	return nil
}

func (c *Card) queryRQ(in, out []byte) error {
	r, err := findQueue[*ethernetRQ](c, numberIn.Get32(in))
	if err == nil {
		ifc.QueryRQOutRQContext.Then(ifc.RQCState).Set(out, r.state)
	}
	return err
}

func (r *ethernetRQ) uses(c *cq) bool { return r.cq == c }

func (r *ethernetRQ) stop() {
	r.state = queueReset
	r.taken = 0
}

func (r *ethernetRQ) abort() {
	r.state = queueError
	if r.flushes {
		r.flush(r.endpoint)
		r.card.rack.watched[r] = true
	}
}

func (r *ethernetRQ) tick(time.Time) bool {
	if r.state == queueError {
		r.flush(r.endpoint)
	}
	return r.state == queueError
}

func (r *ethernetRQ) receive(data []byte, h *frame.Headers) {
	if r.state != queueReady {
		return
	}
	next := r.take(r.endpoint, access{pd: r.pd, qp: r.number})
	if next == nil {
		r.card.counters[ifc.CounterOutOfBuffer]++
		return
	}
	e := completion{kind: ifc.KindRespSend}
	e.describe(h)
	if h.Tag.Present && !r.keepsVLAN {
		data = frame.StripTag(data)
		e.setTag(h.Tag)
	}
	if f := next.append(data); f != nil {
		next.fail(f)
		r.abort()
		return
	}
	next.succeed(&e)
}

// describe tells the driver what kind of frame it is, and whether its checksums are right.
func (e *completion) describe(h *frame.Headers) {
	const (
		linkOK, networkOK, transportOK = 1, 2, 4
		isIPv6, isIPv4                 = 1 << 2, 2 << 2
		isTCP, isUDP                   = 1 << 4, 2 << 4
	)
	var checks uint32 = linkOK
	if h.NetworkOK() {
		checks |= networkOK
	}
	if h.TransportOK() {
		checks |= transportOK
	}
	e.set(ifc.CQE64HdsIPExt, checks)
	e.set(ifc.CQE64CheckSum, uint32(frame.Sum(h.Network)))
	kinds := map[uint8]uint32{4: isIPv4, 6: isIPv6}[h.IPVersion]
	if h.Transport != nil {
		kinds |= map[uint8]uint32{frame.TCP: isTCP, frame.UDP: isUDP}[h.Protocol]
	}
	e.set(ifc.CQE64L4L3HdrType, kinds)
}
