package mlx5

// A send WQE belongs to the card from the doorbell until a CQE for it, or for a
// later one, is polled. ringDoorbell and ringBlueFlame put the WQEs before the
// record, and the record before the register.

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

type sendQueue struct {
	occupancy
	next     uint32 // counts the blocks used
	ring     []block
	requests []sendRequest // by a WQE's first block, which is what its CQE names
	register register
	always   uint8 // control bits that every request has
}

// sendRequest is what a completion needs, and the card doesn't report.
type sendRequest struct {
	id      uint64
	ordinal uint32 // the count of requests posted, with this one
	op      work.Op
}

var opcodes = [...]uint8{
	work.OpSend:           abi.MLX5OpSend,
	work.OpSendImm:        abi.MLX5OpSendImm,
	work.OpSendInvalidate: abi.MLX5OpSendInval,
	work.OpWrite:          abi.MLX5OpRDMAWrite,
	work.OpWriteImm:       abi.MLX5OpRDMAWriteImm,
	work.OpRead:           abi.MLX5OpRDMARead,
	work.OpCompareSwap:    abi.MLX5OpAtomicCS,
	work.OpFetchAdd:       abi.MLX5OpAtomicFA,
}

const controlFlags = work.Fence | work.Signaled | work.Solicited

var controlBits = [controlFlags + 1]uint8{
	work.Fence:                     abi.MLX5CtrlFence,
	work.Signaled:                  abi.MLX5CtrlSignaled,
	work.Solicited:                 abi.MLX5CtrlSolicited,
	work.Fence | work.Signaled:     abi.MLX5CtrlFence | abi.MLX5CtrlSignaled,
	work.Fence | work.Solicited:    abi.MLX5CtrlFence | abi.MLX5CtrlSolicited,
	work.Signaled | work.Solicited: abi.MLX5CtrlSignaled | abi.MLX5CtrlSolicited,
	controlFlags:                   abi.MLX5CtrlFence | abi.MLX5CtrlSignaled | abi.MLX5CtrlSolicited,
}

var errNoWindows = fmt.Errorf("the mlx5 provider has no memory windows to invalidate: %w", errors.ErrUnsupported)

func (q *qp) PostSend(requests []work.Send) (int, error) {
	s := &q.send
	count, err := s.fit(len(requests))
	posted := s.posted.Load()
	var last, size uint32
	for i := range requests[:count] {
		encoded, refusal := q.encode(&requests[i])
		if refusal != nil {
			count, err = i, refusal
			break
		}
		last, size = s.next, encoded
		posted++
		s.requests[int(last)&(len(s.requests)-1)] = sendRequest{requests[i].ID, posted, requests[i].Op}
		s.next += (size + segmentsPerBlock - 1) / segmentsPerBlock
	}
	if count == 0 {
		return 0, err
	}
	s.posted.Store(posted)

	word, counter := &q.record[abi.MLX5RecordSend], be32(s.next&0xffff)
	register := &s.register.mem[s.register.offset]
	if count == 1 && size > 1 && size*abi.MLX5SegmentSize <= s.register.half {
		ringBlueFlame(word, counter, register, &s.ring[0], uintptr(last)*abi.MLX5BlockSize,
			uintptr(len(s.ring))*abi.MLX5BlockSize-1, uintptr(s.next-last)*abi.MLX5BlockSize)
	} else {
		ringDoorbell(word, counter, register, s.blockAt(last)[0][0])
	}
	s.register.offset ^= s.register.half
	return count, err
}

func (s *sendQueue) blockAt(index uint32) *block { return &s.ring[int(index)&(len(s.ring)-1)] }

// encode writes the next WQE, and returns its size in segments. All that comes
// before the data fits the first block, and so never wraps.
func (q *qp) encode(request *work.Send) (size uint32, err error) {
	s := &q.send
	if int(request.Op) >= len(opcodes) {
		return 0, errNoWindows
	}
	first := s.blockAt(s.next)
	var imm uint32
	size = 1
	switch request.Op {
	case work.OpSendImm:
		imm = request.Imm
	case work.OpSendInvalidate:
		imm = request.Remote.Key
	case work.OpWriteImm:
		imm = request.Imm
		fallthrough
	case work.OpWrite, work.OpRead:
		first[1].setRemote(&request.Remote)
		size = 2
	case work.OpCompareSwap:
		first[1].setRemote(&request.Remote)
		first[2] = segment{be64(request.Operand), be64(request.Compare)}
		size = 3
	case work.OpFetchAdd:
		first[1].setRemote(&request.Remote)
		first[2] = segment{be64(request.Operand), 0}
		size = 3
	default:
	}
	switch q.kind {
	case abi.QPTRawPacket:
		if size, err = q.encodeFrame(first, request); err != nil {
			return 0, err
		}
	case abi.QPTUD:
		first.setDest(request.Dest)
		size = s.appendData(segmentsPerBlock, request.Inline, request.Local)
	default:
		size = s.appendData(size, request.Inline, request.Local)
	}
	first[0] = segment{
		words(s.next&0xffff<<8|uint32(opcodes[request.Op]), q.number<<8|size),
		words(uint32(controlBits[request.Flags&controlFlags]|s.always), imm),
	}
	return size, nil
}

func (s *segment) setRemote(remote *work.Remote) {
	s[0], s[1] = be64(remote.Addr), words(remote.Key, 0)
}

// setDest fills the rest of a UD send's first block.
func (b *block) setDest(dest *work.Dest) {
	copy(abi.SliceBytes(b[1:]), dest.Route[:])
	address := abi.At[abi.MLX5AV](abi.SliceBytes(b[1:]), 0)
	address.Key[0].Set(dest.QKey)
	address.DQPDCT.Set(dest.QPN | abi.MLX5ExtendedAV)
}

// appendData adds the payload to the next WQE, which has size segments so far,
// and returns its new size.
func (s *sendQueue) appendData(size uint32, inline []byte, locals []work.Local) uint32 {
	if len(inline) > 0 {
		return s.appendInline(size, inline)
	}
	for i := range locals {
		if locals[i].Length > 0 {
			s.blockAt(s.next + size/segmentsPerBlock)[size%segmentsPerBlock].setData(&locals[i])
			size++
		}
	}
	return size
}

func (s *sendQueue) appendInline(size uint32, data []byte) uint32 {
	ring := abi.SliceBytes(s.ring)
	at := int(s.next*abi.MLX5BlockSize+size*abi.MLX5SegmentSize) & (len(ring) - 1)
	(*abi.BE32)(ring[at:]).Set(uint32(len(data)) | abi.MLX5InlineSeg)
	if copied := copy(ring[at+inlinePrefix:], data); copied < len(data) {
		copy(ring, data[copied:])
	}
	return size + uint32(inlinePrefix+len(data)+abi.MLX5SegmentSize-1)/abi.MLX5SegmentSize
}
