package mlx5

import (
	"fmt"
	"math/bits"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

const (
	// maxSendSize is the largest WQE whose size fits the control segment's 6 bits.
	maxSendSize = 63 * mlx5abi.SegmentSize
	// maxRingSlots keeps a full ring apart from an empty one in the card's
	// 16-bit counters.
	maxRingSlots = 1 << 15
	// inlinePrefix is the size of the count that precedes inline bytes.
	inlinePrefix = 4
)

// qpShape is the size of a queue pair's rings. The kernel takes it on trust,
// and pins whatever memory it implies.
type qpShape struct {
	granted                   abi.QPCap
	sendBlocks, requestBlocks int
	recvSlots, recvStride     int
}

func (s qpShape) recvShift() uint32 { return uint32(bits.Len(uint(s.recvStride >> 1))) }

func tooLarge(what string, asked uint32, most int) error {
	return fmt.Errorf("%d %s is more than the %d that this mlx5 card allows: %w", asked, what, most, unix.EINVAL)
}

func (d *driver) shapeQP(request ioctl.QPRequest) (qpShape, error) {
	var shape qpShape
	if request.Cap.MaxSendWR > 0 {
		if err := d.shapeSend(&shape, request.Type, request.Cap); err != nil {
			return shape, err
		}
	}
	if request.Cap.MaxRecvWR > 0 && !request.HasSRQ {
		return shape, d.shapeRecv(&shape, request.Cap)
	}
	return shape, nil
}

// headerSize is the most bytes that precede the data of a send, leaving aside
// RC's atomics: they have one data segment, and always fit a block.
func headerSize(kind uint8) int {
	switch kind {
	case abi.QPTUD, abi.QPTXRCIni:
		return 4 * mlx5abi.SegmentSize
	case abi.QPTRawPacket:
		return 3 * mlx5abi.SegmentSize
	default:
		return 2 * mlx5abi.SegmentSize
	}
}

// shapeSend makes room for a full queue of the largest requests, so that a post
// has only to count requests.
func (d *driver) shapeSend(shape *qpShape, kind uint8, asked abi.QPCap) error {
	header := headerSize(kind)
	room := min(int(d.limits.MaxSQDescSz), maxSendSize) - header
	if most := room / mlx5abi.SegmentSize; int(asked.MaxSendSGE) > most {
		return tooLarge("slices in a send", asked.MaxSendSGE, most)
	}
	if most := room - inlinePrefix; int(asked.MaxInlineData) > most {
		return tooLarge("inline bytes (InlineSize)", asked.MaxInlineData, most)
	}
	data := max(int(max(asked.MaxSendSGE, 1))*mlx5abi.SegmentSize, inlinePrefix+int(asked.MaxInlineData))
	size := roundUp(header+data, mlx5abi.BlockSize)
	blocks := size / mlx5abi.BlockSize
	if most := min(int(d.limits.MaxSendWQEBB), maxRingSlots) / blocks; int(asked.MaxSendWR) > most {
		return tooLarge(fmt.Sprintf("sends of %d bytes each (fewer slices or inline bytes make them smaller)", size), asked.MaxSendWR, most)
	}
	shape.requestBlocks = blocks
	shape.sendBlocks = powerOfTwo(int(asked.MaxSendWR) * blocks)
	if kind != abi.QPTUD && kind != abi.QPTRawPacket { // an empty queue must have room for a bind
		shape.sendBlocks = max(shape.sendBlocks, powerOfTwo(bindBlocks))
	}
	shape.granted.MaxSendWR, shape.granted.MaxSendSGE = asked.MaxSendWR, asked.MaxSendSGE
	shape.granted.MaxInlineData = uint32(min(size-header, room) - inlinePrefix)
	return nil
}

func (d *driver) shapeRecv(shape *qpShape, asked abi.QPCap) error {
	if most := int(d.limits.MaxRQDescSz) / mlx5abi.SegmentSize; int(asked.MaxRecvSGE) > most {
		return tooLarge("slices in a receive", asked.MaxRecvSGE, most)
	}
	if most := min(int(d.limits.MaxRecvWR), maxRingSlots); int(asked.MaxRecvWR) > most {
		return tooLarge("receives", asked.MaxRecvWR, most)
	}
	shape.recvStride = powerOfTwo(int(asked.MaxRecvSGE)) * mlx5abi.SegmentSize
	// The send ring comes next, and must start on a block.
	shape.recvSlots = max(powerOfTwo(int(asked.MaxRecvWR)), mlx5abi.BlockSize/shape.recvStride)
	shape.granted.MaxRecvWR, shape.granted.MaxRecvSGE = uint32(shape.recvSlots), uint32(shape.recvStride/mlx5abi.SegmentSize)
	return nil
}
