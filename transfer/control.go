package transfer

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/transfer/internal/wire"
)

// dialStagger is the head start that each of an owner's addresses has on the next.
const dialStagger = 100 * time.Millisecond

// A control is a holder's connection to an owner. Package rpc watches that;
// this finds another of the owner's addresses when it fails.
type control struct {
	config    *Config
	run       uint64
	addresses []string
	dialing   chan struct{} // a semaphore of one

	mu      sync.Mutex
	current *rpc.Client
	closed  bool
}

// A callFunc makes one attempt at a call.
type callFunc func(ctx context.Context, client *rpc.Client) error

// call repeats a call until the owner answers, for at most Config.Timeout.
func (c *control) call(ctx context.Context, call callFunc) error {
	limited, cancel := context.WithTimeout(ctx, c.config.Timeout)
	defer cancel()
	var cause error
	for pauses := (backoff{longest: c.config.Timeout / 8}); ; {
		answered, err := c.attempt(limited, call)
		if answered {
			return err
		}
		// An attempt that was cut short says less than the one before it.
		if cause == nil || limited.Err() == nil {
			cause = err
		}
		if !pauses.wait(limited) {
			break
		}
	}
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return fmt.Errorf("%w over TCP for %v: %s", ErrUnreachable, c.config.Timeout, cause.Error())
}

// attempt makes a call once. Unless it was answered, another attempt may do better.
func (c *control) attempt(ctx context.Context, call callFunc) (answered bool, err error) {
	client, err := c.client(ctx)
	if err != nil {
		return isFinal(err) || errors.Is(err, errRemoteClosed), err
	}
	err = call(ctx, client)
	switch rpc.CodeOf(err) {
	case rpc.Unavailable:
		c.drop(client)
		return false, err
	case rpc.Canceled, rpc.DeadlineExceeded:
		return false, err
	case wire.CodeForged:
		return true, fmt.Errorf("%w: the owner didn't issue it; it was altered or forged", ErrBadTicket)
	case wire.CodeRevoked:
		return true, ErrRevoked
	case wire.CodeOtherRun:
		return true, fmt.Errorf("%w: %w", ErrOwnerGone, errOtherRun)
	case wire.CodeLimit:
		return true, fmt.Errorf("%w: %w", ErrLimit, err)
	default:
		return true, err
	}
}

// client returns the connection, and makes it if there is none.
func (c *control) client(ctx context.Context) (*rpc.Client, error) {
	select {
	case c.dialing <- struct{}{}:
		defer func() { <-c.dialing }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	c.mu.Lock()
	client, closed := c.current, c.closed
	c.mu.Unlock()
	if closed {
		return nil, errRemoteClosed
	}
	if client != nil {
		return client, nil
	}

	client, err := c.dial(ctx)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, errors.Join(errRemoteClosed, client.Close())
	}
	c.current = client
	return client, nil
}

var errOtherRun = errors.New("a later run answers in its place, and needs a new ticket")

// dial tries all the addresses, and keeps the first at which the owner answers.
func (c *control) dial(ctx context.Context) (*rpc.Client, error) {
	ctx, cancel := context.WithTimeout(ctx, c.config.Timeout/2)
	defer cancel()
	stagger := min(dialStagger, c.config.Timeout/4/time.Duration(len(c.addresses)))
	clients, errs := make([]*rpc.Client, len(c.addresses)), make([]error, len(c.addresses))
	var dials sync.WaitGroup
	for i, address := range c.addresses {
		dials.Go(func() {
			sleep(ctx, time.Duration(i)*stagger)
			clients[i], errs[i] = c.greet(ctx, address)
			if errs[i] == nil {
				cancel()
			}
		})
	}
	dials.Wait()

	var first *rpc.Client
	for _, client := range clients {
		if first == nil {
			first = client
		} else if client != nil {
			_ = client.Close() // it has made no call that matters
		}
	}
	if first != nil {
		return first, nil
	}
	for _, err := range errs {
		if !errors.Is(err, syscall.ECONNREFUSED) && !errors.Is(err, errOtherRun) {
			return nil, errors.Join(errs...)
		}
	}
	return nil, fmt.Errorf("%w: %w", ErrOwnerGone, errors.Join(errs...))
}

func (c *control) greet(ctx context.Context, address string) (*rpc.Client, error) {
	client, err := rpc.Dial(ctx, "tcp://"+address, c.config.rpcConfig())
	if err != nil {
		return nil, err
	}
	hello, err := wire.Hello.Call(ctx, client, nil)
	if err == nil && hello.Run != c.run {
		err = errOtherRun
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("at %s: %w", address, err), client.Close())
	}
	return client, nil
}

// drop gives up a connection that has failed.
func (c *control) drop(client *rpc.Client) {
	c.mu.Lock()
	if c.current == client {
		c.current = nil
	}
	c.mu.Unlock()
	_ = client.Close() // its failure is already known
}

// close makes a last call, if there is a connection, and ends that.
func (c *control) close(last callFunc) error {
	c.mu.Lock()
	client := c.current
	c.current = nil
	c.closed = true
	c.mu.Unlock()
	if client == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), c.config.Timeout/8)
	defer cancel()
	_ = last(ctx, client) // an owner that doesn't hear it forgets the holder later
	return client.Close()
}
