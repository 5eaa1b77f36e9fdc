package spead

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"math/bits"
	"slices"

	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/capture/internal/payload"
)

// dataItem is the id under which a sender's data goes, as at MeerKAT.
const dataItem = 0x4300

// ConfigureSender makes a sender put its data in heaps of this stream, with all
// items in every packet, and end with a stop heap. Its PacketSize, which must be
// set first, is then the size of the longest packet.
func (s Stream) ConfigureSender(cfg *capture.SendConfig) error {
	heaps, err := s.complete()
	if err != nil {
		return err
	}
	s.AddressBits = cmp.Or(s.AddressBits, 48)
	e := &encoder{Stream: s, heaps: uint64(heaps), offset: s.HeapSize}
	headerSize := pointerSize * (7 + len(s.Items))
	switch {
	case s.AddressBits != 40 && s.AddressBits != 48:
		return invalid("the SPEAD flavours are 64-40 and 64-48, not 64-%d", s.AddressBits)
	case cfg.Mode != capture.ModeUDP && cfg.Mode != capture.ModeRaw || cfg.HeaderSize != 0:
		return invalid("SPEAD is sent in udp or raw mode, with nothing before its own header")
	case cmp.Or(cfg.PacketSize, capture.DefaultPacketSize) <= headerSize:
		return invalid("packets of %d bytes have no room beside a SPEAD header of %d", cfg.PacketSize, headerSize)
	}
	for _, item := range append([]Item{{ID: s.Timestamp, Values: []uint64{0}}}, s.Items...) {
		if bits.Len64(item.ID) > 63-s.AddressBits || bits.Len64(slices.Max(item.Values)) > s.AddressBits {
			return invalid("item %#x or its values don't fit the flavour 64-%d", item.ID, s.AddressBits)
		}
	}
	e.data = make([]byte, s.HeapSize)
	cfg.Encoder = e.encode
	return nil
}

type encoder struct {
	Stream
	heaps   uint64 // for each time
	count   uint64 // of heaps begun
	data    []byte // of the current heap
	offset  int    // of the next packet in that
	stopped bool
}

func (e *encoder) encode(packet []byte, data io.Reader) (int, error) {
	if e.stopped {
		return 0, io.EOF
	}
	if e.offset == e.HeapSize {
		e.count++
		err := payload.ReadPadded(data, e.data)
		if errors.Is(err, io.EOF) {
			e.stopped = true
			return len(e.appendStop(packet[:0])), nil
		} else if err != nil {
			return 0, err
		}
		e.offset = 0
	}
	length := min(e.HeapSize-e.offset, len(packet)-len(e.appendHeader(packet[:0], 0)))
	packet = append(e.appendHeader(packet[:0], length), e.data[e.offset:][:length]...)
	e.offset += length
	return len(packet), nil
}

func (e *encoder) appendImmediate(b []byte, id, value uint64) []byte {
	return binary.BigEndian.AppendUint64(b, immediateBit|id<<e.AddressBits|value&(1<<e.AddressBits-1))
}

// appendStart writes the header, and the four items that every packet has.
func (e *encoder) appendStart(b []byte, moreItems int, counter uint64, heapSize, offset, length int) []byte {
	b = binary.BigEndian.AppendUint16(b, magic)
	b = append(b, byte(pointerSize-e.AddressBits/8), byte(e.AddressBits/8), 0, 0)
	b = binary.BigEndian.AppendUint16(b, uint16(4+moreItems))
	b = e.appendImmediate(b, HeapCounter, counter)
	b = e.appendImmediate(b, itemHeapSize, uint64(heapSize))
	b = e.appendImmediate(b, itemHeapOffset, uint64(offset))
	return e.appendImmediate(b, itemPayloadLength, uint64(length))
}

func (e *encoder) appendHeader(b []byte, length int) []byte {
	step, place := (e.count-1)/e.heaps, (e.count-1)%e.heaps
	timestamp := step * e.Step
	if e.First != nil {
		timestamp += *e.First
	}
	if e.Timestamp == HeapCounter {
		b = e.appendStart(b, 1+len(e.Items), timestamp, e.HeapSize, e.offset, length)
	} else {
		b = e.appendStart(b, 2+len(e.Items), e.count, e.HeapSize, e.offset, length)
		b = e.appendImmediate(b, e.Timestamp, timestamp)
	}
	for _, item := range slices.Backward(e.Items) {
		b = e.appendImmediate(b, item.ID, item.Values[place%uint64(len(item.Values))])
		place /= uint64(len(item.Values))
	}
	return binary.BigEndian.AppendUint64(b, dataItem<<e.AddressBits)
}

func (e *encoder) appendStop(b []byte) []byte {
	return e.appendImmediate(e.appendStart(b, 1, absent, 0, 0, 0), itemStreamControl, streamStop)
}
