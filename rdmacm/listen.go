package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"

	"github.com/goverbs/goverbs/uverbs"
)

// Listener takes connection requests. It is safe for concurrent use.
type Listener struct {
	config    Config
	channel   *Channel
	addr      netip.AddrPort
	localOnly bool
	mtus      mtuCache

	ended   context.Context // a latch with a cause, not a call's context
	end     context.CancelCauseFunc
	running sync.WaitGroup

	// Accept's: see accept.go.
	handshakes chan handshake
	results    chan result
}

// Listen listens on "host:port". Without a host, or on [::], it listens for
// IPv4 and IPv6 on every device, including those added later; 0.0.0.0 is the
// same for IPv4 alone. On a loopback address it takes only requests from this
// host's own addresses. Of a name's addresses it takes the first that an RDMA
// device has. Port 0 picks one. The context covers only the lookup.
//
// A listener follows its address to another interface or device. If the address
// stays away for Config.RebindTimeout, the listener ends with [ErrAddrChanged].
func Listen(ctx context.Context, address string, config Config) (*Listener, error) {
	l, err := listen(ctx, address, config)
	if err != nil {
		return nil, fmt.Errorf("listen rdma %s: %w", address, err)
	}
	return l, nil
}

func listen(ctx context.Context, address string, config Config) (*Listener, error) {
	if err := config.settle(); err != nil {
		return nil, err
	}
	if err := checkData(stepAccept, config.Data, config.PortSpace.limits().accept); err != nil {
		return nil, err
	}
	addrs, err := lookup(ctx, address, netip.Addr{})
	if err != nil {
		return nil, err
	}
	var failures []error
	for _, addr := range addrs {
		l, err := listenAt(addr, config)
		if !isNotOnDevice(err) || len(addrs) == 1 {
			return l, err
		}
		failures = append(failures, fmt.Errorf("%s: %w", addr.Addr(), err))
	}
	return nil, joinFailures(failures)
}

func isNotOnDevice(err error) bool {
	return errors.Is(err, syscall.ENODEV) || errors.Is(err, syscall.EADDRNOTAVAIL) || errors.Is(err, uverbs.ErrNoDevice)
}

func listenAt(asked netip.AddrPort, config Config) (*Listener, error) {
	ip, err := listenAddr(asked.Addr(), &config)
	if err != nil {
		return nil, err
	}
	l := &Listener{
		config: config, channel: NewChannel(), localOnly: asked.Addr().IsLoopback(),
		handshakes: make(chan handshake), results: make(chan result, maxHandshakes),
	}
	l.ended, l.end = context.WithCancelCause(context.Background())
	bound := netip.AddrPortFrom(ip, asked.Port())
	if ip.IsUnspecified() {
		_, l.addr, err = l.bind(bound)
	} else {
		l.addr, err = l.bindAndFollow(bound)
	}
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	if l.localOnly && ip.IsUnspecified() {
		l.addr = netip.AddrPortFrom(asked.Addr(), l.addr.Port())
	}
	l.running.Go(l.serveHandshakes)
	return l, nil
}

// bind makes a listening id on the listener's channel, and returns its address.
func (l *Listener) bind(addr netip.AddrPort) (*ID, netip.AddrPort, error) {
	id, err := l.config.newID(l.channel)
	if err != nil {
		return nil, addr, err
	}
	local, err := id.listenOn(addr, l.config.Backlog)
	if err != nil {
		return nil, addr, errors.Join(err, id.Close())
	}
	return id, local, nil
}

func (id *ID) listenOn(addr netip.AddrPort, backlog int) (netip.AddrPort, error) {
	if addr.Addr() == netip.IPv6Unspecified() {
		if err := id.SetIPv6Only(false); err != nil {
			return addr, err
		}
	}
	if err := id.Bind(addr); err != nil {
		return addr, err
	}
	if err := id.Listen(backlog); err != nil {
		return addr, err
	}
	local, _, err := id.Addrs()
	return local, err
}

// Addr returns the listener's address.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Request waits for the next request, and leaves the answer to the caller: see
// [Conn.PeerData], [Conn.Accept] and [Conn.Reject]. Its errors are like Accept's.
func (l *Listener) Request(ctx context.Context) (*Conn, error) {
	for ctx.Err() == nil { // an ended context must not use up a request
		select {
		case <-l.channel.ready:
			if c, err := l.pollRequest(); c != nil || err != nil {
				return c, err
			}
		case <-ctx.Done():
		}
	}
	return nil, l.opError(ctx.Err())
}

// pollRequest handles one event, if there is one, and returns it if it is a request.
func (l *Listener) pollRequest() (*Conn, error) {
	event, ok, err := l.channel.poll()
	switch {
	case err != nil:
		return nil, l.opError(context.Cause(l.ended))
	case !ok:
	case event.Type == EventConnectRequest:
		c, err := l.take(&event)
		if l.ended.Err() != nil && err != nil {
			err = context.Cause(l.ended)
		}
		return c, l.opError(err)
	case event.Type == EventDeviceRemoval:
		return nil, l.opError(l.fail(event.Err))
	case event.Type == EventConnectError:
		return nil, l.opError(l.fail(fmt.Errorf("%w, after this: %w", net.ErrClosed, event.Err)))
	}
	return nil, nil
}

// take makes a Conn of a request, or returns nil if it isn't for this listener.
func (l *Listener) take(request *Event) (*Conn, error) {
	channel := NewChannel()
	if err := request.ID.Migrate(channel); err != nil {
		return nil, err
	}
	c, err := newConn(channel, request.ID, &l.config)
	if err != nil {
		if errors.Is(err, uverbs.ErrDeviceRemoved) {
			return nil, channel.Close()
		}
		return nil, errors.Join(err, channel.Close())
	}
	c.listener, c.peer = l, request.Param
	if l.localOnly {
		if own, err := isOwn(c.remote.Addr()); !own {
			return nil, errors.Join(err, c.Close())
		}
	}
	return c, nil
}

// fail ends the listener, and returns what every later call will.
func (l *Listener) fail(why error) error {
	l.end(why)
	return errors.Join(context.Cause(l.ended), l.channel.Close())
}

// Close stops listening and rejects the waiting requests. Connections that
// Accept or Request returned go on.
func (l *Listener) Close() error {
	l.end(net.ErrClosed)
	err := l.channel.Close()
	l.running.Wait()
	return errors.Join(err, l.closeUnclaimed())
}

func (l *Listener) opError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("accept rdma %s: %w", l.addr, err)
}
