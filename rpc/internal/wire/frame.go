package wire

// HeaderSize is the fixed part of every frame.
const HeaderSize = 24

// A Kind tells what a frame is.
type Kind uint8

// The first four kinds are each a [Message]. Data and Written are a [Piece],
// Offer and Room a [Chunk], and the rest a [Signal].
const (
	KindRequest   Kind = iota + 1 // begins a call or a stream
	KindReply                     // ends it
	KindItem                      // one message of a stream
	KindHeader                    // a stream's metadata from the server
	KindData                      // the next bytes of a message
	KindWritten                   // the next bytes of a message, which are in their Room
	KindOffer                     // the next bytes of a message, for the server to Read
	KindRoom                      // where the server may Write the next bytes of a message
	KindRelease                   // the oldest Offers are done with
	KindProceed                   // a message that asked may be sent
	KindCancel                    // the client gave a call or a stream up
	KindAbort                     // the server gave a cancelled reply up
	KindWindow                    // a stream's reader has made room
	KindCloseSend                 // the client sends no more Items
	KindPing
	KindPong
	KindGoAway    // the server is shutting down
	KindAbortItem // the server gave a stream's message up
)

// A Frame is a header, and the bytes that follow it. Its methods give the
// typed view that suits its kind.
type Frame struct {
	// header is a copy, since the peer may be able to change what it has sent.
	header header
	Body   []byte
}

// A header is the three words of a frame. What its fields mean depends on the
// kind, so they are named for their offsets.
type header struct{ first, second, at16 uint64 }

func newHeader(kind Kind, flags uint8, at2 uint16, id ID, at8, at12 uint32, at16 uint64) header {
	return header{firstWord(kind, flags, at2, id), secondWord(at8, at12), at16}
}

func firstWord(kind Kind, flags uint8, at2 uint16, id ID) uint64 {
	return uint64(kind) | uint64(flags)<<8 | uint64(at2)<<16 | uint64(id)<<32
}

func secondWord(at8, at12 uint32) uint64 { return uint64(at8) | uint64(at12)<<32 }

func (h *header) flags() uint8 { return uint8(h.first >> 8) }
func (h *header) at2() uint16  { return uint16(h.first >> 16) }
func (h *header) at8() uint32  { return uint32(h.second) }
func (h *header) at12() uint32 { return uint32(h.second >> 32) }

func (h *header) parse(b *[HeaderSize]byte) {
	h.first = le.Uint64(b[0:])
	h.second = le.Uint64(b[8:])
	h.at16 = le.Uint64(b[16:])
}

func (h header) append(b []byte) []byte {
	return le.AppendUint64(le.AppendUint64(le.AppendUint64(b, h.first), h.second), h.at16)
}

// Kind returns the frame's kind.
func (f *Frame) Kind() Kind { return Kind(f.header.first) }

// ID names the call or the stream.
func (f *Frame) ID() ID { return ID(f.header.first >> 32) }

// IsMessage tells whether the frame is a [Message].
func (f *Frame) IsMessage() bool { return f.Kind() >= KindRequest && f.Kind() <= KindHeader }

func (f *Frame) bodySize() int {
	h := &f.header
	switch {
	case f.IsMessage():
		return inlineSize(Flags(h.flags()), h.at8(), h.at12())
	case f.Kind() == KindData:
		return int(h.at12())
	case f.Kind() == KindOffer && h.flags()&chunkSummed != 0:
		return sumSize
	}
	return 0
}

// An ID has a slot in its low bits, and above them how often that was used.
type ID uint32

const slotBits = 20

// Slot returns the index of the ID's slot.
func (id ID) Slot() int { return int(id & (1<<slotBits - 1)) }

// Next returns the ID of the slot's next use.
func (id ID) Next() ID { return id + 1<<slotBits }
