package wire

import "time"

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
	m.Flags = Flags(f.header[1])
	m.MethodSize = le.Uint16(f.header[2:])
	m.Code = m.MethodSize
	m.ID = f.ID()
	m.HeadSize = le.Uint32(f.header[8:])
	m.Size = le.Uint32(f.header[12:])
	m.Timeout = time.Duration(min(le.Uint64(f.header[16:]), uint64(MaxTimeout)))
}

// Append encodes the header. What [Message.InlineSize] counts must come next.
func (m *Message) Append(b []byte) []byte {
	methodSizeOrCode := m.Code
	if m.Kind == KindRequest {
		methodSizeOrCode = m.MethodSize
	}
	return appendHeader(b, m.Kind, uint8(m.Flags), methodSizeOrCode, m.ID, m.HeadSize, m.Size, uint64(m.Timeout))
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

// Check refuses a message that breaks the limits.
func (m *Message) Check(maxPayload int) error {
	switch {
	case int(m.Size) > maxPayload || m.HeadSize > MaxMethodSize+MaxMetadataSize:
		return Violation("a message of %d+%d bytes exceeds the agreed limit", m.HeadSize, m.Size)
	case !m.Whole() && m.LaterSize() == 0:
		return Violation("a message announces later frames, and has nothing for them")
	}
	return nil
}
