package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/goverbs/goverbs/uverbs"
)

// Listener takes connection requests. It is safe for concurrent use.
type Listener struct {
	config    Config
	channel   *Channel
	addr      netip.AddrPort
	localOnly bool

	failed context.Context // a latch with a cause, not a call's context
	fail   context.CancelCauseFunc

	handshakes handshakes
}

// Listen listens on "host:port". Without a host, or on [::], it listens for
// IPv4 and IPv6 on every device, including those added later; 0.0.0.0 is the
// same for IPv4 alone. On a loopback address it takes only requests from this
// host's own addresses. Port 0 picks one. The context covers only the lookup.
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
	asked := addrs[0].Addr()
	bound, err := listenAddr(asked, &config)
	if err != nil {
		return nil, err
	}
	channel, id, err := config.newID()
	if err != nil {
		return nil, err
	}
	l := &Listener{config: config, channel: channel, localOnly: asked.IsLoopback()}
	if l.addr, err = id.listenOn(netip.AddrPortFrom(bound, addrs[0].Port()), config.Backlog); err != nil {
		return nil, errors.Join(err, channel.Close())
	}
	if l.localOnly && bound.IsUnspecified() {
		l.addr = netip.AddrPortFrom(asked, l.addr.Port())
	}
	l.failed, l.fail = context.WithCancelCause(context.Background())
	return l, nil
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
	for {
		var event Event
		err := ctx.Err() // an ended context must not use up a waiting request
		if err == nil {
			event, err = l.channel.Next(ctx)
		}
		if errors.Is(err, net.ErrClosed) {
			err = context.Cause(l.failed)
		}
		var c *Conn
		switch {
		case err != nil:
		case event.Type == EventConnectRequest:
			c, err = l.take(&event)
		case event.Type == EventDeviceRemoval || event.Type == EventConnectError:
			l.fail(event.Err)
			err = errors.Join(event.Err, l.channel.Close())
		}
		if err != nil {
			return nil, fmt.Errorf("accept rdma %s: %w", l.addr, err)
		}
		if c != nil {
			return c, nil
		}
	}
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
	c.passive, c.peer = true, request.Param
	if l.localOnly {
		if own, err := isOwn(c.remote.Addr()); !own {
			return nil, errors.Join(err, c.Close())
		}
	}
	return c, nil
}

// Close stops listening and rejects the waiting requests. Connections that
// Accept or Request returned go on.
func (l *Listener) Close() error {
	l.fail(net.ErrClosed)
	return errors.Join(l.channel.Close(), l.handshakes.close())
}
