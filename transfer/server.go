package transfer

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/transfer/internal/wire"
)

// A server is the owner's end of the control traffic.
type server struct {
	engine  *Engine
	run     uint64
	began   time.Time
	key     wire.Key
	holders atomic.Int64 // sessions, over all tickets

	failed  chan struct{} // closed if the listener fails
	failure error

	mu        sync.Mutex
	rpc       *rpc.Server
	addresses []string
	stopped   bool
	watching  sync.WaitGroup
}

var (
	errRefusedForged   = rpc.Errorf(wire.CodeForged, "its secret is wrong")
	errRefusedRevoked  = rpc.Errorf(wire.CodeRevoked, "revoked")
	errRefusedOtherRun = rpc.Errorf(wire.CodeOtherRun, "another run")
)

func newServer(e *Engine) *server {
	s := &server{engine: e, run: randomID(), began: time.Now(), failed: make(chan struct{})}
	rand.Read(s.key[:])
	return s
}

func randomID() uint64 {
	var id [8]byte
	rand.Read(id[:])
	return binary.BigEndian.Uint64(id[:])
}

// start listens, if it doesn't yet, and returns the addresses for tickets.
func (s *server) start() ([]string, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.stopped:
		return nil, errEngineClosed
	case isClosed(s.failed):
		return nil, s.failure
	case s.rpc != nil:
		return s.addresses, nil
	}
	server, err := rpc.NewServer(s.engine.config.rpcConfig())
	if err != nil {
		return nil, err
	}
	s.handleOn(server)
	if s.addresses, err = s.listen(server); err != nil {
		return nil, errors.Join(err, server.Close())
	}
	s.rpc = server
	return s.addresses, nil
}

func (s *server) listen(server *rpc.Server) ([]string, error) {
	config := &s.engine.config
	ctx, cancel := context.WithTimeout(context.Background(), config.Timeout)
	defer cancel()
	address, err := listenAddress(config.Listen)
	if err != nil {
		return nil, err
	}
	listener, err := server.Listen(ctx, "tcp://"+address)
	if err != nil {
		return nil, err
	}
	bound, err := netip.ParseAddrPort(strings.TrimPrefix(listener.URL(), "tcp://"))
	if err != nil {
		return nil, err
	}
	addresses, err := ticketAddresses(bound, config.Advertise)
	if err != nil {
		return nil, err
	}
	s.watching.Go(func() {
		if err := listener.Wait(); err != nil {
			s.failure = fmt.Errorf("holders can no longer reach this engine: %w", err)
			config.Logger.Error("transfer: the listener failed", "err", err)
			close(s.failed)
		}
	})
	return addresses, nil
}

func (s *server) stop() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
	if s.rpc != nil {
		// A holder whose notification was just received still waits for the reply.
		ctx, cancel := context.WithTimeout(context.Background(), s.engine.config.Timeout/8)
		defer cancel()
		if err = s.rpc.Shutdown(ctx); errors.Is(err, context.DeadlineExceeded) {
			err = s.rpc.Close() // a silent holder is no failure of this engine
		}
	}
	s.watching.Wait()
	return err
}

// Addrs returns the addresses that the engine's tickets hold, as HOST:PORT. There
// are none before it listens.
func (e *Engine) Addrs() []string {
	e.server.mu.Lock()
	defer e.server.mu.Unlock()
	return append([]string(nil), e.server.addresses...)
}

func (s *server) handleOn(server *rpc.Server) {
	wire.Hello.Handle(server, func(context.Context, *wire.Empty) (*wire.HelloReply, error) {
		return &wire.HelloReply{Run: s.run, Clock: time.Since(s.began)}, nil
	})
	wire.Open.Handle(server, s.open)
	wire.Watch.Handle(server, s.watch)
	wire.Connect.Handle(server, s.connect)
	wire.Fence.Handle(server, s.fence)
	wire.Notify.Handle(server, s.notify)
	wire.Leave.Handle(server, s.leave)
	if s.engine.config.TCP {
		server.Handle(wire.ReadMethod, s.read)
		server.Handle(wire.WriteMethod, s.write)
	}
}

// ticketOf returns the ticket that a holder shows, if it is genuine and in force.
func (s *server) ticketOf(holder wire.Holder) (*Ticket, error) {
	shown, err := wire.ParseTicket(holder.Ticket)
	switch {
	case err != nil:
		return nil, rpc.Errorf(wire.CodeForged, "%v", err)
	case shown.Run != s.run:
		return nil, errRefusedOtherRun
	case !s.key.Signed(&shown):
		return nil, errRefusedForged
	}
	s.engine.mu.Lock()
	defer s.engine.mu.Unlock()
	t := s.engine.tickets[shown.Number]
	if t == nil {
		return nil, errRefusedRevoked
	}
	return t, nil
}

// inSession calls serve with the holder's session, which lasts at least that long.
func (s *server) inSession(holder wire.Holder, serve func(*session) error) error {
	t, err := s.ticketOf(holder)
	if err != nil {
		return err
	}
	session, err := t.enter(holder.ID)
	if err != nil {
		return err
	}
	defer session.exit()
	return serve(session)
}

func (s *server) open(_ context.Context, holder *wire.Holder) (*wire.OpenReply, error) {
	config := &s.engine.config
	reply := &wire.OpenReply{TCP: config.TCP, Class: config.classWith(wire.Class{})}
	for _, p := range s.engine.ports {
		reply.Ports = append(reply.Ports, p.describe())
	}
	return reply, s.inSession(*holder, func(session *session) error {
		reply.Access = uint8(session.ticket.access)
		for _, part := range session.ticket.parts {
			reply.Sizes = append(reply.Sizes, part.length)
		}
		return nil
	})
}

func (s *server) watch(ctx context.Context, holder *wire.Holder) (*wire.Empty, error) {
	return nil, s.inSession(*holder, func(session *session) error {
		select {
		case <-session.ticket.revoked:
			return errRefusedRevoked
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}

func (s *server) connect(_ context.Context, request *wire.ConnectRequest) (reply *wire.ConnectReply, err error) {
	err = s.inSession(request.Holder, func(session *session) (err error) {
		reply, err = session.connect(request)
		return err
	})
	return reply, err
}

func (s *server) fence(_ context.Context, path *wire.Path) (*wire.Empty, error) {
	t, err := s.ticketOf(path.Holder)
	if err != nil {
		return nil, err
	}
	return nil, t.fence(*path)
}

func (s *server) notify(_ context.Context, n *wire.Notification) (*wire.Empty, error) {
	return nil, s.inSession(n.Holder, func(session *session) error { return session.notify(n) })
}

func (s *server) leave(_ context.Context, holder *wire.Holder) (*wire.Empty, error) {
	return nil, s.inSession(*holder, func(session *session) error {
		session.leave()
		return nil
	})
}
