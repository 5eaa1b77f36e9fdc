package capture

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/goverbs/goverbs/ringbuf/capture/internal/place"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A blockStream is a stream in ModeWrite. The sender is granted blocks, fills
// them in that order, and ends each with immediate data that gives its length.
// While the ring is full, a receiver that may drop grants a scratch block, and
// later puts a block of zeros in the ring in its place.
type blockStream struct {
	sink     *sink
	timebase *timebase
	link     *link
	drop     bool
	ticker   ticker

	since    time.Time       // when the sender became ready; zero until then
	complete []completeBlock // the oldest open blocks
	owed     int64           // bytes dropped, which follow those
	diverted bool            // next, the sender has the scratch block
	granted  int             // and then so many blocks of the ring
	ended    bool
	grant    [grantSize]byte

	blocks, dropped, missing int64
}

type completeBlock struct {
	length int
	filler bool
}

func newBlockStream(r *Receiver, l *link) (stream, error) {
	s := &blockStream{sink: r.sink, timebase: r.timebase, link: l, drop: r.cfg.Drop}
	if l.conn != nil {
		if err := s.noteReady(); err != nil {
			return nil, err
		}
	}
	return s, l.expectControl(controlDepth)
}

func (s *blockStream) noteReady() error {
	if !s.since.IsZero() {
		return nil
	}
	s.since = time.Now()
	return s.timebase.checkUnclaimed()
}

func (s *blockStream) state() (ended, hasRoom bool) { return s.ended, s.granted > 0 || s.diverted }

func (s *blockStream) count(total *Stats) {
	total.Packets += s.blocks
	total.Dropped += s.dropped
	total.Missing += s.missing
}

func (s *blockStream) step(ctx context.Context, wait bool) (bool, error) {
	if err := s.publish(ctx); err != nil {
		return false, err
	}
	if err := s.offer(); err != nil {
		return false, err
	}
	if err := s.commit(); err != nil {
		return false, err
	}
	if _, hasRoom := s.state(); wait && !hasRoom && !s.since.IsZero() && s.link.canSendControl() {
		if err := s.sink.await(s.ticker.next(ctx)); err != nil {
			return false, err
		}
		wait = false
	}
	completions, err := s.link.poll(s.ticker.next(ctx), wait)
	for i := 0; i < len(completions) && err == nil && !s.ended; i++ {
		err = s.take(&completions[i])
	}
	if err == nil {
		err = s.link.expectControl(len(completions))
	}
	return len(completions) > 0, err
}

func (s *blockStream) offer() error {
	size := s.sink.ring.BlockSize()
	for !s.since.IsZero() && !s.diverted && s.granted < maxGrants && s.link.canSendControl() {
		var block place.Block
		var ok bool
		var err error
		if s.owed == 0 { // filler comes first
			block, ok, err = s.sink.Open()
		}
		switch {
		case ok:
			s.granted++
			err = s.sendGrant(block.Slot, s.link.memory.region.Remote(block.Slot, 0, size))
		case err == nil && s.drop && s.granted == 0:
			s.diverted = true
			return s.sendGrant(s.sink.ring.Blocks(), s.link.memory.scratch.Remote(0, size))
		}
		if !ok || err != nil {
			return err
		}
	}
	return nil
}

func (s *blockStream) sendGrant(slot int, block work.Remote) error {
	return s.link.sendControl(work.Send{Op: work.OpSendImm, Imm: uint32(slot), Inline: appendGrant(s.grant[:0], block)})
}

func (s *blockStream) take(c *work.Completion) error {
	if c.Op != work.OpRecvWriteImm { // a sender without a handshake is ready
		return s.noteReady()
	}
	n, size := int(c.Imm&^lastFlag), s.sink.ring.BlockSize()
	if _, hasRoom := s.state(); n > size || n > 0 && !hasRoom || s.since.IsZero() {
		return fmt.Errorf("%w: the sender wrote a block of %d bytes, with %d blocks of %d granted", errPeerLost, n, s.granted, size)
	}
	s.ended = c.Imm&lastFlag != 0 || n < size
	switch {
	case n == 0:
		return nil
	case s.diverted:
		s.diverted = false
		s.dropped++
		s.owed += int64(n)
	default:
		s.granted--
		s.blocks++
		s.complete = append(s.complete, completeBlock{length: n})
	}
	s.timebase.claim()
	return nil
}

// publish fills in for the blocks that were dropped, as far as there is room,
// and begins the observation once it has a block.
func (s *blockStream) publish(ctx context.Context) error {
	for s.owed > 0 {
		block, ok, err := s.sink.Open()
		if err != nil {
			return err
		}
		if !ok {
			break
		}
		n := int(min(s.owed, int64(len(block.Data))))
		clear(block.Data[:n])
		s.owed -= int64(n)
		s.missing++
		s.complete = append(s.complete, completeBlock{length: n, filler: true})
	}
	if len(s.complete) == 0 {
		return nil
	}
	return s.begin(ctx)
}

func (s *blockStream) begin(ctx context.Context) error {
	if s.sink.begun {
		return nil
	}
	h, err := s.timebase.headerAt(s.since, 0)
	if err != nil {
		return err
	}
	return s.sink.begin(ctx, h)
}

// commit passes on the complete blocks. One block stays open, so that the
// transfer can be ended on a full ring.
func (s *blockStream) commit() error {
	for len(s.complete) > 0 && s.sink.opened > 1 && (len(s.complete) > 1 || !s.ended) {
		if _, err := s.takeOldest(); err != nil {
			return err
		}
		if err := s.sink.Commit(); err != nil {
			return err
		}
	}
	return nil
}

// takeOldest readies the oldest complete block, and returns its length.
func (s *blockStream) takeOldest() (int, error) {
	b := s.complete[0]
	s.complete = slices.Delete(s.complete, 0, 1)
	if b.filler {
		return b.length, s.sink.MarkGap(0, b.length)
	}
	return b.length, nil
}

func (s *blockStream) finish(ctx context.Context) (err error) {
	s.ticker.stop()
	s.ended = true
	for more := true; more; {
		if err := s.publish(ctx); err != nil {
			return err
		}
		if err := s.commit(); err != nil {
			return err
		}
		if s.owed == 0 {
			break
		}
		if more, err = s.sink.awaitLast(ctx, true); err != nil {
			return err
		}
	}
	var length int
	if len(s.complete) > 0 {
		length, err = s.takeOldest()
	}
	return errors.Join(err, s.sink.end(ctx, length))
}
