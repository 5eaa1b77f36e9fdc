package rpc

// The client's side of bulk transfers. A chunk is data blocks, or a part of a
// Buffer. It stays in the server's hands until that says it is done, or the
// link is closed, whatever becomes of the call.
//
// A connection that can get no block never waits for another to give one up:
// the bytes then travel as Data.

import (
	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// maxExposed bounds a connection's chunks in each direction, in bytes.
const maxExposed = 2 << 20

// exposure is the memory that a server may reach at present.
type exposure struct {
	offers     pool.Queue[chunk]
	offerBytes int
	sendSums   bool

	needRoom         pool.Queue[*inbound]
	rooms, roomBytes int // each is in its inbound's queue
}

type chunk struct {
	span pool.Span // empty for a Room without memory
	pin  pin

	of           *outbound // of an Offer
	size, filled int       // of a Room
}

func (k *chunk) free() {
	k.span.Give()
	k.pin.release()
}

// exposeLocked finds memory for the start of data: data itself, or blocks.
func (c *clientConn) exposeLocked(data []byte, inPlace bool) (k chunk) {
	if inPlace {
		k.span, k.pin = c.endpoint.memory.pin(c.bulk.Domain(), data, false)
	}
	if k.span.Length == 0 {
		k.span = c.bulk.Domain().Take(len(data))
	}
	return k
}

func (c *clientConn) sendPayloadLocked(o *outbound) (moved, again bool) {
	if c.offers.Len() == wire.MaxChunks || c.offerBytes >= maxExposed {
		return false, true
	}
	data := o.peek(wire.MaxChunkSize)
	k := c.exposeLocked(data, o.inPlace)
	if k.span.Length == 0 {
		if c.offers.Len() > 0 {
			return false, true // a Release will come
		}
		c.tally.poolStalls++
		c.sendDataLocked(o, o.left)
		return true, true
	}
	if k.pin.entry == nil {
		copy(k.span.Bytes(), data)
	}
	offer := wire.Chunk{Kind: wire.KindOffer, ID: o.id, Size: k.span.Length, Address: k.span.Address(), Key: k.span.Region.Key}
	if c.sendSums {
		offer.Summed, offer.Sum = true, wire.Checksum(k.span.Bytes())
	}
	c.out = offer.Append(c.out)
	k.of = o
	c.offers.Push(k)
	c.offerBytes += k.span.Length
	c.tickSoonLocked()
	c.advanceLocked(o, k.span.Length)
	return true, true
}

func (c *clientConn) releaseOffersLocked(n int) {
	for range n {
		k := c.offers.Pop()
		c.offerBytes -= k.span.Length
		k.free()
		c.progressed = true
	}
}

func (c *clientConn) abandonOffersLocked(o *outbound) {
	for i := range c.offers.Len() {
		if k := c.offers.At(i); k.of == o {
			k.pin.abandon()
		}
	}
}

// usesRooms tells how a payload comes. An error's text always comes as Data, so
// that a Room for a stream's last item can never be taken for the reply's.
func (c *clientConn) usesRooms(in *inbound) bool {
	return c.bulk != nil && (in.Kind != wire.KindReply || Code(in.Code) == OK)
}

// expectLocked gives a large message its memory.
func (c *clientConn) expectLocked(in *inbound, payload []byte) {
	in.expect(payload)
	if in.Flags&wire.HeadFollows == 0 || in.HeadSize == 0 {
		c.wantRoomsLocked(in)
	}
}

func (c *clientConn) wantRoomsLocked(in *inbound) {
	if c.usesRooms(in) && in.Size > 0 {
		c.needRoom.Push(in)
	}
}

// sendRoomsLocked lets the large messages take turns, a Room at a time.
func (c *clientConn) sendRoomsLocked() {
	for c.needRoom.Len() > 0 && c.rooms < wire.MaxChunks && c.roomBytes < maxExposed {
		in := *c.needRoom.At(0)
		if !in.dropped && !c.sendRoomLocked(in) {
			return
		}
		c.needRoom.Pop()
		if !in.dropped && in.roomed < int(in.Size) {
			c.needRoom.Push(in)
		}
	}
}

func (c *clientConn) sendRoomLocked(in *inbound) bool {
	target := in.payload[in.roomed:min(in.roomed+wire.MaxChunkSize, len(in.payload))]
	k := c.exposeLocked(target, true)
	room := wire.Chunk{Kind: wire.KindRoom, ID: in.ID, Size: k.span.Length}
	switch {
	case k.span.Length > 0:
		room.Address, room.Key = k.span.Address(), k.span.Region.Key
	case c.rooms > 0:
		return false // one of those will be free again
	default:
		c.tally.poolStalls++
		room.NoMemory, room.Size = true, len(target)
	}
	c.out = room.Append(c.out)
	k.size = room.Size
	in.rooms.Push(k)
	in.roomed += k.size
	c.rooms++
	c.roomBytes += k.size
	c.tickSoonLocked()
	return true
}

// fillRoomLocked accounts for n bytes of the oldest Room, and copies them out
// if they were written there.
func (c *clientConn) fillRoomLocked(in *inbound, offset, n int, written bool) error {
	if in.rooms.Len() == 0 {
		return wire.Violation("%d bytes came for which there was no room", n)
	}
	k := in.rooms.At(0)
	if n > k.size-k.filled || written && k.span.Length == 0 {
		return wire.Violation("%d bytes do not fit their room", n)
	}
	if written && k.pin.entry == nil {
		in.store(offset, k.span.Bytes()[k.filled:][:n])
	}
	k.filled += n
	c.progressed = true
	if k.filled == k.size {
		c.freeRoomLocked(in)
	}
	return nil
}

func (c *clientConn) freeRoomLocked(in *inbound) {
	k := in.rooms.Pop()
	c.rooms--
	c.roomBytes -= k.size
	k.free()
}

func abandonRooms(in *inbound) {
	for i := range in.rooms.Len() {
		in.rooms.At(i).pin.abandon()
	}
}

// discardLocked forgets a slot's large message, of which no more can come.
func (c *clientConn) discardLocked(s *clientSlot) {
	in := s.in
	if in == nil {
		return
	}
	for in.rooms.Len() > 0 {
		c.freeRoomLocked(in)
	}
	if in.missing > 0 {
		in.drop()
	}
	s.in = nil
}
