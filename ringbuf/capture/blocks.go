package capture

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/uverbs/work"
)

// A blockStream is a stream in ModeWrite. The sender is granted blocks, fills
// them in that order, and ends each with immediate data that gives its length.
type blockStream struct {
	sink   *sink
	link   *link
	memory *memory
	drop   bool
	ticker ticker

	since    time.Time // when the sender became ready; zero until then
	granted  int       // blocks of the ring that the sender has
	diverted bool      // before those, it has the scratch block
	complete int       // full blocks not yet committed
	tail     int       // bytes in the last block
	ended    bool
	grant    [grantSize]byte

	blocks, dropped int64
}

func newBlockStream(r *Receiver, l *link) (stream, error) {
	s := &blockStream{sink: r.sink, link: l, memory: r.fabric.memory, drop: r.cfg.Drop}
	if l.conn != nil {
		s.since = time.Now()
	}
	return s, l.expectControl(controlDepth)
}

func (s *blockStream) state() (ended, hasRoom bool) { return s.ended, s.granted > 0 || s.diverted }

func (s *blockStream) count(total *Stats) {
	total.Packets += s.blocks
	total.Dropped += s.dropped
}

func (s *blockStream) step(ctx context.Context, wait bool) (bool, error) {
	if err := s.offer(); err != nil {
		return false, err
	}
	// One block stays open, so that the transfer can be ended on a full ring.
	for ; s.complete > 0 && s.sink.opened > 1; s.complete-- {
		if err := s.sink.Commit(); err != nil {
			return false, err
		}
	}
	if _, hasRoom := s.state(); wait && !hasRoom && !s.since.IsZero() && s.link.canSendControl() {
		if err := s.sink.await(s.ticker.next(ctx)); err != nil {
			return false, err
		}
		wait = false
	}
	completions, err := s.link.poll(s.ticker.next(ctx), wait)
	for i := 0; i < len(completions) && err == nil && !s.ended; i++ {
		err = s.take(ctx, &completions[i])
	}
	if err == nil {
		err = s.link.expectControl(len(completions))
	}
	return len(completions) > 0, err
}

func (s *blockStream) offer() error {
	size := s.sink.ring.BlockSize()
	for !s.since.IsZero() && !s.diverted && s.granted < maxGrants && s.link.canSendControl() {
		block, ok, err := s.sink.Open()
		switch {
		case ok:
			s.granted++
			err = s.sendGrant(block.Slot, s.memory.region.Remote(block.Slot, 0, size))
		case err == nil && s.drop && s.granted == 0:
			s.diverted = true
			return s.sendGrant(s.sink.ring.Blocks(), s.memory.scratch.Remote(0, size))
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

func (s *blockStream) take(ctx context.Context, c *work.Completion) error {
	if c.Op != work.OpRecvWriteImm { // a sender without a handshake is ready
		if s.since.IsZero() {
			s.since = time.Now()
		}
		return nil
	}
	n, size := int(c.Imm&^lastFlag), s.sink.ring.BlockSize()
	if _, hasRoom := s.state(); n > size || n > 0 && !hasRoom || s.since.IsZero() {
		return fmt.Errorf("%w: the sender wrote a block of %d bytes, with %d blocks of %d granted", errPeerLost, n, s.granted, size)
	}
	s.ended = c.Imm&lastFlag != 0 || n < size
	switch {
	case n == 0:
	case s.diverted:
		s.diverted = false
		s.dropped++
		return nil
	case n < size:
		s.blocks++
		s.tail = n
	default:
		s.blocks++
		s.granted--
		s.complete++
	}
	return s.sink.begin(ctx, s.since, 0)
}

func (s *blockStream) finish(ctx context.Context) (err error) {
	s.ticker.stop()
	if s.tail == 0 && s.complete > 0 {
		s.complete--
		s.tail = s.sink.ring.BlockSize()
	}
	for ; s.complete > 0 && s.sink.begun; s.complete-- {
		err = errors.Join(err, s.sink.Commit())
	}
	return errors.Join(err, s.sink.end(ctx, s.tail))
}
