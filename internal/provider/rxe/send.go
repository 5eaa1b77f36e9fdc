package rxe

import (
	"encoding/binary"
	"fmt"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/route"
	"github.com/goverbs/goverbs/internal/provider/rxe/rxeabi"
	"github.com/goverbs/goverbs/uverbs/work"
)

var opcodes = [...]uint32{
	work.OpSend:           abi.WRSend,
	work.OpSendImm:        abi.WRSendWithImm,
	work.OpSendInvalidate: abi.WRSendWithInv,
	work.OpWrite:          abi.WRRDMAWrite,
	work.OpWriteImm:       abi.WRRDMAWriteWithImm,
	work.OpRead:           abi.WRRDMARead,
	work.OpCompareSwap:    abi.WRAtomicCmpAndSwp,
	work.OpFetchAdd:       abi.WRAtomicFetchAndAdd,
	work.OpInvalidate:     abi.WRLocalInv,
	work.OpBind:           abi.WRBindMW,
}

func (qp *queuePair) PostSend(requests []work.Send) (int, error) {
	n := min(len(requests), qp.sends.room())
	if n > 0 {
		index, sequence := qp.nextSend()
		for i := range requests[:n] {
			request := &requests[i]
			wqe, body := qp.startSend(index, sequence+uint32(i), entry{request.ID, request.Op, index}, request.Flags)
			putArguments(wqe, request)
			if length := uint32(len(request.Inline)); length > 0 {
				copy(body, request.Inline)
				wqe.WR.SendFlags |= abi.SendInline
				wqe.DMA = rxeabi.DMA{Length: length, Resid: length, NumSGE: 1}
			} else {
				putList(&wqe.DMA, body, request.Local)
			}
			qp.backlog += uint64(wqe.DMA.Length)
			index = qp.sendRing.next(index)
		}
		if err := qp.publish(index, sequence+uint32(n)); err != nil {
			return n, err
		}
	}
	if n < len(requests) {
		return n, work.ErrQueueFull
	}
	return n, nil
}

func (qp *queuePair) PostBind(request provider.Bind) error {
	if qp.sends.room() == 0 {
		return work.ErrQueueFull
	}
	index, sequence := qp.nextSend()
	wqe, _ := qp.startSend(index, sequence, entry{request.ID, work.OpBind, index}, request.Flags)
	*abi.At[rxeabi.Bind](wqe.WR.WR[:], 0) = rxeabi.Bind{
		Addr: request.Range.Addr, Length: uint64(request.Range.Length), MRLKey: request.Range.Key,
		MWRKey: request.OldKey, RKey: request.NewKey, Access: request.Access,
	}
	return qp.publish(qp.sendRing.next(index), sequence+1)
}

// nextSend returns the place and the sequence number of the next request.
func (qp *queuePair) nextSend() (index, sequence uint32) {
	index = qp.sendRing.producer()
	if index == qp.sendRing.consumer() {
		qp.backlog = 0
	}
	return index, qp.sends.head.Load()
}

// startSend clears a slot, in which the kernel keeps state, and begins a request.
func (qp *queuePair) startSend(index, sequence uint32, e entry, flags work.Flags) (wqe *rxeabi.SendWQE, body []byte) {
	slot := qp.sendRing.slot(index)
	wqe = abi.At[rxeabi.SendWQE](slot, 0)
	*wqe = rxeabi.SendWQE{}
	qp.backlog += requestWeight
	wqe.WR.WRID = uint64(qp.sends.note(sequence, e))
	wqe.WR.Opcode = opcodes[e.op]
	wqe.WR.SendFlags = uint32(flags) // the kernel's bits are ours
	return wqe, slot[sendHeaderSize:]
}

func putArguments(wqe *rxeabi.SendWQE, request *work.Send) {
	arguments, remote := wqe.WR.WR[:], request.Remote
	binary.BigEndian.PutUint32(wqe.WR.Ex[:], request.Imm)
	wqe.IOVA = remote.Addr
	switch request.Op {
	case work.OpWrite, work.OpWriteImm, work.OpRead:
		*abi.At[rxeabi.RDMA](arguments, 0) = rxeabi.RDMA{RemoteAddr: remote.Addr, RKey: remote.Key}
	case work.OpCompareSwap:
		*abi.At[rxeabi.Atomic](arguments, 0) = rxeabi.Atomic{
			RemoteAddr: remote.Addr, RKey: remote.Key, CompareAdd: request.Compare, Swap: request.Operand,
		}
	case work.OpFetchAdd:
		*abi.At[rxeabi.Atomic](arguments, 0) = rxeabi.Atomic{RemoteAddr: remote.Addr, RKey: remote.Key, CompareAdd: request.Operand}
	case work.OpSendInvalidate, work.OpInvalidate:
		binary.NativeEndian.PutUint32(wqe.WR.Ex[:], remote.Key)
	default:
		if dest := request.Dest; dest != nil {
			ud := abi.At[rxeabi.UD](arguments, 0)
			ud.RemoteQPN = dest.QPN
			ud.RemoteQKey = dest.QKey
			ud.AHNum = binary.NativeEndian.Uint32(route.Bytes(&dest.Route))
		}
	}
}

// readFellShort reports whether a Read that isn't yet retired still lacks bytes.
// When a response comes out of turn in the midst of one, such as the refusal of
// a retry, rxe fails the queue pair but leaves the Read's status at success.
func (qp *queuePair) readFellShort(slot uint32) bool {
	return abi.At[rxeabi.SendWQE](qp.sendRing.slot(slot), 0).DMA.Resid != 0
}

// publish hands the slots before index to the kernel.
func (qp *queuePair) publish(index, sequence uint32) error {
	qp.sends.head.Store(sequence)
	qp.sendRing.produced(index)
	if err := qp.ringDoorbell(); err != nil {
		return fmt.Errorf("the requests are queued, but the doorbell failed: %w", err)
	}
	return nil
}

// On 6.1 the doorbell runs the protocol for all that is queued, and a long call
// that the scheduler didn't know of would hold up the collector. The weights are
// in bytes.
const (
	requestWeight = 1 << 10
	briefBacklog  = 8 << 10
)

func (qp *queuePair) ringDoorbell() error {
	qp.doorbell.Brief = qp.backlog <= briefBacklog
	return qp.driver.device.Ioctl(qp.doorbell)
}
