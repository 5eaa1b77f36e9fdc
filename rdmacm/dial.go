package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"
)

// Dial connects to "host:port", with a PD, a CQ and a queue pair of the
// connection's own. The context covers only the dial.
func Dial(ctx context.Context, address string, config Config) (*Conn, error) {
	return DialFunc(ctx, address, config, func(ctx context.Context, c *Conn) error {
		if err := c.prepare(); err != nil {
			return err
		}
		return c.Connect(ctx, config.Data)
	})
}

// Resolve does the first half of Dial: it finds the device and the path that
// lead to "host:port". Of a name's addresses it takes the first that has any,
// IPv4 before IPv6. To go on to the next if that one refuses, use [DialFunc].
func Resolve(ctx context.Context, address string, config Config) (*Conn, error) {
	return DialFunc(ctx, address, config, func(context.Context, *Conn) error { return nil })
}

// DialFunc is Dial for programs that bring their own queue pair. It resolves
// each address of "host:port" in turn, and calls handshake with a Conn like
// that of [Resolve], until a call succeeds. If one fails, DialFunc closes its
// Conn, and handshake must have freed what it made for it.
//
// Each address gets a share of the time until ctx's deadline, so the context
// that handshake gets covers only that call. The error has every address's failure.
func DialFunc(ctx context.Context, address string, config Config, handshake func(context.Context, *Conn) error) (*Conn, error) {
	err := config.settle()
	var targets []netip.AddrPort
	if err == nil {
		targets, err = lookup(ctx, address, config.Source)
	}
	if err != nil {
		return nil, fmt.Errorf("dial rdma %s: %w", address, err)
	}
	var failures []error
	for i, target := range targets {
		c, err := dialOne(ctx, target, &config, len(targets)-i, handshake)
		if err == nil {
			return c, nil
		}
		failures = append(failures, err)
		if ctx.Err() != nil {
			break
		}
	}
	return nil, joinFailures(failures)
}

// dialOne tries one of the addresses that are left, in its share of the time.
func dialOne(ctx context.Context, target netip.AddrPort, config *Config, left int, handshake func(context.Context, *Conn) error) (*Conn, error) {
	deadline, bounded := ctx.Deadline()
	if bounded && left > 1 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)/time.Duration(left))
		defer cancel()
	}
	switch {
	case left > 1: // as TCP does, give up soon on a host that doesn't answer ARP
		deadline = time.Now().Add(2 * config.ResolveTimeout)
	case !bounded:
		deadline = time.Now().Add(defaultResolveTotal)
	}
	c, err := resolve(ctx, target, config, deadline)
	if err != nil {
		return nil, fmt.Errorf("dial rdma %s: %w", target, err)
	}
	if err := handshake(ctx, c); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// joinFailures puts the failures of a name's addresses on one line. A program's
// rejection comes first, so that errors.As finds the one that has a reason.
func joinFailures(failures []error) error {
	joined := failures[0]
	for _, err := range failures[1:] {
		if rejected, ok := errors.AsType[*RejectError](err); ok && rejected.Reason != RejectNoListener {
			joined = fmt.Errorf("%w; %w", err, joined)
		} else {
			joined = fmt.Errorf("%w; %w", joined, err)
		}
	}
	return joined
}

func resolve(ctx context.Context, target netip.AddrPort, config *Config, deadline time.Time) (_ *Conn, err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	source, target, err := endpoints(target, config)
	if err != nil {
		return nil, err
	}
	channel := NewChannel()
	id, err := config.newID(channel)
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, channel.Close())
		}
	}()
	if source.IsValid() {
		if err := id.Bind(source); err != nil {
			return nil, fmt.Errorf("from %s: %w", source.Addr(), err)
		}
	}
	if config.PortSpace == TCP {
		if err := id.SetACKTimeout(config.ACKTimeout); err != nil {
			return nil, err
		}
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	err = retryResolve(ctx, channel, stepResolveAddr, func() error { return id.ResolveAddr(source, target, config.ResolveTimeout) })
	if err == nil && !target.Addr().IsMulticast() {
		err = retryResolve(ctx, channel, stepResolveRoute, func() error { return id.ResolveRoute(config.ResolveTimeout) })
	}
	if err != nil {
		return nil, err
	}
	c, err := newConn(channel, id, config)
	if err == nil && target.Addr().IsMulticast() {
		c.stage = stageEstablished
		channel.divert(c.watch)
	}
	return c, err
}

// retryResolve starts a resolution again for as long as it times out, since a cold
// neighbour cache may take longer than one attempt is given.
func retryResolve(ctx context.Context, channel *Channel, s step, start func() error) error {
	for {
		if err := start(); err != nil {
			return err
		}
		event, err := channel.Next(ctx)
		if errors.Is(err, context.DeadlineExceeded) {
			return fmt.Errorf("%s: %w (%s)", s, err, hints[s][syscall.ETIMEDOUT])
		}
		if err != nil {
			return explain(s, err)
		}
		// EventUnreachable, for a neighbour that has changed, has that errno too.
		if event.Type == EventUnreachable || !errors.Is(event.Err, syscall.ETIMEDOUT) {
			return event.Err
		}
	}
}
