package rpc

// Sending. Frames are packed into a buffer, and a flush gives that to the link.
// Large messages take turns, a piece at a time, and small ones pass between.

import (
	"bytes"

	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

const (
	// No message is packed while this much waits for the link. Signals always are.
	outputLimit = 64 << 10
	// Only a peer that never reads, and yet provokes signals, gets this far.
	maxOutput = 16 << 20

	maxPieceSize = 128 << 10
	// A piece up to this size is copied, so that it can share a write.
	maxCopiedPiece = 16 << 10
	// After so many bytes a flush lets others have the lock and the poller.
	burstSize = 512 << 10
)

type output struct {
	// What waits for the link is out[written:pieceAt], piece, and the rest of out.
	out     []byte
	written int
	piece   []byte // a part of pieceOf, not copied
	pieceAt int
	pieceOf *outbound

	outbounds pool.Queue[*outbound]
	blocked   []*stream // they wait for room in out

	flushDue   bool // somebody is going to flush
	full       bool // the link took less than it was given
	more       bool // something could be packed once out is written
	largeAhead int  // bytes of out, up to the last of a large message
	moved      int  // bytes, in this flush
}

func (c *conn) hasRoomLocked() bool {
	if len(c.out)-c.written < outputLimit {
		return true
	}
	c.more = true
	return false
}

func (c *conn) signalLocked(s wire.Signal) { c.out = s.Append(c.out) }

// packLocked packs a message's frame, and returns what must follow it, or nil.
func (c *conn) packLocked(m *wire.Message, head, payload []byte) *outbound {
	m.Fit(len(head), len(payload), c.info.PacketSize)
	c.workLocked()
	if m.Whole() {
		c.out = m.Append(c.out, head, payload)
		return nil
	}
	return c.packLargeLocked(m, head, [][]byte{payload})
}

// packLargeLocked is packLocked for a message that has been fitted, and is not whole.
func (c *conn) packLargeLocked(m *wire.Message, head []byte, payload [][]byte) *outbound {
	o := &outbound{id: m.ID, head: head, parts: payload, left: int(m.Size), asData: c.bulk == nil}
	if m.Flags&wire.HeadFollows == 0 {
		o.head = nil
	}
	c.out = m.Append(c.out, head[:m.InlineSize()], nil)
	return o
}

// startLocked begins to send what follows a message's frame.
func (c *conn) startLocked(o *outbound) {
	o.started = true
	c.outbounds.Push(o)
	c.tickSoonLocked()
}

// dropLocked stops a message, so that its memory is not touched again.
func (c *conn) dropLocked(o *outbound) {
	if c.pieceOf == o {
		c.piece, c.pieceOf = bytes.Clone(c.piece), nil
	}
	o.head, o.parts = nil, nil
	o.dropped = true
}

// sendLocked flushes, or leaves that to the poller if it is awake, so that
// several goroutines' frames go together.
func (c *conn) sendLocked() {
	if c.flushDue || c.err != nil {
		return
	}
	c.flushDue = c.port.Defer()
	if !c.flushDue {
		c.flushLocked()
	}
}

// sendSoonLocked never flushes itself. It is for senders that will have more,
// and for those that may be inside a flush.
func (c *conn) sendSoonLocked() {
	if c.flushDue || c.err != nil {
		return
	}
	c.flushDue = true
	if !c.port.Defer() {
		go c.role.Resume()
	}
}

// flushLocked packs and writes all that can go now.
func (c *conn) flushLocked() {
	c.flushDue, c.moved = false, 0
	for c.err == nil {
		c.more = false
		if c.full {
			c.writeLocked() // so that what has waited longest gets the room
		}
		c.role.fillLocked()
		c.pushLocked()
		c.writeLocked()
		if c.full || !c.more {
			return
		}
		if c.moved >= burstSize {
			c.sendSoonLocked()
			return
		}
	}
}

// mayMoveLocked tells whether more of a large message may be packed before the
// next write. One piece always may, so that small messages can't starve it.
func (c *conn) mayMoveLocked(sinceWrite int) bool {
	if c.piece != nil || sinceWrite >= wire.MaxChunkSize {
		c.more = true
		return false
	}
	return c.largeAhead == 0 || c.hasRoomLocked()
}

// pushLocked sends the next pieces of the large messages.
func (c *conn) pushLocked() {
	for start := c.moved; c.outbounds.Len() > 0 && c.mayMoveLocked(c.moved-start); {
		o := *c.outbounds.At(0)
		moved, again := true, true
		switch {
		case o.dropped:
			again = false
		case len(o.head) > 0:
			n := min(len(o.head), maxCopiedPiece)
			c.packDataLocked(o, o.head[:n])
			o.head = o.head[n:]
			c.largeAhead = len(c.out) - c.written
			c.finishLocked(o)
		case o.asData:
			c.sendDataLocked(o, o.left)
		default:
			moved, again = c.role.sendPayloadLocked(o)
		}
		if !moved {
			return
		}
		c.outbounds.Pop()
		if again && o.unsent() {
			c.outbounds.Push(o)
		}
	}
}

// sendDataLocked sends up to limit bytes of o's payload as Data, and counts them.
func (c *conn) sendDataLocked(o *outbound, limit int) int {
	data := o.peek(min(limit, maxPieceSize))
	c.packDataLocked(o, data)
	c.advanceLocked(o, len(data))
	return len(data)
}

func (c *conn) packDataLocked(o *outbound, data []byte) {
	c.out = wire.Piece{Kind: wire.KindData, ID: o.id, Size: len(data)}.Append(c.out)
	if len(data) <= maxCopiedPiece {
		c.out = append(c.out, data...)
		return
	}
	c.piece, c.pieceOf = data, o
	c.pieceAt = len(c.out)
}

// advanceLocked notes that the next n bytes of o's payload are on their way.
func (c *conn) advanceLocked(o *outbound, n int) {
	o.parts[0] = o.parts[0][n:]
	o.left -= n
	c.moved += n
	c.carried += n
	c.largeAhead = len(c.out) - c.written
	c.progressed = true
	c.workLocked()
	c.finishLocked(o)
}

// finishLocked tells o's owner if nothing of o is needed any more.
func (c *conn) finishLocked(o *outbound) {
	if !o.unsent() && c.pieceOf != o && !o.dropped {
		o.finished = true
		o.done()
	}
}

func (c *conn) writeLocked() {
	if c.err != nil || c.piece != nil && !c.writePieceLocked() {
		return
	}
	n, err := c.link.Write(c.out[c.written:], nil)
	c.written += n
	c.largeAhead = max(c.largeAhead-n, 0)
	c.afterWriteLocked(n, c.written < len(c.out), err)
}

// writePieceLocked writes up to the end of the piece, and tells whether it could.
func (c *conn) writePieceLocked() bool {
	before := c.out[c.written:c.pieceAt]
	n, err := c.link.Write(before, c.piece)
	c.written += min(n, len(before))
	c.largeAhead = max(c.largeAhead-n, 0)
	c.piece = c.piece[max(n-len(before), 0):]
	if len(c.piece) > 0 || err != nil {
		c.afterWriteLocked(n, true, err)
		return false
	}
	o := c.pieceOf
	c.piece, c.pieceOf = nil, nil
	if o != nil {
		c.finishLocked(o)
	}
	return c.err == nil
}

func (c *conn) afterWriteLocked(n int, full bool, err error) {
	if len(c.out) > maxOutput {
		err = wire.Violation("the peer goes on sending, and reads nothing")
	}
	if err != nil {
		c.failLocked(err)
		return
	}
	c.progressed = c.progressed || c.full && n > 0
	c.full = full
	if len(c.blocked) > 0 && (n > 0 || !full) {
		c.unblockLocked()
	}
	if !full {
		c.out, c.written = c.out[:0], 0
		return
	}
	c.tickSoonLocked()
	if c.written >= outputLimit {
		c.out = c.out[:copy(c.out, c.out[c.written:])]
		c.pieceAt -= c.written
		c.written = 0
	}
}

// unblockLocked wakes the streams that wait for room. The first may send even if
// others take that, so calls can't starve streams.
func (c *conn) unblockLocked() {
	c.blocked[0].hasTurn = true
	for _, st := range c.blocked {
		st.blocked = false
		st.writable.Broadcast()
	}
	clear(c.blocked)
	c.blocked = c.blocked[:0]
}
