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
	KindGoAway // the server is shutting down
)

// A Frame is a header, and the bytes that follow it. Its methods give the
// typed view that suits its kind.
type Frame struct {
	// header is a copy, since the peer may be able to change what it has sent.
	header [HeaderSize]byte
	Body   []byte
}

// Kind returns the frame's kind.
func (f *Frame) Kind() Kind { return Kind(f.header[0]) }

// ID names the call or the stream.
func (f *Frame) ID() ID { return ID(le.Uint32(f.header[4:])) }

func (f *Frame) bodySize() int {
	switch f.Kind() {
	case KindRequest, KindReply, KindItem, KindHeader:
		return inlineSize(Flags(f.header[1]), le.Uint32(f.header[8:]), le.Uint32(f.header[12:]))
	case KindData:
		return f.Piece().Size
	case KindOffer:
		if f.header[1]&chunkSummed != 0 {
			return sumSize
		}
	default:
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

// appendHeader lays out the fields that all kinds share the places of.
func appendHeader(b []byte, kind Kind, flags uint8, at2 uint16, id ID, at8, at12 uint32, at16 uint64) []byte {
	b = le.AppendUint64(b, uint64(kind)|uint64(flags)<<8|uint64(at2)<<16|uint64(id)<<32)
	b = le.AppendUint64(b, uint64(at8)|uint64(at12)<<32)
	return le.AppendUint64(b, at16)
}
