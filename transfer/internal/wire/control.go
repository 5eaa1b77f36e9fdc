package wire

import (
	"time"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/uverbs"
)

// The methods that an owner serves. Each may be repeated without harm.
var (
	// Hello tells a holder whether an address leads to its ticket's owner,
	// before it shows the secret there.
	Hello = rpc.JSONMethod[Empty, HelloReply]("transfer1.Hello")
	// Open describes a ticket.
	Open = rpc.JSONMethod[Holder, OpenReply]("transfer1.Open")
	// Watch fails once the ticket is revoked. While it lasts, the owner knows
	// that the holder is there.
	Watch = rpc.JSONMethod[Holder, Empty]("transfer1.Watch")
	// Connect makes the owner's end of a path, in place of its earlier one.
	Connect = rpc.JSONMethod[ConnectRequest, ConnectReply]("transfer1.Connect")
	// Fence destroys the owner's end of a path. After its reply, nothing that
	// was sent on that path can land.
	Fence = rpc.JSONMethod[Path, Empty]("transfer1.Fence")
	// Notify delivers a notification.
	Notify = rpc.JSONMethod[Notification, Empty]("transfer1.Notify")
	// Leave frees what the owner keeps for a holder.
	Leave = rpc.JSONMethod[Holder, Empty]("transfer1.Leave")
)

// The codes with which an owner refuses.
const (
	CodeForged   = rpc.Unauthenticated
	CodeRevoked  = rpc.NotFound
	CodeOtherRun = rpc.FailedPrecondition
	CodeLimit    = rpc.ResourceExhausted
)

// The limits of the control messages.
const (
	MaxPorts  = 16
	MaxPaths  = 512
	ProbeSize = 4096 // the largest MTU
)

// Empty is a message that says nothing.
type Empty struct{}

// HelloReply names the run of the engine that answers.
type HelloReply struct {
	Run uint64 `json:"run"`
	// Clock is the time since the run began.
	Clock time.Duration `json:"clock"`
}

// A Holder is one opening of a ticket.
type Holder struct {
	Ticket string `json:"ticket"`
	ID     uint64 `json:"id"` // random
}

// OpenReply says what a ticket grants, and by which ports.
type OpenReply struct {
	Access uint8  `json:"access"`
	Sizes  []int  `json:"sizes"`
	TCP    bool   `json:"tcp"`
	Ports  []Port `json:"ports"`
	Class  Class  `json:"class"`
}

// A Port is one of the owner's ways onto the fabric.
type Port struct {
	Device   string     `json:"device"`
	GID      uverbs.GID `json:"gid"`
	Ethernet bool       `json:"ethernet"`
	// Dormant says that it has never been usable. The other fields are then empty.
	Dormant bool `json:"dormant"`
}

// A Class is a type-of-service byte and a service level. Zero means not set.
type Class struct {
	TOS uint8 `json:"tos"`
	SL  uint8 `json:"sl"`
}

// A Path names one connection of one of a holder's paths.
type Path struct {
	Holder
	Index      int    `json:"index"`
	Generation uint64 `json:"generation"` // counts the path's connections, from 1
}

// ConnectRequest has the holder's end of a path. Over TCP only Path is set.
type ConnectRequest struct {
	Path
	Port     int             `json:"port"` // an index into OpenReply.Ports
	Endpoint uverbs.Endpoint `json:"endpoint"`
	Class    Class           `json:"class"`
}

// ConnectReply has the owner's end.
type ConnectReply struct {
	Endpoint uverbs.Endpoint `json:"endpoint"`
	Parts    []Memory        `json:"parts"`
	// Probe is ProbeSize bytes that hold nothing, for testing the path.
	Probe Memory `json:"probe"`
}

// Memory is registered in chunks, since a device may refuse a large region:
// Soft-RoCE on Linux 6.12 does. Each chunk reaches MaxSlice bytes into the next,
// so the key of a slice's first byte serves the whole slice.
const (
	ChunkSize = 256 << 20
	MaxSlice  = 256 << 10
)

// Chunks returns how many chunks memory of that size has.
func Chunks(size int) int { return (size-1)/ChunkSize + 1 }

// Memory is where registered memory starts, and the key of each of its chunks.
type Memory struct {
	Addr uint64   `json:"addr"`
	Keys []uint32 `json:"keys"`
}

// A Notification is numbered, so that the owner can drop a repeat.
type Notification struct {
	Holder
	Sequence uint64 `json:"sequence"`
	// Age is the time since it was first sent.
	Age     time.Duration `json:"age"`
	Message []byte        `json:"message"`
}
