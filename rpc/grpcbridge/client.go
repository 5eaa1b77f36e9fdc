package grpcbridge

import (
	"context"
	"errors"
	"net"
	"net/url"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"

	"github.com/goverbs/goverbs/rpc"
)

// ClientConfig holds the settings of [NewClientConn].
type ClientConfig struct {
	// Interceptors wrap every unary call, the first outermost. They run outside
	// those of the [rpc.Client].
	Interceptors []grpc.UnaryClientInterceptor
	// StreamInterceptors do the same for streams, which Interceptors don't see.
	StreamInterceptors []grpc.StreamClientInterceptor
	// StatsHandlers see every call and stream. To them the ClientConn is one
	// connection, however often the client reconnects.
	StatsHandlers []stats.Handler
	// CallOptions apply to every call and stream, before its own.
	CallOptions []grpc.CallOption
}

// NewClientConn returns a connection for generated clients, whose calls and
// streams client makes. It opens no socket of its own, so its state says nothing
// about the server. Closing it cancels its streams and refuses further calls,
// but leaves client open.
//
// The errors of its calls are gRPC statuses that also match, with [errors.Is],
// what those of client do, such as [rpc.ErrNotSent].
func NewClientConn(client *rpc.Client, cfg ClientConfig) (*grpc.ClientConn, error) {
	b := &bridge{client: client, handlers: slices.Clone(cfg.StatsHandlers)}
	server := b.peer()
	// A real ClientConn, since interceptors and much other code ask for that
	// type. Its last interceptors take every call, so it stays idle.
	conn, err := grpc.NewClient("passthrough:///"+url.PathEscape(server.Addr.String()),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			return nil, errors.New("grpcbridge: calls go through rpc, and there is nothing to connect")
		}),
		grpc.WithDefaultCallOptions(cfg.CallOptions...),
		grpc.WithChainUnaryInterceptor(append(slices.Clone(cfg.Interceptors), b.invoke)...),
		grpc.WithChainStreamInterceptor(append(slices.Clone(cfg.StreamInterceptors), b.newStream)...),
	)
	if err != nil {
		return nil, err
	}
	b.open = untilClosed(conn)
	b.handlers.followConn(b.open, server, true)
	return conn, nil
}

// untilClosed returns a context that ends when conn is closed.
func untilClosed(conn *grpc.ClientConn) context.Context {
	ctx, cancel := context.WithCancel(context.Background())
	go func() {
		defer cancel()
		for state := conn.GetState(); state != connectivity.Shutdown; state = conn.GetState() {
			conn.WaitForStateChange(ctx, state)
		}
	}()
	return ctx
}

// A bridge makes the calls of one ClientConn.
type bridge struct {
	client   *rpc.Client
	handlers statsHandlers
	open     context.Context // ends when the ClientConn is closed
}

// peer describes the server, as far as the client knows it now.
func (b *bridge) peer() *peer.Peer {
	conns := b.client.Connections()
	if len(conns) == 0 || conns[0].Remote == "" {
		return &peer.Peer{Addr: addrOf("rpc"), LocalAddr: addrOf("")}
	}
	return &peer.Peer{Addr: addrOf(conns[0].Remote), LocalAddr: addrOf(conns[0].Local)}
}

// unary describes the methods that are not streams.
var unary = &grpc.StreamDesc{}

func (b *bridge) invoke(ctx context.Context, method string, in, out any, conn *grpc.ClientConn, _ grpc.UnaryInvoker, options ...grpc.CallOption) error {
	c := clientCall{bridge: b, method: method, options: options}
	replied, err := c.exchange(ctx, conn, in, out)
	c.end(replied, replied, err)
	return err
}

// exchange makes a unary call, and returns the reply's metadata.
func (c *clientCall) exchange(ctx context.Context, conn *grpc.ClientConn, in, out any) (rpc.Metadata, error) {
	ctx, wire, err := c.begin(ctx, unary)
	if err != nil {
		return nil, err
	}
	call := &rpc.Call{Method: c.method, Metadata: wire}
	if call.Request, err = c.encode(in); err != nil {
		return nil, err
	}
	c.observer.sent(in, len(call.Request))
	err = c.whenReady(ctx, conn, func() error { return c.bridge.client.Do(ctx, call) })
	replied := call.ReplyMetadata
	if err == nil || hasHeader(replied) {
		c.observer.receivedHeader(replied)
	}
	if err != nil {
		c.observer.receivedTrailer(replied, err)
		return replied, decodeStatus(replied, err)
	}
	err = c.decode(call.Reply, out)
	c.observer.receivedTrailer(replied, nil)
	return replied, err
}

var errConnClosed = rpc.Errorf(rpc.Canceled, "grpcbridge: the ClientConn is closed (%w; %w)", net.ErrClosed, rpc.ErrNotSent)

// readyInterval is the pause of a WaitForReady call after the client has used
// up its own attempts to connect.
const readyInterval = 100 * time.Millisecond

// whenReady calls send, and for WaitForReady repeats that while there is no server.
func (c *clientCall) whenReady(ctx context.Context, conn *grpc.ClientConn, send func() error) error {
	for {
		if conn.GetState() == connectivity.Shutdown {
			return errConnClosed
		}
		err := send()
		if !c.waitForReady || rpc.CodeOf(err) != rpc.Unavailable || !errors.Is(err, rpc.ErrNotSent) {
			return err
		}
		select {
		case <-time.After(readyInterval):
		case <-ctx.Done():
			return rpc.Errorf(rpc.CodeOf(ctx.Err()), "%w while waiting for the server: %w", ctx.Err(), err)
		}
	}
}
