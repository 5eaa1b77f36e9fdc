// Package spead lets package capture receive and send SPEAD, as MeerKAT and the
// SKA do, in the 64-40 and 64-48 flavours.
//
// The ring holds the heaps' data without headers: by timestamp, then by the
// items that tell heaps apart, and then by heap offset. What is missing of a
// heap is filled with zeros. Descriptors are left out.
package spead

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/goverbs/goverbs/ringbuf/capture"
)

const (
	// DefaultTimestamp is the id of MeerKAT's timestamp item.
	DefaultTimestamp = 0x1600

	maxItems    = 8
	maxHeaps    = 1 << 16 // for each timestamp
	maxHeapSize = 1 << 30
)

// A Stream describes the heaps of a telescope.
type Stream struct {
	HeapSize int // bytes of data in each heap

	// Timestamp is the id of the immediate item that has a heap's time, by
	// default DefaultTimestamp. Step is its rise from one time to the next, by
	// default 1. First is its value at UTC_START, as in [capture.Sequence].
	Timestamp, Step uint64
	First           *uint64

	// Items tell apart the heaps of one time. The last varies fastest in the ring.
	Items []Item

	// AddressBits is the flavour to send: 40, or by default 48. A receiver takes
	// either.
	AddressBits int
}

// An Item is an immediate item, such as an antenna or a first channel.
type Item struct {
	ID     uint64
	Values []uint64 // in the order in which the ring holds them
}

func invalid(format string, args ...any) error {
	return &capture.ConfigError{Problem: fmt.Sprintf(format, args...)}
}

// complete sets the defaults, and returns the number of heaps for each time.
func (s *Stream) complete() (heaps int, err error) {
	s.Timestamp, s.Step = cmp.Or(s.Timestamp, DefaultTimestamp), cmp.Or(s.Step, 1)
	if s.HeapSize < 1 || s.HeapSize > maxHeapSize {
		return 0, invalid("SPEAD needs the bytes of data in a heap, from 1 to %d", maxHeapSize)
	}
	if len(s.Items) > maxItems {
		return 0, invalid("at most %d items can place a heap, not %d", maxItems, len(s.Items))
	}
	heaps = 1
	used := map[uint64]bool{s.Timestamp: true}
	for _, item := range s.Items {
		heaps *= min(len(item.Values), maxHeaps+1)
		switch {
		case used[item.ID] || item.ID <= itemStreamControl:
			return 0, invalid("item %#x is given twice, or is the protocol's own", item.ID)
		case len(item.Values) == 0 || len(slices.Compact(slices.Sorted(slices.Values(item.Values)))) < len(item.Values):
			return 0, invalid("item %#x needs its values, each once", item.ID)
		case heaps > maxHeaps:
			return 0, invalid("the items' values make more than %d heaps for each timestamp", maxHeaps)
		}
		used[item.ID] = true
	}
	return heaps, nil
}

// Configure makes a receiver take this stream, in ModeUDP or ModeRaw. Set its
// Header first, which gets RESOLUTION if it lacks that.
func (s Stream) Configure(cfg *capture.Config) error {
	heaps, err := s.complete()
	if err != nil {
		return err
	}
	f := &format{heapSize: uint64(s.HeapSize), timestamp: s.Timestamp}
	f.errNoTimestamp = fmt.Errorf("its heap has no immediate item %#x for a timestamp, or the packet with that was lost", s.Timestamp)
	for _, item := range s.Items {
		a := axis{id: item.ID, index: map[uint64]int{}}
		a.errOther = fmt.Errorf("its heap lacks the immediate item %#x, or has none of the values given for that", item.ID)
		for i, value := range item.Values {
			a.index[value] = i
		}
		f.axes = append(f.axes, a)
	}
	cfg.Format = &capture.Format{Locate: f.locate, Places: heaps, Step: s.Step, First: s.First, PlaceSize: s.HeapSize}
	if cfg.Header == nil {
		return nil
	}
	cfg.Header = cfg.Header.Clone()
	return cfg.Header.SetDefault("RESOLUTION", strconv.Itoa(heaps*s.HeapSize))
}

type axis struct {
	id       uint64
	index    map[uint64]int // by value
	errOther error
}

// A heap is where the packets with one heap counter belong.
type heap struct {
	address  int
	counter  uint64
	known    bool
	time     uint64
	place    int
	dataFrom uint64
	err      error
}

const recentBits = 14

type format struct {
	heapSize, timestamp uint64
	axes                []axis
	errNoTimestamp      error

	// Many senders put a heap's items in its first packet only.
	recent [1 << recentBits]heap
}

func (f *format) locate(b []byte, address int) (capture.Position, error) {
	var p packet
	if err := p.parse(b); err != nil {
		return capture.Position{}, err
	}
	const golden = 0x9e3779b97f4a7c15 // spreads counters of any stride
	h := &f.recent[(p.counter+uint64(address)<<48)*golden>>(64-recentBits)]
	if p.hasItems || !h.known || h.counter != p.counter || h.address != address {
		*h = heap{address: address, counter: p.counter, known: true}
		h.err = f.describe(h, &p)
	}
	from, to := max(p.offset, h.dataFrom), min(p.offset+uint64(len(p.payload)), h.dataFrom+f.heapSize)
	if h.err != nil || from >= to {
		return capture.Position{}, cmp.Or(h.err, capture.ErrNoData)
	}
	return capture.Position{
		Time: h.time, Bits: p.addressBits, Place: h.place,
		Offset: int(from - h.dataFrom), Payload: p.payload[from-p.offset : to-p.offset],
	}, nil
}

// describe reads from a packet's items where its heap belongs.
func (f *format) describe(h *heap, p *packet) error {
	size := p.heapSize
	if p.hasItems {
		if p.immediate(itemStreamControl) == streamStop {
			return capture.ErrEnd
		}
		from, to, ok := p.dataRange()
		if !ok {
			return capture.ErrNoData
		}
		h.dataFrom = from
		if to != absent {
			size = to - from
		}
	}
	h.time = p.immediate(f.timestamp)
	if h.time == absent {
		return f.errNoTimestamp
	}
	for _, a := range f.axes {
		i, ok := a.index[p.immediate(a.id)]
		if !ok {
			return a.errOther
		}
		h.place = h.place*len(a.index) + i
	}
	if size == absent { // this packet shows the least that it can be
		size = max(p.offset+uint64(len(p.payload)), h.dataFrom+f.heapSize) - h.dataFrom
	}
	if size != f.heapSize {
		return fmt.Errorf("its heap has %d bytes of data, and not the %d given", size, f.heapSize)
	}
	return nil
}
