package transferload

// The region always holds one pattern, whoever wrote it last, so any number of
// runs may verify it, at once or in turn. Each 8-byte word has its writer (16
// bits), the writer's round (8 bits), and 40 bits that depend on its offset alone.

import "encoding/binary"

const (
	wordSize   = 8
	writerMask = 1<<16 - 1
	stampMask  = 1<<24 - 1
)

// A stamp says who wrote a word, and when. The server's is zero.
type stamp uint64

func newStamp(writer uint16, round uint8) stamp { return stamp(writer) | stamp(round)<<16 }

func (s stamp) word(offset int) uint64 {
	const odd = 0x9e3779b97f4a7c15
	return uint64(offset+1)*odd&^stampMask | uint64(s)
}

// fill writes the pattern of the region from offset on, which starts a word.
func (s stamp) fill(block []byte, offset int) {
	for ; len(block) >= wordSize; block, offset = block[wordSize:], offset+wordSize {
		binary.LittleEndian.PutUint64(block, s.word(offset))
	}
	var last [wordSize]byte
	binary.LittleEndian.PutUint64(last[:], s.word(offset))
	copy(block, last[:])
}

// intact reports whether block has the pattern from offset on. If it was just
// written with a stamp, only another run's may stand in place of that.
func intact(block []byte, offset int, written stamp) bool {
	for at := 0; at < len(block); at += wordSize {
		want := written.word(offset + at)
		got := wordAt(block[at:], want)
		if got == want {
			continue
		}
		writer := got & writerMask
		stale := written != 0 && (writer == 0 || writer == uint64(written)&writerMask)
		if stale || got&^stampMask != want&^stampMask {
			return false
		}
	}
	return true
}

// wordAt takes the bytes that a short block lacks from filler.
func wordAt(block []byte, filler uint64) uint64 {
	if len(block) >= wordSize {
		return binary.LittleEndian.Uint64(block)
	}
	word := binary.LittleEndian.AppendUint64(nil, filler)
	copy(word, block)
	return binary.LittleEndian.Uint64(word)
}
