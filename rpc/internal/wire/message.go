package wire

import (
	"slices"
	"time"
)

// The limits of a message.
const (
	MaxMethodSize   = 1024
	MaxMetadataSize = 64 << 10
	MaxErrorText    = 16 << 10
	MaxTimeout      = 10 * 365 * 24 * time.Hour
)

// Flags qualify a [Message].
type Flags uint8

// The flags of a message. Those of requests and of replies share bits.
const (
	PayloadFollows Flags = 1 << 0 // in later frames
	HeadFollows    Flags = 1 << 1 // and so does the payload
	Asks           Flags = 1 << 2 // what follows waits for Proceed

	DefaultTimeout Flags = 1 << 3 // request: the caller chose no deadline
	OpensStream    Flags = 1 << 4 // request
	NoTimeout      Flags = 1 << 5 // request: the stream has no deadline

	NotRun    Flags = 1 << 3 // reply: no handler saw the request
	SendAgain Flags = 1 << 4 // reply: and it should simply be sent again
	AlwaysAsk Flags = 1 << 5 // reply: large requests of this method should ask
)

// A Message is a head and a payload. The head is a request's method, and then
// any metadata.
type Message struct {
	Kind       Kind
	Flags      Flags
	MethodSize uint16 // of a request
	Code       uint16 // of a reply
	ID         ID
	HeadSize   uint32
	Size       uint32        // of the payload
	Timeout    time.Duration // of a request
}

// Message decodes a Request, a Reply, an Item or a Header into m.
func (f *Frame) Message(m *Message) {
	m.Kind = f.Kind()
	m.Flags = Flags(f.header.flags())
	m.MethodSize = f.header.at2()
	m.Code = m.MethodSize
	m.ID = f.ID()
	m.HeadSize = f.header.at8()
	m.Size = f.header.at12()
	m.Timeout = time.Duration(min(f.header.at16, uint64(MaxTimeout)))
}

// Append encodes the header, and then what there is of head and payload. That
// and whatever is appended next must add up to [Message.InlineSize].
func (m *Message) Append(b, head, payload []byte) []byte {
	methodSizeOrCode := m.Code
	if m.Kind == KindRequest {
		methodSizeOrCode = m.MethodSize
	}
	start, end := len(b), len(b)+HeaderSize+len(head)+len(payload)
	if end > cap(b) {
		b = slices.Grow(b, end-start)
	}
	frame := b[start:end]
	le.PutUint64(frame[16:], uint64(m.Timeout))
	le.PutUint64(frame[8:], secondWord(m.HeadSize, m.Size))
	le.PutUint64(frame, firstWord(m.Kind, uint8(m.Flags), methodSizeOrCode, m.ID))
	body := frame[HeaderSize:]
	if len(head) > 0 {
		body = body[copy(body, head):]
	}
	copy(body, payload)
	return b[:end]
}

// Fit sets the sizes, and the flags that say what doesn't fit a frame of
// packetSize bytes.
func (m *Message) Fit(headSize, size, packetSize int) {
	m.HeadSize = uint32(headSize)
	m.Size = uint32(size)
	switch room := packetSize - HeaderSize; {
	case headSize > room:
		m.Flags |= HeadFollows | PayloadFollows
	case headSize+size > room:
		m.Flags |= PayloadFollows
	}
}

// Whole tells whether the message is all in its frame.
func (m *Message) Whole() bool { return m.Flags&(HeadFollows|PayloadFollows) == 0 }

// InlineSize is how much of the head and the payload is in the message's frame.
func (m *Message) InlineSize() int { return inlineSize(m.Flags, m.HeadSize, m.Size) }

// LaterSize is how much follows in later frames.
func (m *Message) LaterSize() int { return int(m.HeadSize) + int(m.Size) - m.InlineSize() }

func inlineSize(flags Flags, headSize, size uint32) int {
	switch {
	case flags&HeadFollows != 0:
		return 0
	case flags&PayloadFollows != 0:
		return int(headSize)
	}
	return int(headSize) + int(size)
}

// Within tells whether a message keeps the limits.
func (m *Message) Within(maxPayload int) bool {
	return int(m.Size) <= maxPayload && m.HeadSize <= MaxMethodSize+MaxMetadataSize &&
		(m.Whole() || m.Size > 0 || m.Flags&HeadFollows != 0 && m.HeadSize > 0)
}

// Violation is the error for a message that is not Within the limits.
func (m *Message) Violation() error {
	return Violation("a message of %d+%d bytes exceeds the agreed limit, or has nothing for the frames that it announces", m.HeadSize, m.Size)
}

// Split cuts the body of a message's frame into what there is of its two parts.
func (m *Message) Split(body []byte) (head, payload []byte) {
	at := min(int(m.HeadSize), len(body))
	return body[:at], body[at:]
}

// IsPlainReply tells whether m is a success that is whole, and has no metadata.
func (m *Message) IsPlainReply() bool {
	return m.Kind == KindReply && m.Flags == 0 && m.Code == 0 && m.HeadSize == 0
}
