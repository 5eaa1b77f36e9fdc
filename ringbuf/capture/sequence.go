package capture

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"math/bits"
	"slices"

	"github.com/goverbs/goverbs/ringbuf/capture/internal/payload"
)

// Sequence says where packets carry their number. The zero value means nowhere.
type Sequence struct {
	Offset       int    // from the start of the packet; for UDP, of its payload
	Width        int    // 1 to 8 bytes; numbers wrap
	LittleEndian bool   // the default is network order
	Step         uint64 // from one packet to the next; 1 by default

	// First is the number of the packet at UTC_START. A receiver ignores
	// earlier ones, and if it joins later it advances OBS_OFFSET to match,
	// unless it has to stamp UTC_START itself. By default a receiver counts
	// from the first packet to arrive, and a sender from 0.
	First *uint64
}

// Sources says where packets name their source, such as an antenna. Each source
// sends one packet for each sequence number. The zero value means one source.
type Sources struct {
	Offset, Width int      // as in Sequence, whose byte order applies
	IDs           []uint64 // in the order in which the ring holds them
}

// A field is an unsigned number in a packet.
type field struct {
	offset, width int
	littleEndian  bool
}

func (s Sequence) field() field          { return field{s.Offset, s.Width, s.LittleEndian} }
func (s Sources) field(q Sequence) field { return field{s.Offset, s.Width, q.LittleEndian} }

func (f field) end() int { return f.offset + f.width }

func (f field) read(packet []byte) uint64 {
	var b [8]byte
	if f.littleEndian {
		copy(b[:], packet[f.offset:f.end()])
		return binary.LittleEndian.Uint64(b[:])
	}
	copy(b[8-f.width:], packet[f.offset:f.end()])
	return binary.BigEndian.Uint64(b[:])
}

func (f field) write(packet []byte, n uint64) {
	var b [8]byte
	if f.littleEndian {
		binary.LittleEndian.PutUint64(b[:], n)
		copy(packet[f.offset:f.end()], b[:])
		return
	}
	binary.BigEndian.PutUint64(b[:], n)
	copy(packet[f.offset:f.end()], b[8-f.width:])
}

func (f field) check(what string, packetSize int) error {
	switch {
	case f.width < 1 || f.width > 8:
		return invalid("a %s is 1 to 8 bytes wide, not %d", what, f.width)
	case f.offset < 0 || f.offset > packetSize-f.width:
		return invalid("a %s of %d bytes at offset %d lies outside a packet of %d", what, f.width, f.offset, packetSize)
	}
	return nil
}

func (s Sequence) check(packetSize int) error {
	if s == (Sequence{}) {
		return nil
	}
	if err := s.field().check("sequence number", packetSize); err != nil {
		return err
	}
	if s.Step >= 1<<(8*s.Width-1) {
		return invalid("a step of %d is too large for sequence numbers of %d bytes", s.Step, s.Width)
	}
	return nil
}

func (s Sources) check(packetSize int, q Sequence) error {
	if s.Offset == 0 && s.Width == 0 && len(s.IDs) == 0 {
		return nil
	}
	id := s.field(q)
	if err := id.check("source id", packetSize); err != nil {
		return err
	}
	switch sorted := slices.Sorted(slices.Values(s.IDs)); {
	case q.Width == 0:
		return invalid("several sources can be interleaved only by their sequence numbers")
	case id.offset < q.field().end() && q.Offset < id.end():
		return invalid("the source id at offset %d overlaps the sequence number at offset %d", s.Offset, q.Offset)
	case len(sorted) == 0 || len(sorted) > maxPlaces:
		return invalid("give 1 to %d source ids, not %d", maxPlaces, len(sorted))
	case bits.Len64(sorted[len(sorted)-1]) > 8*s.Width:
		return invalid("the source id %d doesn't fit in %d byte(s)", sorted[len(sorted)-1], s.Width)
	case len(slices.Compact(sorted)) < len(s.IDs):
		return invalid("a source id is given twice")
	}
	return nil
}

var errOtherSource = errors.New("its source id is not among those given")

// format reads the sequence number, and any source id.
func (s Sequence) format(sources Sources) Format {
	number, id := s.field(), sources.field(s)
	places := make(map[uint64]int, len(sources.IDs))
	for i, id := range sources.IDs {
		places[id] = i
	}
	locate := func(packet []byte, _ int) (Position, error) {
		at := Position{Time: number.read(packet), Bits: 8 * number.width}
		if id.width == 0 {
			return at, nil
		}
		place, ok := places[id.read(packet)]
		if !ok {
			return at, errOtherSource
		}
		at.Place = place
		return at, nil
	}
	return Format{Locate: locate, HeaderSize: max(number.end(), id.end(), 1), Places: len(places), Step: s.Step, First: s.First}
}

// A plainEncoder puts data behind a header of zeros, and numbers the packets.
type plainEncoder struct {
	cfg   *SendConfig
	count uint64
}

// number returns the sequence number of the next packet, and its source's place.
func (e *plainEncoder) number() (number, place uint64) {
	q, places := e.cfg.Sequence, uint64(max(len(e.cfg.Sources.IDs), 1))
	if q.First != nil {
		number = *q.First
	}
	return number + e.count/places*cmp.Or(q.Step, 1), e.count % places
}

func (e *plainEncoder) encode(packet []byte, data io.Reader) (int, error) {
	if err := payload.ReadPadded(data, packet[e.cfg.HeaderSize:]); err != nil {
		return 0, err
	}
	clear(packet[:e.cfg.HeaderSize])
	number, place := e.number()
	err := e.put(packet, e.cfg.Sequence.field(), number)
	if sources := e.cfg.Sources; err == nil && sources.Width > 0 {
		err = e.put(packet, sources.field(e.cfg.Sequence), sources.IDs[place])
	}
	e.count++
	return len(packet), err
}

// put writes a field, unless that would destroy data.
func (e *plainEncoder) put(packet []byte, f field, n uint64) error {
	was := f.read(packet)
	f.write(packet, n)
	if was == 0 || was == f.read(packet) || e.cfg.Overwrite {
		return nil
	}
	room := max(e.cfg.Sequence.field().end(), e.cfg.Sources.field(e.cfg.Sequence).end())
	return invalid("a packet's numbers would overwrite its data: make room for them before it, with --strip %d at both ends", room)
}
