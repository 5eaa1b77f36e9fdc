package rpc

// The server's side of bulk transfers: it Reads the client's Offers, and Writes
// into its Rooms. Its memory is in the device's hands only until the request
// completes, which needs nothing of the client's process.
//
// A connection that can get no data block never waits for another to give one
// up. It Reads into the link's spare block, and sends Data in place of Writes.

import (
	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

type mover struct {
	fetches  pool.Queue[fetch]       // Offers that are not yet being read
	rooms    pool.Queue[room]        // not yet filled
	requests pool.Queue[bulkRequest] // in flight
	reads    int                     // of those
	moving   int                     // their bytes
}

// A fetch is an Offer, or the part of one that a single Read moves.
type fetch struct {
	wire.Chunk
	in            *inbound // nil if its call is gone
	start, offset int      // of the Offer and of this part, in the payload
	last          bool
}

type room struct {
	wire.Chunk
	out *outbound
}

// A bulkRequest is a Read or a Write, with what it holds.
type bulkRequest struct {
	span  pool.Span
	pin   pin
	use   *usage
	fetch fetch // of a Read
}

func (c *serverConn) checkChunk(k wire.Chunk, outstanding int) error {
	if c.bulk == nil || k.Size == 0 || k.Size > wire.MaxChunkSize || outstanding >= wire.MaxChunks {
		return wire.Violation("a chunk of %d bytes, beside %d others", k.Size, outstanding)
	}
	return nil
}

func (c *serverConn) offerLocked(k wire.Chunk) (err error) {
	if err := c.checkChunk(k, c.fetches.Len()); err != nil {
		return err
	}
	f := fetch{Chunk: k, in: c.incomingLocked(k.ID)}
	if f.in != nil {
		if f.offset, err = f.in.announce(k.Size); err != nil {
			return err
		}
		if f.offset < 0 {
			return wire.Violation("an offer of a message's head")
		}
	}
	f.start = f.offset
	c.fetches.Push(f)
	return nil
}

// readLocked begins the next Reads. Offers are released in the order they came.
func (c *serverConn) readLocked() {
	skipped := 0
	for c.fetches.Len() > 0 {
		next := c.fetches.At(0)
		if next.in == nil || next.in.dropped {
			if c.reads > 0 {
				break
			}
			c.fetches.Pop()
			skipped++
			continue
		}
		r := c.readTargetLocked(next)
		if r.span.Length == 0 {
			break
		}
		c.bulk.Read(r.span, next.Address, next.Key)
		r.fetch = *next
		next.Address += uint64(r.span.Length)
		next.offset += r.span.Length
		next.Size -= r.span.Length
		if next.Size == 0 {
			r.fetch.last = true
			c.fetches.Pop()
		}
		c.reads++
		c.tally.reads++
		c.trackLocked(r)
	}
	if skipped > 0 {
		c.signalLocked(wire.Signal{Kind: wire.KindRelease, Count: skipped})
	}
}

// readTargetLocked finds memory for a Read. Without any, a completion will come.
func (c *serverConn) readTargetLocked(f *fetch) (r bulkRequest) {
	size := c.bulk.Room(f.Size)
	if size == 0 {
		return r
	}
	r = c.localMemoryLocked(f.in.payload[f.offset:][:size], f.in.use != nil, true, f.in.use)
	if r.span.Length == 0 && c.reads == 0 {
		c.tally.poolStalls++
		r.span = c.bulk.Spare()
		r.span.Length = min(r.span.Length, size)
	}
	return r
}

// localMemoryLocked returns data itself if it lies in a Region, or else blocks.
func (c *serverConn) localMemoryLocked(data []byte, inPlace, writable bool, use *usage) (r bulkRequest) {
	if inPlace {
		r.span, r.pin = c.endpoint.memory.pin(c.bulk.Domain(), data, writable)
	}
	if r.span.Length > 0 {
		r.use = use
		use.hold()
	} else {
		r.span = c.bulk.Domain().Take(len(data))
	}
	return r
}

func (c *serverConn) trackLocked(r bulkRequest) {
	c.requests.Push(r)
	c.moving += r.span.Length
}

func (c *serverConn) freeRequestLocked(r bulkRequest) {
	c.moving -= r.span.Length
	r.span.Give()
	r.pin.release()
	r.use.release()
}

// Completed implements [link.Sink].
func (c *serverConn) Completed(n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.workLocked()
	c.clock = 0
	c.heard, c.progressed = true, true
	for ; n > 0 && c.err == nil; n-- {
		r := c.requests.Pop()
		var err error
		if r.fetch.in != nil {
			err = c.readDoneLocked(&r)
		}
		c.freeRequestLocked(r)
		if err != nil {
			c.failLocked(err)
		}
	}
}

func (c *serverConn) readDoneLocked(r *bulkRequest) error {
	f, size := &r.fetch, r.span.Length
	c.reads--
	if r.pin.entry == nil {
		f.in.store(f.offset, r.span.Bytes())
	}
	if f.last {
		if f.Summed && !f.in.dropped && wire.Checksum(f.in.payload[f.start:f.offset+size]) != f.Sum {
			return errDamaged
		}
		c.signalLocked(wire.Signal{Kind: wire.KindRelease, Count: 1})
	}
	return c.landedLocked(f.in, size)
}

// sendPayloadLocked leaves a payload to wait for its Rooms.
func (*serverConn) sendPayloadLocked(*outbound) (moved, again bool) { return true, false }

func (c *serverConn) roomLocked(k wire.Chunk) error {
	if err := c.checkChunk(k, c.rooms.Len()); err != nil {
		return err
	}
	var o *outbound
	if call := c.callLocked(k.ID); call != nil && call.out != nil {
		o = call.out
	} else if call != nil && call.stream != nil {
		o = call.stream.out
	}
	if o == nil || o.dropped || o.asData {
		return nil // it has crossed the end of its message
	}
	if !o.started || len(o.head) > 0 || k.Size > o.left-o.roomed {
		return wire.Violation("a room of %d bytes that no message needs", k.Size)
	}
	o.roomed += k.Size
	c.rooms.Push(room{k, o})
	return nil
}

func (c *serverConn) fillRoomsLocked() {
	for start := c.moved; c.rooms.Len() > 0 && c.mayMoveLocked(c.moved-start); {
		next := c.rooms.At(0)
		n := next.Size
		if !next.out.dropped {
			n = c.fillRoomLocked(next)
		}
		if n == 0 {
			return // a completion will come
		}
		next.out.roomed -= n
		next.Address += uint64(n)
		next.Size -= n
		if next.Size == 0 {
			c.rooms.Pop()
		}
	}
}

// fillRoomLocked sends the next bytes for a Room, and counts them.
func (c *serverConn) fillRoomLocked(k *room) int {
	o := k.out
	// A short slice is not worth a Write.
	if k.NoMemory || len(o.peek(k.Size)) < min(k.Size, minWrite) {
		return c.sendDataLocked(o, k.Size)
	}
	size := c.bulk.Room(min(len(o.peek(k.Size)), c.bulk.MaxWrite()))
	if size == 0 {
		return 0
	}
	data := o.peek(size)
	r := c.localMemoryLocked(data, o.inPlace, false, o.use)
	switch {
	case r.span.Length == 0 && c.requests.Len() > 0:
		return 0
	case r.span.Length == 0:
		c.tally.poolStalls++
		return c.sendDataLocked(o, min(k.Size, maxCopiedPiece))
	case r.pin.entry == nil:
		copy(r.span.Bytes(), data)
	}
	c.bulk.Write(r.span, k.Address, k.Key)
	c.out = wire.Piece{Kind: wire.KindWritten, ID: o.id, Size: r.span.Length}.Append(c.out)
	c.tally.writes++
	c.trackLocked(r)
	c.advanceLocked(o, r.span.Length)
	return r.span.Length
}

const minWrite = 512
