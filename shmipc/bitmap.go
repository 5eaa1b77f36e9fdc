//go:build linux

package shmipc

import (
	"math/bits"
	"sync/atomic"
)

// A bitmap allocates runs of nodes or blocks without a lock. Each word has up
// to 32 bits under the id of the one member that may set them, and is 0 when
// none is set. Taking a unit and recording who took it are thus one step.
type bitmap struct {
	words []atomic.Uint64
	total int
	shift uint8 // a word covers 1<<shift units
}

// A run is a range of units.
type run struct{ first, count int }

// bitmapShift keeps at least 128 words where it can, so that a member with a
// single unit keeps few from the others.
func bitmapShift(total int) uint8 { return uint8(min(max(bits.Len(uint(total))-8, 0), 5)) }

func bitmapWords(total int) int { return (total-1)>>bitmapShift(total) + 1 }

func newBitmap(words []atomic.Uint64, total int) bitmap {
	return bitmap{words: words, total: total, shift: bitmapShift(total)}
}

func wordOwner(word uint64) memberID { return memberID(word >> 32) }

// mask gives the bits of word w that lie in r.
func (b *bitmap) mask(w int, r run) uint32 {
	base := w << b.shift
	low, high := max(r.first-base, 0), min(r.first+r.count-base, 1<<b.shift)
	if low >= high {
		return 0
	}
	return uint32(uint64(1)<<high - uint64(1)<<low)
}

// take claims count units in a row: at hint if it can, or else the first that
// are free from start on, wrapping round.
func (b *bitmap) take(owner memberID, count, hint, start int) (first int, ok bool) {
	if hint+count <= b.total && b.claim(owner, run{hint, count}) {
		return hint, true
	}
	if first, ok = b.search(owner, count, start); !ok && start > 0 {
		return b.search(owner, count, 0)
	}
	return first, ok
}

// takeOne is take for a single unit, from hint on.
func (b *bitmap) takeOne(owner memberID, hint int) (int, bool) {
	if b.set(hint>>b.shift, owner, b.bit(hint)) {
		step(stepClaimed)
		return hint, true
	}
	return b.take(owner, 1, hint, hint)
}

func (b *bitmap) bit(unit int) uint32 { return 1 << (unit & (1<<b.shift - 1)) }

func (b *bitmap) releaseOne(owner memberID, unit int) { b.clear(unit>>b.shift, owner, b.bit(unit)) }

func (b *bitmap) search(owner memberID, count, first int) (int, bool) {
	width := 1 << b.shift
	for next := first; first+count <= b.total; {
		word := b.words[next>>b.shift].Load()
		wordEnd := next&^(width-1) + width
		switch {
		case word == 0:
			next = wordEnd
		case wordOwner(word) != owner:
			first, next = wordEnd, wordEnd
		case word>>(next&(width-1))&1 != 0:
			next++
			first = next
		default:
			next++
		}
		if next-first >= count {
			if b.claim(owner, run{first, count}) {
				return first, true
			}
			first++
			next = first
		}
	}
	return 0, false
}

// claim takes all of r or nothing.
func (b *bitmap) claim(owner memberID, r run) bool {
	for w := r.first >> b.shift; w<<b.shift < r.first+r.count; w++ {
		if !b.set(w, owner, b.mask(w, r)) {
			b.release(owner, run{r.first, w<<b.shift - r.first})
			return false
		}
	}
	step(stepClaimed)
	return true
}

func (b *bitmap) set(w int, owner memberID, mask uint32) bool {
	for range maxRetries {
		word := b.words[w].Load()
		if word != 0 && (wordOwner(word) != owner || uint32(word)&mask != 0) {
			return false
		}
		if b.words[w].CompareAndSwap(word, word|uint64(owner)<<32|uint64(mask)) {
			return true
		}
	}
	return false
}

func (b *bitmap) release(owner memberID, r run) {
	if r.count <= 0 {
		return
	}
	for w := r.first >> b.shift; w<<b.shift < r.first+r.count; w++ {
		b.clear(w, owner, b.mask(w, r))
	}
}

func (b *bitmap) clear(w int, owner memberID, mask uint32) {
	for range maxRetries {
		word := b.words[w].Load()
		if wordOwner(word) != owner {
			return
		}
		rest := word &^ uint64(mask)
		if uint32(rest) == 0 {
			rest = 0
		}
		if b.words[w].CompareAndSwap(word, rest) {
			return
		}
	}
}

// releaseAll frees all that owner holds outside keep.
func (b *bitmap) releaseAll(owner memberID, keep []run) {
	for w := range b.words {
		if wordOwner(b.words[w].Load()) != owner {
			continue
		}
		var kept uint32
		for _, r := range keep {
			kept |= b.mask(w, r)
		}
		b.clear(w, owner, ^kept)
	}
}

// holders calls visit with the owner and the number of units of each word in use.
func (b *bitmap) holders(visit func(owner memberID, units int)) {
	for w := range b.words {
		if word := b.words[w].Load(); word != 0 {
			visit(wordOwner(word), bits.OnesCount32(uint32(word)&b.mask(w, run{0, b.total})))
		}
	}
}
