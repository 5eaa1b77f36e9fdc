package rdmacm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ucma"
	"github.com/goverbs/goverbs/uverbs"
)

// PortSpace is a set of port numbers, and with it a type of queue pair. RDMA's
// ports are apart from those of sockets.
type PortSpace uint8

// The port spaces.
const (
	TCP PortSpace = iota // connections between RC queue pairs
	UDP                  // finding UD queue pairs, and multicast
)

func (s PortSpace) number() (uint16, error) {
	switch s {
	case TCP:
		return abi.CMPortSpaceTCP, nil
	case UDP:
		return abi.CMPortSpaceUDP, nil
	}
	return 0, fmt.Errorf("port space %d is neither rdmacm.TCP nor rdmacm.UDP", s)
}

// dataLimits are the sizes of private data that the messages have room for.
type dataLimits struct{ connect, accept, reject int }

func (s PortSpace) limits() dataLimits {
	if s == UDP {
		return dataLimits{connect: 180, accept: 136, reject: 136}
	}
	return dataLimits{connect: MaxConnectData, accept: MaxAcceptData, reject: MaxRejectData}
}

// The most private data in the TCP port space. In the UDP port space they are
// 180, 136 and 136.
const (
	MaxConnectData = 56
	MaxAcceptData  = 196
	MaxRejectData  = 148
)

func checkData(s step, data []byte, limit int) error {
	if len(data) > limit {
		return fmt.Errorf("%s: %d bytes of private data are more than the %d that fit: %w", s, len(data), limit, syscall.EMSGSIZE)
	}
	return nil
}

const defaultBacklog = 1024

// ID is one listener or one end of a connection, driven step by step. Its
// methods return at once; where they start something, an [Event] tells the
// outcome. It takes addresses as they are, so loopback ones don't work.
type ID struct {
	space  PortSpace
	kernel *ucma.ID

	// Under the queues lock.
	channel *Channel            // nil once closed
	entry   *listEntry[*ID]     // in the channel's ids
	waiting []*listEntry[Event] // in the channel's events, oldest first
	room    int                 // what is left of the backlog
	groups  map[netip.Addr]ucma.Membership

	mu     sync.Mutex
	device *hold
}

// Close destroys the id, which disconnects or rejects the peer, and lets go of
// its Context. A listener's requests that Next has not returned go with it.
func (id *ID) Close() error {
	var events []Event
	queues.Lock()
	if id.channel != nil {
		events = id.channel.removeLocked(id)
	}
	queues.Unlock()
	err := id.kernel.Close()
	for _, event := range events {
		if event.Listener == id {
			err = errors.Join(err, event.ID.Close())
		}
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.device != nil {
		err = errors.Join(err, id.device.Close())
	}
	return err
}

// Bind gives the id a local address, which may be a wildcard. Port 0 picks one.
func (id *ID) Bind(addr netip.AddrPort) error {
	err := id.kernel.Bind(addr)
	// The kernel also says this of a port that is taken, if either is a wildcard.
	if errors.Is(err, syscall.EADDRNOTAVAIL) && addr.Port() != 0 {
		if own, _ := isOwn(addr.Addr().Unmap()); own || addr.Addr().IsUnspecified() {
			err = syscall.EADDRINUSE
		}
	}
	return explain(stepBind, err)
}

// ResolveAddr finds the device that leads to dst, and ends in EventAddrResolved
// or EventAddrError. The zero src leaves the source to the routing table.
func (id *ID) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error {
	return explain(stepResolveAddr, id.kernel.ResolveAddr(src, dst, timeout))
}

// ResolveRoute finds the path, and ends in EventRouteResolved or EventRouteError.
func (id *ID) ResolveRoute(timeout time.Duration) error {
	return explain(stepResolveRoute, id.kernel.ResolveRoute(timeout))
}

// Listen has each request reported as an EventConnectRequest. While backlog of
// them wait in the channel, further ones are rejected. Zero means 1024.
func (id *ID) Listen(backlog int) error {
	if backlog <= 0 {
		backlog = defaultBacklog
	}
	queues.Lock()
	id.room = backlog
	queues.Unlock()
	return explain(stepListen, id.kernel.Listen())
}

// Connect sends a request. It ends in EventConnectResponse (in the UDP port
// space, EventEstablished), EventRejected or EventUnreachable.
func (id *ID) Connect(param ConnParam) error {
	if err := checkData(stepConnect, param.Data, id.space.limits().connect); err != nil {
		return err
	}
	return explain(stepConnect, id.kernel.Connect(param.encode()))
}

// Establish confirms an EventConnectResponse.
func (id *ID) Establish() error { return explain(stepEstablish, id.kernel.Accept(abi.CMConnParam{})) }

// Accept answers a request, once the queue pair is in RTS. In the TCP port
// space it ends in EventEstablished, EventRejected or EventUnreachable.
func (id *ID) Accept(param ConnParam) error {
	if err := checkData(stepAccept, param.Data, id.space.limits().accept); err != nil {
		return err
	}
	return explain(stepAccept, id.kernel.Accept(param.encode()))
}

// Reject refuses a request or a response.
func (id *ID) Reject(data []byte) error {
	if err := checkData(stepReject, data, id.space.limits().reject); err != nil {
		return err
	}
	return explain(stepReject, id.kernel.Reject(data))
}

// Disconnect starts a disconnect, which ends in EventDisconnected, or answers
// the peer's. It leaves the queue pair alone.
func (id *ID) Disconnect() error { return explain(stepDisconnect, id.kernel.Disconnect()) }

// NotifyEstablished reports that a message has arrived on an accepted
// connection, so that EventEstablished needn't wait for a lost confirmation.
func (id *ID) NotifyEstablished() error {
	err := id.kernel.NotifyEstablished()
	if errors.Is(err, syscall.EISCONN) {
		return nil
	}
	return explain(stepNotify, err)
}

// SetTOS sets the IP type of service (DSCP times 4, plus ECN bits). Call it
// before ResolveRoute or Listen.
func (id *ID) SetTOS(tos uint8) error {
	return explain(stepOption, id.kernel.SetOption(abi.CMOptionTOS, []byte{tos}))
}

// SetACKTimeout sets the time before a packet is sent again, rounded up to
// 4.096 µs times a power of two. Call it before ResolveRoute or Accept.
func (id *ID) SetACKTimeout(timeout time.Duration) error {
	exponent := uint8(1)
	for exponent < 31 && 4096*time.Nanosecond<<exponent < timeout {
		exponent++
	}
	return explain(stepOption, id.kernel.SetOption(abi.CMOptionACKTimeout, []byte{exponent}))
}

// SetReuseAddr lets ids that all set it share a local port, as long as none
// listens. Call it before Bind.
func (id *ID) SetReuseAddr(reuse bool) error { return id.setFlag(abi.CMOptionReuseAddr, reuse) }

// SetIPv6Only keeps IPv4 peers from a listener on [::]. Call it before Bind.
func (id *ID) SetIPv6Only(only bool) error { return id.setFlag(abi.CMOptionAFOnly, only) }

func (id *ID) setFlag(option uint32, set bool) error {
	return explain(stepOption, id.kernel.SetOption(option, binary.NativeEndian.AppendUint32(nil, uint32(bit(set)))))
}

// Addrs returns the id's addresses, as far as it has them.
func (id *ID) Addrs() (local, remote netip.AddrPort, err error) {
	binding, err := id.kernel.Binding()
	return binding.Local, binding.Remote, explain(stepQuery, err)
}

// Context returns the id's device and port. All ids on a device share one
// context, which is closed with the last of them: don't close it yourself.
func (id *ID) Context() (device *uverbs.Context, port int, err error) {
	id.mu.Lock()
	defer id.mu.Unlock()
	binding, err := id.kernel.Binding()
	if err != nil {
		return nil, 0, explain(stepQuery, err)
	}
	if binding.Port == 0 {
		return nil, 0, errors.New("the id has no device yet: bind it to a device's address, or resolve one")
	}
	if id.device == nil {
		if id.device, err = holdDevice(binding.Device); err != nil {
			return nil, 0, err
		}
	}
	return id.device.context, binding.Port, nil
}

// Join joins a multicast group, and ends in EventMulticastJoin or
// EventMulticastError. To receive, attach a queue pair to the event's Dest.
func (id *ID) Join(group netip.Addr, sendOnly bool) error {
	if !group.IsMulticast() {
		return fmt.Errorf("%s: %s is no multicast address", stepJoin, group)
	}
	id.mu.Lock()
	defer id.mu.Unlock()
	if _, joined := id.membership(group); joined {
		return explain(stepJoin, syscall.EADDRINUSE)
	}
	err := id.kernel.Join(group, sendOnly, func(membership ucma.Membership) {
		queues.Lock()
		defer queues.Unlock()
		if id.groups == nil {
			id.groups = map[netip.Addr]ucma.Membership{}
		}
		id.groups[group] = membership
	})
	if errors.Is(err, errKernelUnsupported) {
		err = fmt.Errorf("the kernel has no IPv6 multicast over RoCE v2: %w", errors.ErrUnsupported)
	}
	return explain(stepJoin, err)
}

// errKernelUnsupported is ENOTSUPP, which has no name outside the kernel.
const errKernelUnsupported = syscall.Errno(524)

// Leave leaves a multicast group.
func (id *ID) Leave(group netip.Addr) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	membership, _ := id.membership(group)
	err := id.kernel.Leave(membership)
	if err == nil || errors.Is(err, net.ErrClosed) {
		queues.Lock()
		delete(id.groups, group)
		queues.Unlock()
	}
	return explain(stepLeave, err)
}

func (id *ID) membership(group netip.Addr) (ucma.Membership, bool) {
	queues.Lock()
	defer queues.Unlock()
	membership, ok := id.groups[group]
	return membership, ok
}
