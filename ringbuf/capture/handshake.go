package capture

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/goverbs/goverbs/internal/wait/accept"
	"github.com/goverbs/goverbs/rdmacm"
)

// maxHandshakes is how many senders may be shaking hands, or be waiting for the
// observation before theirs to end.
const maxHandshakes = 32

// An acceptor shakes hands with senders during one Run.
type acceptor struct {
	*fabric
	mayBegin func() error // says why no further stream can be taken

	links chan *link
	fail  context.CancelCauseFunc
	done  chan struct{}
	err   error // set before done is closed
}

func (f *fabric) startAccepting(ctx context.Context, mayBegin func() error) *acceptor {
	a := &acceptor{fabric: f, mayBegin: mayBegin, links: make(chan *link), done: make(chan struct{})}
	ctx, a.fail = context.WithCancelCause(ctx)
	go func() {
		defer close(a.done)
		a.err = accept.Loop[*rdmacm.Conn]{Limit: maxHandshakes, Next: f.listener.Request, Handshake: a.handshake}.Run(ctx)
	}()
	return a
}

// next waits for a sender whose handshake is complete.
func (a *acceptor) next() (*link, error) {
	select {
	case l := <-a.links:
		return l, nil
	case <-a.done:
		return nil, a.err
	}
}

func (a *acceptor) stop() {
	a.fail(context.Canceled)
	<-a.done
}

func (a *acceptor) handshake(ctx context.Context, conn *rdmacm.Conn) {
	peer := conn.RemoteAddr()
	request, err := a.admit(conn)
	if err != nil {
		slog.Warn("refused a sender", "from", peer, "reason", errors.Join(err, reject(conn, err)))
		return
	}
	l, err := a.prepare(conn)
	if err != nil {
		a.fail(errors.Join(err, reject(conn, err)))
		return
	}
	l.indexed = request.indexed
	if err := a.answer(ctx, l); err == nil {
		select {
		case a.links <- l:
			return
		case <-ctx.Done():
		}
	} else if ctx.Err() == nil {
		slog.Warn("a sender's handshake failed", "from", peer, "error", err)
	}
	if err := a.fabric.done(l); err != nil {
		a.fail(err)
	}
}

func reject(conn *rdmacm.Conn, why error) error {
	return conn.Reject([]byte(rdmacm.RejectText(why.Error(), rdmacm.MaxRejectData)))
}

func (a *acceptor) admit(conn *rdmacm.Conn) (hello, error) {
	h, err := parseHello(conn.PeerData())
	switch {
	case err != nil:
		return h, err
	case h.mode != a.cfg.Mode:
		return h, fmt.Errorf("the receiver is in %v mode, and the sender in %v mode", a.cfg.Mode, h.mode)
	case h.mode != ModeWrite && h.size != 0 && int(h.size) != a.cfg.PacketSize:
		return h, fmt.Errorf("the receiver takes packets of %d bytes, and the sender has %d", a.cfg.PacketSize, h.size)
	}
	return h, nil
}

// prepare makes a sender's link. A failure here is the receiver's own.
func (a *acceptor) prepare(conn *rdmacm.Conn) (*link, error) {
	if err := a.mayBegin(); err != nil {
		return nil, err
	}
	m, err := a.acquire(conn.Context(), conn.Hold())
	if err != nil {
		return nil, err
	}
	l, err := newLink(m.pd, conn, a.shape())
	if err != nil {
		a.release(m)
		return nil, err
	}
	l.memory = m
	return l, nil
}

func (a *acceptor) answer(ctx context.Context, l *link) error {
	h := hello{mode: a.cfg.Mode, size: uint32(a.cfg.PacketSize)}
	if h.mode == ModeWrite {
		h.size = uint32(a.ring.BlockSize())
	}
	if h.mode == ModeUD {
		h.qpn, h.qkey = l.data.Number(), DefaultQKey
		if err := l.startDatagrams(h.qkey); err != nil {
			return err
		}
	}
	return l.conn.Accept(ctx, h.encode())
}
