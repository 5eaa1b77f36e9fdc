package capture

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/goverbs/goverbs/ringbuf/capture/internal/place"
)

// A packetSource fills receives in the order in which they were posted.
type packetSource interface {
	// scratch returns the memory for receives that have no place in the ring.
	scratch() []byte

	post(place.Target)

	// flush hands the receives from post to the device.
	flush() error

	// receive returns the packets that have arrived, until the next call. If
	// wait is set it waits for one until ctx ends.
	receive(ctx context.Context, wait bool) ([]arrival, error)

	// forgets reports whether receive cancels the receives that it didn't fill.
	forgets() bool
}

// An arrival is a packet in its receive.
type arrival struct {
	length int    // all of it, with any framing
	prefix []byte // the part before the target
}

// A packetStream is a stream in any mode but ModeWrite.
type packetStream struct {
	cfg    *Config
	layout layout
	sink   *sink
	source packetSource
	placer *place.Placer
	ticker ticker

	connected    bool // so an end mark can't be left over from the last stream
	ended        bool
	hasRoom      bool
	since, heard time.Time // of the first packet, and of the latest

	wrongLength, lost int64
}

func newPacketStream(r *Receiver, source packetSource) (stream, error) {
	ring := r.sink.ring
	s := &packetStream{cfg: &r.cfg, layout: r.layout, sink: r.sink, source: source}
	s.connected = r.cfg.Mode == ModeSend || r.cfg.Mode == ModeUD && r.cfg.Static == nil
	s.placer = place.New(r.sink, place.Config{
		Blocks: ring.Blocks(), BlockSize: ring.BlockSize(), PacketSize: r.layout.stored, Depth: r.layout.depth,
		Numbering: r.cfg.Sequence.numbering(), Scratch: source.scratch(), Drop: r.cfg.Drop,
	})
	return s, s.refill()
}

func (s *packetStream) state() (ended, hasRoom bool) { return s.ended, s.hasRoom }

func (s *packetStream) count(total *Stats) {
	c := &s.placer.Counts
	total.Packets += c.Placed
	total.Moved += c.Moved
	total.Missing += c.Missing
	total.Dropped += c.Dropped
	total.Late += c.Late
	total.Duplicates += c.Duplicates
	total.Stray += c.Stray
	total.WrongLength += s.wrongLength
	total.Lost += s.lost
}

func (s *packetStream) refill() error {
	for {
		target, ok, err := s.placer.Post()
		if !ok {
			s.hasRoom = s.placer.Pending() > 0
			return errors.Join(err, s.source.flush())
		}
		s.source.post(target)
	}
}

func (s *packetStream) step(ctx context.Context, wait bool) (bool, error) {
	if err := s.refill(); err != nil {
		return false, err
	}
	if wait && !s.hasRoom {
		if err := s.sink.await(s.ticker.next(ctx)); err != nil {
			return false, err
		}
		wait = false
	}
	arrivals, err := s.source.receive(s.ticker.next(ctx), wait)
	for i := 0; i < len(arrivals) && err == nil; i++ {
		err = s.take(arrivals[i])
	}
	if s.source.forgets() {
		s.placer.Cancel()
	}
	now := time.Now()
	if len(arrivals) > 0 {
		s.heard = now
	}
	skipped, started := s.placer.Started()
	if started && s.since.IsZero() {
		s.since = now
	}
	if err == nil && started && s.sink.opened > 0 {
		if err = s.sink.begin(ctx, s.since, skipped*int64(s.layout.stored)); err == nil {
			err = s.placer.Publish(now.Sub(s.heard) >= tick)
		}
	}
	if err == nil && s.placer.Restarted() {
		err = errRestarted
	}
	return len(arrivals) > 0, err
}

func (s *packetStream) take(a arrival) error {
	data := s.placer.Oldest().Data
	at := func(i int) byte { // counting from the start of the packet
		i += s.layout.framing
		if i >= len(a.prefix) {
			return data[i-len(a.prefix)]
		}
		return a.prefix[i]
	}
	whole := a.length == s.layout.prefix+s.layout.stored
	if whole && !s.ended {
		var number uint64
		for i, sequence := 0, &s.cfg.Sequence; i < sequence.Width; i++ {
			number |= uint64(at(sequence.Offset+i)) << sequence.shift(i)
		}
		return s.placer.Arrive(number)
	}
	var text []byte
	if a.length == s.layout.framing+endMarkSize {
		for i := range endMarkSize {
			text = append(text, at(i))
		}
	}
	s.placer.Discard()
	switch mark, isMark := parseEndMark(text); {
	case whole: // behind the end mark
		s.placer.Late++
	case !isMark:
		s.wrongLength++
		if s.wrongLength == 1 {
			slog.Warn("leaving out packets of the wrong length", "got", a.length-s.layout.framing, "want", s.cfg.PacketSize)
		}
	case !s.ended:
		s.end(mark)
	}
	return nil
}

func (s *packetStream) end(mark endMark) {
	_, started := s.placer.Started()
	s.ended = started || s.connected
	if !s.ended {
		return
	}
	if mark.numbered {
		s.placer.EndBefore(mark.next)
	}
	s.lost = max(mark.count-s.placer.Covered(), 0)
	if s.lost > 0 {
		slog.Warn("packets were lost and could not be replaced with zeros, so later data stands too early", "packets", s.lost)
	}
}

func (s *packetStream) finish(ctx context.Context) error {
	s.ticker.stop()
	s.placer.Cancel()
	for s.sink.begun {
		done, err := s.placer.CatchUp()
		if err == nil && !done {
			err = s.sink.await(ctx)
		}
		if err != nil {
			return err
		}
		if done || ctx.Err() != nil {
			break
		}
	}
	n, err := s.placer.Finish()
	if err != nil {
		return err
	}
	return s.sink.end(ctx, n)
}
