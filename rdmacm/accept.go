package rdmacm

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// handshakePatience is how long Accept waits for one peer before it turns to
// the next. A dialer that died, or whose withdrawal was lost, never answers.
const handshakePatience = 250 * time.Millisecond

var errStillShaking = errors.New("the handshake goes on in the background")

// Accept waits for the next connection, which gets a PD, a CQ and a queue pair
// of its own. It passes over peers that give up meanwhile. After an error that
// matches neither [net.ErrClosed] nor [uverbs.ErrDeviceRemoved] the listener
// still works.
//
// A handshake that is slow, or that outlasts ctx, goes on in the background
// without holding up others, and a later call returns its connection.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	for {
		c, finished := l.handshakes.take()
		if c != nil {
			return c, nil
		}
		c, err := l.requestUnless(ctx, finished)
		if err != nil {
			return nil, err
		}
		if c == nil {
			continue
		}
		if err = c.prepare(); err == nil {
			err = l.answer(ctx, c)
		}
		_, gone := errors.AsType[peerGoneError](err)
		switch {
		case err == nil:
			return c, nil
		case errors.Is(err, errStillShaking):
		case gone || errors.Is(err, uverbs.ErrDeviceRemoved) || l.failed.Err() != nil:
			// Nobody knew of it. If the listener has ended too, Request says so next.
			_ = c.Close()
		default:
			return nil, errors.Join(err, c.Close())
		}
	}
}

// requestUnless is Request, but returns nothing once interrupt has ended.
func (l *Listener) requestUnless(ctx, interrupt context.Context) (*Conn, error) {
	waiting, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(interrupt, stop)()
	c, err := l.Request(waiting)
	if errors.Is(err, context.Canceled) && ctx.Err() == nil {
		return nil, nil
	}
	return c, err
}

// answer accepts a request. After errStillShaking, c is no longer the caller's.
func (l *Listener) answer(ctx context.Context, c *Conn) error {
	result, left := make(chan error), make(chan struct{})
	defer close(left)
	started := l.handshakes.start(func() {
		err := c.Accept(l.failed, l.config.Data)
		select {
		case result <- err:
		case <-left:
			if err != nil {
				_ = c.Close() // nobody knew of it
			} else {
				l.handshakes.put(c)
			}
		}
	})
	if !started {
		return net.ErrClosed
	}
	patience := time.NewTimer(handshakePatience)
	defer patience.Stop()
	select {
	case err := <-result:
		return err
	case <-patience.C:
	case <-ctx.Done():
	}
	return errStillShaking
}

// handshakes has those of a listener that are under way, and the connections
// of those that no Accept waited for.
type handshakes struct {
	running sync.WaitGroup

	mu          sync.Mutex
	closed      bool
	established []*Conn
	finished    context.Context // ends when established gains one
	announce    context.CancelFunc
}

func (h *handshakes) start(handshake func()) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.closed {
		h.running.Go(handshake)
	}
	return !h.closed
}

func (h *handshakes) put(c *Conn) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.established = append(h.established, c)
	if h.finished != nil {
		h.announce()
		h.finished = nil
	}
}

// take returns a connection, or else a context that ends when there is one.
func (h *handshakes) take() (*Conn, context.Context) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.established) > 0 {
		c := h.established[0]
		h.established = h.established[1:]
		return c, nil
	}
	if h.finished == nil {
		h.finished, h.announce = context.WithCancel(context.Background())
	}
	return nil, h.finished
}

// close needs the handshakes' context to have ended.
func (h *handshakes) close() (err error) {
	h.mu.Lock()
	h.closed = true
	h.mu.Unlock()
	h.running.Wait()
	for c, _ := h.take(); c != nil; c, _ = h.take() {
		err = errors.Join(err, c.Close())
	}
	return err
}
