package rpc

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

const maxRetryInterval = 5 * time.Second

// linkTransport runs the engine over a network.
type linkTransport struct{ network network }

// lanes is the engine's caller.
type lanes struct {
	client *Client
	dialer dialer
	all    []*lane
	next   atomic.Uint32

	ctx     context.Context // ends with the client
	cancel  context.CancelFunc
	running sync.WaitGroup
}

// A lane is one of a client's connections, through all its reconnects, with
// the calls that wait for room on it. Its mutex is its connections' too.
type lane struct {
	*lanes
	maxCalls int
	up       atomic.Bool

	mu         sync.Mutex
	conn       *clientConn   // takes new calls; nil while there is none
	conns      []*clientConn // that one, and those that are draining
	queue      callList
	tally      tally
	connecting bool
	dialErr    error // why the last attempt failed
	closed     bool

	// sweeper ends the calls that have the default deadline. It runs when the
	// oldest is due, so a call that ends in time costs no timer.
	sweeper  *time.Timer
	sweepDue bool
}

func (t linkTransport) dial(ctx context.Context, client *Client, address string) (caller, error) {
	source, _ := netip.ParseAddr(client.config.Source)
	d, err := t.network.newDialer(address, source, client.endpoint.rdma)
	if err != nil {
		return nil, err
	}
	ls := &lanes{client: client, dialer: d}
	ls.ctx, ls.cancel = context.WithCancel(context.Background())
	n := client.config.Connections
	for i := range n {
		calls := (client.config.MaxCalls + i) / n
		ls.all = append(ls.all, &lane{lanes: ls, maxCalls: min(calls, maxSlots)})
	}
	if err := ls.connectAll(ctx); err != nil {
		return nil, errors.Join(err, ls.close())
	}
	return ls, nil
}

// connectAll connects the first lane, and then the others a few at a time.
func (ls *lanes) connectAll(ctx context.Context) error {
	if err := ls.all[0].connect(ctx); err != nil {
		return err
	}
	const atOnce = 8
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	var dials sync.WaitGroup
	var failed atomic.Bool
	for first := 1; first < min(1+atOnce, len(ls.all)); first++ {
		dials.Go(func() {
			for i := first; i < len(ls.all) && !failed.Load(); i += atOnce {
				if err := ls.all[i].connect(ctx); err != nil {
					failed.Store(true)
					fail(err)
				}
			}
		})
	}
	if dials.Wait(); failed.Load() {
		return context.Cause(ctx)
	}
	return nil
}

// pick spreads calls over the lanes that are up.
func (ls *lanes) pick() *lane {
	if len(ls.all) == 1 {
		return ls.all[0]
	}
	first := int(ls.next.Add(1))
	for i := range ls.all {
		l := ls.all[(first+i)%len(ls.all)]
		if l.up.Load() {
			return l
		}
		l.mu.Lock()
		l.reconnect(true)
		l.mu.Unlock()
	}
	return ls.all[first%len(ls.all)]
}

func (ls *lanes) do(ctx context.Context, call *Call) *Error {
	l, r := ls.pick(), &call.sync
	r.reset()
	l.mu.Lock()
	if c := l.submit(call, r); c != nil {
		if c.driver == noDriver && c.inFlight == 1 && len(call.Request) <= chunkSize {
			c.driveFor(r)
		} else {
			c.sendAndWatch()
		}
	}
	l.mu.Unlock()
	if !r.ready() && !r.wait(ctx.Done()) {
		l.mu.Lock()
		if !r.ready() {
			l.abandon(call, contextError(ctx))
		}
		l.mu.Unlock()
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

func (ls *lanes) start(ctx context.Context, call *Call) {
	l := ls.pick()
	call.driver = l
	l.mu.Lock()
	if ctx.Done() != nil {
		l.watch(ctx, call)
	}
	if c := l.submit(call, &call.result); c != nil {
		c.sendAndWatch()
	}
	l.mu.Unlock()
}

func (l *lane) watch(ctx context.Context, call *Call) {
	w := &watch{call: call}
	call.watch = w
	w.stop = context.AfterFunc(ctx, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if w.call != nil {
			l.abandon(w.call, contextError(ctx))
		}
	})
}

// pollFor drives the connection for a while on behalf of a waiting caller, if
// nobody else is. It takes the lock.
func (l *lane) pollFor(r *result) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c := l.conn; c != nil && c.driver == noDriver {
		c.driveFor(r)
	}
}

// submit packs or queues a call, and returns the connection that has work.
func (l *lane) submit(call *Call, r *result) *clientConn {
	call.outcome, call.conn = r, nil
	l.tally.begun++
	if l.closed {
		l.end(call, errClientClosed.unsent())
		return nil
	}
	if call.defaultTimeout && !l.sweepDue {
		l.sweepIn(time.Duration(l.client.endpoint.Timeout))
	}
	c := l.conn
	if c == nil || l.queue.first != nil || !c.pack(call, call.started) {
		l.client.stamp(call, now())
		l.queue.pushBack(call)
	}
	if c == nil {
		l.reconnect(true)
	}
	return c
}

// end gives a call, which is in no slot or queue, back to its caller.
func (l *lane) end(call *Call, err *Error) {
	if w := call.watch; w != nil {
		w.stop()
		w.call, call.watch = nil, nil
	}
	r := call.outcome
	call.outcome, call.conn = nil, nil
	if err != nil {
		l.tally.finish(err.Code)
		r.set(err)
		return
	}
	l.tally.finish(OK)
	l.tally.bytesReceived += uint64(len(call.Reply))
	r.set(nil)
}

// abandon ends a call before its reply. It may drop the lock.
func (l *lane) abandon(call *Call, err *Error) {
	if c := l.giveUp(call, err); c != nil {
		c.sendAndWatch()
	}
}

// giveUp is abandon, but returns the connection that must tell the server.
func (l *lane) giveUp(call *Call, err *Error) *clientConn {
	c := call.conn
	if c == nil {
		l.queue.remove(call)
		if l.conn == nil && l.dialErr != nil {
			err = newError(err.Code, "%w, while reconnecting: %w", err.cause, l.dialErr)
		}
		l.end(call, err.unsent())
		return nil
	}
	s := &c.slots[call.slot]
	c.control.push(frame{kind: frameCancel, id: s.id, short: uint16(err.Code)})
	if s.unsent() {
		err = err.unsent()
	}
	s.detach()
	l.end(call, err)
	return c
}

func (l *lane) sweepIn(d time.Duration) {
	l.sweepDue = true
	if l.sweeper == nil {
		l.sweeper = time.AfterFunc(d, l.sweep)
	} else {
		l.sweeper.Reset(d)
	}
}

func (l *lane) sweep() {
	l.mu.Lock()
	defer l.mu.Unlock()
	at, next := now(), instant(0)
	var touched []*clientConn
	visit := func(call *Call) {
		if call == nil || !call.defaultTimeout {
			return
		}
		switch l.client.stamp(call, at); {
		case call.deadline <= at:
			if c := l.giveUp(call, l.client.timeoutError()); c != nil {
				touched = append(touched, c)
			}
		case next == 0 || call.deadline < next:
			next = call.deadline
		}
	}
	for _, c := range l.conns {
		for i := range c.slots {
			visit(c.slots[i].call)
		}
	}
	for call := l.queue.first; call != nil; {
		following := call.next
		visit(call)
		call = following
	}
	if l.sweepDue = false; next != 0 {
		l.sweepIn(max(next.sub(at), time.Millisecond))
	}
	for _, c := range touched {
		c.sendAndWatch()
	}
}

func (l *lane) failQueue(err *Error) {
	for l.queue.first != nil {
		call := l.queue.first
		l.queue.remove(call)
		l.end(call, err)
	}
}

// retire stops giving calls to c, and looks for a new connection.
func (l *lane) retire(c *clientConn) {
	if l.conn == c {
		l.conn = nil
		l.up.Store(false)
		l.reconnect(now().sub(c.born) < time.Second)
	}
}

// reconnect begins a round of attempts, unless one is under way. If it fails,
// so do the calls that waited for it, and the next call begins another.
func (l *lane) reconnect(pauseFirst bool) {
	if l.connecting || l.closed || l.conn != nil {
		return
	}
	l.connecting = true
	l.running.Go(func() {
		if pauseFirst {
			l.client.endpoint.pause(l.ctx, 0)
		}
		if err := l.connect(l.ctx); err != nil {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.connecting = false
			l.failQueue(newError(Unavailable, "reconnecting: %w", err).unsent())
		}
	})
}

// connect makes a round of attempts. It takes the lock.
func (l *lane) connect(ctx context.Context) error {
	return l.client.endpoint.keepConnecting(ctx, func() error {
		c, err := l.dialOnce(ctx)
		if err == nil {
			l.adopt(c)
			return nil
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		l.dialErr = err
		return err
	})
}

// keepConnecting repeats an attempt to connect as the retry settings say.
func (e *endpoint) keepConnecting(ctx context.Context, try func() error) error {
	for attempt := 0; ; attempt++ {
		err := try()
		if err == nil {
			return nil
		}
		e.counters.connectFailures.Add(1)
		e.log.Debug("rpc: connecting failed", "attempt", attempt+1, "error", err)
		if attempt >= *e.rdma.ConnectRetries || permanent(err) {
			return err
		}
		if e.pause(ctx, attempt); ctx.Err() != nil {
			if errors.Is(err, ctx.Err()) {
				return err
			}
			return fmt.Errorf("%w; the last attempt: %w", ctx.Err(), err)
		}
	}
}

// pause backs off, with jitter so that a server's clients don't return in step.
func (e *endpoint) pause(ctx context.Context, attempt int) {
	d := time.Duration(e.rdma.ConnectRetryInterval)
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

func (l *lane) dialOnce(ctx context.Context) (*clientConn, error) {
	link, err := l.dialer.dial(ctx)
	if err != nil {
		return nil, err
	}
	c := newClientConn(l, link)
	if err := c.handshake(ctx, link); err != nil {
		c.release()
		return nil, err
	}
	return c, nil
}

func (l *lane) adopt(c *clientConn) {
	if !c.stream {
		l.client.buffers.setDomain(c.domain)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	c.established()
	l.conn, l.conns = c, append(l.conns, c)
	l.connecting, l.dialErr = false, nil
	l.up.Store(true)
	if l.closed {
		c.fail(errClientClosed)
	}
	l.running.Go(c.run)
}

func (ls *lanes) connections() []ConnectionInfo {
	var infos []ConnectionInfo
	for _, l := range ls.all {
		l.mu.Lock()
		ls.client.endpoint.counters.add(&l.tally)
		for _, c := range l.conns {
			if c.err == nil {
				infos = append(infos, c.info)
			}
		}
		l.mu.Unlock()
	}
	return infos
}

func (ls *lanes) close() error {
	for _, l := range ls.all {
		l.mu.Lock()
		l.closed = true
		for _, c := range l.conns {
			c.fail(errClientClosed)
		}
		l.failQueue(errClientClosed.unsent())
		if l.sweeper != nil {
			l.sweeper.Stop()
		}
		l.mu.Unlock()
	}
	ls.cancel()
	ls.running.Wait()
	return errors.Join(ls.client.buffers.close(), ls.dialer.close())
}
