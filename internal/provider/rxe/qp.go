package rxe

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/rxe/rxeabi"
	"github.com/goverbs/goverbs/uverbs/work"
)

type queuePair struct {
	driver         *driver
	handle, number uint32
	granted        abi.QPCap
	sendCQ, recvCQ *completionQueue
	doorbell       *ioctl.Command

	sendRing, recvRing ring // there is no recvRing with an SRQ
	sends, recvs       ledger
	backlog            uint64      // the weight posted since sendRing was last seen empty
	failed             atomic.Bool // it may be in the error state

	// kernel keeps a poller from using the handle once another may have it.
	kernel struct {
		sync.Mutex
		destroyed bool
	}
}

func (d *driver) CreateQP(request ioctl.QPRequest, sendCQ, recvCQ provider.CQ, _ provider.SRQ) (provider.QP, error) {
	if request.Type != abi.QPTRC && request.Type != abi.QPTUC && request.Type != abi.QPTUD {
		return nil, errQPType
	}
	var rings rxeabi.CreateQPResp
	reply, err := d.device.CreateQP(request, ioctl.Private{Out: abi.Bytes(&rings)})
	if errors.Is(err, unix.EINVAL) && request.Cap.MaxInlineData > 0 {
		return nil, fmt.Errorf("%w: InlineSize %d may be more than the device allows (Soft-RoCE: 512)", err, request.Cap.MaxInlineData)
	}
	if err != nil {
		return nil, err
	}
	qp := &queuePair{
		driver: d, handle: reply.Handle, number: reply.QPN, granted: reply.Cap,
		doorbell: d.device.DoorbellCommand(reply.Handle),
	}
	qp.sendCQ, _ = sendCQ.(*completionQueue)
	qp.recvCQ, _ = recvCQ.(*completionQueue)
	// Kernels round the depths differently, and cards differently again, so a
	// program gets what it asked for and can't come to rely on more.
	qp.granted.MaxSendWR, qp.granted.MaxRecvWR = request.Cap.MaxSendWR, request.Cap.MaxRecvWR
	qp.sends.init(d.queues.add(&queue{qp: qp, ledger: &qp.sends}), qp.granted.MaxSendWR)
	qp.recvs.init(d.queues.add(&queue{qp: qp, ledger: &qp.recvs}), qp.granted.MaxRecvWR)

	body := max(int(qp.granted.MaxSendSGE)*sgeSize, int(qp.granted.MaxInlineData))
	qp.sendRing, err = mapRing(d.device, rings.SQMI, int(qp.granted.MaxSendWR), sendHeaderSize+body)
	if err == nil && !request.HasSRQ {
		qp.recvRing, err = mapRing(d.device, rings.RQMI, int(qp.granted.MaxRecvWR), recvHeaderSize+int(qp.granted.MaxRecvSGE)*sgeSize)
	}
	if err != nil {
		return nil, errors.Join(err, qp.Destroy(), qp.Free())
	}
	return qp, nil
}

func (qp *queuePair) Handle() uint32 { return qp.handle }
func (qp *queuePair) Number() uint32 { return qp.number }
func (qp *queuePair) Cap() abi.QPCap { return qp.granted }

func (qp *queuePair) PostRecv(requests []work.Recv) (int, error) {
	n := min(len(requests), qp.recvs.room())
	if n > 0 {
		index, sequence := qp.recvRing.producer(), qp.recvs.head.Load()
		for i := range requests[:n] {
			token := qp.recvs.note(sequence+uint32(i), entry{id: requests[i].ID, op: work.OpRecv})
			qp.recvRing.putRecv(index, token, requests[i].Local)
			index = qp.recvRing.next(index)
		}
		qp.recvs.head.Store(sequence + uint32(n))
		qp.recvRing.produced(index)
		if qp.failed.Load() {
			qp.flushLateReceives()
		}
	}
	if n < len(requests) {
		return n, work.ErrQueueFull
	}
	return n, nil
}

// noteFailure is called for each failed completion. Between them, it and
// PostRecv catch every receive that is posted too late for the kernel's flush.
func (qp *queuePair) noteFailure() {
	if !qp.failed.Swap(true) && qp.recvs.outstanding() > 0 {
		qp.flushLateReceives()
	}
}

// flushLateReceives makes rxe do what a card does unasked: flush the receives
// posted to a queue pair that is already in the error state.
func (qp *queuePair) flushLateReceives() {
	qp.kernel.Lock()
	defer qp.kernel.Unlock()
	if qp.kernel.destroyed {
		return
	}
	device := qp.driver.device
	if now, err := device.QueryQP(qp.handle, abi.QPState); err == nil && now.QPState == abi.QPSErr {
		// Should this fail, the device is gone, which the caller hears otherwise.
		_ = device.ModifyQP(&abi.ModifyQP{QPHandle: qp.handle, AttrMask: abi.QPState, QPState: abi.QPSErr}, ioctl.Private{})
	}
}

func (qp *queuePair) Modify(request *abi.ModifyQP) error {
	if err := qp.driver.device.ModifyQP(request, ioctl.Private{}); err != nil {
		return err
	}
	if request.QPState == abi.QPSErr {
		qp.failed.Store(true)
	}
	if request.QPState == abi.QPSRTS && qp.sends.outstanding() > 0 {
		return qp.ringDoorbell() // rxe doesn't resume a drained queue by itself
	}
	return nil
}

func (qp *queuePair) Clear() provider.Dropped {
	shared := qp.recvCQ.purge(qp.number)
	if qp.sendCQ != qp.recvCQ {
		qp.sendCQ.purge(qp.number)
	}
	for _, r := range []*ring{&qp.sendRing, &qp.recvRing} {
		if r.mem != nil {
			r.produced(r.consumer())
		}
	}
	qp.failed.Store(false)
	return provider.Dropped{Sends: qp.sends.drop(), Recvs: qp.recvs.drop(), Shared: shared}
}

func (qp *queuePair) Destroy() error {
	qp.kernel.Lock()
	qp.kernel.destroyed = true
	qp.kernel.Unlock()
	return qp.driver.device.Destroy(abi.ObjectQP, qp.handle)
}

func (qp *queuePair) Free() error {
	qp.driver.queues.remove(qp.sends.index)
	qp.driver.queues.remove(qp.recvs.index)
	return errors.Join(qp.sendRing.unmap(qp.driver.device), qp.recvRing.unmap(qp.driver.device))
}
