package multiqp

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/goverbs/goverbs/uverbs/multiqp/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

// sender is the state of the outward direction. A slot is Send's to fill once
// the peer has delivered its last chunk and the device has let go of it.
type sender struct {
	outgoing  []outgoing // by slot
	next      uint64     // the sequence number of the next chunk
	delivered uint64     // as the peer has reported
	queue     []uint64   // chunks that wait for a queue pair with room
	turn      int        // the queue pair to try first
	resent    uint64
}

type outgoing struct {
	length int   // with its header
	lane   *lane // set while the device owns the slot
}

// Send sends all of r as one stream, each Read as a chunk of its own. It returns
// the number of bytes, once the peer's Receive has written them all.
func (c *Conn) Send(ctx context.Context, r io.Reader) (sent int64, err error) {
	err = c.transfer(ctx, &c.sendTurn, func() error {
		for last := false; !last; {
			sequence := c.next // changed only here
			slot := c.slot(sequence)
			if err := c.await(func() bool {
				return c.err == nil && sequence-c.delivered < uint64(c.slots) && c.outgoing[slot].lane == nil
			}); err != nil {
				return err
			}
			chunk := c.out[slot*c.chunk:][:c.chunk:c.chunk]
			n, err := r.Read(chunk[wire.ChunkHeader:])
			last = err == io.EOF // a wrapped EOF is no clean end
			if err != nil && !last {
				return fmt.Errorf("read the stream: %w", err)
			}
			if n > 0 || last {
				wire.Seal(chunk[:wire.ChunkHeader+n], sequence, last)
				c.enqueue(wire.ChunkHeader + n)
				sent += int64(n)
			}
		}
		return c.await(func() bool { return c.delivered == c.next })
	})
	if errors.Is(err, errPeerClosed) {
		err = fmt.Errorf("%w before the stream was through: %w", err, io.ErrUnexpectedEOF)
	}
	return sent, failure("send", err)
}

func (c *Conn) enqueue(length int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.outgoing[c.slot(c.next)].length = length
	c.queue = append(c.queue, c.next)
	c.next++
	c.postQueuedLocked()
}

// postQueuedLocked deals the waiting chunks out to the queue pairs that have room.
func (c *Conn) postQueuedLocked() {
	for full := 0; len(c.queue) > 0 && full < len(c.lanes) && c.err == nil; {
		i := c.turn
		c.turn = (i + 1) % len(c.lanes)
		l := &c.lanes[i]
		if !c.worksLocked(i) || l.sends == c.depth || len(l.unreported) == c.depth {
			full++
			continue
		}
		sequence := c.queue[0]
		slot := c.slot(sequence)
		offset, length := slot*c.chunk, c.outgoing[slot].length
		// It counts as posted even if that fails, since the peer may yet get it.
		c.queue = c.queue[1:]
		l.unreported = append(l.unreported, sequence)
		l.postedIn = c.state.Lanes[i].Generation
		full = 0
		c.outgoing[slot].lane = l
		l.sends++
		l.stats.BytesSent += uint64(length - wire.ChunkHeader)
		if _, err := c.group.qps[i].PostSend([]work.Send{{
			ID: requestID(i, l.postedIn, slot), Op: work.OpWriteImm, Imm: uint32(sequence),
			Local: []work.Local{c.outRegion.Slice(offset, length)}, Remote: c.peerIn.Slice(offset, length),
		}}); err != nil {
			c.failLocked(i, err)
		}
	}
}
