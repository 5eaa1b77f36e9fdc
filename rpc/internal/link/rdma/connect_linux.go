package rdma

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/memlock"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

func cmConfig(s link.Settings) rdmacm.Config {
	return rdmacm.Config{
		Device: uverbs.Selector{Device: s.Device, Port: s.DevicePort, GIDIndex: s.GIDIndex},
		Source: s.Source, TOS: s.TOS, ServiceLevel: s.ServiceLevel, Backlog: s.Backlog, ReadDepth: maxBulkRequests,
		ResolveTimeout: s.ResolveTimeout, EventTimeout: s.EventTimeout, ACKTimeout: s.ACKTimeout,
	}
}

// maxDials bounds a process's handshakes with one server. Further ones wait
// here, where no timeout is running, rather than in the server's backlog.
const maxDials = 16

var (
	clientHubs link.Shared[link.Sharing, *hub]
	dialSlots  link.Shared[string, chan struct{}]
)

type dialer struct {
	*hub
	address  string
	config   rdmacm.Config
	counters *link.Counters
	slots    chan struct{}
}

// NewDialer implements [link.Network].
func (Network) NewDialer(address string, settings link.Settings, counters *link.Counters) (link.Dialer, error) {
	if err := link.CheckHostPort(address); err != nil {
		return nil, err
	}
	d := &dialer{address: address, config: cmConfig(settings), counters: counters}
	d.hub, _ = clientHubs.Get(settings.Sharing, func() (*hub, error) { return &hub{Sharing: settings.Sharing, client: true}, nil })
	d.slots, _ = dialSlots.Get(address, func() (chan struct{}, error) { return make(chan struct{}, maxDials), nil })
	return d, nil
}

func (d *dialer) Dial(ctx context.Context, hello wire.Hello) (link.Link, wire.Hello, error) {
	var c *conn
	var peer wire.Hello
	select {
	case d.slots <- struct{}{}:
		defer func() { <-d.slots }()
	case <-ctx.Done():
		return nil, peer, ctx.Err()
	}
	_, err := rdmacm.DialFunc(ctx, d.address, d.config, func(ctx context.Context, cm *rdmacm.Conn) (err error) {
		if c, err = d.open(cm, &hello, d.counters); err != nil {
			return err
		}
		if peer, err = connect(ctx, cm, hello); err != nil {
			return errors.Join(err, c.Close())
		}
		return nil
	})
	if errors.Is(err, uverbs.ErrNoRDMA) {
		err = link.Permanent(err)
	}
	if err != nil {
		return nil, peer, err
	}
	c.agree(peer)
	return c, peer, nil
}

func connect(ctx context.Context, cm *rdmacm.Conn, hello wire.Hello) (wire.Hello, error) {
	err := cm.Connect(ctx, hello.Append(nil))
	if rejected, ok := errors.AsType[*rdmacm.RejectError](err); ok && wire.IsRefusal(rejected.Data) {
		return wire.ParseHello(rejected.Data)
	}
	if err != nil {
		return wire.Hello{}, err
	}
	return peerHello(cm)
}

func peerHello(cm *rdmacm.Conn) (wire.Hello, error) {
	peer, err := wire.ParseHello(cm.PeerData())
	if err != nil {
		return peer, err
	}
	return peer, checkHello(peer)
}

func (d *dialer) Close() error {
	clientHubs.Put(d.Sharing)
	dialSlots.Put(d.address)
	return nil
}

type host struct {
	hub
	config   rdmacm.Config
	counters *link.Counters
}

// NewHost implements [link.Network].
func (Network) NewHost(settings link.Settings, counters *link.Counters) link.Host {
	return &host{hub: hub{Sharing: settings.Sharing}, config: cmConfig(settings), counters: counters}
}

func (h *host) Listen(ctx context.Context, address string) (link.Listener, error) {
	if err := link.CheckHostPort(address); err != nil {
		return nil, err
	}
	cm, err := rdmacm.Listen(ctx, address, h.config)
	if err != nil {
		return nil, err
	}
	page := os.Getpagesize()
	need := (wire.MinReceives*h.receiveSize()+page-1)/page*page + page
	if limit := memlock.Limit(); need > limit {
		tooLow := &uverbs.MemlockError{Need: uint64(need), Limit: uint64(limit), Err: unix.ENOMEM}
		return nil, errors.Join(fmt.Errorf("not even one connection would fit: %w", tooLow), cm.Close())
	}
	return &listener{h, cm}, nil
}

func (*host) Close() error { return nil }

type listener struct {
	host *host
	cm   *rdmacm.Listener
}

func (l *listener) Accept(ctx context.Context) (link.Request, error) {
	cm, err := l.cm.Request(ctx)
	if errors.Is(err, uverbs.ErrDeviceRemoved) || errors.Is(err, rdmacm.ErrAddrChanged) || errors.Is(err, net.ErrClosed) {
		return nil, link.Permanent(err)
	}
	if err != nil {
		return nil, err
	}
	return &request{host: l.host, cm: cm}, nil
}

func (l *listener) Address() string { return l.cm.Addr().String() }

func (l *listener) Close() error { return l.cm.Close() }

type request struct {
	host *host
	cm   *rdmacm.Conn
	peer wire.Hello
}

func (r *request) Peer() string { return r.cm.RemoteAddr().String() }

func (r *request) Hello(context.Context) (_ wire.Hello, err error) {
	r.peer, err = peerHello(r.cm)
	return r.peer, err
}

func (r *request) Accept(ctx context.Context, hello wire.Hello) (link.Link, error) {
	c, err := r.host.open(r.cm, &hello, r.host.counters)
	if err != nil {
		return nil, err
	}
	if err := r.cm.Accept(ctx, hello.Append(nil)); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	c.agree(r.peer)
	return c, nil
}

func (r *request) Refuse(reason string) {
	_ = r.cm.Reject(wire.Refusal(rdmacm.RejectText(reason, wire.MaxRefusalText))) // it may have been closed
	r.cm.Close()
}
