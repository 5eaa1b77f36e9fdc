package rpc

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// A subchannel is one of a client's connections through all its reconnects,
// with the calls that wait for room on it. Its mutex is its connections' too.
type subchannel struct {
	client   *Client
	maxCalls int
	up       atomic.Bool

	mu      sync.Mutex
	conn    *clientConn   // takes new calls; nil while there is none
	conns   []*clientConn // that one, and those that are draining
	calls   callList      // that wait for room
	opening callList      // the same for streams, which have a limit of their own
	tally   tally
	state   State
	dialing

	// expiry ends the calls that have the default deadline. It runs when the
	// oldest is due, so a call that ends in time costs no timer.
	expiry    *time.Timer
	expiryDue bool
}

func (s *subchannel) do(call *Call) *Error {
	r, ctx := &call.sync, call.ctx
	r.reset()
	s.mu.Lock()
	c := s.submitLocked(call, r)
	lone := c != nil && c.inFlight == 1 && len(call.Request) <= wire.MaxChunkSize && call.opens == nil
	if lone {
		c.flushLocked()
	} else if c != nil {
		c.sendAndWatchLocked()
	}
	s.mu.Unlock()
	if lone {
		c.port.PollUntil(r)
	}
	if !r.Ready() && !r.wait(ctx.Done()) {
		s.mu.Lock()
		if !r.Ready() {
			s.abandonLocked(call, contextError(ctx))
		}
		s.mu.Unlock()
		r.awaken()
	}
	err, _ := r.err.(*Error) //nolint:errorlint // the engine sets nothing else
	return err
}

// A watch ties a call begun by Go to its context. The call may have ended,
// and been used again, by the time that the context's function runs.
type watch struct {
	call *Call // nil once it has ended
	stop func() bool
}

func (s *subchannel) start(call *Call) {
	call.subchannel = s
	s.mu.Lock()
	if call.ctx.Done() != nil {
		s.watchLocked(call)
	}
	if c := s.submitLocked(call, &call.result); c != nil {
		c.sendAndWatchLocked()
	}
	s.mu.Unlock()
}

func (s *subchannel) watchLocked(call *Call) {
	w, ctx := &watch{call: call}, call.ctx
	call.watch = w
	w.stop = context.AfterFunc(ctx, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if w.call != nil {
			s.abandonLocked(w.call, contextError(ctx))
		}
	})
}

// pollFor polls for a while on behalf of a waiting caller, if nobody else is.
func (s *subchannel) pollFor(r *result) {
	s.mu.Lock()
	c := s.conn
	s.mu.Unlock()
	if c != nil {
		c.port.PollUntil(r)
	}
}

func (s *subchannel) queueOf(call *Call) *callList {
	if call.opens != nil {
		return &s.opening
	}
	return &s.calls
}

// submitLocked packs or queues a call, and returns the connection that has work.
func (s *subchannel) submitLocked(call *Call, r *result) *clientConn {
	call.outcome, call.conn = r, nil
	if call.opens == nil {
		s.tally.callsBegun++
	}
	if call.defaultTimeout && !s.expiryDue && s.state != Closed {
		s.expireInLocked(time.Duration(s.client.endpoint.Timeout))
	}
	c := s.conn
	if c == nil || s.queueOf(call).first != nil || !c.packCallLocked(call, call.started) {
		s.enqueueLocked(call)
	}
	return c
}

// enqueueLocked lets a call wait for room or for a connection.
func (s *subchannel) enqueueLocked(call *Call) {
	call.conn, call.attempts = nil, s.attempts
	s.reconnectLocked()
	switch {
	case s.state == Closed:
		s.endLocked(call, errClientClosed.unsent())
	case s.state == Down && failsFast(call.ctx):
		s.endLocked(call, s.downErrorLocked())
	default:
		s.client.startTimeout(call, now())
		s.queueOf(call).pushBack(call)
	}
}

// endLocked gives a call, which is in no slot or queue, back to its caller.
func (s *subchannel) endLocked(call *Call, err *Error) {
	if w := call.watch; w != nil {
		w.stop()
		w.call, call.watch = nil, nil
	}
	r := call.outcome
	call.outcome, call.conn = nil, nil
	call.ctx = nil
	if err != nil {
		if call.opens == nil {
			s.tally.finishCall(err.Code)
		}
		r.set(err)
		return
	}
	if call.opens == nil {
		s.tally.finishCall(OK)
		s.tally.bytesReceived += uint64(len(call.Reply))
	}
	r.set(nil)
}

// abandonLocked ends a call before its reply.
func (s *subchannel) abandonLocked(call *Call, err *Error) {
	c := call.conn
	if c == nil {
		s.queueOf(call).remove(call)
		if s.state == Down {
			err = newError(err.Code, "%w, while reconnecting: %w", err.cause, s.dialErr)
		}
		s.endLocked(call, err.unsent())
		return
	}
	slot := &c.slots[call.slot]
	if slot.unsent() {
		err = err.unsent()
	}
	c.cancelLocked(slot, err.Code)
	s.endLocked(call, err)
}

func (s *subchannel) expireInLocked(d time.Duration) {
	s.expiryDue = true
	if s.expiry == nil {
		s.expiry = time.AfterFunc(d, s.expire)
	} else {
		s.expiry.Reset(d)
	}
}

func (s *subchannel) expire() {
	s.mu.Lock()
	defer s.mu.Unlock()
	at, next := now(), instant(0)
	visit := func(call *Call) {
		if call == nil || !call.defaultTimeout {
			return
		}
		s.client.startTimeout(call, at)
		if call.deadline <= at {
			s.abandonLocked(call, newError(DeadlineExceeded, "no reply within %v (rpc_timeout_us)", s.client.endpoint.Timeout))
		} else if next == 0 || call.deadline < next {
			next = call.deadline
		}
	}
	for _, c := range s.conns {
		for i := range c.slots {
			visit(c.slots[i].call)
		}
	}
	s.eachQueuedLocked(visit)
	s.expiryDue = false
	if next != 0 {
		s.expireInLocked(max(next.sub(at), time.Millisecond))
	}
}

// eachQueuedLocked visits the calls that wait. A visit may remove its call.
func (s *subchannel) eachQueuedLocked(visit func(*Call)) {
	for _, queue := range []*callList{&s.calls, &s.opening} {
		for call := queue.first; call != nil; {
			following := call.next
			visit(call)
			call = following
		}
	}
}

// failQueuedLocked ends the waiting calls that are chosen.
func (s *subchannel) failQueuedLocked(err *Error, chosen func(*Call) bool) {
	s.eachQueuedLocked(func(call *Call) {
		if chosen(call) {
			s.queueOf(call).remove(call)
			s.endLocked(call, err)
		}
	})
}

func (s *subchannel) report(infos []ConnectionInfo) []ConnectionInfo {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.client.endpoint.counters.add(&s.tally)
	for _, c := range s.conns {
		if c.err == nil {
			infos = append(infos, c.info)
		}
	}
	return infos
}

func (s *subchannel) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setStateLocked(Closed)
	for _, c := range s.conns {
		c.failLocked(errClientClosed)
	}
	s.failQueuedLocked(errClientClosed.unsent(), func(*Call) bool { return true })
	for _, timer := range []*time.Timer{s.expiry, s.probe} {
		if timer != nil {
			timer.Stop()
		}
	}
}
