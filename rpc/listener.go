package rpc

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/wait/accept"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// maxHandshakes is for each listener. A silent client holds one until its timeout.
const maxHandshakes = 1024

// A Listener is one address at which a [Server] serves.
type Listener struct {
	server *Server
	url    string
	link   link.Listener
	cancel context.CancelFunc
	done   chan struct{}
	err    error // why it failed

	closeOnce sync.Once
	closeErr  error
}

// Listen starts serving at url, and returns once clients can connect. The URL
// is as for [NewClient]; an empty host means all addresses, and port 0 any free
// port. The context covers only the start.
func (s *Server) Listen(ctx context.Context, url string) (*Listener, error) {
	network, scheme, address, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	l := &Listener{server: s, done: make(chan struct{})}
	if l.link, err = s.host(scheme, network).Listen(ctx, address); err != nil {
		return nil, fmt.Errorf("rpc: listen %s: %w", wire.Printable(url), err)
	}
	l.url = scheme + "://" + l.link.Address()
	ctx, l.cancel = context.WithCancel(context.Background())
	go l.run(ctx)
	s.mu.Lock()
	stopping := s.stopping
	s.listeners[l] = struct{}{}
	s.mu.Unlock()
	if stopping {
		return nil, errors.Join(errServerClosed, l.Close())
	}
	return l, nil
}

func (s *Server) host(scheme string, network link.Network) link.Host {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.hosts[scheme] == nil {
		s.hosts[scheme] = network.NewHost(s.endpoint.linkSettings(netip.Addr{}, s.config.ListenBacklog), &s.endpoint.counters.link)
	}
	return s.hosts[scheme]
}

func (l *Listener) run(ctx context.Context) {
	defer close(l.done)
	log := l.server.endpoint.log
	err := accept.Loop[link.Request]{
		Limit: maxHandshakes, Next: l.link.Accept, Handshake: l.server.admit, Final: link.IsPermanent,
		Warn: func(err error) { log.Warn("rpc: accepting a connection", "error", err) },
	}.Run(ctx)
	if ctx.Err() == nil {
		log.Error("rpc: the listener failed", "url", l.url, "error", err)
		l.err = err
	}
}

// URL returns the address that was bound, in the form that [Dial] takes.
func (l *Listener) URL() string { return l.url }

// Wait blocks until the listener has stopped. It returns nil if it was closed,
// and otherwise why it can no longer be reached, such as the removal of its device.
func (l *Listener) Wait() error {
	<-l.done
	return l.err
}

// Close stops accepting connections at this address. Those that are open go on.
func (l *Listener) Close() error {
	l.closeOnce.Do(func() {
		l.cancel()
		<-l.done
		l.closeErr = l.link.Close()
		l.server.mu.Lock()
		defer l.server.mu.Unlock()
		delete(l.server.listeners, l)
	})
	return l.closeErr
}

// admit answers a client's request to connect.
func (s *Server) admit(ctx context.Context, request link.Request) {
	e := &s.endpoint
	bounded, cancel := context.WithTimeout(ctx, time.Duration(e.rdma.CMEventTimeout))
	defer cancel()
	peer := request.Peer()
	err := s.shakeHands(bounded, request)
	if err == nil {
		return
	}
	if ctx.Err() == nil {
		e.counters.connectFailures.Add(1)
		e.log.Warn("rpc: a client was not accepted", "peer", peer, "reason", err)
	}
	request.Refuse(link.Brief(err))
}

func (s *Server) shakeHands(ctx context.Context, request link.Request) error {
	peer, err := request.Hello(ctx)
	if err != nil {
		return err
	}
	c := newServerConn(s)
	if err := s.join(c); err != nil {
		return err
	}
	l, err := request.Accept(ctx, s.endpoint.hello)
	if err != nil {
		s.disconnect()
		s.leave(c)
		return err
	}
	c.begin(l, peer)
	return nil
}
