package mlx5test

import (
	"slices"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

// An outcome is the syndrome of a send, or one of these.
type outcome int

const (
	success  outcome = 0
	tryLater outcome = -1
)

// wqe is a decoded send.
type wqe struct {
	blocks   uint16
	opcode   uint8
	signaled bool
	solicit  bool
	imm      uint32
	remote   mlx5abi.RaddrSeg
	atomic   mlx5abi.AtomicSeg
	address  mlx5abi.AV
	srq      [4]mlx5abi.BE32 // the first names an XRC SRQ
	umr      umr
	data     buffers
}

func (w *wqe) isAtomic() bool {
	return w.opcode == mlx5abi.OpAtomicCS || w.opcode == mlx5abi.OpAtomicFA
}
func (w *wqe) isWrite() bool {
	return w.opcode == mlx5abi.OpRDMAWrite || w.opcode == mlx5abi.OpRDMAWriteImm
}

var opcodesOfKind = map[uint8][]uint8{
	abi.QPTRawPacket: {mlx5abi.OpSend},
	abi.QPTUD:        {mlx5abi.OpSend, mlx5abi.OpSendImm},
	abi.QPTUC:        {mlx5abi.OpSend, mlx5abi.OpSendImm, mlx5abi.OpRDMAWrite, mlx5abi.OpRDMAWriteImm, mlx5abi.OpUMR},
	abi.QPTXRCTgt:    {},
	abi.QPTXRCIni: {
		mlx5abi.OpSend, mlx5abi.OpSendImm, mlx5abi.OpSendInval, mlx5abi.OpRDMAWrite, mlx5abi.OpRDMAWriteImm,
		mlx5abi.OpRDMARead, mlx5abi.OpAtomicCS, mlx5abi.OpAtomicFA,
	},
	abi.QPTRC: {
		mlx5abi.OpUMR,
		mlx5abi.OpSend, mlx5abi.OpSendImm, mlx5abi.OpSendInval, mlx5abi.OpRDMAWrite, mlx5abi.OpRDMAWriteImm,
		mlx5abi.OpRDMARead, mlx5abi.OpAtomicCS, mlx5abi.OpAtomicFA,
	},
}

// runSends runs the WQEs that were rung for, in order, until one has to wait.
func (q *qp) runSends() (worked bool) {
	for q.sendNext != q.sendEnd {
		w, result, ok := q.fetch()
		if !ok {
			q.sendNext = q.sendEnd
			q.fail()
			return true
		}
		if q.attr.QPState != abi.QPSRTS {
			result = mlx5abi.SyndromeFlush
		} else if result == success {
			result = q.execute(&w)
		}
		if result == tryLater {
			return worked
		}
		q.finish(&w, result)
		worked = true
	}
	return worked
}

func (q *qp) execute(w *wqe) outcome {
	if w.opcode == mlx5abi.OpUMR {
		return q.runUMR(w)
	}
	switch q.kind {
	case abi.QPTRawPacket:
		frame := make([]byte, w.data.length())
		transfer(buffers{frame}, w.data)
		q.card.steer(frame)
		return success
	case abi.QPTUD:
		return q.sendDatagram(w)
	default:
		return q.sendConnected(w)
	}
}

// finish changes the state before it writes the CQE, for whoever polls and then asks.
func (q *qp) finish(w *wqe, result outcome) {
	switch {
	case result == success && w.signaled:
		entry := q.entry(mlx5abi.CQEReq, q.sendNext, w.opcode)
		entry.ByteCnt.Set(uint32(w.data.length()))
		q.sendCQ.push(entry, false)
	case result != success:
		if q.isReliable() || q.kind == abi.QPTRawPacket {
			q.fail()
		} else if q.attr.QPState == abi.QPSRTS {
			q.attr.QPState = abi.QPSSQE
		}
		q.sendCQ.push(q.failure(mlx5abi.CQEReqErr, q.sendNext, uint8(result)), false)
	}
	q.sendNext += w.blocks
	q.afterUMR = w.opcode == mlx5abi.OpUMR
	q.giveUp = noDeadline
}

// fetch reads the next WQE. It is not ok if the ring makes no sense.
func (q *qp) fetch() (w wqe, result outcome, ok bool) {
	pending, ringBlocks := q.sendEnd-q.sendNext, len(q.sendRing)/mlx5abi.BlockSize
	if int(pending) > ringBlocks || q.attr.QPState < abi.QPSRTS {
		q.card.fault("QP %#x, in state %d, was rung for %d blocks of its %d", q.number, q.attr.QPState, pending, ringBlocks)
		return w, 0, false
	}
	start := int(q.sendNext) % ringBlocks * mlx5abi.BlockSize
	control := *abi.At[mlx5abi.CtrlSeg](q.sendRing, start)
	size := int(control.QPNDS.Get()&0xff) * mlx5abi.SegmentSize
	w = wqe{
		blocks: uint16((size + mlx5abi.BlockSize - 1) / mlx5abi.BlockSize), opcode: uint8(control.OpmodIdxOpcode.Get()),
		signaled: control.FmCeSe&mlx5abi.CtrlSignaled != 0, solicit: control.FmCeSe&mlx5abi.CtrlSolicited != 0, imm: control.Imm.Get(),
	}
	if control.OpmodIdxOpcode.Get()>>8 != uint32(q.sendNext) || control.QPNDS.Get()>>8 != q.number ||
		size == 0 || size >= maxSendWQE || w.blocks > pending {
		q.card.fault("QP %#x has the control segment %x at block %d", q.number, abi.Bytes(&control), q.sendNext)
		return w, 0, false
	}
	if q.afterUMR && control.FmCeSe&(mlx5abi.CtrlFence|mlx5abi.CtrlSmallFence) == 0 {
		q.card.fault("QP %#x has no fence after a UMR, at block %d", q.number, q.sendNext)
	}
	whole := make([]byte, size)
	copy(whole[copy(whole, q.sendRing[start:]):], q.sendRing)
	return w, q.decode(&w, whole[mlx5abi.SegmentSize:]), true
}

// next moves the start of rest into a header, if it is long enough.
func next[T any](rest *[]byte, header *T) bool {
	n := copy(abi.Bytes(header), *rest)
	*rest = (*rest)[n:]
	return n == len(abi.Bytes(header))
}

func (q *qp) decode(w *wqe, rest []byte) outcome {
	complete, access := true, uint32(0)
	switch {
	case !slices.Contains(opcodesOfKind[q.kind], w.opcode):
		complete = false
	case w.opcode == mlx5abi.OpUMR:
		complete, rest = w.umr.decode(rest), nil
	case q.kind == abi.QPTXRCIni && !next(&rest, &w.srq):
		complete = false
	case q.kind == abi.QPTUD:
		complete = next(&rest, &w.address) && w.address.DQPDCT.Get()&mlx5abi.ExtendedAV != 0
	case q.kind == abi.QPTRawPacket:
		complete = q.decodeEthernet(w, &rest)
	case w.isWrite():
		complete = next(&rest, &w.remote)
	case w.opcode == mlx5abi.OpRDMARead:
		complete, access = next(&rest, &w.remote), localWrite
	case w.isAtomic():
		complete, access = next(&rest, &w.remote) && next(&rest, &w.atomic), localWrite
	}
	if !complete {
		return mlx5abi.SyndromeLocalQPOp
	}
	if result := q.decodeData(w, rest, access); result != success {
		return result
	}
	if length := w.data.length(); length > maxMessage || w.isAtomic() && length != 8 {
		return mlx5abi.SyndromeLocalLength
	}
	return success
}

func (q *qp) decodeEthernet(w *wqe, rest *[]byte) bool {
	const headerStart = 14
	var segment mlx5abi.EthSeg
	copy(abi.Bytes(&segment), *rest)
	inline := int(segment.InlineHdrSz.Get())
	size := roundToSegment(headerStart + inline)
	if size > len(*rest) || q.card.config.InlineHeaders && inline < mlx5abi.EthInlineHeader {
		return false
	}
	w.data, *rest = buffers{(*rest)[headerStart:][:inline]}, (*rest)[size:]
	return true
}

func roundToSegment(size int) int {
	return (size + mlx5abi.SegmentSize - 1) &^ (mlx5abi.SegmentSize - 1)
}

func (q *qp) decodeData(w *wqe, rest []byte, access uint32) outcome {
	for len(rest) > 0 {
		data := abi.At[mlx5abi.DataSeg](rest, 0)
		if count := data.ByteCount.Get(); count&mlx5abi.InlineSeg != 0 {
			end := len(data.ByteCount) + int(count&^mlx5abi.InlineSeg)
			if end > len(rest) || access != 0 {
				return mlx5abi.SyndromeLocalQPOp
			}
			w.data, rest = append(w.data, rest[len(data.ByteCount):end]), rest[roundToSegment(end):]
			continue
		}
		mem, ok := q.card.resolveData(q.pd, data, access)
		if !ok {
			return mlx5abi.SyndromeLocalProt
		}
		w.data, rest = append(w.data, mem), rest[mlx5abi.SegmentSize:]
	}
	return success
}
