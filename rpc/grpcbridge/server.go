package grpcbridge

import (
	"context"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/stats"

	"github.com/goverbs/goverbs/rpc"
)

// ServerConfig holds the settings of [NewRegistrar].
type ServerConfig struct {
	// Interceptors wrap every unary method, the first outermost. They run inside
	// those of the [rpc.Server].
	Interceptors []grpc.UnaryServerInterceptor
	// StreamInterceptors do the same for streams, which Interceptors don't see.
	StreamInterceptors []grpc.StreamServerInterceptor
	// StatsHandlers see every call and stream of the registered methods. To them
	// a connection begins with the first of those.
	StatsHandlers []stats.Handler
}

// A Registrar is what generated Register functions, and reflection.Register,
// take in place of a [grpc.Server]. It is safe for concurrent use.
type Registrar struct {
	server             *rpc.Server
	intercept          grpc.UnaryServerInterceptor // nil without any
	streamInterceptors []grpc.StreamServerInterceptor
	handlers           statsHandlers
	connTags           sync.Map // from a request's Connection to a func() context.Context

	mu       sync.Mutex
	services map[string]grpc.ServiceInfo
}

// NewRegistrar returns a Registrar whose services server serves.
func NewRegistrar(server *rpc.Server, cfg ServerConfig) *Registrar {
	r := &Registrar{
		server:             server,
		streamInterceptors: slices.Clone(cfg.StreamInterceptors),
		handlers:           slices.Clone(cfg.StatsHandlers),
		services:           map[string]grpc.ServiceInfo{},
	}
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

// RegisterService makes each method one of the server's, named
// /package.Service/Method. So registering a service twice panics.
func (r *Registrar) RegisterService(desc *grpc.ServiceDesc, service any) {
	if service != nil {
		if want := reflect.TypeOf(desc.HandlerType).Elem(); !reflect.TypeOf(service).Implements(want) {
			panic(fmt.Sprintf("grpcbridge: %T does not implement %v", service, want))
		}
	}
	prefix := "/" + desc.ServiceName + "/"
	info := grpc.ServiceInfo{Metadata: desc.Metadata}
	for _, method := range desc.Methods {
		r.server.Handle(prefix+method.MethodName, r.callHandler(service, method.Handler))
		info.Methods = append(info.Methods, grpc.MethodInfo{Name: method.MethodName})
	}
	for _, stream := range desc.Streams {
		name := prefix + stream.StreamName
		r.server.HandleStream(name, r.streamHandler(service, name, &stream))
		info.Methods = append(info.Methods, grpc.MethodInfo{
			Name: stream.StreamName, IsClientStream: stream.ClientStreams, IsServerStream: stream.ServerStreams,
		})
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.services[desc.ServiceName] = info
}

// GetServiceInfo describes the registered services, by their full names.
func (r *Registrar) GetServiceInfo() map[string]grpc.ServiceInfo {
	r.mu.Lock()
	defer r.mu.Unlock()
	return maps.Clone(r.services)
}

func (r *Registrar) callHandler(service any, handler grpc.MethodHandler) rpc.Handler {
	return func(ctx context.Context, req *rpc.Request) (reply []byte, err error) {
		c := new(serverCall)
		err = c.serve(ctx, r, req, unary, func(ctx context.Context) error {
			out, err := handler(service, ctx, c.decodePayload, r.intercept)
			if err != nil {
				return err
			}
			if reply, err = encode(c.codec, "reply", out, req.ReplyBuffer); err != nil {
				return err
			}
			if err := c.ensureHeader(); err != nil {
				return err
			}
			c.observer.sent(out, len(reply))
			return nil
		})
		return reply, err
	}
}

func (r *Registrar) streamHandler(service any, name string, desc *grpc.StreamDesc) rpc.StreamHandler {
	handler := desc.Handler
	for _, intercept := range slices.Backward(r.streamInterceptors) {
		next := handler
		handler = func(service any, stream grpc.ServerStream) error {
			info := &grpc.StreamServerInfo{FullMethod: name, IsClientStream: desc.ClientStreams, IsServerStream: desc.ServerStreams}
			return intercept(service, stream, info, next)
		}
	}
	return func(ctx context.Context, req *rpc.Request, stream rpc.ServerStream) error {
		c := &serverCall{stream: stream}
		return c.serve(ctx, r, req, desc, func(ctx context.Context) error {
			s := &serverStream{call: c, desc: desc}
			s.ctx, s.cancel = context.WithCancel(ctx)
			defer s.cancel()
			err := handler(service, s)
			if failure := s.failed(); failure != nil {
				return failure
			}
			return err
		})
	}
}

// tagsOf returns what the stats handlers have tagged a request's connection with.
func (r *Registrar) tagsOf(req *rpc.Request) context.Context {
	open := req.Connection()
	entry, known := r.connTags.Load(open)
	if !known {
		entry, _ = r.connTags.LoadOrStore(open, sync.OnceValue(func() context.Context {
			context.AfterFunc(open, func() { r.connTags.Delete(open) })
			return r.handlers.followConn(open, peerOf(req), false)
		}))
	}
	tags, _ := entry.(func() context.Context)
	return tags()
}

func peerOf(req *rpc.Request) *peer.Peer { return &peer.Peer{Addr: addrOf(req.Peer)} }
