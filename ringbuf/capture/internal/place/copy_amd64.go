package place

import "unsafe"

const (
	wordSize = 8

	// Shorter copies fill too few cache lines to gain.
	minStreamed = 256
)

// copyToRing is copy for memory that is not in the cache. It writes past the
// cache, and so fetches nothing first, in whatever order the packets come. Call
// finishCopies before handing the memory to a reader.
func copyToRing(dst, src []byte) {
	if len(src) < minStreamed {
		copy(dst, src)
		return
	}
	head := int(-uintptr(unsafe.Pointer(&dst[0])) % wordSize)
	words := (len(src) - head) / wordSize
	tail := head + words*wordSize
	copy(dst[:head], src)
	streamWords(&dst[head:tail][0], &src[head], words)
	copy(dst[tail:], src[tail:])
}

// streamWords copies three or more words to a dst that is aligned to a word.
//
//go:noescape
func streamWords(dst, src *byte, words int)

// finishCopies orders what copyToRing wrote before all later stores.
func finishCopies()
