package rdmacm

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"syscall"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ucma"
	"github.com/goverbs/goverbs/uverbs"
)

// EventType says what happened to an [ID].
type EventType uint8

// The event types, with librdmacm's numbers.
const (
	EventAddrResolved   EventType = abi.CMEventAddrResolved
	EventAddrError      EventType = abi.CMEventAddrError
	EventRouteResolved  EventType = abi.CMEventRouteResolved
	EventRouteError     EventType = abi.CMEventRouteError
	EventConnectRequest EventType = abi.CMEventConnectRequest
	// EventConnectResponse means that the peer accepted. Take the queue pair
	// to RTS and call [ID.Establish]; no EventEstablished follows.
	EventConnectResponse EventType = abi.CMEventConnectResponse
	EventConnectError    EventType = abi.CMEventConnectError
	EventUnreachable     EventType = abi.CMEventUnreachable
	EventRejected        EventType = abi.CMEventRejected
	EventEstablished     EventType = abi.CMEventEstablished
	EventDisconnected    EventType = abi.CMEventDisconnected
	EventDeviceRemoval   EventType = abi.CMEventDeviceRemoval
	EventMulticastJoin   EventType = abi.CMEventMulticastJoin
	EventMulticastError  EventType = abi.CMEventMulticastError
	EventAddrChange      EventType = abi.CMEventAddrChange
	EventTimewaitExit    EventType = abi.CMEventTimewaitExit
)

var eventNames = [...]string{
	"address resolved", "address error", "route resolved", "route error", "connect request", "connect response",
	"connect error", "unreachable", "rejected", "established", "disconnected", "device removal",
	"multicast join", "multicast error", "address change", "timewait exit",
}

func (t EventType) String() string {
	if int(t) < len(eventNames) {
		return eventNames[t]
	}
	return "event " + strconv.Itoa(int(t))
}

// Event is news of an [ID].
type Event struct {
	Type EventType
	// ID is whom the event is about. For a request it is a new id, on the
	// listener's channel, which the program must close.
	ID *ID
	// Listener is the id that a request came to.
	Listener *ID
	// Err explains an event that reports a failure or an end.
	Err error
	// Param is the peer's half of a request or a response. Its two depths are
	// already swapped to this end's view.
	Param ConnParam
	// Dest is where to send after EventMulticastJoin, and after
	// EventEstablished in the UDP port space.
	Dest Dest
	// Group is the subject of a multicast event.
	Group netip.Addr
}

// ConnParam is what one end of a connection tells the other.
type ConnParam struct {
	// Data is private data. It arrives padded with zeros.
	Data []byte
	QPN  uint32
	// ResponderResources is how many reads and atomics the peer may have in
	// flight here, and InitiatorDepth how many this end may have there.
	ResponderResources, InitiatorDepth uint8
	// Retries counts only in a request. RNRRetries is for the peer's sends.
	Retries, RNRRetries uint8
	FlowControl         bool
	// SRQ says that the queue pair has a shared receive queue.
	SRQ bool
}

// Dest is a UD queue pair or a multicast group to send to.
type Dest struct {
	Path      uverbs.Path
	QPN, QKey uint32
}

func (p *ConnParam) encode() abi.CMConnParam {
	raw := abi.CMConnParam{
		QPNum: p.QPN, ResponderResources: p.ResponderResources, InitiatorDepth: p.InitiatorDepth,
		RetryCount: p.Retries, RNRRetryCount: p.RNRRetries, FlowControl: bit(p.FlowControl), SRQ: bit(p.SRQ), Valid: 1,
	}
	raw.PrivateDataLen = uint8(copy(raw.PrivateData[:], p.Data))
	return raw
}

func bit(set bool) uint8 {
	if set {
		return 1
	}
	return 0
}

func decode(id *ID, raw *ucma.Event) Event {
	if raw.Err != nil {
		return Event{Type: EventConnectError, ID: id, Err: raw.Err}
	}
	event := Event{Type: EventType(raw.Event), ID: id}
	if id.space == UDP {
		event.Param.Data = slices.Clone(raw.UD.PrivateData[:raw.UD.PrivateDataLen])
		event.Dest = Dest{Path: pathOf(&raw.UD.AHAttr), QPN: raw.UD.QPNum, QKey: raw.UD.QKey}
	} else {
		conn := raw.Conn()
		event.Param = ConnParam{
			Data: slices.Clone(conn.PrivateData[:conn.PrivateDataLen]), QPN: conn.QPNum,
			ResponderResources: conn.ResponderResources, InitiatorDepth: conn.InitiatorDepth,
			Retries: conn.RetryCount, RNRRetries: conn.RNRRetryCount, FlowControl: conn.FlowControl != 0, SRQ: conn.SRQ != 0,
		}
	}
	event.Err = event.failure(raw.Status)
	return event
}

// failure interprets the status, which is a reason or a negated errno.
func (e *Event) failure(status int32) error {
	switch {
	case e.Type == EventRejected:
		return rejection(RejectReason(status), e.Param.Data)
	case e.Type == EventUnreachable && status > 0:
		return rejection(datagramReason(status), e.Param.Data)
	case e.Type == EventDisconnected && status < 0:
		return fmt.Errorf("%w, but the peer never confirmed it: %w", ErrDisconnected, syscall.Errno(-status))
	case e.Type == EventDisconnected:
		return ErrDisconnected
	case e.Type == EventDeviceRemoval:
		return uverbs.ErrDeviceRemoved
	case e.Type == EventAddrChange:
		return ErrAddrChanged
	case status < 0:
		return explain(eventSteps[e.Type], syscall.Errno(-status))
	case e.Type == EventMulticastError:
		return explain(stepJoin, syscall.EINVAL) // the kernel gives no status when it can't make the path
	}
	return nil
}

var eventSteps = map[EventType]step{
	EventAddrError: stepResolveAddr, EventRouteError: stepResolveRoute, EventConnectError: stepConnect,
	EventUnreachable: stepConnect, EventMulticastError: stepJoin,
}
