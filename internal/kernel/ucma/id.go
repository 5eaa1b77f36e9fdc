package ucma

import (
	"errors"
	"math"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

// Event is an event of the kernel's, or the failure to read any.
type Event struct {
	abi.CMEvent
	// Request is the new id of a connection request. The handler owns it.
	Request *ID
	Err     error
}

// A Handler gets an id's events, on the thread that runs all commands. So it
// must not block, nor call any method of an ID but Handle.
type Handler func(Event)

// ID is the kernel's state for one listener or connection. Its methods fail
// with the kernel's errno, or with net.ErrClosed.
type ID struct {
	thread *thread
	uid    uint64
	handle uint32

	mu     sync.RWMutex // a command's read lock keeps the thread from stopping
	closed bool

	// Only the thread touches these.
	handler Handler
	lost    error    // why handle no longer names this id
	joins   []uint64 // the UIDs of its memberships
}

// Create makes an id in a port space.
func Create(portSpace uint16, handler Handler) (*ID, error) {
	t, err := acquire()
	if err != nil {
		return nil, err
	}
	var id *ID
	err = t.run(func() error {
		return t.retrying(func() error {
			request := abi.CMCreateID{UID: t.nextUID(), Response: t.response(), PS: portSpace}
			var created abi.CMHandle
			if err := query(t, abi.CMCmdCreateID, &request, &created); err != nil {
				return err
			}
			id = t.register(request.UID, created.ID, handler)
			return nil
		})
	})
	if err != nil {
		release()
	}
	return id, err
}

// Handle gives a request its handler. Only the Handler that got it may call this.
func (id *ID) Handle(handler Handler) { id.handler = handler }

func (id *ID) do(job func(*thread) error) error {
	id.mu.RLock()
	defer id.mu.RUnlock()
	if id.closed {
		return net.ErrClosed
	}
	t := id.thread
	return t.run(func() error {
		return t.retrying(func() error {
			if id.lost != nil {
				return id.lost
			}
			return job(t)
		})
	})
}

func (id *ID) forget(why error) {
	id.lost = why
	delete(id.thread.ids, id.uid)
	for _, uid := range id.joins {
		delete(id.thread.ids, uid)
	}
}

// Close destroys the id. Its handler is not called afterwards.
func (id *ID) Close() error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.closed {
		return nil
	}
	id.closed = true
	defer release()
	t := id.thread
	return t.run(func() error {
		defer id.forget(net.ErrClosed)
		return t.retrying(func() error {
			if id.lost != nil {
				return nil
			}
			return query(t, abi.CMCmdDestroyID, &abi.CMDestroyID{Response: t.response(), ID: id.handle}, new(abi.CMCount))
		})
	})
}

// Bind gives the id a local address.
func (id *ID) Bind(addr netip.AddrPort) error {
	request := abi.CMBind{ID: id.handle}
	var err error
	if request.AddrSize, err = putSockaddr(&request.Addr, addr); err != nil {
		return err
	}
	return send(id, abi.CMCmdBind, &request)
}

// ResolveAddr starts to look for the device that leads to dst. The zero src
// leaves the source to the kernel.
func (id *ID) ResolveAddr(src, dst netip.AddrPort, timeout time.Duration) error {
	request := abi.CMResolveAddr{ID: id.handle, TimeoutMS: milliseconds(timeout)}
	var srcErr, dstErr error
	request.SrcSize, srcErr = putSockaddr(&request.SrcAddr, src)
	request.DstSize, dstErr = putSockaddr(&request.DstAddr, dst)
	if err := errors.Join(srcErr, dstErr); err != nil {
		return err
	}
	return send(id, abi.CMCmdResolveAddr, &request)
}

// ResolveRoute starts to look for the path.
func (id *ID) ResolveRoute(timeout time.Duration) error {
	return send(id, abi.CMCmdResolveRoute, &abi.CMResolveRoute{ID: id.handle, TimeoutMS: milliseconds(timeout)})
}

func milliseconds(d time.Duration) uint32 {
	return uint32(min(max((d-1).Milliseconds()+1, 1), math.MaxInt32))
}

// Listen starts listening, with the longest queue that the kernel allows. The
// thread empties that queue at once, so limits are the handler's job.
func (id *ID) Listen() error { return send(id, abi.CMCmdListen, &abi.CMListen{ID: id.handle}) }

// Connect sends a request.
func (id *ID) Connect(param abi.CMConnParam) error {
	return send(id, abi.CMCmdConnect, &abi.CMConnect{ID: id.handle, ConnParam: param})
}

// Accept answers a request or, with the zero param, confirms a response.
func (id *ID) Accept(param abi.CMConnParam) error {
	return send(id, abi.CMCmdAccept, &abi.CMAccept{UID: id.uid, ID: id.handle, ConnParam: param})
}

// Reject refuses a request or a response.
func (id *ID) Reject(data []byte) error {
	request := abi.CMReject{ID: id.handle, PrivateDataLen: uint8(len(data))}
	copy(request.PrivateData[:], data)
	return send(id, abi.CMCmdReject, &request)
}

// Disconnect starts a disconnect, or answers the peer's.
func (id *ID) Disconnect() error { return send(id, abi.CMCmdDisconnect, &abi.CMHandle{ID: id.handle}) }

// NotifyEstablished says that data has arrived ahead of the peer's confirmation.
func (id *ID) NotifyEstablished() error {
	return send(id, abi.CMCmdNotify, &abi.CMNotify{ID: id.handle, Event: abi.CMNotifyCommEst})
}

func send[Request any](id *ID, cmd uint32, request *Request) error {
	return id.do(func(t *thread) error { return command(t, cmd, request) })
}

// SetOption sets one of the abi.CMOption values.
func (id *ID) SetOption(name uint32, value []byte) error {
	return id.do(func(t *thread) error {
		size := copy(t.scratch[:], value)
		return command(t, abi.CMCmdSetOption, &abi.CMSetOption{OptVal: t.response(), ID: id.handle, OptName: name, OptLen: uint32(size)})
	})
}

// QPAttr returns the attributes that take a queue pair to state.
func (id *ID) QPAttr(state uint32) (attr abi.QPAttr, err error) {
	err = id.do(func(t *thread) error {
		return query(t, abi.CMCmdInitQPAttr, &abi.CMInitQPAttr{Response: t.response(), ID: id.handle, QPState: state}, &attr)
	})
	return attr, err
}

// Binding is where an id is.
type Binding struct {
	Local, Remote netip.AddrPort
	Device        uint32 // netlink's index
	Port          int    // zero until there is a device
}

// Binding returns the id's addresses and device.
func (id *ID) Binding() (Binding, error) {
	var found abi.CMQueryAddrResp
	err := id.do(func(t *thread) error {
		return query(t, abi.CMCmdQuery, &abi.CMQuery{Response: t.response(), ID: id.handle, Option: abi.CMQueryAddr}, &found)
	})
	return Binding{Local: Sockaddr(&found.SrcAddr), Remote: Sockaddr(&found.DstAddr), Device: found.IBDevIndex, Port: int(found.PortNum)}, err
}

// Membership names a join. Its UID comes back in the join's events.
type Membership struct {
	UID    uint64
	handle uint32
}

// Join starts to join a multicast group. The thread calls started before it
// delivers the first event of the membership.
func (id *ID) Join(group netip.Addr, sendOnly bool, started func(Membership)) error {
	request := abi.CMJoinMcast{ID: id.handle}
	if sendOnly {
		request.JoinFlags = abi.CMJoinSendOnly
	}
	var err error
	if request.AddrSize, err = putSockaddr(&request.Addr, netip.AddrPortFrom(group, 0)); err != nil {
		return err
	}
	return id.do(func(t *thread) error {
		request.Response, request.UID = t.response(), t.nextUID()
		var joined abi.CMHandle
		if err := query(t, abi.CMCmdJoinMcast, &request, &joined); err != nil {
			return err
		}
		t.ids[request.UID] = id
		id.joins = append(id.joins, request.UID)
		started(Membership{UID: request.UID, handle: joined.ID})
		return nil
	})
}

// Leave ends a membership.
func (id *ID) Leave(m Membership) error {
	return id.do(func(t *thread) error {
		if t.ids[m.UID] != id {
			return unix.EADDRNOTAVAIL
		}
		if err := query(t, abi.CMCmdLeaveMcast, &abi.CMDestroyID{Response: t.response(), ID: m.handle}, new(abi.CMCount)); err != nil {
			return err
		}
		delete(t.ids, m.UID)
		id.joins = slices.DeleteFunc(id.joins, func(uid uint64) bool { return uid == m.UID })
		return nil
	})
}
