// Package link is what the engine of package rpc needs of a transport, and the
// poller that drives both. The folders below it have the links themselves.
//
// A link moves bytes, in order and without blocking. Over RDMA it also moves
// bulk bytes by Read and Write. It knows nothing of calls.
package link

import (
	"context"

	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// A Network makes the links of one URL scheme.
type Network interface {
	NewDialer(address string, settings Settings, counters *Counters) (Dialer, error)
	// NewHost returns what the listeners of one server share.
	NewHost(settings Settings, counters *Counters) Host
}

// An Owner holds what outlives a link. Close it after all of its links.
type Owner interface {
	// PoolBytes returns what the two pools of registered memory hold.
	PoolBytes() (metadata, data int)
	Close() error
}

// A Dialer makes the links of one client.
type Dialer interface {
	Owner
	// Dial connects, and returns the link with the server's hello. The link
	// adds its own part to the hello that it sends.
	Dial(ctx context.Context, hello wire.Hello) (Link, wire.Hello, error)
}

// A Host makes the listeners of one server.
type Host interface {
	Owner
	Listen(ctx context.Context, address string) (Listener, error)
}

// A Listener takes requests to connect.
type Listener interface {
	// Accept waits for a request. Only an error for which [IsPermanent] holds
	// ends the listener.
	Accept(ctx context.Context) (Request, error)
	Address() string
	Close() error
}

// A Request is a client that waits for an answer. It must be accepted
// successfully, or refused.
type Request interface {
	Peer() string
	Hello(ctx context.Context) (wire.Hello, error)
	Accept(ctx context.Context, hello wire.Hello) (Link, error)
	Refuse(reason string)
}

// A Link is one connection. The engine calls Write, Bulk's methods and Idle
// under the lock that its [Sink] takes.
type Link interface {
	// Start lets the poller deliver to sink.
	Start(sink Sink)
	// Port is the link's place at its poller.
	Port() *Port
	// Write sends as much of first and then second as it can without waiting,
	// and keeps neither. If that is not all, the sink is served once there is
	// room. The engine calls it each time that it is served, with nothing if
	// need be, so that the link can send what it has of its own.
	Write(first, second []byte) (int, error)
	// Bulk returns nil if the link has no Read and Write.
	Bulk() Bulk
	// Idle says that the connection has been quiet, so memory may be freed.
	Idle()
	Info() Info
	// Close ends the link, after which no device touches its memory. It may
	// wait for the poller, so the sink's lock must not be held.
	Close() error
}

// Bulk moves payloads between registered memory. Only a server calls Read and
// Write: no client is ever given a key to its memory.
type Bulk interface {
	Domain() Domain
	// MaxWrite is the most bytes that one Write should have.
	MaxWrite() int
	// Room tells whether a Read or a Write of size bytes may begin, and
	// otherwise has the sink served once one may. It may lower the size.
	Room(size int) int
	// Read and Write follow a Room that wasn't zero. They are posted by the
	// next [Link.Write], before its bytes, and complete in order.
	Read(local pool.Span, address uint64, key uint32)
	Write(local pool.Span, address uint64, key uint32)
	// Spare returns a little memory that is the link's own, for one Read when
	// the domain has none to give.
	Spare() pool.Span
	// Spins tells whether polling pays while so many bytes are on their way.
	Spins(bytes int) bool
}

// A Domain is a protection domain. A server has one for each device, and the
// clients of a process have one for each server.
type Domain interface {
	// Take returns up to size bytes of the data pool, or an empty span. It does
	// not wait for any that are in use.
	Take(size int) pool.Span
	// Register makes the caller's memory usable, and holds the domain until the
	// region is freed.
	Register(memory []byte) (*pool.Region, error)
	// Lasting tells whether links are still likely to come once it has none.
	Lasting() bool
}

// A Sink is the engine's side of a link. The poller calls its methods one at
// a time, and none may block.
type Sink interface {
	// Receive takes the next bytes, which are valid only during the call.
	Receive(b []byte)
	// Completed says that the oldest n Reads and Writes are done.
	Completed(n int)
	// Fail says that the link has ended. Any goroutine may call it.
	Fail(err error)
	// Serve follows any of those, and a [Port.Defer]. It may run handlers, each
	// batch after a [Port.BeginInline].
	Serve() Activity
	// Resume is Serve for any other goroutine, and runs no handler itself.
	Resume()
	// Detach gives up on the handler that Serve is running, if there is one.
	// That Serve then returns Detached.
	Detach() bool
}

// Info describes a link.
type Info struct {
	Local, Remote string

	// The rest is for RDMA.
	Device                 string
	MTU                    int
	TOS                    uint8
	Receives, PeerReceives int
	SendWR, SendSGE        int
	RecvWR, RecvSGE        int
	MaxInlineData          int
	CQEntries              int
}
