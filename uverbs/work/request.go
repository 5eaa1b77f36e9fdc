// Package work holds the values of the RDMA data path: the requests that a
// program posts to a queue pair and the completions that it polls.
//
// Posting reads a request and keeps nothing of it, so the request and its
// lists may be reused at once. The memory that a [Local] names is different:
// the device owns it from the post until the request's completion is polled
// or, for an unsignalled send, a later completion from the same send queue.
package work

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/goverbs/goverbs/internal/provider/route"
)

// Errors that a post returns when it has to wait for completions.
var (
	// ErrQueueFull means that there is no room for another request.
	ErrQueueFull = errors.New("queue full: poll completions first (only a signalled send frees send slots)")
	// ErrCQFull is the ErrQueueFull of a completion queue that could overrun.
	// Unsignalled sends count, because each completes if its queue pair fails.
	ErrCQFull = fmt.Errorf("the CQ needs an entry for each outstanding request: %w", ErrQueueFull)
)

// ErrInvalid is matched by the error for a request that can never be posted
// to that queue.
var ErrInvalid = errors.New("invalid work request")

// Op is what a request does.
type Op uint8

// The operations. Those from OpBind on appear only in completions.
const (
	OpSend           Op = iota // deliver to the peer's next receive
	OpSendImm                  // OpSend, with Imm
	OpSendInvalidate           // OpSend, and revoke the peer's window Remote.Key
	OpWrite                    // write to Remote
	OpWriteImm                 // OpWrite, and complete a receive of the peer with Imm
	OpRead                     // read from Remote
	OpCompareSwap              // if the 8 bytes at Remote equal Compare, store Operand
	OpFetchAdd                 // add Operand to the 8 bytes at Remote
	OpInvalidate               // revoke this host's window Remote.Key
	OpBind                     // a memory window was bound
	OpRecv                     // a receive
	OpRecvWriteImm             // a receive that the peer's OpWriteImm used up
)

var opNames = [...]string{
	"send", "send with immediate", "send with invalidate", "write", "write with immediate", "read",
	"compare and swap", "fetch and add", "local invalidate", "bind window", "receive", "receive of write with immediate",
}

func (o Op) String() string {
	if int(o) < len(opNames) {
		return opNames[o]
	}
	return "operation " + strconv.Itoa(int(o))
}

// IsRecv reports whether o completes a receive queue's request.
func (o Op) IsRecv() bool { return o == OpRecv || o == OpRecvWriteImm }

// Flags modify a [Send].
type Flags uint8

// The send flags.
const (
	// Fence holds the request back until earlier reads and atomics are done.
	Fence Flags = 1 << iota
	// Signaled asks for a completion. A failed request always has one.
	Signaled
	// Solicited wakes a peer whose CQ is armed for solicited events only.
	Solicited
	// Checksum has the card fill in a raw packet's IP and TCP or UDP checksums.
	Checksum
)

// Send is a request for a send queue.
type Send struct {
	// ID comes back in the completion. Put an index there, never a pointer.
	ID    uint64
	Op    Op
	Flags Flags
	// Imm is the immediate data of OpSendImm and OpWriteImm. It travels
	// big-endian, so a C peer reads it with ntohl.
	Imm uint32
	// Local lists the memory that a send or write gathers from, or that a
	// read scatters to. An atomic needs 8 bytes, for the old value.
	Local []Local
	// Inline replaces Local in a small send or write. The post copies it, so
	// it needs no registration and is free again at once.
	Inline []byte
	// Remote is the target of a write or an atomic, or the source of a read.
	// It may be longer than the data.
	Remote Remote
	// Compare and Operand are the arguments of an atomic.
	Compare, Operand uint64
	// Dest is where a UD or XRC queue pair sends to.
	Dest *Dest
}

// Recv is a request for a receive queue.
type Recv struct {
	// ID comes back in the completion.
	ID uint64
	// Local lists the memory that the message is scattered to. On a UD queue
	// pair its first [GRHSize] bytes take the routing header.
	Local []Local
}

// GRHSize is the number of bytes that precede every message received on a UD
// queue pair, and that count in the completion's Length.
const GRHSize = 40

// Dest is where a send goes. For a UD queue pair, get one from an address
// handle. For an XRC queue pair, set SRQ alone.
type Dest struct {
	QPN  uint32
	QKey uint32
	// Route is opaque, and valid until the address handle is closed.
	Route route.Route
	// SRQ is the number of the peer's XRC SRQ. A send takes a receive from it,
	// and other operations reach the memory of its PD.
	SRQ uint32
}
