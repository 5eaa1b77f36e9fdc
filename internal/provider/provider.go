// Package provider is the interface between uverbs and the drivers' data paths.
//
// uverbs validates every request, tracks queue pair states, counts CQ room and
// holds the locks: one for each send, receive and completion queue. A provider
// lays out rings, keeps request ids, and frees a slot only when a completion
// that covers it is polled. Posting and polling run under different locks, so
// what they share needs atomics. No method may keep the slices passed to it,
// nor anything that they point to: those may be on the caller's stack.
package provider

import (
	"time"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider/route"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Open starts a driver on a device. It must call device.GetContext.
type Open func(device *ioctl.Device) (Context, error)

// Context is a driver's state for one open device. Its methods may be called
// concurrently. What the driver lacks is an error that matches
// errors.ErrUnsupported.
type Context interface {
	AllocPD() (handle uint32, err error)
	CreateCQ(request ioctl.CQRequest) (CQ, error)
	// CreateQP gets the provider's own queues, and nil for those that the
	// queue pair lacks.
	CreateQP(request ioctl.QPRequest, sendCQ, recvCQ CQ, srq SRQ) (QP, error)
	// CreateSRQ gets a CQ for an XRC SRQ only.
	CreateSRQ(request ioctl.SRQRequest, cq CQ) (SRQ, error)
	// CreateAH also returns the work.Dest.Route for the path.
	CreateAH(pd uint32, path abi.AHAttr, ethernet bool) (handle uint32, encoded route.Route, err error)
	Features() Features
	Tuning() Tuning
	// Close comes after that of every queue, and before the file's.
	Close() error
}

// Features is what a provider can do, if its device can.
type Features struct {
	Windows       bool // its queue pairs are Binders
	WindowBounds  bool // a window's key opens only its range
	XRC           bool
	Drain         bool // it has the SQD state
	ExactStatuses bool // failures have the statuses that the specification gives them
	FatalEvent    bool // the kernel has an event for its removal or failure
	// RawEventReads has completion events read as park.File.UseRawReads says.
	RawEventReads bool
}

// Tuning is uverbs.Tuning, which explains the fields.
type Tuning struct {
	Spin          time.Duration
	WakeSpin      time.Duration
	YieldEvery    time.Duration
	NoSpinBytes   int
	BurstPackets  int
	ChecksumReads bool
}

// RingError is the kernel's refusal of a queue whose rings it had to pin. They
// count against the limit on locked memory, which uverbs explains.
type RingError struct {
	Size int // in bytes, as whole pages
	Err  error
}

func (e *RingError) Error() string { return e.Err.Error() }
func (e *RingError) Unwrap() error { return e.Err }

// NoHandle is the handle of an address handle that the kernel has no part in.
const NoHandle = 1<<32 - 1

// RegionWatcher is a Context that reads registered memory itself.
type RegionWatcher interface {
	// WatchRegion gives the memory behind a local key, and the address by
	// which requests name its first byte. It is nil for a dma-buf.
	WatchRegion(key uint32, address uint64, mem []byte)
	// ForgetRegion comes before the key is given up and the memory unmapped.
	ForgetRegion(key uint32)
}

// Steerer is a Context that has flow rules.
type Steerer interface {
	CreateFlow(request abi.CreateFlow, specs [][]byte) (handle uint32, err error)
}

// CQ is a completion queue. Its methods run under its lock.
type CQ interface {
	Handle() uint32
	// Capacity is the number of completions that fit.
	Capacity() int
	// Poll fills a prefix of into. Retired is the number of requests whose
	// slots that freed, unsignalled sends included, receives of an SRQ not.
	Poll(into []work.Completion) (n, retired int, err error)
	// Arm asks for one event on the channel.
	Arm(solicitedOnly bool) error
	// EventRead is called for each event taken from the channel.
	EventRead()
	// Resize keeps the unpolled completions, which are known to fit.
	Resize(entries int) error
	// Close frees all that it can, even if the kernel refuses.
	Close() error
}

// Receiver is a receive queue.
type Receiver interface {
	// PostRecv posts a prefix of requests. If that is not all, the error is
	// work.ErrQueueFull.
	PostRecv(requests []work.Recv) (int, error)
}

// Dropped counts the requests that a queue pair held when it was reset or
// closed: all that were posted and not yet retired by Poll.
type Dropped struct {
	Sends, Recvs int
	Shared       []uint64 // the IDs of an SRQ's receives whose completions were removed
}

// QP is a queue pair.
type QP interface {
	Receiver
	Handle() uint32
	Number() uint32
	// Cap is what was granted. The queues hold exactly that many requests.
	Cap() abi.QPCap
	// PostSend is like PostRecv, and rings the doorbell once. It may also
	// refuse a request that only this device can't take.
	PostSend(requests []work.Send) (int, error)
	// Modify runs under the locks of the send and receive queues. The
	// request's mask always has the state, and its handle is set.
	Modify(request *abi.ModifyQP) error
	// Destroy ends the kernel's object. Posts have ended, but polls go on, and
	// the handle may name another queue pair at once.
	Destroy() error
	// Clear follows Destroy, or a Modify to RESET. It empties both queues and
	// removes their unpolled completions, under the locks of both queues and
	// both CQs.
	Clear() Dropped
	// Free follows Destroy and Clear, even if the kernel refused. It runs under
	// no lock.
	Free() error
}

// Bind is a request to bind a memory window.
type Bind struct {
	ID             uint64
	Flags          work.Flags
	Range          work.Local
	OldKey, NewKey uint32
	Access         uint32
	Type2          bool
}

// Binder is a QP that can bind memory windows.
type Binder interface {
	// PostBind runs under the send queue's lock.
	PostBind(request Bind) error
}

// SRQ is a shared receive queue. It holds exactly the number of requests asked
// for, since its CQs keep room for all of them. Its methods run under its
// lock, which Poll and QP.Clear don't hold when they free its slots.
type SRQ interface {
	Receiver
	Handle() uint32
	// Number is what senders call an XRC SRQ.
	Number() uint32
	// Resize grows the queue to hold depth requests.
	Resize(depth int) error
	// SetLimit arms the limit event.
	SetLimit(limit int) error
	// Close of an XRC SRQ removes its unpolled completions, under its CQ's lock.
	Close() error
}
