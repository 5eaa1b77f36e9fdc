package rdmacm

import (
	"context"
	"errors"
	"time"

	"github.com/goverbs/goverbs/internal/wait/accept"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	// handshakePatience is how long Accept waits for one peer before it turns
	// to the next. A dialer that died, or whose withdrawal was lost, never answers.
	handshakePatience = 250 * time.Millisecond
	maxHandshakes     = 128
)

// A handshake is a request that has its queue pair. Its done is closed once its
// result, if it has one, is in Listener.results.
type handshake struct {
	conn *Conn
	done chan struct{}
}

// A result is what a call of Accept returns.
type result struct {
	conn *Conn
	err  error
}

// Accept waits for the next connection, which gets a PD, a CQ and a queue pair
// of its own. It passes over peers that give up meanwhile. After an error that
// matches none of [net.ErrClosed], [ErrAddrChanged] and
// [uverbs.ErrDeviceRemoved] the listener still works.
//
// A handshake that is slow, or that outlasts ctx, goes on in the background
// without holding up others, and a later call returns its connection.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	for {
		select {
		case r := <-l.results:
			return r.conn, r.err
		default:
		}
		if err := ctx.Err(); err != nil {
			return nil, l.opError(err) // an ended context must not use up a request
		}
		select {
		case r := <-l.results:
			return r.conn, r.err
		case <-ctx.Done():
		case <-l.channel.ready:
			if err := l.startNext(ctx); err != nil {
				return nil, err
			}
		}
	}
}

// startNext prepares a waiting request, if there is one, and gives its handshake
// a moment to finish. Config.Prepare runs here, in the goroutine of Accept.
func (l *Listener) startNext(ctx context.Context) error {
	c, err := l.pollRequest()
	if c == nil {
		return err
	}
	if err := c.prepare(); err != nil {
		return l.abandon(c, err)
	}
	next := handshake{conn: c, done: make(chan struct{})}
	select {
	case l.handshakes <- next:
	case <-ctx.Done():
		return c.Close()
	case <-l.ended.Done():
		return c.Close()
	}
	select {
	case <-next.done:
	case <-time.After(handshakePatience):
	case <-ctx.Done():
	}
	return nil
}

// serveHandshakes runs until the listener ends.
func (l *Listener) serveHandshakes() {
	_ = accept.Loop[handshake]{ // its error is the cause of l.ended
		Limit: maxHandshakes,
		Next: func(ctx context.Context) (handshake, error) {
			select {
			case next := <-l.handshakes:
				return next, nil
			case <-ctx.Done():
				return handshake{}, ctx.Err()
			}
		},
		Handshake: l.shakeHands,
	}.Run(l.ended)
}

func (l *Listener) shakeHands(ctx context.Context, h handshake) {
	defer close(h.done)
	r := result{conn: h.conn}
	if err := h.conn.Accept(ctx, l.config.Data); err != nil {
		r = result{err: l.abandon(h.conn, err)}
	}
	if r.conn == nil && r.err == nil {
		return
	}
	select {
	case l.results <- r:
	case <-ctx.Done():
		_ = h.conn.Close() // the program never saw it
	}
}

// abandon closes a request that has failed, and returns the error if it is one
// for the program. If the listener has ended too, pollRequest says so next.
func (l *Listener) abandon(c *Conn, err error) error {
	closeErr := c.Close()
	_, gone := errors.AsType[peerGoneError](err)
	if gone || errors.Is(err, uverbs.ErrDeviceRemoved) || l.ended.Err() != nil {
		return nil
	}
	return errors.Join(err, closeErr)
}

// closeUnclaimed closes the connections that no Accept has returned.
func (l *Listener) closeUnclaimed() (err error) {
	for {
		select {
		case r := <-l.results:
			if r.conn != nil {
				err = errors.Join(err, r.conn.Close())
			}
		default:
			return err
		}
	}
}
