package multiqp

import (
	"context"
	"net"

	"github.com/goverbs/goverbs/internal/fabric/sideband"
)

// A Listener is the passive side. It is safe for concurrent use. A client's
// failed handshake is the error of one call, and leaves the Listener working.
type Listener struct {
	tcp    *net.TCPListener
	config Config
	turn   chan struct{} // held while waiting for a TCP connection
}

// Listen listens on a TCP address, such as ":18515".
func Listen(ctx context.Context, address string, config Config) (*Listener, error) {
	config, err := config.resolved()
	if err != nil {
		return nil, failure("listen", err)
	}
	tcp, err := sideband.Listen(ctx, address, config.Device)
	if err != nil {
		return nil, failure("listen", err)
	}
	return &Listener{tcp: tcp, config: config, turn: make(chan struct{}, 1)}, nil
}

// Addr returns the TCP address.
func (l *Listener) Addr() net.Addr { return l.tcp.Addr() }

// Close stops listening. The connections that were accepted go on.
func (l *Listener) Close() error { return ignoreClosed(l.tcp.Close()) }

func (l *Listener) accept(ctx context.Context) (*group, error) {
	select {
	case l.turn <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	tcp, err := sideband.Accept(ctx, l.tcp)
	<-l.turn
	if err != nil {
		return nil, err
	}
	return newGroup(tcp, l.config)
}

func dial(ctx context.Context, address string, config Config) (*group, error) {
	config, err := config.resolved()
	if err != nil {
		return nil, err
	}
	tcp, err := sideband.Dial(ctx, address, config.Device, config.Timeout)
	if err != nil {
		return nil, err
	}
	return newGroup(tcp, config)
}
