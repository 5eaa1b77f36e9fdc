package multiqp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/multiqp/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

// receiver is the state of the inward direction. A slot is Receive's from the
// completion of its chunk until a report counts that as delivered.
type receiver struct {
	arrived         []arrival   // by slot
	state, reported wire.Report // as it is now, and as it was last sent
	encoded         []byte
}

type arrival struct {
	present bool
	length  int
}

// Receive writes the peer's next stream to w, and returns the number of bytes.
// It writes only data that is in order and has been checked. If the peer has
// closed the Conn instead of starting a stream, the error is io.EOF.
func (c *Conn) Receive(ctx context.Context, w io.Writer) (received int64, err error) {
	err = c.transfer(ctx, &c.receiveTurn, func() error {
		for last := false; !last; {
			sequence := c.state.Delivered // changed only here
			slot, length := c.slot(sequence), 0
			if err := c.await(func() bool {
				length = c.arrived[slot].length
				return c.err == nil && c.arrived[slot].present
			}); err != nil {
				return err
			}
			var data []byte
			if data, last, err = wire.Unseal(c.in[slot*c.chunk:][:length:length], sequence); err != nil {
				return err
			}
			if len(data) > 0 {
				n, err := w.Write(data)
				received += int64(n)
				if err == nil && n < len(data) {
					err = io.ErrShortWrite
				}
				if err != nil {
					return fmt.Errorf("write the stream: %w", err)
				}
			}
			c.release(slot, last)
		}
		return nil
	})
	switch {
	case !errors.Is(err, errPeerClosed):
		return received, failure("receive", err)
	case received == 0 && !c.holdsChunks():
		return 0, io.EOF
	}
	return received, failure("receive", fmt.Errorf("%w after %d bytes: %w", err, received, io.ErrUnexpectedEOF))
}

// holdsChunks reports whether any have come that Receive has not taken.
func (c *Conn) holdsChunks() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.ContainsFunc(c.arrived, func(a arrival) bool { return a.present })
}

func (c *Conn) release(slot int, last bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.arrived[slot] = arrival{}
	c.state.Delivered++
	if last || 4*(c.state.Delivered-c.reported.Delivered) >= uint64(c.slots) {
		c.reportLocked()
	}
}

func postReceive(qp *uverbs.QP, lane int, generation uint32) error {
	_, err := qp.PostRecv([]work.Recv{{ID: requestID(lane, generation, 0)}})
	return err
}

// arriveLocked notes a chunk that the peer has written to the ring.
func (c *Conn) arriveLocked(qp int, completion *work.Completion) {
	ahead := completion.Imm - uint32(c.state.Delivered)
	slot, length := c.slot(c.state.Delivered+uint64(ahead)), int(completion.Length)
	if completion.Op != work.OpRecvWriteImm || int64(ahead) >= int64(c.slots) || c.arrived[slot].present ||
		length < wire.ChunkHeader || length > c.chunk {
		c.endLocked(fmt.Errorf("the peer broke the protocol: it sent chunk %d, of %d bytes, while %d was next in line",
			completion.Imm, length, c.state.Delivered))
		return
	}
	c.arrived[slot] = arrival{true, length}
	c.lanes[qp].stats.BytesReceived += uint64(length - wire.ChunkHeader)
	own := &c.state.Lanes[qp]
	own.Received++
	if err := postReceive(c.group.qps[qp], qp, own.Generation); err != nil {
		c.failLocked(qp, err)
	} else if 2*int(own.Received-c.reported.Lanes[qp].Received) >= c.depth {
		c.reportLocked()
	}
}
