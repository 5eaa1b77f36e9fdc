package capture

import (
	"context"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture/internal/place"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

// A sink is the ring as one observation after another sees it. Blocks must be
// open before data comes, and the header can be completed only after. So the
// writer stays paused until then, and a receiver that gets nothing leaves
// nothing in the ring.
type sink struct {
	ring   *ringbuf.Ring
	memory []byte
	writer *dada.Writer
	data   *ringbuf.Writer
	onGap  func(utcStart string, gap ringbuf.Gap)

	oldest       uint64 // the number of the oldest open block
	opened, lent int    // blocks; the last opened may not have been lent yet
	begun        bool

	utcStart string      // of the observation that has begun
	offset   int64       // the OBS_OFFSET of its oldest open block
	gap      ringbuf.Gap // for onGap, once it has stopped growing

	observations, bytes int64
}

func lockSink(ctx context.Context, ring *ringbuf.Ring, onGap func(string, ringbuf.Gap)) (*sink, error) {
	w, err := dada.LockWriter(ctx, ring)
	if err != nil {
		return nil, err
	}
	s := &sink{ring: ring, memory: ring.Memory(), writer: w, data: w.Data(), onGap: onGap}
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

// MarkGap implements place.Ring.
func (s *sink) MarkGap(offset, length int) error {
	if from := s.offset + int64(offset); s.gap.End() != from {
		s.reportGap()
		s.gap.Offset = from
	}
	s.gap.Length += int64(length)
	return s.data.MarkGap(ringbuf.Gap{Offset: int64(offset), Length: int64(length)})
}

func (s *sink) reportGap() {
	if s.gap.Length > 0 && s.onGap != nil {
		s.onGap(s.utcStart, s.gap)
	}
	s.gap = ringbuf.Gap{}
}

// Commit implements place.Ring.
func (s *sink) Commit() error {
	s.reportGap()
	s.oldest++
	s.opened--
	s.lent--
	s.bytes += int64(s.ring.BlockSize())
	s.offset += int64(s.ring.BlockSize())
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

// awaitLast is await for the end of a stream, and reports whether to go on. A
// receiver that may drop gives up on a reader that has stopped.
func (s *sink) awaitLast(ctx context.Context, mayDrop bool) (bool, error) {
	if mayDrop {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, stopGrace)
		defer cancel()
	}
	err := s.await(ctx)
	return err == nil && ctx.Err() == nil, err
}

// begin publishes an observation's header.
func (s *sink) begin(ctx context.Context, h *dada.Header) (err error) {
	s.utcStart, _ = h.Get(keyUTCStart)
	if s.offset, err = h.Int(keyOffset); err != nil {
		return err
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
	s.reportGap()
	if err := s.data.End(ctx, n); err != nil {
		return fmt.Errorf("ending the transfer: %w", err)
	}
	s.opened, s.begun = 0, false
	s.observations++
	s.bytes += int64(n)
	return s.data.Pause()
}
