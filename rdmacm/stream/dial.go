// Package stream is a [net.Conn] and a [net.Listener] over RDMA, with flow
// control, deadlines and half-close. Whatever runs on TCP runs on it: net/http,
// crypto/tls, gRPC. Both ends must use this package.
//
// RDMA has no authentication or encryption; put TLS on top for those.
package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/stream/internal/wire"
)

// Config holds the settings of Dial and Listen. Its zero value means the defaults.
type Config struct {
	// CM chooses the source, the device and the timeouts. Its PortSpace, QP,
	// Data and Prepare are not used.
	CM rdmacm.Config
	// BufferSize is how many bytes may be written and not yet read, each way:
	// 4 KiB to 1 GiB. The ends agree on the smaller. If it is set, a connection
	// locks twice this much memory from the start. By default it locks 20 KiB,
	// and its buffers grow to 256 KiB while the process can spare the memory.
	BufferSize int
	// KeepAlive is how often the peer's device is probed, so that Read fails
	// when its host is gone. The default is 15 s; negative means never.
	KeepAlive time.Duration
	// Linger bounds Close's wait for delivery. The default is 30 s; negative
	// means no wait.
	Linger time.Duration
	// Logger hears why a Listener refused a peer. The default is slog's.
	Logger *slog.Logger
}

func (c *Config) settle() error {
	c.CM.PortSpace, c.CM.Data = rdmacm.TCP, nil
	c.KeepAlive = cmp.Or(c.KeepAlive, 15*time.Second)
	c.Linger = cmp.Or(c.Linger, 30*time.Second)
	c.Logger = cmp.Or(c.Logger, slog.Default())
	if c.BufferSize != 0 && (c.BufferSize < wire.MinRing || c.BufferSize > wire.MaxRing) {
		return fmt.Errorf("a BufferSize of %d is outside %d to %d", c.BufferSize, wire.MinRing, wire.MaxRing)
	}
	return nil
}

// Dial connects to a Listener at "host:port". The context covers only the dial.
func Dial(ctx context.Context, address string, config Config) (*Conn, error) {
	if err := config.settle(); err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	var connected *link
	_, err := rdmacm.DialFunc(ctx, address, config.CM, func(ctx context.Context, cm *rdmacm.Conn) (err error) {
		connected, err = connect(ctx, cm, config.BufferSize)
		return err
	})
	if err != nil {
		return nil, err
	}
	return start(connected, &config), nil
}

func connect(ctx context.Context, cm *rdmacm.Conn, bufferSize int) (*link, error) {
	failed := func(err error) error {
		return &net.OpError{Op: "dial", Net: network, Addr: Addr{cm.RemoteAddr()}, Err: err}
	}
	link, err := newLink(ctx, cm, sizesFor(bufferSize, wire.MaxRing))
	if err != nil {
		return nil, failed(err)
	}
	if err := cm.Connect(ctx, link.hello().Marshal()); err != nil {
		if refusal, ok := errors.AsType[*rdmacm.RejectError](err); ok {
			if why, ok := wire.ParseRefusal(refusal.Data); ok {
				err = fmt.Errorf("%w: %q", err, why)
			}
		}
		return nil, err
	}
	if link.peer, err = wire.ParseHello(cm.PeerData()); err != nil {
		return nil, failed(err)
	}
	return link, nil
}
