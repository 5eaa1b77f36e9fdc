package capture

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture/internal/place"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

// A sink is the ring as one observation after another sees it. Blocks must be
// open before data comes, and the header can be stamped only after. So the
// writer stays paused until then, and a receiver that gets nothing leaves
// nothing in the ring.
type sink struct {
	ring   *ringbuf.Ring
	memory []byte
	writer *dada.Writer
	data   *ringbuf.Writer
	header *dada.Header

	oldest       uint64 // the number of the oldest open block
	opened, lent int    // blocks; the last opened may not have been lent yet
	begun        bool

	observations, bytes int64
}

func lockSink(ctx context.Context, ring *ringbuf.Ring, header *dada.Header) (*sink, error) {
	w, err := dada.LockWriter(ctx, ring)
	if err != nil {
		return nil, err
	}
	s := &sink{ring: ring, memory: ring.Memory(), writer: w, data: w.Data(), header: header.Clone()}
	if !s.data.InTransfer() {
		if err := s.data.Pause(); err != nil {
			return nil, errors.Join(err, w.Close())
		}
	}
	return s, nil
}

func (s *sink) note(b ringbuf.Block, err error) error {
	if err == nil {
		s.oldest = b.Number - uint64(s.opened)
		s.opened++
	}
	return err
}

// Open implements place.Ring.
func (s *sink) Open() (place.Block, bool, error) {
	if s.lent == s.opened {
		if err := s.note(s.data.TryNext()); errors.Is(err, ringbuf.ErrFull) {
			return place.Block{}, false, nil
		} else if err != nil {
			return place.Block{}, false, err
		}
	}
	slot := int((s.oldest + uint64(s.lent)) % uint64(s.ring.Blocks()))
	s.lent++
	return place.Block{Data: s.memory[slot*s.ring.Stride():][:s.ring.BlockSize()], Slot: slot}, true, nil
}

// Commit implements place.Ring.
func (s *sink) Commit() error {
	s.oldest++
	s.opened--
	s.lent--
	s.bytes += int64(s.ring.BlockSize())
	return s.data.Commit()
}

// await waits until Open will succeed or ctx ends, unless all blocks are open.
func (s *sink) await(ctx context.Context) error {
	if s.opened > s.lent || s.opened == s.ring.Blocks() {
		return nil
	}
	if err := s.note(s.data.Next(ctx)); !isTimeout(err) {
		return err
	}
	return nil
}

// begin publishes the header, if that hasn't been done. The ring's data starts
// the given number of bytes into the stream.
func (s *sink) begin(ctx context.Context, at time.Time, skipped int64) error {
	if s.begun {
		return nil
	}
	h := s.header.Clone()
	if _, err := h.UTCStart(); errors.Is(err, dada.ErrUnset) {
		// The stamp is the time of the ring's first byte, so nothing lies between.
		h.SetUTCStart(at)
		if skipped > 0 {
			slog.Warn("stamping UTC_START in mid-stream; give it in the header to keep the sender's time", "bytes_before", skipped)
			skipped = 0
		}
	}
	if offset, err := h.Int("OBS_OFFSET"); err != nil || skipped > 0 {
		if err := h.Set("OBS_OFFSET", fmt.Sprint(offset+skipped)); err != nil {
			return err
		}
	}
	if s.opened == 0 {
		if err := s.note(s.data.Next(ctx)); err != nil {
			return fmt.Errorf("waiting for a free block: %w", err)
		}
	}
	if err := s.writer.WriteHeader(ctx, h); err != nil {
		return fmt.Errorf("publishing the header: %w", err)
	}
	s.begun = true
	if s.data.InTransfer() {
		return nil
	}
	return s.data.StartAt(ctx, s.oldest, 0)
}

// end ends the observation, if one has begun, with n bytes of the oldest block.
func (s *sink) end(ctx context.Context, n int) error {
	s.lent = 0
	if !s.begun {
		return nil
	}
	if err := s.data.End(ctx, n); err != nil {
		return fmt.Errorf("ending the transfer: %w", err)
	}
	s.opened, s.begun = 0, false
	s.observations++
	s.bytes += int64(n)
	return s.data.Pause()
}
