package grpcbridge

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/goverbs/goverbs/rpc"
)

// ServerConfig holds the settings of [NewRegistrar].
type ServerConfig struct {
	// Interceptors wrap every method, the first outermost. They run inside
	// those of the [rpc.Server].
	Interceptors []grpc.UnaryServerInterceptor
}

// NewRegistrar returns what generated Register functions take in place of a
// [grpc.Server]. Each method becomes one of server's, named /package.Service/Method,
// so registering a service twice panics.
func NewRegistrar(server *rpc.Server, cfg ServerConfig) grpc.ServiceRegistrar {
	r := &registrar{server: server}
	for _, outer := range slices.Backward(cfg.Interceptors) {
		inner := r.intercept
		r.intercept = outer
		if inner != nil {
			r.intercept = func(ctx context.Context, in any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
				return outer(ctx, in, info, func(ctx context.Context, in any) (any, error) { return inner(ctx, in, info, handler) })
			}
		}
	}
	return r
}

type registrar struct {
	server    *rpc.Server
	intercept grpc.UnaryServerInterceptor // nil without any
}

func (r *registrar) RegisterService(desc *grpc.ServiceDesc, service any) {
	if service != nil {
		if want := reflect.TypeOf(desc.HandlerType).Elem(); !reflect.TypeOf(service).Implements(want) {
			panic(fmt.Sprintf("grpcbridge: %T does not implement %v", service, want))
		}
	}
	prefix := "/" + desc.ServiceName + "/"
	for _, method := range desc.Methods {
		r.server.Handle(prefix+method.MethodName, func(ctx context.Context, req *rpc.Request) ([]byte, error) {
			call := &serverCall{method: req.Method}
			reply, err := r.run(ctx, req, call, service, method.Handler)
			return reply, call.finish(req, err)
		})
	}
	for _, stream := range desc.Streams {
		r.server.Handle(prefix+stream.StreamName, func(_ context.Context, req *rpc.Request) ([]byte, error) {
			return nil, new(serverCall).finish(req, errStreaming(req.Method))
		})
	}
}

func (r *registrar) run(ctx context.Context, req *rpc.Request, call *serverCall, service any, handler grpc.MethodHandler) ([]byte, error) {
	if version := req.Metadata.Get(versionKey); version != "" && version != "1" {
		return nil, status.Errorf(codes.Unimplemented, "grpcbridge: the client uses version %q of the bridge, and this server knows only 1", version)
	}
	codec, err := registeredCodec(req.Metadata.Get(codecKey))
	if err != nil {
		return nil, err
	}
	incoming := make(metadata.MD, len(req.Metadata))
	for key, values := range req.Metadata {
		if !strings.HasPrefix(key, reservedPrefix) {
			incoming.Append(key, values...)
		}
	}

	// Code written for gRPC may keep its context, and rpc reuses any whose end
	// nobody has asked for.
	ctx.Done()
	ctx = metadata.NewIncomingContext(ctx, incoming)
	ctx = peer.NewContext(ctx, peerAt(req.Peer))
	ctx = grpc.NewContextWithServerTransportStream(ctx, call)

	out, err := handler(service, ctx, func(in any) error {
		if err := codec.unmarshal(req.Payload, in); err != nil {
			return status.Errorf(codes.Internal, "grpcbridge: decoding the request: %v", err)
		}
		return nil
	}, r.intercept)
	if err != nil {
		return nil, err
	}
	reply, err := codec.marshal(out, req.ReplyBuffer)
	if err != nil {
		return nil, status.Errorf(codes.Internal, "grpcbridge: encoding the reply: %v", err)
	}
	return reply, nil
}

// A serverCall collects what [grpc.SetHeader] and its kin are given.
type serverCall struct {
	method string

	mu         sync.Mutex
	wire       rpc.Metadata
	headerSent bool
	finished   bool
}

func (c *serverCall) Method() string { return c.method }

func (c *serverCall) SetHeader(md metadata.MD) error { return c.set("", md, false) }

// SendHeader closes the header, which still travels with the reply.
func (c *serverCall) SendHeader(md metadata.MD) error { return c.set("", md, true) }

func (c *serverCall) SetTrailer(md metadata.MD) error { return c.set(trailerPrefix, md, false) }

func (c *serverCall) set(prefix string, md metadata.MD, send bool) (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.finished:
		return status.Error(codes.Internal, "grpcbridge: metadata was set after the handler had returned")
	case c.headerSent && prefix != trailerPrefix:
		return status.Error(codes.Internal, "grpcbridge: a header was set after SendHeader")
	}
	c.headerSent = c.headerSent || send
	c.wire, err = addMetadata(c.wire, prefix, md)
	return err
}

// finish sets the reply's metadata, and returns the handler's error in rpc's terms.
func (c *serverCall) finish(req *rpc.Request, err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.finished = true
	for key, values := range req.ReplyMetadata { // from rpc's own interceptors
		c.wire = add(c.wire, key, values...)
	}
	if err == nil {
		req.ReplyMetadata = c.wire
		return nil
	}
	wire, failure := encodeStatus(c.wire, statusOf(err))
	if size := metadataSize(wire); size > maxMetadataSize {
		failure.Message += fmt.Sprintf(" (grpcbridge: details and metadata were left out: they take %d bytes, and the limit is %d)", size, maxMetadataSize)
		wire = nil
	}
	req.ReplyMetadata = wire
	return failure
}
