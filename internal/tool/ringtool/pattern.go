package ringtool

import "encoding/binary"

// A Pattern is an endless stream of test data in which each 8 bytes hold their
// own offset, little-endian, so that anything out of place shows. The zero
// value starts at offset 0.
type Pattern struct {
	offset uint64
}

// Read implements io.Reader.
func (p *Pattern) Read(b []byte) (int, error) {
	for rest := b; len(rest) > 0; {
		n, within := 8, p.offset%8
		if within == 0 && len(rest) >= n {
			binary.LittleEndian.PutUint64(rest, p.offset)
		} else {
			n, rest[0] = 1, byte((p.offset-within)>>(8*within))
		}
		rest, p.offset = rest[n:], p.offset+uint64(n)
	}
	return len(b), nil
}
