package rpc

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/shmipc"
)

// shmCaller keeps a client connected to an shm:// server.
type shmCaller struct {
	client *Client
	name   string
	conn   atomic.Pointer[shmConn] // the newest, which may be retired

	ctx     context.Context // ends with the client
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu    sync.Mutex
	round *shmRound // of attempts to reconnect, while one is under way
}

type shmRound struct {
	done chan struct{}
	err  error
}

func (shmTransport) dial(ctx context.Context, client *Client, name string) (caller, error) {
	c := &shmCaller{client: client, name: name}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	if err := c.connect(ctx); err != nil {
		return nil, errors.Join(err, c.close())
	}
	return c, nil
}

func (c *shmCaller) connect(ctx context.Context) error {
	e := &c.client.endpoint
	return e.keepConnecting(ctx, func() error {
		ctx, cancel := context.WithTimeout(ctx, time.Duration(e.rdma.CMEventTimeout))
		defer cancel()
		conn, err := c.greet(ctx)
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, shmipc.ErrUnknownID) {
			return fmt.Errorf("no server listens there: %w", syscall.ECONNREFUSED)
		} else if err != nil {
			return err
		}
		e.counters.opened()
		c.conn.Store(conn)
		c.running.Go(conn.attend)
		return nil
	})
}

func (c *shmCaller) greet(ctx context.Context) (*shmConn, error) {
	e := &c.client.endpoint
	segment, err := openSegment(ctx, c.name, shmipc.Config{MustExist: true, Timeout: time.Duration(e.Timeout), Spin: shmSpin(e)})
	if err != nil {
		return nil, err
	}
	own := shmHello{id: uint32(os.Getpid()), maxCalls: min(c.client.config.MaxCalls, shmNodes), maxMessage: e.MaxMessageSize}
	var peer shmHello
	answer := make([]byte, shmSmall)
	n, err := segment.Call(ctx, shmHelloID, own.encode(), answer)
	if refusal, ok := errors.AsType[*shmipc.HandlerError](err); ok {
		err = fmt.Errorf("the server refused: %s", printable(refusal.Message))
	} else if err == nil {
		peer, err = parseShmHello(answer[:n])
	}
	if err != nil {
		return nil, errors.Join(err, segment.Close())
	}
	info := ConnectionInfo{
		Local: shmPeerName(own.id), Remote: c.name,
		MaxCalls: min(own.maxCalls, peer.maxCalls), MaxMessageSize: min(own.maxMessage, peer.maxMessage),
	}
	conn := &shmConn{
		caller: c, segment: segment, id: peer.id, base: peer.base, info: info,
		permits: make(chan struct{}, info.MaxCalls), retired: make(chan struct{}), idle: make(chan struct{}),
	}
	// With a deadline of its own, the segment's timeout doesn't apply to it.
	conn.wanted, conn.unwant = context.WithTimeout(c.ctx, maxTimeout)
	return conn, nil
}

// shmSpin passes on only the wish never to spin. The setting's length is chosen
// for a network's round trip.
func shmSpin(e *endpoint) time.Duration { return min(time.Duration(e.rdma.Spin), 0) }

func shmPeerName(pid uint32) string { return fmt.Sprintf("pid %d", pid) }

func (c *shmCaller) do(ctx context.Context, call *Call) *Error {
	counters := &c.client.endpoint.counters
	counters.begun.Add(1)
	var t tally
	err := c.perform(ctx, call, &t)
	if err == nil {
		t.finish(OK)
	} else {
		t.finish(err.Code)
	}
	counters.add(&t)
	return err
}

// errShmResend means that the call has not run, and needs a new connection.
var errShmResend = &Error{Code: Unavailable, Message: "the connection is gone", notSent: true}

func (c *shmCaller) perform(ctx context.Context, call *Call, t *tally) *Error {
	conn := c.conn.Load()
	if slot, ok := conn.tryLease(); ok {
		if err := conn.exchange(ctx, call, slot, t); err != errShmResend {
			return err
		}
	}
	ctx, cancel := c.bounded(ctx, call)
	defer cancel()
	for {
		slot, err := conn.lease(ctx)
		if err == nil {
			err = conn.exchange(ctx, call, slot, t)
		}
		if err != errShmResend {
			return err
		}
		if conn, err = c.reconnect(ctx, conn); err != nil {
			return err.unsent()
		}
	}
}

var errShmTimeout = errors.New("the default timeout passed")

// bounded gives ctx the default deadline. A call of one step has no need of
// that, since the segment's own timeout is the same.
func (c *shmCaller) bounded(ctx context.Context, call *Call) (context.Context, context.CancelFunc) {
	if !call.defaultTimeout {
		return ctx, func() {}
	}
	return context.WithTimeoutCause(ctx, call.deadline.sub(now()), errShmTimeout)
}

func (c *shmCaller) contextError(ctx context.Context) *Error {
	if ctx.Err() == nil || errors.Is(context.Cause(ctx), errShmTimeout) {
		return c.client.timeoutError()
	}
	return contextError(ctx)
}

// reconnect returns a newer connection than old, joining a round of attempts
// or beginning one.
func (c *shmCaller) reconnect(ctx context.Context, old *shmConn) (*shmConn, *Error) {
	c.mu.Lock()
	if c.round == nil && c.conn.Load() == old && c.ctx.Err() == nil {
		round := &shmRound{done: make(chan struct{})}
		c.round = round
		c.running.Go(func() {
			c.client.endpoint.pause(c.ctx, 0)
			round.err = c.connect(c.ctx)
			c.mu.Lock()
			defer c.mu.Unlock()
			c.round = nil
			close(round.done)
		})
	}
	round := c.round
	c.mu.Unlock()
	if round != nil {
		select {
		case <-round.done:
		case <-ctx.Done():
			return nil, c.contextError(ctx)
		}
	}
	switch {
	case c.ctx.Err() != nil:
		return nil, errClientClosed
	case round != nil && round.err != nil:
		return nil, newError(Unavailable, "reconnecting: %w", round.err)
	}
	return c.conn.Load(), nil
}

func (c *shmCaller) connections() []ConnectionInfo {
	conn := c.conn.Load()
	select {
	case <-conn.retired:
		return nil
	default:
		return []ConnectionInfo{conn.info}
	}
}

func (c *shmCaller) close() error {
	c.mu.Lock()
	c.cancel()
	c.mu.Unlock()
	c.running.Wait()
	return c.client.buffers.close()
}
