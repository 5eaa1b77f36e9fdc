package mlx5

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

type qp struct {
	kind      uint8
	connected bool // RC or UC
	number    uint32
	key       uint32 // in the driver's qpTable
	handle    uint32
	record    *record
	srq       *srq
	driver    *driver

	send sendQueue
	recv recvQueue

	granted        abi.QPCap
	sendCQ, recvCQ *cq
	rings, rawSend []byte // a raw packet queue pair has its send ring apart
	destroyed      bool   // the card has let go of it
}

func (d *driver) CreateQP(request ioctl.QPRequest, sendCQ, recvCQ provider.CQ, shared provider.SRQ) (provider.QP, error) {
	raw := request.Type == abi.QPTRawPacket
	if raw && (request.HasSRQ || !d.hasUserIndexes()) {
		return nil, fmt.Errorf("a raw packet queue pair on mlx5 needs its own receive queue, and firmware with CQE version 1: %w", errors.ErrUnsupported)
	}
	shape, err := d.shapeQP(request)
	if err != nil {
		return nil, err
	}
	q := &qp{kind: request.Type, connected: request.Type == abi.QPTRC || request.Type == abi.QPTUC, driver: d, granted: shape.granted}
	q.sendCQ, _ = sendCQ.(*cq)
	q.recvCQ, _ = recvCQ.(*cq)
	q.srq, _ = shared.(*srq)
	if q.record, err = d.records.get(); err != nil {
		return nil, err
	}
	if q.hasUserIndex() {
		q.key = d.qps.getIndex()
	}
	if err = q.mapRings(shape); err == nil {
		err = q.create(request, shape)
	}
	if err != nil {
		q.giveBack()
		return nil, errors.Join(err, q.unmapRings())
	}
	q.send.flagWords = flagWords(request.SignalAll)
	q.recv.held = raw
	return q, nil
}

// hasUserIndex is false for an XRC target, whose CQEs name an SRQ.
func (q *qp) hasUserIndex() bool { return q.driver.hasUserIndexes() && q.kind != abi.QPTXRCTgt }

// mapRings puts the send ring straight after the receive ring, where the kernel
// expects it.
func (q *qp) mapRings(shape qpShape) error {
	recvSize, sendSize := shape.recvSlots*shape.recvStride, shape.sendBlocks*mlx5abi.BlockSize
	var sendRing []byte
	var err error
	if q.kind == abi.QPTRawPacket {
		if q.rings, err = mapRing(recvSize); err != nil {
			return err
		}
		if q.rawSend, err = mapRing(sendSize); err != nil {
			return err
		}
		sendRing = q.rawSend
	} else {
		if q.rings, err = mapRing(recvSize + sendSize); err != nil {
			return err
		}
		sendRing = q.rings[recvSize:]
	}
	// With no send ring, a stray CQE still needs a request to be held against.
	q.send.ring, q.send.requests = view[block](sendRing), make([]sendRequest, max(shape.sendBlocks, 1))
	q.send.depth, q.send.requestBlocks = shape.granted.MaxSendWR, uint32(shape.requestBlocks)
	q.recv.ring, q.recv.ids = view[segment](q.rings[:recvSize]), make([]uint64, shape.recvSlots)
	q.recv.depth, q.recv.stride = shape.granted.MaxRecvWR, shape.recvStride/mlx5abi.SegmentSize
	return nil
}

func (q *qp) unmapRings() error { return errors.Join(unmapRing(q.rings), unmapRing(q.rawSend)) }

func (q *qp) create(request ioctl.QPRequest, shape qpShape) error {
	d := q.driver
	command := mlx5abi.CreateQP{
		BufAddr: abi.Address(q.rings), SQBufAddr: abi.Address(q.rawSend), DBAddr: q.record.address(),
		SQWQECount: uint32(shape.sendBlocks), RQWQECount: uint32(shape.recvSlots), RQWQEShift: shape.recvShift(),
		UIdx: mlx5abi.NoUserIndex,
	}
	if d.hasUserIndexes() {
		command.UIdx = q.key
	}
	if d.uars.dynamic {
		q.send.register = d.uars.get(shape.sendBlocks > 0)
		command.Flags, command.BFRegIndex = mlx5abi.QPFlagUARPageIndex, q.send.register.pageID
	}
	var private mlx5abi.CreateQPResp
	request.Cap.MaxInlineData = shape.granted.MaxInlineData
	reply, err := d.device.CreateQP(request, ioctl.Private{In: abi.Bytes(&command), Out: abi.Bytes(&private)})
	if err != nil {
		return ringError(err, q.rings, q.rawSend)
	}
	q.handle, q.number = reply.Handle, reply.QPN
	if !d.hasUserIndexes() {
		q.key = q.number
	}
	if !d.uars.dynamic {
		if q.send.register, err = d.uars.static(private.BFRegIndex); err != nil {
			return errors.Join(err, d.device.Destroy(abi.ObjectQP, q.handle))
		}
	}
	return nil
}

// giveBack lets other queue pairs have what the card no longer ties to this one.
func (q *qp) giveBack() {
	q.driver.records.put(q.record)
	q.driver.uars.put(q.send.register)
	if q.hasUserIndex() {
		q.driver.qps.putIndex(q.key)
	}
}

func (q *qp) Handle() uint32 { return q.handle }

func (q *qp) Number() uint32 { return q.number }

func (q *qp) Cap() abi.QPCap { return q.granted }

func (q *qp) Modify(request *abi.ModifyQP) error {
	if request.QPState == abi.QPSSQD { // the kernel says only that it is invalid
		return fmt.Errorf("mlx5 can't drain a send queue: %w", errors.ErrUnsupported)
	}
	if err := q.driver.device.ModifyQP(request, ioctl.Private{}); err != nil {
		return err
	}
	if request.QPState == abi.QPSReset {
		*q.record = record{}
	}
	// Not at creation: a QPN may then still be the key of a queue pair that is closing.
	if request.QPState == abi.QPSInit && q.kind != abi.QPTXRCTgt {
		q.driver.qps.add(q)
	}
	// The card takes raw packets as soon as it has receives, even in INIT.
	if q.kind == abi.QPTRawPacket {
		q.recv.held = request.QPState < abi.QPSRTR
		q.announceReceives()
	}
	return nil
}

func (q *qp) Destroy() error {
	err := q.driver.device.Destroy(abi.ObjectQP, q.handle)
	q.destroyed = err == nil
	return err
}

func (q *qp) Clear() provider.Dropped {
	var dropped provider.Dropped
	if q.recvCQ != nil {
		dropped.Shared = q.recvCQ.clean(q)
	}
	if q.sendCQ != q.recvCQ {
		q.sendCQ.clean(q)
	}
	q.send.next, q.send.windows = 0, windowRequests{}
	dropped.Sends, dropped.Recvs = q.send.clear(), q.recv.clear()
	return dropped
}

// Free may unmap the rings even if the card still has them, since the kernel
// keeps their pages.
func (q *qp) Free() error {
	q.driver.qps.remove(q)
	if q.destroyed {
		q.giveBack()
	}
	return q.unmapRings()
}
