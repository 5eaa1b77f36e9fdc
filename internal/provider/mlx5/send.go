package mlx5

// A send WQE belongs to the card from the doorbell until a CQE for it, or for a
// later one, is polled. The functions that ring put the WQEs before the
// record, and the record before the register.

import (
	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
	"github.com/goverbs/goverbs/internal/provider/route"
	"github.com/goverbs/goverbs/uverbs/work"
)

type sendQueue struct {
	occupancy
	next     uint32 // counts the blocks used
	ring     []block
	requests []sendRequest // by a WQE's first block, which is what its CQE names
	register register
	// flagWords has the second half of the control segment for each set of flags.
	flagWords [controlFlags + 1]uint64
	// requestBlocks is the size of the longest ordinary request.
	requestBlocks uint32
	windows       windowRequests
}

// sendRequest is what a completion needs, and the card doesn't report.
type sendRequest struct {
	id      uint64
	ordinal uint32 // the count of requests posted, with this one
	op      work.Op
}

var opcodes = [...]uint8{
	work.OpSend:           mlx5abi.OpSend,
	work.OpSendImm:        mlx5abi.OpSendImm,
	work.OpSendInvalidate: mlx5abi.OpSendInval,
	work.OpWrite:          mlx5abi.OpRDMAWrite,
	work.OpWriteImm:       mlx5abi.OpRDMAWriteImm,
	work.OpRead:           mlx5abi.OpRDMARead,
	work.OpCompareSwap:    mlx5abi.OpAtomicCS,
	work.OpFetchAdd:       mlx5abi.OpAtomicFA,
}

const controlFlags = work.Fence | work.Signaled | work.Solicited

func flagWords(signalAll bool) (all [controlFlags + 1]uint64) {
	for flags := range controlFlags + 1 {
		var bits uint32
		if flags&work.Fence != 0 {
			bits |= mlx5abi.CtrlFence
		}
		if flags&work.Signaled != 0 || signalAll {
			bits |= mlx5abi.CtrlSignaled
		}
		if flags&work.Solicited != 0 {
			bits |= mlx5abi.CtrlSolicited
		}
		all[flags] = words(bits, 0)
	}
	return all
}

// isPlain reports whether a request is of the commonest kind, whose WQE is a
// control segment and one data segment.
func (q *qp) isPlain(request *work.Send) bool {
	return request.Op == work.OpSend && len(request.Local) == 1 && request.Local[0].Length > 0 && q.connected && !q.send.windows.active
}

// PostSend is postChain, with a short cut for a lone plain send.
func (q *qp) PostSend(requests []work.Send) (int, error) {
	s := &q.send
	posted := s.posted.Load()
	if len(requests) != 1 || !q.isPlain(&requests[0]) || s.register.half < mlx5abi.BlockSize || posted-s.retired.Load() == s.depth {
		return q.postChain(requests)
	}
	request, next := &requests[0], s.next
	first := s.blockAt(next)
	first[1].setData(&request.Local[0])
	first[0] = segment{q.controlWord(next, mlx5abi.OpSend, 2), s.flagWords[request.Flags&controlFlags]}
	*s.requestAt(next) = sendRequest{request.ID, posted + 1, work.OpSend}
	s.next = next + 1
	s.posted.Store(posted + 1)
	ringBlock(&q.record[mlx5abi.RecordSend], be32((next+1)&0xffff), s.register.nextHalf(), first)
	return 1, nil
}

func (q *qp) postChain(requests []work.Send) (int, error) {
	s := &q.send
	count, err := s.fit(len(requests))
	posted := s.posted.Load()
	var last, size uint32
	for i := range requests[:count] {
		request, first := &requests[i], s.blockAt(s.next)
		if q.isPlain(request) {
			first[1].setData(&request.Local[0])
			first[0] = segment{q.controlWord(s.next, mlx5abi.OpSend, 2), s.flagWords[request.Flags&controlFlags]}
			size = 2
		} else if encoded, refusal := q.encodeAny(first, request, posted+uint32(i)+1); refusal == nil {
			size = encoded
		} else {
			count, err = i, refusal
			break
		}
		last = s.next
		*s.requestAt(last) = sendRequest{request.ID, posted + uint32(i) + 1, request.Op}
		s.next += (size + segmentsPerBlock - 1) / segmentsPerBlock
	}
	if count == 0 {
		return 0, err
	}
	s.posted.Store(posted + uint32(count))
	q.ringSend(last, size, count == 1)
	return count, err
}

// ringSend rings for all that has been written. The last WQE starts at that
// block and has size segments. If it is alone, it may go by BlueFlame.
func (q *qp) ringSend(last, size uint32, alone bool) {
	s := &q.send
	word, blocks := &q.record[mlx5abi.RecordSend], be32(s.next&0xffff)
	if alone && size > 1 && size*mlx5abi.SegmentSize <= s.register.half {
		ringBlueFlame(word, blocks, s.register.nextHalf(), &s.ring[0], uintptr(last)*mlx5abi.BlockSize,
			uintptr(len(s.ring))*mlx5abi.BlockSize-1, uintptr(s.next-last)*mlx5abi.BlockSize)
	} else {
		ringDoorbell(word, blocks, s.register.nextHalf(), s.blockAt(last)[0][0])
	}
}

// controlWord returns the first half of the control segment of the WQE at a block.
func (q *qp) controlWord(block uint32, opcode uint8, size uint32) uint64 {
	return words(block&0xffff<<8|uint32(opcode), q.number<<8|size)
}

func (s *sendQueue) requestAt(block uint32) *sendRequest {
	return &s.requests[int(block)&(len(s.requests)-1)]
}

func (s *sendQueue) blockAt(index uint32) *block { return &s.ring[int(index)&(len(s.ring)-1)] }

// encodeAny writes the next WQE, and returns its size in segments.
func (q *qp) encodeAny(first *block, request *work.Send, ordinal uint32) (size uint32, err error) {
	if q.send.windows.active || request.Op == work.OpInvalidate {
		return q.encodeAmongWindows(first, request, ordinal)
	}
	return q.encode(first, request)
}

// encode is encodeAny for an ordinary request. All that comes before the data
// fits the first block, and so never wraps.
func (q *qp) encode(first *block, request *work.Send) (size uint32, err error) {
	s := &q.send
	var imm uint32
	size = 1
	if q.kind == abi.QPTXRCIni {
		first[1] = segment{words(request.Dest.SRQ, 0), 0}
		size = 2
	}
	switch request.Op {
	case work.OpSendImm:
		imm = request.Imm
	case work.OpSendInvalidate:
		imm = request.Remote.Key
	case work.OpWriteImm:
		imm = request.Imm
		fallthrough
	case work.OpWrite, work.OpRead:
		first[size].setRemote(&request.Remote)
		size++
	case work.OpCompareSwap:
		first[size].setRemote(&request.Remote)
		first[size+1] = segment{be64(request.Operand), be64(request.Compare)}
		size += 2
	case work.OpFetchAdd:
		first[size].setRemote(&request.Remote)
		first[size+1] = segment{be64(request.Operand), 0}
		size += 2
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
	first[0] = segment{q.controlWord(s.next, opcodes[request.Op], size), s.flagWords[request.Flags&controlFlags] | words(0, imm)}
	return size, nil
}

func (s *segment) setRemote(remote *work.Remote) {
	s[0], s[1] = be64(remote.Addr), words(remote.Key, 0)
}

// setDest fills the rest of a UD send's first block.
func (b *block) setDest(dest *work.Dest) {
	copy(abi.SliceBytes(b[1:]), route.Bytes(&dest.Route))
	address := abi.At[mlx5abi.AV](abi.SliceBytes(b[1:]), 0)
	address.Key[0].Set(dest.QKey)
	address.DQPDCT.Set(dest.QPN | mlx5abi.ExtendedAV)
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
	at := int(s.next*mlx5abi.BlockSize+size*mlx5abi.SegmentSize) & (len(ring) - 1)
	(*mlx5abi.BE32)(ring[at:]).Set(uint32(len(data)) | mlx5abi.InlineSeg)
	if copied := copy(ring[at+inlinePrefix:], data); copied < len(data) {
		copy(ring, data[copied:])
	}
	return size + uint32(inlinePrefix+len(data)+mlx5abi.SegmentSize-1)/mlx5abi.SegmentSize
}
