package rpc

// A large message is one that doesn't fit a frame. Its head follows as Data. So
// does its payload, except over RDMA, where the server moves it: by Read from
// the client's Offers, and by Write into the client's Rooms.

import (
	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// An outbound is a large message being sent.
type outbound struct {
	id      wire.ID
	head    []byte   // what is left of it
	parts   [][]byte // what is left of the payload
	left    int      // bytes in parts
	asData  bool     // the payload goes as Data
	inPlace bool     // the device may use the payload where it is, if that is registered
	use     *usage   // counts such uses at a server
	roomed  int      // bytes for which Rooms are waiting

	started, finished, dropped bool
	done                       func() // called under the lock once it has finished
}

// unsent tells whether a part has yet to be packed.
func (o *outbound) unsent() bool { return !o.dropped && len(o.head)+o.left > 0 }

// peek returns the next bytes of the payload, at most limit and at least one.
func (o *outbound) peek(limit int) []byte {
	for len(o.parts[0]) == 0 {
		o.parts = o.parts[1:]
	}
	return o.parts[0][:min(limit, len(o.parts[0]))]
}

// An inbound is a large message being received.
type inbound struct {
	wire.Message
	head, payload []byte
	announced     int          // bytes of head and payload that frames have covered
	missing       int          // bytes that have not landed
	expected      bool         // it has memory, and the sender may go on
	dropped       bool         // its bytes are skipped
	done          func() error // called under the lock once none is missing

	// At a server.
	reserved int    // bytes of the server's memory
	use      *usage // set if the device may put the payload where it belongs

	// At a client.
	rooms  pool.Queue[chunk]
	roomed int // bytes of the payload for which Rooms were sent
}

func newInbound(m *wire.Message, head []byte) *inbound {
	in := &inbound{Message: *m, missing: m.LaterSize(), announced: m.InlineSize()}
	if len(head) > 0 {
		in.head = append(in.head, head...)
	}
	return in
}

// expect gives the message its memory.
func (in *inbound) expect(payload []byte) {
	if in.Flags&wire.HeadFollows != 0 {
		in.head = make([]byte, in.HeadSize)
	}
	in.payload, in.expected = payload, true
}

func (in *inbound) drop() {
	in.head, in.payload = nil, nil
	in.dropped = true
}

func (in *inbound) unannounced() int { return int(in.HeadSize) + int(in.Size) - in.announced }

// announce accounts for the next n bytes, and returns their offset in the
// payload. That is negative for bytes of the head.
func (in *inbound) announce(n int) (offset int, err error) {
	offset = in.announced - int(in.HeadSize)
	if !in.expected && !in.dropped || n == 0 || n > in.unannounced() || offset < 0 && offset+n > 0 {
		return 0, wire.Violation("%d bytes at %d do not fit their message, or came too early", n, in.announced)
	}
	in.announced += n
	return offset, nil
}

// store copies bytes to the offset that announce gave.
func (in *inbound) store(offset int, data []byte) {
	switch {
	case in.dropped:
	case offset < 0:
		copy(in.head[len(in.head)+offset:], data)
	default:
		copy(in.payload[offset:], data)
	}
}

// landed counts n bytes as in place.
func (in *inbound) landed(n int) error {
	in.missing -= n
	if in.missing > 0 {
		return nil
	}
	return in.done()
}

// A usage counts the holds on memory that a handler has lent to the server.
// The connection's lock guards it.
type usage struct {
	holds int
	ended func()
}

func (u *usage) hold() {
	if u != nil {
		u.holds++
	}
}

func (u *usage) release() {
	if u == nil {
		return
	}
	u.holds--
	if u.holds == 0 {
		u.ended()
	}
}
