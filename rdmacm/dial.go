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
	return eachAddress(ctx, address, &config, func(ctx context.Context, c *Conn) error {
		if err := c.prepare(); err != nil {
			return err
		}
		return c.Connect(ctx, config.Data)
	})
}

// Resolve does the first half of Dial: it finds the device and the path that
// lead to "host:port". Of a name's addresses it takes the first that has any,
// IPv4 before IPv6.
func Resolve(ctx context.Context, address string, config Config) (*Conn, error) {
	return eachAddress(ctx, address, &config, func(context.Context, *Conn) error { return nil })
}

// eachAddress resolves the host's addresses in turn until finish succeeds on one.
func eachAddress(ctx context.Context, address string, config *Config, finish func(context.Context, *Conn) error) (*Conn, error) {
	err := config.settle()
	var targets []netip.AddrPort
	if err == nil {
		targets, err = lookup(ctx, address, config.Source)
	}
	if err != nil {
		return nil, fmt.Errorf("dial rdma %s: %w", address, err)
	}
	var first error
	for i, target := range targets {
		c, err := resolve(ctx, target, config, resolveDeadline(ctx, len(targets)-i))
		if err != nil {
			err = fmt.Errorf("dial rdma %s: %w", target, err)
		} else if err = finish(ctx, c); err != nil {
			err = errors.Join(err, c.Close())
		} else {
			return c, nil
		}
		if ctx.Err() != nil {
			return nil, errors.Join(first, err)
		}
		if first == nil {
			first = err
		}
	}
	return nil, first
}

// resolveDeadline gives one of the addresses that are left its share of the time.
func resolveDeadline(ctx context.Context, left int) time.Time {
	deadline, ok := ctx.Deadline()
	if !ok {
		return time.Now().Add(defaultResolveTotal / time.Duration(left))
	}
	return deadline.Add(-time.Until(deadline) / time.Duration(left) * time.Duration(left-1))
}

func resolve(ctx context.Context, target netip.AddrPort, config *Config, deadline time.Time) (_ *Conn, err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	source, target, err := endpoints(target, config)
	if err != nil {
		return nil, err
	}
	channel, id, err := config.newID()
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
	err = persist(ctx, channel, stepResolveAddr, func() error { return id.ResolveAddr(source, target, config.ResolveTimeout) })
	if err == nil && !target.Addr().IsMulticast() {
		err = persist(ctx, channel, stepResolveRoute, func() error { return id.ResolveRoute(config.ResolveTimeout) })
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

// persist starts a resolution again for as long as it times out, since a cold
// neighbour cache may take longer than one attempt is given.
func persist(ctx context.Context, channel *Channel, s step, start func() error) error {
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
