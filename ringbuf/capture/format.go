package capture

import (
	"errors"
	"io"
	"time"
)

// A Format reads from each packet where it belongs. Time passes in steps, and
// each step has the same places, such as one for each antenna. The ring holds
// them by time and then by place.
//
// Only Locate is required. Packages vdif and spead make Formats.
type Format struct {
	// Locate reads a packet that came to the given one of the receiver's
	// addresses, counted from 0. It is called from one goroutine, and must not
	// keep the packet. A packet that it refuses is counted as stray, unless the
	// error matches [ErrNoData], [ErrEnd] or [ErrTimeUnknown].
	Locate func(packet []byte, address int) (Position, error)

	// HeaderSize, if not 0, is the most leading bytes that Locate reads. It may
	// then be given no more, which saves a copy in the RDMA modes.
	HeaderSize int

	Places int    // in each step, up to 65536; 1 by default
	Step   uint64 // from one step's Time to the next; 1 by default

	// First is the Time at UTC_START, as [Sequence.First] is.
	First *uint64

	// Clock is for packets that carry the date. It returns the whole second in
	// which a Time lies, and the steps since. They set UTC_START and OBS_OFFSET.
	Clock func(t uint64) (second time.Time, steps int64)

	// Fill may write to a missing place, which holds zeros. The model is the
	// start of a stored packet: one of the same place if there has been any.
	Fill func(data []byte, at Position, model []byte)

	// PlaceSize, if not 0, is the size of a place that takes several packets.
	// Packets may then have any length, and only each one's Payload is stored.
	// That needs ModeUDP or ModeRaw.
	PlaceSize int
}

// A Position is where a packet belongs.
type Position struct {
	Time  uint64
	Bits  int // the width at which Time wraps; 64 by default
	Place int // from 0 to Format.Places-1

	// With Format.PlaceSize: the part of the packet to store, and its offset in
	// the place.
	Payload []byte
	Offset  int
}

var (
	// ErrNoData from Format.Locate passes over a packet without counting it.
	ErrNoData = errors.New("the packet has no data")

	// ErrEnd from Format.Locate says that the sender has ended its stream.
	ErrEnd = errors.New("the stream has ended")

	// ErrTimeUnknown is matched by the error of a Run that stopped rather than
	// store data at a wrong time. Format.Locate may return it too; Run fails at
	// the third such packet of an observation.
	ErrTimeUnknown = errors.New("the time of the data can't be known")
)

// An Encoder makes a sender's packets. It reads data, writes the next packet,
// and returns its length. It returns io.EOF once there are no more.
type Encoder func(packet []byte, data io.Reader) (length int, err error)

const maxPlaces = 1 << 16

func (f *Format) check(mode Mode) error {
	switch {
	case f.Locate == nil:
		return invalid("a format needs a Locate function")
	case mode == ModeWrite:
		return invalid("write mode has no packets to read a format from")
	case f.Places < 0 || f.Places > maxPlaces:
		return invalid("a step has 1 to %d places, not %d", maxPlaces, f.Places)
	case f.HeaderSize < 0 || f.PlaceSize < 0 || f.Step >= 1<<63:
		return invalid("a format's sizes can't be negative, and its step must be below 2^63")
	case f.PlaceSize > 0 && !mode.isUDP():
		return invalid("packets of varying length need udp or raw mode")
	}
	return nil
}

var errOutsideStep = errors.New("its format put it outside the places of a step")

// verify checks a Position from Locate.
func (f *Format) verify(at *Position) error {
	switch {
	case at.Place < 0 || at.Place >= f.Places || at.Bits < 0 || at.Bits == 1 || at.Bits > 64:
		return errOutsideStep
	case f.PlaceSize == 0:
	case len(at.Payload) == 0:
		return ErrNoData
	case at.Offset < 0 || at.Offset > f.PlaceSize-len(at.Payload):
		return errOutsideStep
	}
	return nil
}
