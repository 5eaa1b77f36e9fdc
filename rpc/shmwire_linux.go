package rpc

// The shm:// transport: whole calls over Bind (package shmipc). docs/shmipc.md
// specifies the messages.
//
// A client says hello at a fixed Bind id, and learns the ids of this listener.
// It then keeps one Bind call open for as long as it is connected: either side
// ends the connection by ending that call, also by dying. A small call is one
// Bind call. A large request is put to the server beforehand and a large reply
// fetched afterwards, in chunks, so a message may be larger than the segment.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"

	"github.com/goverbs/goverbs/shmipc"
)

func init() { transports["shm"] = shmTransport{} }

type shmTransport struct{}

const (
	shmVersion = 1
	shmHelloID = 0x52504300 // "RPC\0"

	// A listener's ids, above its base. Bind learns for each id whether its
	// handler is quick, so methods are spread over several.
	shmAttendID   = 0
	shmTransferID = 1
	shmMethodID   = 2
	shmMethodIDs  = 30
	shmIDs        = shmMethodID + shmMethodIDs

	shmNodes = 4096

	// shmDirect bounds what a call holds of the segment, each way, while its
	// handler runs. shmSmall is room for a reply that keeps a small call within
	// its Bind node.
	shmDirect = 64 << 10
	shmSmall  = 192
	shmChunk  = 256 << 10
)

func openSegment(ctx context.Context, name string, cfg shmipc.Config) (*shmipc.Segment, error) {
	segment, err := shmipc.Open(ctx, name, cfg)
	if errors.Is(err, fs.ErrInvalid) {
		err = fmt.Errorf("%w: %w", ErrBadURL, err)
	}
	return segment, err
}

// A shmHello opens a connection. The client gives its pid as id, and no base.
type shmHello struct {
	id, base             uint32
	maxCalls, maxMessage int
}

const shmHelloSize = 20

func (h shmHello) encode() []byte {
	var b []byte
	for _, word := range []uint32{shmVersion, h.id, h.base, uint32(h.maxCalls), uint32(h.maxMessage)} {
		b = le.AppendUint32(b, word)
	}
	return b
}

func parseShmHello(b []byte) (shmHello, error) {
	if len(b) >= 4 && le.Uint32(b) != shmVersion {
		return shmHello{}, violation("the peer speaks version %d of shm://, and we version %d", le.Uint32(b), shmVersion)
	}
	if len(b) < shmHelloSize || le.Uint32(b[12:]) == 0 {
		return shmHello{}, violation("a malformed hello")
	}
	return shmHello{le.Uint32(b[4:]), le.Uint32(b[8:]), int(le.Uint32(b[12:])), int(le.Uint32(b[16:]))}, nil
}

// How the server ends the call that stands for a connection.
const (
	shmAborted = iota
	shmDrained
)

// A shmStep is one Bind call on behalf of a call. The next part of the
// request's head and payload follows it.
type shmStep struct {
	conn, seq   uint32
	slot        uint16
	kind, flags uint8
	short       uint16 // the size of the method, or the code of a cancellation
	head, size  uint32 // the sizes of the request's head and payload
	timeout     int64  // nanoseconds
}

const shmStepSize = 32

const (
	shmRun     = iota + 1 // the last of the request: run the handler
	shmPut                // part of the request
	shmGet                // asks for more of the reply
	shmCancel             // the caller has given up
	shmGoodbye            // the client is closing
)

const (
	shmFirst          = 1 << iota // the step begins a call
	shmDefaultTimeout             // the caller's context has no deadline
)

func (s *shmStep) encode(b []byte) {
	le.PutUint32(b, s.conn)
	le.PutUint32(b[4:], s.seq)
	le.PutUint16(b[8:], s.slot)
	b[10], b[11] = s.kind, s.flags
	le.PutUint32(b[12:], uint32(s.short))
	le.PutUint32(b[16:], s.head)
	le.PutUint32(b[20:], s.size)
	le.PutUint64(b[24:], uint64(s.timeout))
}

func (s *shmStep) decode(b []byte) (rest []byte, err error) {
	if len(b) < shmStepSize {
		return nil, violation("a step of %d bytes", len(b))
	}
	*s = shmStep{
		le.Uint32(b), le.Uint32(b[4:]), le.Uint16(b[8:]), b[10], b[11],
		le.Uint16(b[12:]), le.Uint32(b[16:]), le.Uint32(b[20:]), int64(le.Uint64(b[24:])),
	}
	if s.kind < shmRun || s.kind > shmGoodbye {
		return nil, violation("a step of kind %d", s.kind)
	}
	return b[shmStepSize:], nil
}

// A shmAnswer is the output of a step. The next part of the reply's head and
// payload follows it.
type shmAnswer struct {
	code       Code
	flags      uint16
	head, size uint32
}

const shmAnswerSize = 12

const (
	shmReplied = 1 << iota // the fields describe the call's reply
	shmNotRun              // the handler has not run, and never will
	shmGone                // the connection takes no more calls, or has dropped this one
)

func (a shmAnswer) encode(b []byte) int {
	le.PutUint16(b, uint16(a.code))
	le.PutUint16(b[2:], a.flags)
	le.PutUint32(b[4:], a.head)
	le.PutUint32(b[8:], a.size)
	return shmAnswerSize
}

func parseShmAnswer(b []byte, maxMessage int) (a shmAnswer, rest []byte, err error) {
	if len(b) < shmAnswerSize {
		return a, nil, violation("an answer of %d bytes", len(b))
	}
	a = shmAnswer{Code(le.Uint16(b)), le.Uint16(b[2:]), le.Uint32(b[4:]), le.Uint32(b[8:])}
	if a.code != OK {
		maxMessage = maxErrorMessage
	}
	if a.head > maxMetadataSize || int(a.size) > maxMessage {
		return a, nil, violation("a reply of %d bytes with %d of metadata", a.size, a.head)
	}
	return a, b[shmAnswerSize:], nil
}

// A shmMessage is what is left to copy of a head and a payload.
type shmMessage struct{ head, payload []byte }

func (m *shmMessage) left() int { return len(m.head) + len(m.payload) }

func (m *shmMessage) copyTo(part []byte) int {
	h := copy(part, m.head)
	p := copy(part[h:], m.payload)
	m.head, m.payload = m.head[h:], m.payload[p:]
	return h + p
}

func (m *shmMessage) copyFrom(part []byte) error {
	if len(part) > m.left() {
		return violation("%d bytes where %d were left of a message", len(part), m.left())
	}
	h := copy(m.head, part)
	p := copy(m.payload, part[h:])
	m.head, m.payload = m.head[h:], m.payload[p:]
	return nil
}
