package connectx

import (
	"errors"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// A segment is a range of a key, or data that is inline in a WQE.
type segment struct {
	key          uint32
	addr, length uint64
	inline       []byte
}

// A list is the memory of one message.
type list []segment

const (
	segmentSize = 16
	endOfList   = 0x100   // a key that ends a receive's list
	countFlag   = 1 << 31 // in a send, inline data; in a receive, padding
)

func parseSegment(b []byte) segment {
	s := segment{key: ifc.WQEDataSegLKey.Get32(b), addr: ifc.WQEDataSegAddr.Get(b), length: ifc.WQEDataSegByteCount.Get(b) &^ countFlag}
	if s.length == 0 {
		s.length = 1 << 31
	}
	return s
}

func parseScatterList(b []byte) (l list) {
	for ; len(b) >= segmentSize && ifc.WQEDataSegLKey.Get(b) != endOfList; b = b[segmentSize:] {
		l = append(l, parseSegment(b))
	}
	return l
}

func parseGatherList(b []byte) (l list, err error) {
	const countSize = 4
	for len(b) >= segmentSize {
		count := ifc.WQEDataSegByteCount.Get(b)
		if count&countFlag == 0 {
			l = append(l, parseSegment(b))
			b = b[segmentSize:]
			continue
		}
		count &^= countFlag
		if countSize+count > uint64(len(b)) {
			return nil, errors.New("inline data runs past the end of its WQE")
		}
		l = append(l, segment{length: count, inline: b[countSize:][:count]})
		b = b[alignSegment(countSize+count):]
	}
	return l, nil
}

func alignSegment(size uint64) uint64 { return (size + segmentSize - 1) &^ (segmentSize - 1) }

func (l list) length() (total uint64) {
	for _, s := range l {
		total += s.length
	}
	return total
}

func (c *Card) authorizeList(l list, a access) error {
	for _, s := range l {
		if s.inline != nil {
			continue
		}
		if _, err := c.authorize(s, a); err != nil {
			return err
		}
	}
	return nil
}

// visitList calls f with each piece of memory behind a part of a list. The keys
// are looked up each time, so one that has gone meanwhile is an error.
func (c *Card) visitList(l list, a access, offset, length uint64, f func(piece []byte)) error {
	for _, s := range l {
		if length == 0 {
			break
		}
		if offset >= s.length {
			offset -= s.length
			continue
		}
		n := min(length, s.length-offset)
		if s.inline != nil {
			f(s.inline[offset:][:n])
		} else if err := c.visit(segment{key: s.key, addr: s.addr + offset, length: n}, a, f); err != nil {
			return err
		}
		offset = 0
		length -= n
	}
	if length > 0 {
		return errUntranslated
	}
	return nil
}

func (c *Card) gather(l list, a access, offset, length uint64) ([]byte, error) {
	data := make([]byte, 0, length)
	err := c.visitList(l, a, offset, length, func(piece []byte) { data = append(data, piece...) })
	return data, err
}

func (c *Card) scatter(l list, a access, offset uint64, data []byte) error {
	return c.visitList(l, a, offset, uint64(len(data)), func(piece []byte) { data = data[copy(piece, data):] })
}
