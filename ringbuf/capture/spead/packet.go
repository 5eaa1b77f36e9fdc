package spead

import (
	"encoding/binary"
	"errors"
	"math"
)

// Items that the protocol defines.
const (
	// HeapCounter numbers the heaps. It can serve as the timestamp.
	HeapCounter = 1

	itemHeapSize      = 2
	itemHeapOffset    = 3
	itemPayloadLength = 4
	itemDescriptor    = 5
	itemStreamControl = 6

	streamStop = 2
)

const (
	magic        = 0x5304 // 'S', and version 4
	pointerSize  = 8
	immediateBit = 1 << 63
	absent       = math.MaxUint64
)

// A packet is a header of 8 bytes, item pointers, and a part of a heap.
type packet struct {
	addressBits int
	pointers    []byte
	payload     []byte

	counter, heapSize, offset uint64
	hasItems                  bool // beyond those that every packet has
}

var (
	errNotSPEAD  = errors.New("it is not SPEAD version 4 with 64-bit item pointers")
	errMalformed = errors.New("it lacks a SPEAD heap counter or payload length, or is cut short")
)

func (p *packet) parse(b []byte) error {
	if len(b) < pointerSize || binary.BigEndian.Uint16(b) != magic || b[2] == 0 || b[3] == 0 || int(b[2])+int(b[3]) != pointerSize {
		return errNotSPEAD
	}
	end := pointerSize * (1 + int(binary.BigEndian.Uint16(b[6:])))
	if end > len(b) {
		return errMalformed
	}
	*p = packet{addressBits: 8 * int(b[3]), pointers: b[pointerSize:end], counter: absent, heapSize: absent}
	var length uint64 = absent
	for i := range p.count() {
		switch id, value, immediate := p.item(i); {
		case !immediate || id > itemPayloadLength:
			p.hasItems = true
		case id == HeapCounter:
			p.counter = value
		case id == itemHeapSize:
			p.heapSize = value
		case id == itemHeapOffset:
			p.offset = value
		case id == itemPayloadLength:
			length = value
		}
	}
	if p.counter == absent || length > uint64(len(b)-end) {
		return errMalformed
	}
	p.payload = b[end:][:length]
	return nil
}

func (p *packet) count() int { return len(p.pointers) / pointerSize }

// item returns an item's value if it is immediate, and else its heap offset.
func (p *packet) item(i int) (id, value uint64, immediate bool) {
	pointer := binary.BigEndian.Uint64(p.pointers[i*pointerSize:])
	return pointer &^ immediateBit >> p.addressBits, pointer & (1<<p.addressBits - 1), pointer&immediateBit != 0
}

// immediate returns the value of an immediate item, or absent.
func (p *packet) immediate(want uint64) uint64 {
	for i := range p.count() {
		if id, value, immediate := p.item(i); immediate && id == want {
			return value
		}
	}
	return absent
}

// dataRange returns the part of the heap that holds the values of the sender's
// own items, between any descriptors, and whether there is such a part.
func (p *packet) dataRange() (from, to uint64, ok bool) {
	from, to = absent, p.heapSize
	described := false
	for i := range p.count() {
		id, offset, immediate := p.item(i)
		if !immediate && id > itemStreamControl {
			from = min(from, offset)
		}
		described = described || id == itemDescriptor
	}
	switch {
	case from == absent: // a heap of immediate items has a few bytes of padding
		return 0, to, !described && to > pointerSize
	case !described:
		return from, to, true
	}
	for i := range p.count() {
		if id, offset, immediate := p.item(i); !immediate && id == itemDescriptor && offset > from {
			to = min(to, offset)
		}
	}
	return from, to, true
}
