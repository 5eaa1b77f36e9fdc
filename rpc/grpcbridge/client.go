package grpcbridge

import (
	"context"
	"errors"
	"net"
	"net/url"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/goverbs/goverbs/rpc"
)

// ClientConfig holds the settings of [NewClientConn].
type ClientConfig struct {
	// Interceptors wrap every call, the first outermost. They run outside those
	// of the [rpc.Client].
	Interceptors []grpc.UnaryClientInterceptor
	// CallOptions apply to every call, before its own.
	CallOptions []grpc.CallOption
}

// NewClientConn returns a connection for generated clients, whose unary calls
// client makes. It opens no socket of its own, so its state says nothing about
// the server. Closing it refuses further calls, and leaves client open.
//
// The errors of its calls are gRPC statuses that also match, with [errors.Is],
// what those of client do, such as [rpc.ErrNotSent].
func NewClientConn(client *rpc.Client, cfg ClientConfig) (*grpc.ClientConn, error) {
	b := &bridge{client: client, remote: "rpc"}
	if conns := client.Connections(); len(conns) > 0 && conns[0].Remote != "" {
		b.remote = conns[0].Remote
	}
	// A real ClientConn, since interceptors and much other code ask for that
	// type. Its last interceptors take every call, so it stays idle.
	return grpc.NewClient("passthrough:///"+url.PathEscape(b.remote),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(context.Context, string) (net.Conn, error) {
			return nil, errors.New("grpcbridge: calls go through rpc, and there is nothing to connect")
		}),
		grpc.WithDefaultCallOptions(cfg.CallOptions...),
		grpc.WithChainUnaryInterceptor(append(slices.Clone(cfg.Interceptors), b.invoke)...),
		grpc.WithStreamInterceptor(func(_ context.Context, _ *grpc.StreamDesc, _ *grpc.ClientConn, method string, _ grpc.Streamer, _ ...grpc.CallOption) (grpc.ClientStream, error) {
			return nil, errStreaming(method)
		}),
	)
}

type bridge struct {
	client *rpc.Client
	remote string
}

// A clientCall keeps the memory of encoded messages from one call to the next.
type clientCall struct {
	rpc.Call
	scratch []byte
}

func (c *clientCall) buffer(size int) []byte {
	c.scratch = slices.Grow(c.scratch[:0], size)
	return c.scratch[:size]
}

var clientCalls = sync.Pool{New: func() any { return new(clientCall) }}

func (b *bridge) invoke(ctx context.Context, method string, in, out any, conn *grpc.ClientConn, _ grpc.UnaryInvoker, options ...grpc.CallOption) error {
	call, _ := clientCalls.Get().(*clientCall)
	call.Method = method
	room := call.Reply
	err := b.exchange(ctx, conn, call, in, out, options)
	b.report(options, call.ReplyMetadata, err)

	// An interceptor of rpc may have left memory of its own in Reply, so the
	// room for the next reply is always ours.
	call.Request, call.Metadata, call.ReplyMetadata = nil, nil, nil
	call.Reply = slices.Grow(room[:0], len(call.Reply))
	clientCalls.Put(call)
	return err
}

func (b *bridge) exchange(ctx context.Context, conn *grpc.ClientConn, call *clientCall, in, out any, options []grpc.CallOption) error {
	settings, err := readOptions(options)
	if err != nil {
		return err
	}
	if call.Metadata, err = settings.requestMetadata(ctx, b.remote, call.Method); err != nil {
		return err
	}
	if call.Request, err = settings.codec.marshal(in, call.buffer); err != nil {
		return status.Errorf(codes.Internal, "grpcbridge: encoding the request: %v", err)
	}
	if len(call.Request) > settings.maxSend {
		return status.Errorf(codes.ResourceExhausted, "grpcbridge: the request has %d bytes, and MaxCallSendMsgSize allows %d", len(call.Request), settings.maxSend)
	}
	if err := b.send(ctx, conn, &call.Call, settings.waitForReady); err != nil {
		return decodeStatus(call.ReplyMetadata, err)
	}
	if len(call.Reply) > settings.maxReceive {
		return status.Errorf(codes.ResourceExhausted, "grpcbridge: the reply has %d bytes, and MaxCallRecvMsgSize allows %d", len(call.Reply), settings.maxReceive)
	}
	if err := settings.codec.unmarshal(call.Reply, out); err != nil {
		return status.Errorf(codes.Internal, "grpcbridge: decoding the reply: %v", err)
	}
	return nil
}

var errConnClosed = rpc.Errorf(rpc.Canceled, "grpcbridge: the ClientConn is closed (%w; %w)", net.ErrClosed, rpc.ErrNotSent)

// readyInterval is the pause of a WaitForReady call after the client has used
// up its own attempts to connect.
const readyInterval = 100 * time.Millisecond

func (b *bridge) send(ctx context.Context, conn *grpc.ClientConn, call *rpc.Call, waitForReady bool) error {
	for {
		if conn.GetState() == connectivity.Shutdown {
			return errConnClosed
		}
		err := b.client.Do(ctx, call)
		if !waitForReady || rpc.CodeOf(err) != rpc.Unavailable || !errors.Is(err, rpc.ErrNotSent) {
			return err
		}
		select {
		case <-time.After(readyInterval):
		case <-ctx.Done():
			return rpc.Errorf(rpc.CodeOf(ctx.Err()), "%w while waiting for the server: %w", ctx.Err(), err)
		}
	}
}
