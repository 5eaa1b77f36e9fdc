// Package mem is a link within one process, for tests and for measuring the
// engine alone. Like a card it has Read and Write, and checks their keys.
package mem

import (
	"context"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// Network is a [link.Network].
type Network struct{}

var (
	listeners    sync.Map // by address
	lastPort     atomic.Int32
	clientGroups link.Shared[link.Sharing, *link.Group[*source]]
)

// An owner is a dialer or a host.
type owner struct {
	address  string
	client   bool
	settings link.Sharing
	counters *link.Counters
	pollers  *link.Group[*source]
	domain   *domain
}

// NewDialer implements [link.Network].
func (Network) NewDialer(address string, settings link.Settings, counters *link.Counters) (link.Dialer, error) {
	pollers, err := clientGroups.Get(settings.Sharing, func() (*link.Group[*source], error) { return new(link.Group[*source]), nil })
	return &owner{address, true, settings.Sharing, counters, pollers, newDomain(settings.Sharing, true)}, err
}

// NewHost implements [link.Network].
func (Network) NewHost(settings link.Settings, counters *link.Counters) link.Host {
	return &owner{"", false, settings.Sharing, counters, new(link.Group[*source]), newDomain(settings.Sharing, false)}
}

func (o *owner) PoolBytes() (metadata, data int) { return 0, o.domain.budget.Used() }

func (o *owner) Close() error {
	if o.client {
		clientGroups.Put(o.settings)
	}
	return o.domain.close()
}

func (o *owner) Dial(ctx context.Context, hello wire.Hello) (link.Link, wire.Hello, error) {
	found, _ := listeners.Load(o.address)
	l, ok := found.(*listener)
	if !ok {
		return nil, wire.Hello{}, syscall.ECONNREFUSED
	}
	r := &request{client: o, server: l.host, hello: hello, answer: make(chan []byte, 1)}
	select {
	case l.requests <- r:
	case <-l.closed:
		return nil, wire.Hello{}, syscall.ECONNREFUSED
	case <-ctx.Done():
		return nil, wire.Hello{}, ctx.Err()
	}
	peer, err := wire.ParseHello(<-r.answer)
	if err != nil {
		return nil, peer, err
	}
	return r.clientEnd, peer, nil
}

func (o *owner) Listen(_ context.Context, address string) (link.Listener, error) {
	if name, ok := strings.CutSuffix(address, ":0"); ok {
		address = name + ":" + strconv.Itoa(int(lastPort.Add(1)))
	}
	l := &listener{host: o, address: address, requests: make(chan *request), closed: make(chan struct{})}
	if _, taken := listeners.LoadOrStore(address, l); taken {
		return nil, syscall.EADDRINUSE
	}
	return l, nil
}

type listener struct {
	host     *owner
	address  string
	requests chan *request
	closed   chan struct{}
}

func (l *listener) Accept(ctx context.Context) (link.Request, error) {
	select {
	case r := <-l.requests:
		return r, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (l *listener) Address() string { return l.address }

func (l *listener) Close() error {
	listeners.Delete(l.address)
	close(l.closed)
	return nil
}

type request struct {
	client, server *owner
	hello          wire.Hello
	answer         chan []byte
	clientEnd      *conn
}

func (*request) Peer() string { return "memory" }

func (r *request) Hello(context.Context) (wire.Hello, error) { return r.hello, nil }

func (r *request) Accept(_ context.Context, hello wire.Hello) (link.Link, error) {
	clientEnd, serverEnd := newPair(r.client, r.server)
	r.clientEnd = clientEnd
	hello.WantsSums = Checksums.Load()
	r.answer <- hello.Append(nil)
	return serverEnd, nil
}

func (r *request) Refuse(reason string) { r.answer <- wire.Refusal(reason) }
