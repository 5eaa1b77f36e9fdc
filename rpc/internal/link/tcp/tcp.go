// Package tcp is the link of tcp://.
package tcp

import (
	"context"
	"net"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// Network is a [link.Network].
type Network struct{}

type dialer struct {
	link.NoPools
	address  string
	source   netip.Addr
	timeout  time.Duration
	counters *link.Counters
}

// NewDialer implements [link.Network].
func (Network) NewDialer(address string, settings link.Settings, counters *link.Counters) (link.Dialer, error) {
	d := &dialer{address: address, source: settings.Source, timeout: settings.EventTimeout, counters: counters}
	return d, link.CheckHostPort(address)
}

func (d *dialer) connect(ctx context.Context) (net.Conn, error) {
	address, err := ifaddr.NumberHostZone(d.address)
	if err != nil {
		return nil, err
	}
	source, err := ifaddr.NumberZone(d.source)
	if err != nil {
		return nil, err
	}
	netDialer := net.Dialer{Timeout: d.timeout}
	if source.IsValid() {
		netDialer.LocalAddr = net.TCPAddrFromAddrPort(netip.AddrPortFrom(source, 0))
	}
	return netDialer.DialContext(ctx, "tcp", address)
}

func (d *dialer) Dial(ctx context.Context, hello wire.Hello) (link.Link, wire.Hello, error) {
	var peer wire.Hello
	socket, err := d.connect(ctx)
	if err != nil {
		return nil, peer, err
	}
	err = link.Handshake(ctx, socket, d.timeout, func() error {
		if _, err := socket.Write(hello.Append(nil)); err != nil {
			return err
		}
		peer, err = link.ReadHello(socket)
		return err
	})
	if err != nil {
		socket.Close()
		return nil, peer, err
	}
	return newConn(socket, true, d.counters), peer, nil
}

func (*dialer) Close() error { return nil }

type host struct {
	link.NoPools
	timeout  time.Duration
	counters *link.Counters
}

// NewHost implements [link.Network].
func (Network) NewHost(settings link.Settings, counters *link.Counters) link.Host {
	return &host{timeout: settings.EventTimeout, counters: counters}
}

func (h *host) Listen(ctx context.Context, address string) (link.Listener, error) {
	if err := link.CheckHostPort(address); err != nil {
		return nil, err
	}
	numbered, err := ifaddr.NumberHostZone(address)
	if err != nil {
		return nil, err
	}
	l, err := new(net.ListenConfig).Listen(ctx, "tcp", numbered)
	if err != nil {
		return nil, err
	}
	tcp, _ := l.(*net.TCPListener)
	bound := netip.MustParseAddrPort(tcp.Addr().String())
	if asked, err := netip.ParseAddrPort(address); err == nil && asked.Addr().Zone() != "" {
		bound = netip.AddrPortFrom(asked.Addr(), bound.Port()) // the socket doesn't tell its zone
	}
	return &listener{h, tcp, bound}, nil
}

func (*host) Close() error { return nil }

type listener struct {
	host    *host
	tcp     *net.TCPListener
	address netip.AddrPort
}

func (l *listener) Accept(ctx context.Context) (link.Request, error) {
	defer context.AfterFunc(ctx, func() { _ = l.tcp.SetDeadline(link.LongAgo) })()
	socket, err := l.tcp.Accept()
	if err != nil {
		return nil, err
	}
	return &request{l.host, socket}, nil
}

func (l *listener) Address() string { return l.address.String() }

func (l *listener) Close() error { return l.tcp.Close() }

type request struct {
	host   *host
	socket net.Conn
}

func (r *request) Peer() string { return r.socket.RemoteAddr().String() }

func (r *request) Hello(ctx context.Context) (hello wire.Hello, err error) {
	err = link.Handshake(ctx, r.socket, r.host.timeout, func() error {
		hello, err = link.ReadHello(r.socket)
		return err
	})
	return hello, err
}

func (r *request) Accept(_ context.Context, hello wire.Hello) (link.Link, error) {
	// A few bytes to an empty socket can't block.
	if _, err := r.socket.Write(hello.Append(nil)); err != nil {
		return nil, err
	}
	return newConn(r.socket, false, r.host.counters), nil
}

func (r *request) Refuse(reason string) { link.Refuse(r.socket, reason) }
