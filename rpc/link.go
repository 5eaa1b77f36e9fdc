package rpc

import (
	"context"
	"net/netip"
)

// A network makes links.
type network interface {
	newDialer(address string, source netip.Addr, cfg RDMAConfig) (dialer, error)
	listen(ctx context.Context, address string, server *Server) (linkListener, error)
}

// A dialer makes the links of one Client. They share a domain, which outlives
// them, for as long as they use the same device.
type dialer interface {
	// dial finds the way to the server.
	dial(ctx context.Context) (activeLink, error)
	close() error
}

type linkListener interface {
	// accept returns the next connection request, with a domain of its own.
	// Only a permanentError ends the listener.
	accept(ctx context.Context) (passiveLink, error)
	address() string
	close() error
}

// A link is what the engine needs of a reliable queue pair: Sends that arrive
// in order, each in a receive posted earlier, and Reads of the peer's memory.
type link interface {
	// open creates the queues, which may be shorter than was asked.
	open(sends, receives int) (linkTraits, error)
	// receive posts memory for the peer's Sends; it completes in this order.
	receive(blocks []span) error
	// post starts ops. Only one goroutine posts at a time.
	post(ops []op) error
	// poll returns the events that are there, and wait blocks for some. Only
	// one goroutine does either at a time.
	poll(events []event) (int, error)
	wait(events []event) (int, error)
	// interrupt makes wait fail, now and later. It does not block.
	interrupt()
	// close ends the link. After it the device touches none of its memory.
	close() error
	// free closes the link's own domain, once all memory in it is free.
	free() error
	describe() ConnectionInfo
}

type activeLink interface {
	link
	// connect sends a hello, and returns the server's hello or refusal.
	connect(ctx context.Context, hello []byte) ([]byte, error)
}

type passiveLink interface {
	link
	hello(ctx context.Context) ([]byte, error)
	accept(ctx context.Context, hello []byte) error
	reject(refusal []byte)
}

type linkTraits struct {
	domain          domain
	sends, receives int
	// stream is set for a socket: it has no Reads, its Sends are complete once
	// posted, and polling it is no quicker than waiting.
	stream bool
	// software is set for Soft-RoCE, which needs this host's processors to move
	// each packet, and drops what overflows the kernel's input queue.
	software bool
}

// A domain is a protection domain: memory that one peer may be given keys to.
type domain interface {
	alloc(size int, use memoryUse) (*region, error)
	// register makes buf both a source and a target of Reads.
	register(buf []byte) (*region, error)
	// lockLimit gives the bytes that the process may register.
	lockLimit() int
}

type memoryUse uint8

const (
	useLocal  memoryUse = iota // Sends, receives and targets of Reads
	useSource                  // the peer may read it
)

// A region is registered memory.
type region struct {
	buf           []byte
	address       uint64 // of buf[0], as the peer names it
	key, localKey uint32
	handle        interface{ Close() error } // the link's own registration; nil for plain memory
}

func (r *region) free() error {
	if r.handle == nil {
		return nil
	}
	return r.handle.Close()
}

type span struct {
	region         *region
	offset, length int
}

func (s span) bytes() []byte { return s.region.buf[s.offset : s.offset+s.length] }

// An op is a Send of local, or a Read into it.
type op struct {
	local   span
	read    bool
	signal  bool   // Reads always are
	count   uint64 // Send: how many have been posted, this one included
	address uint64 // Read: where from
	key     uint32
}

type eventKind uint8

const (
	eventReceived eventKind = iota
	eventSent
	eventRead
)

type event struct {
	kind   eventKind
	length int    // eventReceived
	count  uint64 // eventSent: that of its op
}
