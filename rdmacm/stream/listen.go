package stream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/goverbs/goverbs/internal/wait/accept"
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

func (l *Listener) serve(ctx context.Context) {
	warn := func(err error) {
		l.config.Logger.WarnContext(ctx, "stream: refused a connection", "listener", l.Addr(), "error", err)
	}
	l.end(accept.Loop[*rdmacm.Conn]{
		Limit: maxUnclaimed,
		Next:  l.cm.Request,
		Handshake: func(ctx context.Context, request *rdmacm.Conn) {
			if err := l.admit(ctx, request); err != nil && ctx.Err() == nil {
				warn(err)
			}
		},
		Final: func(err error) bool {
			return errors.Is(err, net.ErrClosed) || errors.Is(err, uverbs.ErrDeviceRemoved) || errors.Is(err, rdmacm.ErrAddrChanged)
		},
		Warn: warn,
	}.Run(ctx))
}

// refusal words an error so that it fits a rejection.
func refusal(err error) []byte {
	why := err.Error()
	if short, ok := errors.AsType[*uverbs.MemlockError](err); ok {
		why = fmt.Sprintf("the listener's memlock limit of %d bytes has no room for another connection; raise it with ulimit -l", short.Limit)
	}
	return wire.Refusal(rdmacm.RejectText(why, rdmacm.MaxRejectData-wire.RefusalHeader))
}

func (l *Listener) admit(ctx context.Context, request *rdmacm.Conn) error {
	hello, err := wire.ParseHello(request.PeerData())
	var link *link
	if err == nil {
		link, err = newLink(ctx, request, sizesFor(l.config.BufferSize, int(hello.Limit)))
	}
	if err != nil {
		return errors.Join(err, request.Reject(refusal(err)))
	}
	link.peer = hello
	if err := request.Accept(ctx, link.hello().Marshal()); err != nil {
		return errors.Join(err, request.Close())
	}
	c := start(link, &l.config)
	select {
	case l.ready <- c:
	case <-ctx.Done():
		c.abort()
	}
	return nil
}

// Accept waits for the next connection. It fails only once the listener is
// closed, or its device or address is gone; other trouble goes to the peer and
// the Logger.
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
