//go:build linux

package shmipc

import "math/bits"

// No call may see what an earlier one left in the segment. So the client zeroes
// an input that it builds in place, and the server zeroes the output room.
//
// A call with InPlace.SkipZeroing may see its own member's old bytes, and no
// others. For that, each word of the data bitmap has a history word of the same
// form: the member that held the blocks last, and a bit for each block that it
// has zeroed since then.

// noteBlocks records that this member is about to use the blocks of r. With
// zeroForeign, it also zeroes those that may hold another member's bytes.
func (s *Segment) noteBlocks(r run, zeroForeign bool) {
	shift := s.dataMap.shift
	for w := r.first >> shift; w<<shift < r.first+r.count; w++ {
		// We hold this word's blocks, so only our own goroutines race for its history.
		history := &s.dataHistory[w]
		if old := history.Load(); wordOwner(old) != s.id {
			history.CompareAndSwap(old, uint64(s.id)<<32)
		}
		if !zeroForeign {
			continue
		}
		foreign := s.dataMap.mask(w, r) &^ uint32(history.Load())
		if foreign == 0 {
			continue
		}
		for rest := foreign; rest != 0; rest &= rest - 1 {
			clear(s.blockBytes(run{w<<shift + bits.TrailingZeros32(rest), 1}))
		}
		history.Or(uint64(foreign))
	}
}
