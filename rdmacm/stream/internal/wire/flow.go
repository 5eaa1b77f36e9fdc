package wire

import "fmt"

// Receives is how many receives each end keeps posted. Every message uses one
// of the peer's.
const Receives = 32

// The immediate data of a message.
const (
	finBit      = 1 << 31 // no data follows this message's
	closeBit    = 1 << 30 // the sender reads no more
	creditShift = 24      // six bits: receives posted again
	creditMask  = 1<<6 - 1
	freedMask   = 1<<creditShift - 1 // bytes read from the ring
)

const (
	// The last credit is spent only to return half of the peer's, so the two
	// ends can never both be out. One more is kept from data, so that news of
	// freed bytes doesn't queue behind it.
	creditsForNews = 2
	creditsForData = 3

	maxMessage = 1 << 20
)

// Message is an RDMA Write with immediate data, to the same Offset in the
// peer's ring as the data has in the sender's.
type Message struct {
	Offset, Length int
	Imm            uint32
}

// Flow is one end's bookkeeping. It has two rings of one size, for bytes going
// out and coming in; positions count bytes since the start of the stream.
//
// A byte of the outgoing ring belongs to the writer until Wrote, to the device
// from Next until Delivered, and is free again when the peer has also read it.
// A byte of the incoming ring belongs to the peer until Receive and to the
// reader until Consumed.
type Flow struct {
	size uint64

	written, sent, delivered, peerFreed uint64
	received, consumed, announced       uint64

	credits int // the peer's receives that this end may use
	owed    int // receives posted again that the peer doesn't know of

	wanted, told, peer uint32 // finBit and closeBit
}

// NewFlow returns the state after the handshake.
func NewFlow(ringSize int) Flow { return Flow{size: uint64(ringSize), credits: Receives} }

// step is a quarter of the ring, so that copying, sending and reading overlap.
func (f *Flow) step() uint64 { return min(f.size/4, maxMessage) }

// span returns the start of the bytes from position from up to to, and how
// many lie before both the ring's end and the end of a step.
func (f *Flow) span(from, to uint64) (offset, length int) {
	start := from % f.size
	return int(start), int(min(to-from, f.size-start, f.step()))
}

// Writable returns the part of the outgoing ring to fill next. The peer has
// room for it, so it is delivered whether or not the peer's program reads.
func (f *Flow) Writable() (offset, length int) {
	return f.span(f.written, min(f.delivered, f.peerFreed)+f.size)
}

// Wrote queues n bytes of what Writable returned.
func (f *Flow) Wrote(n int) { f.written += uint64(n) }

// Readable returns the part of the incoming ring to read next.
func (f *Flow) Readable() (offset, length int) { return f.span(f.consumed, f.received) }

// Consumed frees n bytes of what Readable returned.
func (f *Flow) Consumed(n int) { f.consumed += uint64(n) }

// Finish ends the outgoing stream after the bytes already written.
func (f *Flow) Finish() { f.wanted |= finBit }

// Close is Finish, and also tells the peer to stop writing.
func (f *Flow) Close() { f.wanted |= finBit | closeBit }

// Finished reports whether Finish or Close was called.
func (f *Flow) Finished() bool { return f.wanted&finBit != 0 }

// PeerFinished reports whether all of the peer's data has arrived.
func (f *Flow) PeerFinished() bool { return f.peer&finBit != 0 }

// PeerClosed reports whether the peer has stopped reading.
func (f *Flow) PeerClosed() bool { return f.peer&closeBit != 0 }

// Drained reports whether Next has returned all data and every ending.
func (f *Flow) Drained() bool { return f.sent == f.written && f.told == f.wanted }

// Undelivered counts the written bytes that the peer's device hasn't acknowledged.
func (f *Flow) Undelivered() int { return int(f.written - f.delivered) }

// Next returns a message that the caller must send, if there is one.
func (f *Flow) Next() (Message, bool) {
	var m Message
	if f.credits >= creditsForData {
		m.Offset, m.Length = f.span(f.sent, f.written)
	}
	ending := f.told
	if f.sent+uint64(m.Length) == f.written {
		ending = f.wanted
	}
	freed := min(f.consumed-f.announced, freedMask)
	// Freed bytes are worth a message of their own once the peer, as far as
	// this end can see, has half of the ring or less left to fill.
	news := ending != f.told || freed >= f.step() && f.received-f.announced >= f.size/2
	if m.Length == 0 && (!news || f.credits < creditsForNews) && (f.owed < Receives/2 || f.credits == 0) {
		return Message{}, false
	}
	m.Imm = ending | uint32(f.owed)<<creditShift | uint32(freed)
	f.sent += uint64(m.Length)
	f.announced += freed
	f.told, f.owed = ending, 0
	f.credits--
	return m, true
}

// Delivered records the completion of the oldest message.
func (f *Flow) Delivered(length int) { f.delivered += uint64(length) }

// Receive checks and records a message of the peer's. The caller posts its
// receive again before the next call of Next.
func (f *Flow) Receive(length, imm uint32) error {
	credits, freed := int(imm>>creditShift&creditMask), uint64(imm&freedMask)
	switch n := uint64(length); {
	case f.owed == Receives:
		return fmt.Errorf("%w: the peer sent a message without a credit", ErrProtocol)
	case n > 0 && f.PeerFinished():
		return fmt.Errorf("%w: the peer sent data after the end of its stream", ErrProtocol)
	case f.received+n > f.announced+f.size || f.received%f.size+n > f.size:
		return fmt.Errorf("%w: the peer sent %d bytes that the ring has no room for", ErrProtocol, n)
	case f.credits+credits > Receives:
		return fmt.Errorf("%w: the peer returned %d credits, but holds %d", ErrProtocol, credits, Receives-f.credits)
	case f.peerFreed+freed > f.sent:
		return fmt.Errorf("%w: the peer freed %d bytes, but holds %d", ErrProtocol, freed, f.sent-f.peerFreed)
	}
	f.received += uint64(length)
	f.peerFreed += freed
	f.credits += credits
	f.owed++
	f.peer |= imm & (finBit | closeBit)
	return nil
}
