package wire

const (
	// Copies and messages take a quarter of a buffer, so that copying, sending
	// and reading overlap. Smaller pieces than minPiece aren't worth a message.
	minPiece = 4 << 10
	maxPiece = 1 << 20
)

// piece returns the bytes of a circular buffer from position from up to to, as
// far as they lie before the buffer's end and make one piece.
func piece(buffer []byte, from, to uint64) []byte {
	if to <= from {
		return nil
	}
	size := uint64(len(buffer))
	start := from % size
	return buffer[start:][:min(to-from, size-start, max(size/4, minPiece), maxPiece)]
}

// Outbox is the outgoing direction. Positions count bytes since the start of
// the stream.
//
// A byte is copied to the staging buffer, and sent from there to the peer's
// ring. Its place in the staging buffer is free once the peer's device has
// acknowledged it, and its place in the ring once the peer's program has read it.
type Outbox struct {
	staging []byte
	ring    Ring
	offer   Ring // the peer's next ring, if its Size is not 0

	// In descending order, but for peerFreed.
	reserved, written, sent, delivered, peerFreed uint64

	silent uint32 // bytes of SilentData that no Control has counted yet
}

// windowEnd is the position up to which the peer has room, in whichever ring.
func (o *Outbox) windowEnd() uint64 {
	if o.offer.Size != 0 {
		return o.peerFreed + uint64(min(o.ring.Size, o.offer.Size))
	}
	return o.peerFreed + uint64(o.ring.Size)
}

func (o *Outbox) stagingEnd() uint64 { return o.delivered + uint64(len(o.staging)) }

// Reserve returns the memory to fill next, which is the caller's until Wrote.
// The peer has room for it, so it is delivered whether or not the peer reads.
func (o *Outbox) Reserve(most int) []byte {
	room := piece(o.staging, o.written, min(o.written+uint64(most), o.stagingEnd(), o.windowEnd()))
	o.reserved = o.written + uint64(len(room))
	return room
}

// Wrote queues the first n bytes of what Reserve returned.
func (o *Outbox) Wrote(n int) {
	o.written += uint64(n)
	o.reserved = o.written
}

// Delivered records the completion of the oldest request, which had n bytes of data.
func (o *Outbox) Delivered(n int) { o.delivered += uint64(n) }

// Written counts all bytes so far.
func (o *Outbox) Written() uint64 { return o.written }

// Undelivered counts the written bytes that the peer's device hasn't acknowledged.
func (o *Outbox) Undelivered() int { return int(o.written - o.delivered) }

// RingSize returns the size of the peer's present ring.
func (o *Outbox) RingSize() int { return int(o.ring.Size) }

// StagingLimits reports whether the staging buffer, rather than the peer's
// ring, would hold up a write of n bytes.
func (o *Outbox) StagingLimits(n int) bool {
	return o.stagingEnd() < min(o.written+uint64(n), o.windowEnd())
}

// Idle reports whether neither the writer nor the device uses the staging buffer.
func (o *Outbox) Idle() bool { return o.reserved == o.delivered }

// SetStaging replaces the staging buffer, which must be Idle.
func (o *Outbox) SetStaging(staging []byte) { o.staging = staging }

// Transfer is the data that goes with a message.
type Transfer struct {
	Offset, Length int // in the staging buffer
	Addr           uint64
	Key            uint32
}

// take returns the next data to send, of which there must be some.
func (o *Outbox) take() Transfer {
	at := o.sent % uint64(o.ring.Size)
	data := piece(o.staging, o.sent, min(o.written, o.sent+uint64(o.ring.Size)-at))
	transfer := Transfer{Offset: int(o.sent % uint64(len(o.staging))), Length: len(data), Addr: o.ring.Addr + at, Key: o.ring.Key}
	o.sent += uint64(len(data))
	return transfer
}

// canSwitch reports whether a ring was offered that has room for all that is unsent.
func (o *Outbox) canSwitch() bool {
	return o.offer.Size != 0 && (o.sent == o.reserved || o.reserved <= o.peerFreed+uint64(o.offer.Size))
}

func (o *Outbox) blocked() bool { return o.sent >= o.peerFreed+uint64(o.ring.Size) }
