package rpc

// Connecting goes in rounds of attempts, with growing pauses. If a round fails,
// so do the calls that waited for it, and the next call begins another.
// Until then single attempts look for the server's return.

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/goverbs/goverbs/rpc/internal/link"
)

const (
	maxRetryInterval = 5 * time.Second
	// A round that follows an attempt or a connection this closely pauses first.
	hastyRound    = time.Second
	probeInterval = 2 * time.Second
)

// dialing is a subchannel's state of connecting.
type dialing struct {
	round       chan struct{} // closed when the round under way ends; nil without one
	attempts    uint64        // begun so far
	lastAttempt instant       // when one last ended
	probe       *time.Timer   // makes an attempt while the server is down
	dialErr     error         // why that failed
}

// Connect makes the client's connections now, if it lacks any, with as many
// attempts as the settings allow.
func (c *Client) Connect(ctx context.Context) error {
	// The first goes alone, so that a server that is down gets only one round.
	err := c.subchannels[0].connect(ctx)
	if err == nil {
		const atOnce = 8
		others, ctx := errgroup.WithContext(ctx)
		others.SetLimit(atOnce)
		for _, s := range c.subchannels[1:] {
			others.Go(func() error { return s.connect(ctx) })
		}
		err = others.Wait()
	}
	if err != nil {
		return fmt.Errorf("rpc: dial %s: %w", c.url, err)
	}
	return nil
}

// connect makes a round of its own, once any that is under way has failed.
func (s *subchannel) connect(ctx context.Context) error {
	for {
		s.mu.Lock()
		state, other := s.state, s.round
		begun := s.beginRoundLocked()
		s.mu.Unlock()
		switch {
		case state == Ready:
			return nil
		case state == Closed:
			return errClientClosed
		case begun:
			ctx, cancel := context.WithCancel(ctx)
			defer cancel()
			defer context.AfterFunc(s.client.ctx, cancel)()
			return s.runRound(ctx, *s.client.endpoint.rdma.ConnectRetries)
		}
		select {
		case <-other:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *subchannel) setStateLocked(state State) {
	if s.state != state && s.state != Closed {
		s.client.states.move(s.state, state)
		s.state = state
		s.up.Store(state == Ready)
	}
}

// beginRoundLocked tells whether a round is needed. The caller must then run it.
func (s *subchannel) beginRoundLocked() bool {
	if s.round != nil || s.state == Ready || s.state == Closed {
		return false
	}
	s.round = make(chan struct{})
	s.client.running.Add(1)
	if s.state == Idle {
		s.setStateLocked(Connecting)
	}
	return true
}

// reconnectLocked begins a round in the background, if one is needed.
func (s *subchannel) reconnectLocked() {
	if !s.beginRoundLocked() {
		return
	}
	hasty := s.attempts > 0 && now().sub(s.lastAttempt) < hastyRound
	go func() {
		if hasty {
			s.client.pause(s.client.ctx, 0)
		}
		_ = s.runRound(s.client.ctx, *s.client.endpoint.rdma.ConnectRetries) // the calls that waited have the error
	}()
}

func (s *subchannel) probeLaterLocked() {
	if s.probe == nil {
		s.probe = time.AfterFunc(probeInterval, s.runProbe)
	}
	s.probe.Reset(probeInterval + rand.N(probeInterval/4))
}

func (s *subchannel) runProbe() {
	s.mu.Lock()
	begun := s.beginRoundLocked()
	s.mu.Unlock()
	if begun {
		_ = s.runRound(s.client.ctx, 0) // the state shows how it went
	}
}

func (s *subchannel) runRound(ctx context.Context, retries int) error {
	defer s.client.running.Done()
	c, err := s.keepDialing(ctx, retries)
	if err == nil {
		c.start()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	close(s.round)
	s.round = nil
	switch {
	case err == nil:
		s.adoptLocked(c)
	case ctx.Err() == nil:
		// A call that came during the last attempt gets one of its own.
		s.failQueuedLocked(s.downErrorLocked(), func(call *Call) bool { return call.attempts < s.attempts })
	case s.state == Connecting:
		s.setStateLocked(Idle)
	}
	if s.calls.first != nil || s.opening.first != nil {
		s.reconnectLocked()
	} else if s.state == Down {
		s.probeLaterLocked()
	}
	return err
}

// keepDialing repeats an attempt to connect.
func (s *subchannel) keepDialing(ctx context.Context, retries int) (*clientConn, error) {
	e := &s.client.endpoint
	for attempt := 0; ; attempt++ {
		c, err := s.dial(ctx)
		if err == nil {
			return c, nil
		}
		e.counters.connectFailures.Add(1)
		e.log.Debug("rpc: connecting failed", "attempt", attempt+1, "error", err)
		if attempt >= retries || link.IsPermanent(err) {
			return nil, err
		}
		s.client.pause(ctx, attempt)
		if errors.Is(err, ctx.Err()) {
			return nil, err
		}
		if ctx.Err() != nil {
			return nil, fmt.Errorf("%w; the last attempt: %w", ctx.Err(), err)
		}
	}
}

func (s *subchannel) dial(ctx context.Context) (*clientConn, error) {
	s.mu.Lock()
	s.attempts++
	s.mu.Unlock()
	hello := s.client.endpoint.hello
	hello.Calls = s.maxCalls
	l, peer, err := s.client.dialer.Dial(ctx, hello)
	if err == nil {
		return newClientConn(s, l, hello, peer), nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastAttempt, s.dialErr = now(), err
	if ctx.Err() == nil {
		s.setStateLocked(Down)
		s.failQueuedLocked(s.downErrorLocked(), func(call *Call) bool { return failsFast(call.ctx) })
	}
	return nil, err
}

func (s *subchannel) downErrorLocked() *Error {
	return newError(Unavailable, "connecting to %s: %w", s.client.url, s.dialErr).unsent()
}

// pause backs off, with jitter so that a server's clients don't return in step.
func (c *Client) pause(ctx context.Context, attempt int) {
	d := time.Duration(c.endpoint.rdma.ConnectRetryInterval)
	for ; attempt > 0 && d < maxRetryInterval; attempt-- {
		d = min(2*d, maxRetryInterval)
	}
	timer := time.NewTimer(d + rand.N(d/4+1))
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	}
}

// adoptLocked gives calls to a new connection, unless that has ended already.
func (s *subchannel) adoptLocked(c *clientConn) {
	s.lastAttempt = now()
	if s.state == Closed {
		c.failLocked(errClientClosed)
	}
	if c.err != nil {
		s.setStateLocked(Idle)
		return
	}
	s.conn, s.conns = c, append(s.conns, c)
	s.setStateLocked(Ready)
	if c.draining {
		s.retireLocked(c)
	} else if s.calls.first != nil || s.opening.first != nil {
		c.sendSoonLocked()
	}
}

// retireLocked stops giving calls to c, and looks for a new connection.
func (s *subchannel) retireLocked(c *clientConn) {
	if s.conn == c {
		s.conn = nil
		s.setStateLocked(Connecting)
		s.reconnectLocked()
	}
}
