package rpc

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/shmipc"
)

// A shmAcceptor is a listener at shm://NAME. It keeps the segment open until it
// is closed and its sessions have ended.
type shmAcceptor struct {
	server  *Server
	name    string
	segment *shmipc.Segment
	base    uint32 // random, so that a successor can listen while this one drains
	stopped chan struct{}

	mu       sync.RWMutex
	sessions map[uint32]*shmSession
	lastID   uint32
	closed   bool
	lingers  bool // a session was aborted with handlers running
}

func (shmTransport) listen(ctx context.Context, s *Server, name string) (acceptor, error) {
	segment, err := openSegment(ctx, name, shmipc.Config{
		Geometry: shmipc.Geometry{Nodes: shmNodes}, MaxHandlers: shmNodes, Spin: shmSpin(&s.endpoint),
	})
	if err != nil {
		return nil, err
	}
	a := &shmAcceptor{
		server: s, name: name, segment: segment, base: rand.Uint32()&^(shmIDs-1) | 1<<31,
		stopped: make(chan struct{}), sessions: map[uint32]*shmSession{},
	}
	err = segment.Register(a.base+shmAttendID, a.attend)
	for id := uint32(shmTransferID); id < shmIDs && err == nil; id++ {
		err = segment.Register(a.base+id, a.step)
	}
	if err == nil {
		if err = segment.Register(shmHelloID, a.hello); errors.Is(err, shmipc.ErrRegistered) {
			err = fmt.Errorf("another server listens there: %w", syscall.EADDRINUSE)
		}
	}
	if err != nil {
		return nil, errors.Join(err, segment.Close())
	}
	return a, nil
}

func (a *shmAcceptor) address() string { return a.name }

func (a *shmAcceptor) wait() error {
	select {
	case <-a.stopped:
	case <-a.segment.Done():
	}
	if err := a.segment.Err(); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}

func (a *shmAcceptor) close() error {
	_ = a.segment.Withdraw(shmHelloID) // it fails only on a corrupt segment, which wait reports
	close(a.stopped)
	return a.change(func() { a.closed = true })
}

// change closes the segment if nothing needs it after edit. No Bind handler may
// call it, since that waits for them all.
func (a *shmAcceptor) change(edit func()) error {
	a.mu.Lock()
	edit()
	unused, lingers := a.closed && len(a.sessions) == 0, a.lingers
	a.mu.Unlock()
	switch {
	case !unused:
		return nil
	case lingers:
		go a.segment.Close() // Server.Close doesn't wait for handlers
		return nil
	}
	return a.segment.Close()
}

func (a *shmAcceptor) hello(_ context.Context, in, out []byte) (int, error) {
	s := a.server
	peer, err := parseShmHello(in)
	var c *shmSession
	if err == nil {
		c, err = a.admit(peer)
	}
	if err != nil {
		s.endpoint.counters.connectFailures.Add(1)
		s.endpoint.log.Warn("rpc: a client was not accepted", "peer", shmPeerName(peer.id), "reason", err)
		return 0, err
	}
	copy(out, shmHello{c.id, a.base, c.info.MaxCalls, c.info.MaxMessageSize}.encode())
	return shmHelloSize, nil
}

func (a *shmAcceptor) admit(peer shmHello) (*shmSession, error) {
	s := a.server
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return nil, errDrained
	}
	a.lastID++
	c := &shmSession{acceptor: a, server: s, id: a.lastID, over: make(chan struct{}), info: ConnectionInfo{
		Local: a.name, Remote: shmPeerName(peer.id),
		MaxCalls:       min(peer.maxCalls, s.config.MaxCallsPerConnection),
		MaxMessageSize: min(peer.maxMessage, s.endpoint.MaxMessageSize),
	}}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := s.join(c); err != nil {
		return nil, err
	}
	s.endpoint.counters.opened()
	c.unattended = time.AfterFunc(time.Duration(s.endpoint.rdma.CMEventTimeout), func() { c.disconnect(true) })
	a.sessions[c.id] = c
	return c, nil
}

func (a *shmAcceptor) session(id uint32) *shmSession {
	a.mu.RLock()
	defer a.mu.RUnlock()
	return a.sessions[id]
}

// attend is the call that lasts as long as its connection.
func (a *shmAcceptor) attend(ctx context.Context, in, out []byte) (int, error) {
	if len(in) < 4 || len(out) < 1 {
		return 0, violation("a malformed call to attend")
	}
	out[0] = shmDrained // what an unknown session has done is done
	c := a.session(le.Uint32(in))
	if c == nil {
		return 1, nil
	}
	c.unattended.Stop()
	select {
	case <-c.over:
	case <-ctx.Done():
		c.disconnect(false)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.aborted {
		out[0] = shmAborted
	}
	return 1, nil
}

func (a *shmAcceptor) step(_ context.Context, in, out []byte) (int, error) {
	var step shmStep
	part, err := step.decode(in)
	if err != nil {
		return 0, err
	}
	if len(out) < shmAnswerSize {
		return 0, violation("no room for an answer")
	}
	var call *shmCall
	if c := a.session(step.conn); c != nil && step.kind == shmGoodbye {
		c.disconnect(false)
	} else if c != nil {
		if call, err = c.find(&step); err != nil {
			return 0, err
		}
	}
	if call == nil {
		return shmAnswer{flags: shmGone | shmNotRun}.encode(out), nil
	}
	return call.advance(&step, part, out)
}
