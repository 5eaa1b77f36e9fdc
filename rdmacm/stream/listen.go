package stream

import (
	"context"
	"errors"
	"net"
	"sync"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/stream/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// maxUnclaimed bounds the connections that hold memory before Accept has
// returned them. Further requests wait in the backlog, where they hold none.
const maxUnclaimed = 16

// Listener is a [net.Listener] whose connections are [*Conn].
type Listener struct {
	cm     *rdmacm.Listener
	config Config
	ready  chan *Conn

	ended   <-chan struct{}
	cause   func() error
	end     context.CancelCauseFunc
	running sync.WaitGroup
}

var _ net.Listener = (*Listener)(nil)

// Listen listens on "host:port", as [rdmacm.Listen] does. The context covers
// only the lookup.
func Listen(ctx context.Context, address string, config Config) (*Listener, error) {
	if err := config.settle(); err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	cm, err := rdmacm.Listen(ctx, address, config.CM)
	if err != nil {
		return nil, err
	}
	ctx, end := context.WithCancelCause(context.WithoutCancel(ctx))
	l := &Listener{
		cm: cm, config: config, ready: make(chan *Conn),
		ended: ctx.Done(), cause: func() error { return context.Cause(ctx) }, end: end,
	}
	l.running.Go(func() { l.serve(ctx) })
	return l, nil
}

// serve shakes hands with several peers at once, so that a silent one holds
// up nobody.
func (l *Listener) serve(ctx context.Context) {
	unclaimed := make(chan struct{}, maxUnclaimed)
	for {
		unclaimed <- struct{}{} // each holder lets go once ctx ends
		request, err := l.cm.Request(ctx)
		if ctx.Err() != nil && err != nil || errors.Is(err, net.ErrClosed) || errors.Is(err, uverbs.ErrDeviceRemoved) {
			l.end(err)
			return
		}
		l.running.Go(func() {
			defer func() { <-unclaimed }()
			if err == nil {
				err = l.admit(ctx, request)
			}
			if err != nil && ctx.Err() == nil {
				l.config.Logger.WarnContext(ctx, "stream: refused a connection", "listener", l.Addr(), "error", err)
			}
		})
	}
}

func (l *Listener) admit(ctx context.Context, request *rdmacm.Conn) error {
	hello, err := wire.ParseHello(request.PeerData())
	var link *link
	if err == nil {
		link, err = newLink(request, min(l.config.BufferSize, int(hello.Size)))
	}
	if err != nil {
		return errors.Join(err, request.Reject(wire.Refusal(err.Error(), rdmacm.MaxRejectData)))
	}
	if err := request.Accept(ctx, link.hello().Marshal()); err != nil {
		return errors.Join(err, request.Close())
	}
	c := start(link, hello, &l.config)
	select {
	case l.ready <- c:
	case <-ctx.Done():
		c.abort()
	}
	return nil
}

// Accept waits for the next connection. It fails only once the listener is
// closed or its device is gone; other trouble goes to the peer and the Logger.
func (l *Listener) Accept() (net.Conn, error) {
	select {
	case c := <-l.ready:
		return c, nil
	case <-l.ended:
		return nil, &net.OpError{Op: "accept", Net: network, Addr: l.Addr(), Err: l.cause()}
	}
}

// Addr returns an [Addr].
func (l *Listener) Addr() net.Addr { return Addr{l.cm.Addr()} }

// Close stops listening, and resets the connections that Accept has not returned.
func (l *Listener) Close() error {
	l.end(net.ErrClosed)
	err := l.cm.Close()
	l.running.Wait()
	return err
}
