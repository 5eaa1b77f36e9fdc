package connectx

import (
	"errors"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// An srq is a shared receive queue. Its receives are freed in any order, so
// each starts with the index of the next.
type srq struct {
	recvQueue
	number, pd uint32
	head       uint16
	limit      uint16 // there is an event when fewer receives are left

	// An XRC SRQ has these, and the others have no CQ of their own.
	cq              *cq
	xrcd, userIndex uint32
}

func (s *srq) take(at endpoint) *receive {
	if s.available() == 0 {
		return nil
	}
	if s.cq != nil {
		at.cq, at.userIndex = s.cq, s.userIndex
	}
	slot := s.slot(s.head)
	r := &receive{endpoint: at, access: access{pd: s.pd, qp: at.number}, index: s.head, list: parseScatterList(slot[segmentSize:])}
	s.head = uint16(ifc.WQESRQNextSegNextWQEIndex.Get(slot))
	s.taken++
	if s.available() < s.limit {
		s.limit = 0
		at.card.queueEvent(ifc.EventSRQRQLimit, s.number)
	}
	return r
}

func (c *Card) createSRQ(in, out []byte) (err error) {
	wq := ifc.CreateRMPInCtx.Then(ifc.RMPCWQ).From(in)
	s := &srq{pd: ifc.WQPD.Get32(wq), limit: uint16(ifc.WQLwm.Get(wq))}
	s.recvQueue, err = c.newRecvQueue(wq)
	if err := errors.Join(err, c.pds.check(s.pd)); err != nil {
		return err
	}
	s.number, err = c.srqs.add(s, out)
	return err
}

func (c *Card) createXRCSRQ(in, out []byte) (err error) {
	context := ifc.CreateXRCSRQInXRCSRQContextEntry.From(in)
	s := &srq{
		recvQueue: recvQueue{logSize: ifc.SRQCLogSRQSize.Get(context), stride: segmentSize << ifc.SRQCLogRQStride.Get(context)},
		pd:        ifc.SRQCPD.Get32(context),
		limit:     uint16(ifc.SRQCLwm.Get(context)),
		xrcd:      ifc.SRQCXRCD.Get32(context),
		userIndex: ifc.XRCSRQCUserIndex.Get32(context),
	}
	var cqErr, recordErr error
	s.cq, cqErr = c.cqs.find(ifc.SRQCCQN.Get32(context))
	s.record, recordErr = c.newRecord(ifc.SRQCDbrAddr.Get(context))
	s.buffer, err = c.newBuffer(ifc.CreateXRCSRQInPAS.From(in), ifc.SRQCLogPageSize.Get(context), ifc.SRQCPageOffset.Get(context), s.stride<<s.logSize)
	if err := errors.Join(s.checkShape(), cqErr, recordErr, err, c.pds.check(s.pd), c.xrcds.check(s.xrcd)); err != nil {
		return err
	}
	s.number, err = c.srqs.add(s, out)
	return err
}

func (c *Card) setLimit(in []byte, limit ifc.Field) error {
	s, err := c.srqs.find(numberIn.Get32(in))
	if err == nil {
		s.limit = uint16(limit.Get(in))
	}
	return err
}

func (c *Card) queryLimit(in, out []byte, limit ifc.Field) error {
	s, err := c.srqs.find(numberIn.Get32(in))
	if err == nil {
		limit.Set(out, uint64(s.limit))
	}
	return err
}

func (c *Card) modifySRQ(in, _ []byte) error {
	return c.setLimit(in, ifc.ModifyRMPInCtx.Then(ifc.RMPCWQ).Then(ifc.WQLwm))
}

func (c *Card) armXRCSRQ(in, _ []byte) error { return c.setLimit(in, ifc.ArmXRCSRQInLwm) }

func (c *Card) querySRQ(in, out []byte) error {
	ifc.QueryRMPOutRMPContext.Then(ifc.RMPCState).Set(out, queueReady)
	return c.queryLimit(in, out, ifc.QueryRMPOutRMPContext.Then(ifc.RMPCWQ).Then(ifc.WQLwm))
}

func (c *Card) queryXRCSRQ(in, out []byte) error {
	return c.queryLimit(in, out, ifc.QueryXRCSRQOutXRCSRQContextEntry.Then(ifc.SRQCLwm))
}

func (c *Card) destroySRQ(in, _ []byte) error {
	doomed := c.srqs.items[numberIn.Get32(in)]
	for _, user := range c.queues.items {
		q, ok := user.(*qp)
		switch {
		case !ok || doomed == nil:
		case q.srq == doomed:
			return refuse(ifc.StatusBadResStateErr, "QP %#x still uses SRQ %#x", q.number, doomed.number)
		case q.message.srq == doomed:
			q.abort() // XRC is in the middle of a message for it.
		}
	}
	return c.srqs.remove(in)
}
