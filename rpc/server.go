package rpc

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A Server serves calls at any number of addresses. It is safe for concurrent
// use.
type Server struct {
	endpoint endpoint
	config   ServerConfig
	methods  atomic.Pointer[map[string]*method]
	unknown  *method
	handlers gate
	memory   gate // of large requests

	mu        sync.Mutex
	listeners map[*Listener]struct{}
	sessions  map[session]struct{}
	stopping  bool
	drained   chan struct{} // closed when stopping, and no session is left
}

// NewServer returns a server with no methods that listens nowhere yet.
func NewServer(cfg Config) (*Server, error) {
	if err := cfg.Validate(); err != nil {
		return nil, fmt.Errorf("rpc: %w", err)
	}
	cfg = cfg.WithDefaults()
	s := &Server{
		config:    cfg.Server,
		handlers:  gate{limit: cfg.Server.MaxHandlers, reserve: cfg.Server.MaxHandlers / 8},
		memory:    gate{limit: cfg.Server.MaxBufferedBytes, reserve: cfg.Server.MaxBufferedBytes / 2},
		listeners: map[*Listener]struct{}{},
		sessions:  map[session]struct{}{},
		drained:   make(chan struct{}),
	}
	s.endpoint.init(cfg.Server.EndpointConfig, cfg, cfg.Server.Timeout)
	s.methods.Store(&map[string]*method{})
	s.unknown = s.newMethod("", func(_ context.Context, req *Request) ([]byte, error) {
		return nil, Errorf(Unimplemented, "the server has no method %q", req.Method)
	})
	return s, nil
}

// Handle registers the handler of a method, at any time. It panics if the
// name is taken, empty or longer than 1024 bytes, or if the handler is nil.
func (s *Server) Handle(name string, handler Handler) {
	s.mu.Lock()
	defer s.mu.Unlock()
	methods := maps.Clone(*s.methods.Load())
	switch {
	case name == "" || len(name) > maxMethodSize:
		panic(fmt.Sprintf("rpc: a method's name must have 1 to %d bytes, not %d", maxMethodSize, len(name)))
	case handler == nil:
		panic(fmt.Sprintf("rpc: the handler of %q is nil", name))
	case methods[name] != nil:
		panic(fmt.Sprintf("rpc: %q has a handler already", name))
	}
	methods[name] = s.newMethod(name, handler)
	s.methods.Store(&methods)
}

func (s *Server) newMethod(name string, handler Handler) *method {
	for _, intercept := range slices.Backward(s.config.Interceptors) {
		next := handler
		handler = func(ctx context.Context, req *Request) ([]byte, error) { return intercept(ctx, req, next) }
	}
	m := &method{name: name, handler: handler}
	m.demote(shortProbation)
	return m
}

// resolve fills in v's method and metadata from the head of a request.
func (s *Server) resolve(v *invocation, head []byte, methodSize int) (err error) {
	if methodSize == 0 || methodSize > min(len(head), maxMethodSize) {
		return violation("a method's name of %d bytes", methodSize)
	}
	if name := head[:methodSize]; v.method != nil && v.method.name == string(name) {
		v.Method = v.method.name
	} else if v.method = (*s.methods.Load())[string(name)]; v.method != nil {
		v.Method = v.method.name
	} else {
		v.method, v.Method = s.unknown, string(name)
	}
	v.Metadata, err = parseMetadata(head[methodSize:])
	return err
}

// handlerDeadline is the deadline of a handler that starts at the given time,
// for a call with the given deadline.
func (s *Server) handlerDeadline(at, deadline instant, defaultTimeout bool) instant {
	if defaultTimeout {
		return min(deadline, at.add(time.Duration(s.endpoint.Timeout)))
	}
	return deadline
}

// A Listener is one address at which a [Server] serves.
type Listener struct {
	server   *Server
	url      string
	acceptor acceptor

	closeOnce sync.Once
	closeErr  error
}

// Listen starts serving at url, and returns once clients can connect. The URL
// is as for [Dial]; an empty host means all addresses, and port 0 any free
// port. The context covers only the start.
func (s *Server) Listen(ctx context.Context, url string) (*Listener, error) {
	t, scheme, address, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	a, err := t.listen(ctx, s, address)
	if err != nil {
		return nil, fmt.Errorf("rpc: listen %s: %w", printable(url), err)
	}
	l := &Listener{server: s, url: scheme + "://" + a.address(), acceptor: a}
	s.mu.Lock()
	stopping := s.stopping
	s.listeners[l] = struct{}{}
	s.mu.Unlock()
	if stopping {
		return nil, errors.Join(errServerClosed, l.Close())
	}
	return l, nil
}

// URL returns the address that was bound, in the form that [Dial] takes.
func (l *Listener) URL() string { return l.url }

// Wait blocks until the listener has stopped. It returns nil if it was closed,
// and otherwise the failure, such as the removal of its device.
func (l *Listener) Wait() error { return l.acceptor.wait() }

// Close stops accepting connections at this address. Those that are open go on.
func (l *Listener) Close() error {
	l.closeOnce.Do(func() {
		l.closeErr = l.acceptor.close()
		l.server.mu.Lock()
		defer l.server.mu.Unlock()
		delete(l.server.listeners, l)
	})
	return l.closeErr
}

// join enters a session, unless the server is stopping or full.
func (s *Server) join(member session) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.stopping:
		return errDrained
	case len(s.sessions) >= s.config.MaxConnections:
		return fmt.Errorf("the server has its %d connections (max_connections)", s.config.MaxConnections)
	}
	s.sessions[member] = struct{}{}
	return nil
}

func (s *Server) leave(member session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sessions, member)
	if s.stopping && len(s.sessions) == 0 {
		close(s.drained)
	}
}

func (s *Server) members() []session {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.sessions))
}

// stop closes the listeners, and lets no further session in.
func (s *Server) stop() (err error) {
	s.mu.Lock()
	if !s.stopping && len(s.sessions) == 0 {
		close(s.drained)
	}
	s.stopping = true
	listeners := slices.Collect(maps.Keys(s.listeners))
	s.mu.Unlock()
	for _, l := range listeners {
		err = errors.Join(err, l.Close())
	}
	return err
}

// Shutdown stops accepting connections and calls, and waits until the calls in
// flight have ended and their clients have the replies. Calls that come too
// late are never run, and their clients send them again once they have a new
// connection. If ctx ends first, Shutdown does as [Server.Close] and returns
// the context's error.
func (s *Server) Shutdown(ctx context.Context) error {
	err := s.stop()
	for _, member := range s.members() {
		member.drain()
	}
	select {
	case <-s.drained:
		return err
	case <-ctx.Done():
		return errors.Join(ctx.Err(), err, s.Close())
	}
}

// Close ends all connections at once and frees them. It cancels the contexts
// of running handlers, but does not wait for those.
func (s *Server) Close() error {
	err := s.stop()
	for _, member := range s.members() {
		member.abort()
	}
	<-s.drained
	return err
}

// Stats returns the server's counters.
func (s *Server) Stats() Stats {
	s.Connections() // brings them up to date
	return s.endpoint.snapshot()
}

// Connections describes the connections that are open now.
func (s *Server) Connections() []ConnectionInfo {
	var infos []ConnectionInfo
	for _, member := range s.members() {
		infos = append(infos, member.report()...)
	}
	return infos
}
