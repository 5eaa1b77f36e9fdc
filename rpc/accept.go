package rpc

import (
	"context"
	"errors"
	"sync"
	"time"
)

// A linkAcceptor turns a network's connection requests into connections.
type linkAcceptor struct {
	server   *Server
	listener linkListener
	cancel   context.CancelFunc
	done     chan struct{}
	err      error
}

func (t linkTransport) listen(ctx context.Context, s *Server, address string) (acceptor, error) {
	l, err := t.network.listen(ctx, address, s)
	if err != nil {
		return nil, err
	}
	a := &linkAcceptor{server: s, listener: l, done: make(chan struct{})}
	ctx, a.cancel = context.WithCancel(context.Background())
	go a.run(ctx)
	return a, nil
}

func (a *linkAcceptor) run(ctx context.Context) {
	const maxHandshakes = 128
	log := a.server.endpoint.log
	turns := make(chan struct{}, maxHandshakes)
	var handshakes sync.WaitGroup
	defer close(a.done)
	defer handshakes.Wait()
	for {
		turns <- struct{}{}
		link, err := a.listener.accept(ctx)
		switch {
		case err == nil:
			handshakes.Go(func() {
				a.server.admit(ctx, link)
				<-turns
			})
		case ctx.Err() != nil:
			return
		case !permanent(err):
			log.Warn("rpc: accepting a connection", "error", err)
			time.Sleep(100 * time.Millisecond)
			<-turns
		default:
			log.Error("rpc: the listener failed", "address", a.address(), "error", err)
			a.err = err
			return
		}
	}
}

func (a *linkAcceptor) address() string { return a.listener.address() }

func (a *linkAcceptor) wait() error {
	<-a.done
	return a.err
}

func (a *linkAcceptor) close() error {
	a.cancel()
	<-a.done
	return a.listener.close()
}

// admit shakes hands, and starts the connection's goroutine.
func (s *Server) admit(ctx context.Context, link passiveLink) {
	bounded, cancel := context.WithTimeout(ctx, time.Duration(s.endpoint.rdma.CMEventTimeout))
	defer cancel()
	c := newServerConn(s, link)
	peer, joined := link.describe().Remote, false
	err := c.greet(bounded, link)
	if err == nil {
		err = s.join(c)
		joined = err == nil
	}
	if err == nil {
		// Half of the pool goes to generous grants, each at most half of what
		// is left of that. The rest is kept for the smallest.
		err = c.setUp(func(capacity, used int) int { return (capacity/2 - used) / 2 })
	}
	if err != nil {
		reason := err.Error()
		if long, ok := errors.AsType[briefError](err); ok {
			reason = long.brief
		}
		link.reject(encodeRefusal(reason))
	} else {
		err = link.accept(bounded, c.hello(s.config.MaxCallsPerConnection, c.allowance))
	}
	if err == nil {
		c.start()
		return
	}
	c.release()
	if joined {
		s.leave(c)
	}
	if ctx.Err() == nil {
		s.endpoint.counters.connectFailures.Add(1)
		s.endpoint.log.Warn("rpc: a client was not accepted", "peer", peer, "reason", err)
	}
}

func (c *serverConn) greet(ctx context.Context, link passiveLink) error {
	raw, err := link.hello(ctx)
	if err == nil {
		c.peer, err = parseHello(raw)
	}
	return err
}
