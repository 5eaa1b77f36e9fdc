package rdmacm

import (
	"errors"
	"fmt"
	"strconv"
	"syscall"

	"github.com/goverbs/goverbs/uverbs"
)

var (
	// ErrDisconnected means that one end disconnected, or its process ended.
	ErrDisconnected = errors.New("disconnected")
	// ErrAddrChanged means that a bond moved the local address to another
	// port. A new connection will use that port. From a listener it means that
	// the address has been away from every RDMA device for Config.RebindTimeout.
	ErrAddrChanged = errors.New("the local address moved to another port: connect again")
)

// RejectReason says why a request was refused. The numbers are InfiniBand's.
type RejectReason uint16

// The reasons that programs meet. Any other number may arrive too.
const (
	RejectNoQP        RejectReason = 1
	RejectNoResources RejectReason = 3 // also a goverbs listener's full backlog
	RejectTimeout     RejectReason = 4
	RejectUnsupported RejectReason = 5
	RejectNoListener  RejectReason = 8
	RejectTransport   RejectReason = 9
	RejectStale       RejectReason = 10
	RejectGID         RejectReason = 12
	RejectMTU         RejectReason = 26
	RejectReadDepth   RejectReason = 27
	RejectApplication RejectReason = 28
)

var reasonText = map[RejectReason]string{
	RejectNoQP:        "the peer has no queue pair to spare",
	RejectNoResources: "the peer's backlog is full, or it is out of resources",
	RejectTimeout:     "the peer gave up waiting",
	RejectUnsupported: "the peer doesn't support this request",
	RejectNoListener:  "nothing listens on that address and port",
	RejectTransport:   "the listener wants another type of queue pair",
	RejectStale:       "the peer still knows this queue pair from an earlier connection",
	RejectGID:         "the peer has no such GID, or no route back",
	RejectMTU:         "the peer can't use this path MTU",
	RejectReadDepth:   "the peer allows fewer reads in flight",
	RejectApplication: "the peer's program rejected it",
}

func (r RejectReason) String() string {
	if text, ok := reasonText[r]; ok {
		return text
	}
	return "InfiniBand reject reason " + strconv.Itoa(int(r))
}

// datagramReason translates the statuses of the UDP port space.
func datagramReason(status int32) RejectReason {
	switch status {
	case 1:
		return RejectNoListener
	case 2:
		return RejectApplication
	case 3:
		return RejectNoQP
	}
	return RejectUnsupported
}

// RejectError is a peer's refusal. It matches [syscall.ECONNREFUSED].
type RejectError struct {
	Reason RejectReason
	// Data is the private data of the refusal, padded with zeros.
	Data []byte
}

func rejection(reason RejectReason, data []byte) error {
	if takeNote(data).kind == noteBacklogFull {
		reason = RejectNoResources
	}
	return &RejectError{Reason: reason, Data: data}
}

func (e *RejectError) Error() string { return "connection refused: " + e.Reason.String() }

func (e *RejectError) Unwrap() error { return syscall.ECONNREFUSED }

// step names a command in errors.
type step string

const (
	stepBind         step = "bind"
	stepListen       step = "listen"
	stepResolveAddr  step = "resolve address"
	stepResolveRoute step = "resolve route"
	stepConnect      step = "connect"
	stepAccept       step = "accept"
	stepReject       step = "reject"
	stepEstablish    step = "establish"
	stepDisconnect   step = "disconnect"
	stepNotify       step = "notify"
	stepOption       step = "set option"
	stepQuery        step = "query"
	stepQPAttr       step = "get queue pair attributes"
	stepJoin         step = "join multicast group"
	stepLeave        step = "leave multicast group"
)

const (
	hintNoDevice = "no RDMA device has that address; `rpctool devices` lists those that have one"
	hintNoRoute  = "no route leads there; check the address, the source and that the link is up"
)

var hints = map[step]map[syscall.Errno]string{
	stepBind: {
		syscall.ENODEV:        hintNoDevice,
		syscall.EADDRNOTAVAIL: hintNoDevice,
		syscall.EADDRINUSE:    "`rdma resource show cm_id` lists the ports in use",
		syscall.EACCES:        "ports below 1024 need CAP_NET_BIND_SERVICE",
		syscall.EINVAL:        "the id is bound already, or a link-local address lacks its %zone",
	},
	stepResolveAddr: {
		syscall.ETIMEDOUT:     "the peer or the gateway doesn't answer ARP or neighbour discovery; check the address, the cable and the VLAN",
		syscall.ENETUNREACH:   hintNoRoute,
		syscall.EHOSTUNREACH:  hintNoRoute,
		syscall.ENODEV:        "the route there leaves by an interface that has no RDMA device; give a source address that one has",
		syscall.EADDRNOTAVAIL: "no RDMA device has a source address for it",
		syscall.EINVAL:        "the id is in use, the two addresses differ in family, or a link-local one lacks its %zone",
	},
	stepResolveRoute: {
		syscall.ETIMEDOUT: "the subnet manager doesn't answer",
		syscall.ENODEV:    "the device can't reach that address; the kernel refuses loopback addresses",
		syscall.EINVAL:    "resolve the address first",
	},
	stepConnect: {
		syscall.ETIMEDOUT: "no answer: the peer has no RDMA device at that address, its program is stuck, its link-layer address has just changed, or UDP port 4791 is blocked",
		syscall.EINVAL:    "resolve the route first",
	},
	stepAccept: {syscall.EINVAL: "the peer has given up, or this is no waiting request"},
	stepQPAttr: {syscall.EINVAL: "the peer has given up, or the handshake isn't that far yet"},
	stepOption: {syscall.EINVAL: "it is too late for that option, or it doesn't suit the port space"},
	stepJoin:   {syscall.EINVAL: "it takes an id of the UDP port space that is bound to a device"},
}

// explain adds the step and the likely cause to the kernel's errno.
func explain(s step, err error) error {
	if err == nil {
		return nil
	}
	errno, _ := errors.AsType[syscall.Errno](err)
	if errno == syscall.ENXIO { // what every command says of an id whose device has gone
		return fmt.Errorf("%s: %w", s, uverbs.ErrDeviceRemoved)
	}
	if hint := hints[s][errno]; hint != "" {
		return fmt.Errorf("%s: %w (%s)", s, err, hint)
	}
	return fmt.Errorf("%s: %w", s, err)
}
