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

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// A Server serves calls and streams at any number of addresses. It is safe for
// concurrent use.
type Server struct {
	endpoint       endpoint
	config         ServerConfig
	calls, streams methodTable
	handlers       pool.Semaphore
	requestMemory  pool.Semaphore
	replyMemory    atomic.Int64 // bytes of large replies that are expected, or not yet sent

	mu        sync.Mutex
	hosts     map[string]link.Host // by scheme
	listeners map[*Listener]struct{}
	conns     map[*serverConn]struct{} // until their handlers have returned
	connected int                      // of those, the ones that have a client
	stopping  bool
	drained   chan struct{} // closed when stopping, and no connection is left

	freeOnce sync.Once
	freeErr  error
}

// What a connection may have in the server without asking, at most.
const (
	maxAllowance          = 4 << 20 // of large requests
	maxServerStreamWindow = 2 << 20 // of each stream
)

// NewServer returns a server with no methods that listens nowhere yet.
func NewServer(cfg Config) (*Server, error) {
	if err := cfg.Validate(); err != nil {
		return nil, fmt.Errorf("rpc: %w", err)
	}
	cfg = cfg.WithDefaults()
	own := cfg.Server
	s := &Server{
		config:        own,
		handlers:      pool.Semaphore{Limit: own.MaxHandlers, Reserve: own.MaxHandlers / 8},
		requestMemory: pool.Semaphore{Limit: own.MaxBufferedBytes, Reserve: own.MaxBufferedBytes / 2},
		hosts:         map[string]link.Host{},
		listeners:     map[*Listener]struct{}{},
		conns:         map[*serverConn]struct{}{},
		drained:       make(chan struct{}),
	}
	e := &s.endpoint
	e.init(own.EndpointConfig, cfg)
	e.hello.Calls, e.hello.Streams = own.MaxCallsPerConnection, own.MaxStreamsPerConnection
	e.hello.Allowance = min(own.MaxBufferedBytes/128, maxAllowance)
	e.hello.StreamWindow = min(max(own.MaxBufferedBytes/4/own.MaxStreamsPerConnection, wire.MinStreamWindow), maxServerStreamWindow)
	e.stallTimeout = time.Duration(own.Timeout)
	e.pingAfter = checksBeforePing(own.KeepaliveTimeout, true)
	s.handleUnknown()
	return s, nil
}

// join enters a connection, unless the server is stopping or full.
func (s *Server) join(c *serverConn) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.stopping:
		return errDrained
	case s.connected >= s.config.MaxConnections:
		return fmt.Errorf("the server has its %d connections (max_connections)", s.config.MaxConnections)
	}
	s.conns[c] = struct{}{}
	s.connected++
	return nil
}

// disconnect makes room for another client, though handlers may still run.
func (s *Server) disconnect() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.connected--
}

func (s *Server) leave(c *serverConn) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.conns, c)
	if s.stopping && len(s.conns) == 0 {
		close(s.drained)
	}
}

func (s *Server) allConns() []*serverConn {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Keys(s.conns))
}

// stop closes the listeners, and lets no further connection in.
func (s *Server) stop() (err error) {
	s.mu.Lock()
	if !s.stopping && len(s.conns) == 0 {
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

// Shutdown stops accepting connections, calls and streams, and waits until those
// in flight have ended and their clients have the replies. Calls that come too
// late are never run, and their clients send them again once they have a new
// connection. If ctx ends first, Shutdown does as [Server.Close] and returns
// the context's error.
func (s *Server) Shutdown(ctx context.Context) error {
	err := s.stop()
	for _, c := range s.allConns() {
		c.drain()
	}
	select {
	case <-s.drained:
		return errors.Join(err, s.free())
	case <-ctx.Done():
		return errors.Join(ctx.Err(), err, s.Close())
	}
}

// Close ends all connections at once and frees them. It cancels the contexts
// of running handlers, but does not wait for those.
func (s *Server) Close() error {
	err := s.stop()
	for _, c := range s.allConns() {
		c.abort()
	}
	<-s.drained
	return errors.Join(err, s.free())
}

func (s *Server) free() error {
	s.freeOnce.Do(func() {
		s.freeErr = s.endpoint.memory.close()
		for _, host := range s.allHosts() {
			s.freeErr = errors.Join(s.freeErr, host.Close())
		}
	})
	return s.freeErr
}

func (s *Server) allHosts() []link.Host {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.hosts))
}

// Stats returns the server's counters.
func (s *Server) Stats() Stats {
	for _, c := range s.allConns() {
		c.report()
	}
	stats := s.endpoint.counters.snapshot()
	for _, host := range s.allHosts() {
		stats.addPools(host)
	}
	return stats
}

// Connections describes the connections that are open now.
func (s *Server) Connections() []ConnectionInfo {
	var infos []ConnectionInfo
	for _, c := range s.allConns() {
		if info, open := c.report(); open {
			infos = append(infos, info)
		}
	}
	return infos
}
