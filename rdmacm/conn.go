package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/uverbs"
)

// Conn is one end of a connection. One from [Dial] or [Listener.Accept] is
// established. One from [Resolve] or [Listener.Request] has a device but no
// queue pair: give it one with Attach or CreateQP, then call Connect or Accept.
//
// A Conn uses no goroutine or descriptor of its own. It is safe for concurrent
// use, and must be closed even after it has ended.
type Conn struct {
	config        *Config
	channel       *Channel
	id            *ID
	listener      *Listener // nil for a dial
	local, remote netip.AddrPort
	device        *hold
	port          int

	mu     sync.Mutex
	stage  stage
	qp     *uverbs.QP
	pd     *uverbs.PD
	cq     *uverbs.CQ
	peer   ConnParam
	dest   Dest
	terms  terms
	groups map[netip.Addr]*membership
	after  []func() // see AfterEnd

	ending  sync.Once
	stopped atomic.Bool // set just before the queue pair is flushed
	err     error
	done    chan struct{}
	closing sync.Once

	// peerDone ends once the peer can send no more events. Its cause is
	// ErrDisconnected itself if the peer is known to have disconnected too.
	peerDone    context.Context // a latch with a cause, not a call's context
	setPeerDone context.CancelCauseFunc
}

type stage uint8

const (
	stageNew stage = iota
	stageHandshake
	stageEstablished
	stageClosed
)

// newConn takes over an id that has a device and is alone on its channel.
func newConn(channel *Channel, id *ID, config *Config) (*Conn, error) {
	c := &Conn{config: config, channel: channel, id: id, done: make(chan struct{})}
	c.peerDone, c.setPeerDone = context.WithCancelCause(context.Background())
	binding, err := id.kernel.Binding()
	if err != nil {
		return nil, explain(stepQuery, err)
	}
	c.local = binding.Local
	c.remote = binding.Remote
	c.port = binding.Port
	if c.device, err = holdDevice(binding.Device); err != nil {
		return nil, err
	}
	return c, nil
}

// Context returns the connection's device. All connections on a device share
// one context, which is closed with the last of them, and with it all that was
// made from it. Don't close it yourself.
func (c *Conn) Context() *uverbs.Context { return c.device.context }

// Hold keeps Context open until the result is closed, so that a PD and its
// memory can serve later connections on the device. Call it before Close.
func (c *Conn) Hold() io.Closer { return c.device.again() }

// Port returns the device's port.
func (c *Conn) Port() int { return c.port }

// LocalAddr returns this end's address.
func (c *Conn) LocalAddr() netip.AddrPort { return c.local }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.remote }

// readField reads a field that mu guards.
func readField[T any](c *Conn, field *T) T {
	c.mu.Lock()
	defer c.mu.Unlock()
	return *field
}

// QP returns the queue pair, or nil before there is one.
func (c *Conn) QP() *uverbs.QP { return readField(c, &c.qp) }

// PD returns the protection domain that CreateQP, Dial or Accept made, or nil.
func (c *Conn) PD() *uverbs.PD { return readField(c, &c.pd) }

// CQ returns the completion queue that CreateQP, Dial or Accept made, or nil.
func (c *Conn) CQ() *uverbs.CQ { return readField(c, &c.cq) }

// PeerData returns the private data of the peer's request or answer. It is
// padded with zeros, so data of varying size must carry its length.
func (c *Conn) PeerData() []byte { return slices.Clone(readField(c, &c.peer).Data) }

// Dest returns the listener's queue pair, after a Connect in the UDP port space.
func (c *Conn) Dest() Dest { return readField(c, &c.dest) }

// MTU returns the path MTU of an established RC connection: the smaller of the two interfaces'.
func (c *Conn) MTU() uverbs.MTU { return readField(c, &c.terms).mtu }

// ReadDepth returns how many reads and atomics this end of an established
// connection may have in flight. Further ones wait in the send queue.
func (c *Conn) ReadDepth() int { return readField(c, &c.terms).readDepth }

// TOS returns the type of service in the packets that this end of an established
// RC connection sends.
func (c *Conn) TOS() uint8 { return readField(c, &c.terms).tos }

// ServiceLevel returns the service level of the same packets.
func (c *Conn) ServiceLevel() uint8 { return readField(c, &c.terms).serviceLevel }

// Done is closed when the connection has ended. By then its queue pair is in
// the error state, so posted requests complete as flushed.
//
// A peer whose host dies or is cut off sends no disconnect: only a failed send shows that.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns nil until Done is closed. Then it matches [ErrDisconnected],
// [ErrAddrChanged], [uverbs.ErrDeviceRemoved] or [net.ErrClosed], or is the
// failure of the handshake. Whoever sees a request that the end has flushed
// gets the cause here at once.
func (c *Conn) Err() error {
	if !c.stopped.Load() {
		return nil
	}
	<-c.done // at most one kernel command away
	return c.err
}

// AfterEnd runs f in a goroutine of its own once Done is closed, or now if it
// is. Until then it uses no goroutine.
func (c *Conn) AfterEnd(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.Err() != nil {
		go f()
		return
	}
	c.after = append(c.after, f)
}

// watch is the sink for the events after the handshake.
func (c *Conn) watch(event Event) {
	switch event.Type {
	case EventDisconnected, EventDeviceRemoval, EventRejected, EventConnectError:
		c.setPeerDone(event.Err)
		go c.end(event.Err)
	case EventAddrChange:
		go c.end(event.Err)
	case EventMulticastJoin, EventMulticastError:
		go c.groupEvent(event)
	default:
		// That includes EventUnreachable, which the kernel now sends on any
		// change in the neighbour's entry. The queue pair's retries know better.
	}
}

// end stops the queue pair and tells the peer. Both may be gone already, so
// their errors say nothing.
func (c *Conn) end(why error) {
	c.ending.Do(func() {
		c.mu.Lock()
		qp, stage := c.qp, c.stage
		after := c.after
		c.after = nil
		c.err = why
		c.stopped.Store(true)
		c.mu.Unlock()
		if qp != nil {
			_ = qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState)
		}
		close(c.done)
		for _, f := range after {
			go f()
		}
		if stage == stageEstablished && c.config.PortSpace == TCP {
			_ = c.id.Disconnect()
		}
	})
}

// Disconnect ends an established connection and waits until the peer knows,
// sending the news again if it is lost. Close sends it only once.
func (c *Conn) Disconnect(ctx context.Context) error {
	switch readField(c, &c.stage) {
	case stageClosed:
		return c.opError("disconnect", net.ErrClosed)
	case stageNew, stageHandshake:
		return c.opError("disconnect", errors.New("the connection is not established"))
	case stageEstablished:
	}
	c.end(ErrDisconnected)
	if c.config.PortSpace == UDP {
		return nil
	}
	ctx, cancel := c.config.eventContext(ctx)
	defer cancel()
	select {
	case <-c.peerDone.Done():
		if err := context.Cause(c.peerDone); err != ErrDisconnected { //nolint:errorlint // a wrapped one is unconfirmed
			return c.opError("disconnect", err)
		}
		return nil
	case <-ctx.Done():
		return c.opError("disconnect", context.Cause(ctx))
	}
}

// Close disconnects, or rejects a request that was not accepted. It closes
// what CreateQP, Dial or Accept made, with the memory registered there, but
// not a queue pair given to Attach.
func (c *Conn) Close() error {
	var err error
	c.closing.Do(func() {
		c.end(net.ErrClosed)
		c.mu.Lock()
		c.stage = stageClosed
		for group := range c.groups {
			_ = c.leaveLocked(group) // fails if the program closed its queue pair first
		}
		c.mu.Unlock()
		c.setPeerDone(net.ErrClosed)
		err = errors.Join(c.channel.Close(), c.closeOwned(), c.device.Close())
	})
	return err
}

// usableLocked fails once the connection has ended.
func (c *Conn) usableLocked() error {
	if c.stage == stageClosed {
		return net.ErrClosed
	}
	return c.Err()
}

func (c *Conn) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	if c.listener != nil {
		return fmt.Errorf("%s rdma %s<-%s: %w", op, c.local, c.remote, err)
	}
	return fmt.Errorf("%s rdma %s->%s: %w", op, c.local, c.remote, err)
}
