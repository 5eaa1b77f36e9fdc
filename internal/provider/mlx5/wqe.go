package mlx5

import (
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

// segment is 16 bytes of a WQE, laid out as one of mlx5abi's segments. It is
// written as two words, which BlueFlame can read back straight from the CPU's
// store buffer.
type segment [2]uint64

// block is the unit of a send ring.
type block [segmentsPerBlock]segment

const (
	segmentsPerBlock = mlx5abi.BlockSize / mlx5abi.SegmentSize
	atomicSize       = 8
)

// words returns two big-endian 32-bit fields.
func words(first, second uint32) uint64 { return be64(uint64(first)<<32 | uint64(second)) }

// setData fills in a data segment. To the card a length of 0 means 2 GiB, so
// empty slices must be left out.
func (s *segment) setData(local *work.Local) {
	s[0], s[1] = words(local.Length&^mlx5abi.InlineSeg, local.Key), be64(local.Addr)
}

// setScatterList fills in the data segments of a receive.
func setScatterList(list []segment, locals []work.Local) {
	used := 0
	for i := range locals {
		if locals[i].Length > 0 {
			list[used].setData(&locals[i])
			used++
		}
	}
	if used < len(list) {
		list[used] = segment{words(0, mlx5abi.InvalidLKey), 0}
	}
}

// occupancy counts a queue's requests. The poster stores posted after it has
// filled their slots, and the poller stores retired after it has read them.
type occupancy struct {
	depth           uint32
	posted, retired counter
}

// fit returns how many of count new requests have room.
func (o *occupancy) fit(count int) (int, error) {
	if room := int(o.depth - (o.posted.Load() - o.retired.Load())); room < count {
		return room, work.ErrQueueFull
	}
	return count, nil
}

// clear empties the queue, and returns how many requests it held.
func (o *occupancy) clear() int {
	held := o.posted.Load() - o.retired.Load()
	o.posted.Store(0)
	o.retired.Store(0)
	return int(held)
}
