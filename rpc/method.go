package rpc

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/wait/inline"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// A method is a registered handler, inside the server's interceptors.
type method struct {
	name     string
	handler  Handler       // of calls
	stream   StreamHandler // or of streams
	borrowed bool
	place    Placer

	record inline.Record
	// replySize is one more than what a reply is expected to take; 0 until one is made.
	replySize atomic.Int64
}

// A methodTable holds the methods of one kind: calls or streams.
type methodTable struct {
	byName  atomic.Pointer[map[string]*method]
	unknown *method
}

func (t *methodTable) find(name []byte) *method {
	if all := t.byName.Load(); all != nil {
		return (*all)[string(name)]
	}
	return nil
}

// Handle registers the handler of a method, at any time. It panics if the
// name is taken, empty or longer than 1024 bytes, or if the handler is nil.
func (s *Server) Handle(name string, handler Handler, options ...HandlerOption) {
	s.register(&s.calls, handler == nil, s.newMethod(name, handler, options))
}

// HandleStream is [Server.Handle] for streams. A name may have a handler of
// each kind.
func (s *Server) HandleStream(name string, handler StreamHandler) {
	s.register(&s.streams, handler == nil, s.newStreamMethod(name, handler))
}

func (s *Server) register(table *methodTable, nilHandler bool, m *method) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case m.name == "" || len(m.name) > wire.MaxMethodSize:
		panic(fmt.Sprintf("rpc: a method's name must have 1 to %d bytes, not %d", wire.MaxMethodSize, len(m.name)))
	case nilHandler:
		panic(fmt.Sprintf("rpc: the handler of %q is nil", m.name))
	case table.find([]byte(m.name)) != nil:
		panic(fmt.Sprintf("rpc: %q has a handler already", m.name))
	}
	all := map[string]*method{m.name: m}
	if old := table.byName.Load(); old != nil {
		maps.Copy(all, *old)
	}
	table.byName.Store(&all)
}

func (s *Server) newMethod(name string, handler Handler, options []HandlerOption) *method {
	for _, intercept := range slices.Backward(s.config.Interceptors) {
		next := handler
		handler = func(ctx context.Context, req *Request) ([]byte, error) { return intercept(ctx, req, next) }
	}
	m := &method{name: name, handler: handler}
	for _, option := range options {
		option(m)
	}
	if m.place != nil {
		m.handler = placeFirst(m.place, handler)
	}
	return m
}

func (s *Server) newStreamMethod(name string, handler StreamHandler) *method {
	for _, intercept := range slices.Backward(s.config.StreamInterceptors) {
		next := handler
		handler = func(ctx context.Context, req *Request, stream ServerStream) error {
			return intercept(ctx, req, stream, next)
		}
	}
	return &method{name: name, stream: handler}
}

func (s *Server) handleUnknown() {
	s.calls.unknown = s.newMethod("", func(_ context.Context, req *Request) ([]byte, error) {
		return nil, unimplemented(req.Method, &s.streams, "a stream; use OpenStream")
	}, nil)
	s.streams.unknown = s.newStreamMethod("", func(_ context.Context, req *Request, _ ServerStream) error {
		return unimplemented(req.Method, &s.calls, "a call, and no stream")
	})
}

func unimplemented(name string, other *methodTable, otherKind string) error {
	if other.find([]byte(name)) != nil {
		return Errorf(Unimplemented, "the server's method %q is %s", name, otherKind)
	}
	return Errorf(Unimplemented, "the server has no method %q", name)
}
