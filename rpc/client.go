package rpc

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// A Client makes calls to one server. It is safe for concurrent use, keeps
// many calls in flight, and reconnects by itself.
type Client struct {
	endpoint    endpoint
	url         string
	dialer      link.Dialer
	subchannels []*subchannel
	next        atomic.Uint32
	invoke      Invoker // the interceptors; nil without any
	open        StreamOpener
	states      states

	ctx       context.Context // ends with the client
	cancel    context.CancelFunc
	running   sync.WaitGroup // connections, and rounds of attempts
	closeOnce sync.Once
	closeErr  error
}

// An Invoker makes a call.
type Invoker func(ctx context.Context, call *Call) error

// A ClientInterceptor wraps calls. It may change the call, and may call next
// any number of times, one after the other. The call and its memory are the
// caller's: this package reuses neither.
type ClientInterceptor func(ctx context.Context, call *Call, next Invoker) error

// clientStreamWindow is how much of a stream may wait for a client's reader.
const clientStreamWindow = 4 << 20

// Dial is [NewClient] and then [Client.Connect]. The context covers only that.
func Dial(ctx context.Context, url string, cfg Config) (*Client, error) {
	c, err := NewClient(url, cfg)
	if err != nil {
		return nil, err
	}
	if err := c.Connect(ctx); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

// NewClient returns a client of the server at url, which is rdma://HOST:PORT,
// tcp://HOST:PORT or shm://NAME. It connects when it is first used, so the
// server need not be up yet. It never falls back on another transport.
func NewClient(url string, cfg Config) (*Client, error) {
	network, _, address, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	if err := cfg.Validate(); err != nil {
		return nil, fmt.Errorf("rpc: %w", err)
	}
	cfg = cfg.WithDefaults()
	c := &Client{url: wire.Printable(url)}
	e := &c.endpoint
	e.init(cfg.Client.EndpointConfig, cfg)
	e.hello.Streams, e.hello.StreamWindow = wire.MaxStreams, clientStreamWindow
	e.stallTimeout = time.Duration(e.KeepaliveTimeout)
	e.pingAfter = checksBeforePing(e.KeepaliveTimeout, false)
	source, _ := netip.ParseAddr(cfg.Client.Source)
	if c.dialer, err = network.NewDialer(address, e.linkSettings(source, 0), &e.counters.link); err != nil {
		return nil, fmt.Errorf("rpc: dial %s: %w", c.url, err)
	}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	n := cfg.Client.Connections
	for i := range n {
		c.subchannels = append(c.subchannels, &subchannel{client: c, state: Idle, maxCalls: min((cfg.Client.MaxCalls+i)/n, wire.MaxCalls)})
	}
	c.states.count[Idle] = n
	c.intercept(cfg.Client)
	return c, nil
}

func (c *Client) intercept(cfg ClientConfig) {
	for _, intercept := range slices.Backward(cfg.Interceptors) {
		next := c.invoke
		if next == nil {
			next = c.doIntercepted
		}
		c.invoke = func(ctx context.Context, call *Call) error { return intercept(ctx, call, next) }
	}
	c.open = c.openStream
	for _, intercept := range slices.Backward(cfg.StreamInterceptors) {
		next := c.open
		c.open = func(ctx context.Context, method string) (ClientStream, error) { return intercept(ctx, method, next) }
	}
}

// callPool has Calls that no code of the user's ever sees.
var callPool = sync.Pool{New: func() any { return new(Call) }}

// Call calls method and returns its reply, which is stored in the memory of
// reply if its capacity suffices. So a small call allocates nothing when it
// is given room; reply may also be nil.
//
// A failure is an [*Error]. Once Call has returned it does not touch request
// or reply again, unless they lie in a [Buffer].
func (c *Client) Call(ctx context.Context, method string, request, reply []byte) ([]byte, error) {
	reply, _, err := c.call(ctx, method, request, reply)
	return reply, err
}

func (c *Client) call(ctx context.Context, method string, request, reply []byte) ([]byte, Metadata, error) {
	if c.invoke != nil {
		call := &Call{Method: method, Request: request, Reply: reply}
		err := c.invoke(ctx, call)
		return call.Reply, call.ReplyMetadata, err
	}
	call, _ := callPool.Get().(*Call)
	call.Method = method
	call.Request, call.Reply = request, reply
	err := c.do(ctx, call)
	reply, md := call.Reply, call.ReplyMetadata
	call.Request, call.Reply = nil, nil
	call.ReplyMetadata = nil
	callPool.Put(call)
	return reply, md, err
}

// Do is [Client.Call] with access to the metadata of request and reply.
func (c *Client) Do(ctx context.Context, call *Call) error {
	if c.invoke == nil {
		return c.do(ctx, call)
	}
	room := call.Reply
	call.delivered = nil
	err := c.invoke(ctx, call)
	// An interceptor's own memory, such as a cache's, must not become the room
	// for this Call's next reply.
	if address(call.Reply) != address(call.delivered) && address(call.Reply) != address(room) {
		call.Reply = append(room[:0], call.Reply...)
	}
	return err
}

func (c *Client) doIntercepted(ctx context.Context, call *Call) error {
	err := c.do(ctx, call)
	call.delivered = call.Reply
	return err
}

func (c *Client) do(ctx context.Context, call *Call) error {
	err := c.prepare(ctx, call)
	if err == nil {
		err = c.pick().do(call)
	}
	if err != nil {
		return err
	}
	return nil
}

// Go starts call and returns at once; [Call.Wait] gives the result. Calls that
// are started together share Sends. The context covers the whole call, and
// until that has ended, neither call nor its slices may be touched.
//
// It starts a goroutine only if the client has interceptors, which need one.
func (c *Client) Go(ctx context.Context, call *Call) {
	call.result.reset()
	call.begun, call.subchannel = true, nil
	if c.invoke != nil {
		go func() { call.result.set(c.Do(ctx, call)) }()
		return
	}
	if err := c.prepare(ctx, call); err != nil {
		call.result.set(err)
		return
	}
	c.pick().start(call)
}

// prepare checks a call, and works out its head and its deadline.
func (c *Client) prepare(ctx context.Context, call *Call) *Error {
	if call.outcome != nil {
		panic("rpc: a Call was started again before it had ended")
	}
	call.Reply, call.ReplyMetadata = call.Reply[:0], nil
	if err := c.check(ctx, call); err != nil {
		if call.opens == nil {
			c.endpoint.counters.refused(err.Code)
		}
		return err.unsent()
	}
	call.ctx = ctx
	deadline, ok := ctx.Deadline()
	call.deadline, call.defaultTimeout = 0, !ok && call.opens == nil
	if ok {
		left := time.Until(deadline)
		call.started = now()
		call.deadline = max(1, call.started.add(left))
	}
	return nil
}

// startTimeout starts the default timeout of a call, if that has not begun. The
// engine does it once for all calls of a flush: reading the clock is a tenth of
// the cost of a small call.
func (c *Client) startTimeout(call *Call, at instant) {
	if call.deadline == 0 && call.defaultTimeout {
		call.started, call.deadline = at, at.add(time.Duration(c.endpoint.Timeout))
	}
}

func (c *Client) check(ctx context.Context, call *Call) (err *Error) {
	memory := &c.endpoint.memory
	switch {
	case ctx.Err() != nil:
		return contextError(ctx)
	case len(call.Method) == 0 || len(call.Method) > wire.MaxMethodSize:
		return newError(InvalidArgument, "a method's name must have 1 to %d bytes, not %d", wire.MaxMethodSize, len(call.Method))
	case len(call.Request) > c.endpoint.MaxMessageSize:
		return tooLarge("request", len(call.Request), c.endpoint.MaxMessageSize)
	case memory.abandoned.Load() > 0 && (memory.busy(call.Request) || memory.busy(call.Reply[:cap(call.Reply)])):
		return newError(FailedPrecondition, "the Buffer is still in use by a call that failed; call its Wait first")
	}
	md := call.Metadata
	if md == nil {
		md, _ = ctx.Value(metadataKey{}).(Metadata)
	}
	call.head = append(call.head[:0], call.Method...)
	if len(md) > 0 {
		call.head, err = appendMetadata(call.head, md)
	}
	return err
}

// pick spreads calls over the subchannels that are up.
func (c *Client) pick() *subchannel {
	all := c.subchannels
	if len(all) == 1 {
		return all[0]
	}
	first := int(c.next.Add(1))
	for i := range all {
		s := all[(first+i)%len(all)]
		if s.up.Load() {
			return s
		}
		s.mu.Lock()
		s.reconnectLocked()
		s.mu.Unlock()
	}
	return all[first%len(all)]
}

// Stats returns the client's counters.
func (c *Client) Stats() Stats {
	c.Connections() // brings them up to date
	stats := c.endpoint.counters.snapshot()
	if c.ctx.Err() == nil {
		stats.addPools(c.dialer)
	}
	return stats
}

// Connections describes the connections that are open now.
func (c *Client) Connections() []ConnectionInfo {
	var infos []ConnectionInfo
	for _, s := range c.subchannels {
		infos = s.report(infos)
	}
	return infos
}

// Close fails the calls and streams in flight and frees everything. Their
// errors, and those of later ones, match [net.ErrClosed].
func (c *Client) Close() error {
	c.closeOnce.Do(func() {
		for _, s := range c.subchannels {
			s.close()
		}
		c.cancel()
		c.running.Wait()
		c.closeErr = errors.Join(c.endpoint.memory.close(), c.dialer.Close())
	})
	return c.closeErr
}
