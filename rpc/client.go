package rpc

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"
)

// A Client makes calls to one server. It is safe for concurrent use, keeps
// many calls in flight, and reconnects by itself.
type Client struct {
	endpoint endpoint
	config   ClientConfig
	caller   caller
	lanes    *lanes  // the caller, if it is the engine
	invoke   Invoker // the interceptors; nil without any
	buffers  buffers

	closeOnce sync.Once
	closeErr  error
}

// An Invoker makes a call.
type Invoker func(ctx context.Context, call *Call) error

// A ClientInterceptor wraps calls. It may change the call, and may call next
// any number of times, one after the other.
type ClientInterceptor func(ctx context.Context, call *Call, next Invoker) error

// Dial connects to the server at url, which is rdma://HOST:PORT,
// tcp://HOST:PORT or shm://NAME. It never falls back on another transport.
// The context covers only the dial.
func Dial(ctx context.Context, url string, cfg Config) (*Client, error) {
	t, _, address, err := parseURL(url)
	if err != nil {
		return nil, err
	}
	if err := cfg.Validate(); err != nil {
		return nil, fmt.Errorf("rpc: %w", err)
	}
	cfg = cfg.WithDefaults()
	c := &Client{config: cfg.Client}
	c.endpoint.init(cfg.Client.EndpointConfig, cfg, cfg.Client.KeepaliveTimeout)
	if c.caller, err = t.dial(ctx, c, address); err != nil {
		return nil, fmt.Errorf("rpc: dial %s: %w", printable(url), err)
	}
	c.lanes, _ = c.caller.(*lanes)
	for _, intercept := range slices.Backward(cfg.Client.Interceptors) {
		next := c.invoke
		if next == nil {
			next = c.do
		}
		c.invoke = func(ctx context.Context, call *Call) error { return intercept(ctx, call, next) }
	}
	return c, nil
}

var callPool = sync.Pool{New: func() any { return new(Call) }}

// Call calls method and returns its reply, which is stored in the memory of
// reply if its capacity suffices. So a small call allocates nothing when it
// is given room; reply may also be nil.
//
// A failure is an [*Error]. Once Call has returned it does not touch request
// or reply again, unless they lie in a [Buffer].
func (c *Client) Call(ctx context.Context, method string, request, reply []byte) ([]byte, error) {
	call, _ := callPool.Get().(*Call)
	call.Method, call.Request, call.Reply = method, request, reply
	err := c.Do(ctx, call)
	reply = call.Reply
	call.Request, call.Reply, call.Metadata, call.ReplyMetadata = nil, nil, nil, nil
	callPool.Put(call)
	return reply, err
}

// Do is [Client.Call] with access to the metadata of request and reply.
func (c *Client) Do(ctx context.Context, call *Call) error {
	if c.invoke != nil {
		return c.invoke(ctx, call)
	}
	return c.do(ctx, call)
}

func (c *Client) do(ctx context.Context, call *Call) error {
	err := c.prepare(ctx, call)
	if err == nil {
		err = c.caller.do(ctx, call)
	}
	if err != nil {
		return err
	}
	return nil
}

// Go starts call and returns at once; [Call.Wait] gives the result. Calls that
// are started together share Sends. The context covers the whole call, and
// until that has ended, neither call nor its slices may be touched.
func (c *Client) Go(ctx context.Context, call *Call) {
	call.result.reset()
	if c.lanes == nil || c.invoke != nil {
		call.driver = nil
		go func() { call.result.set(c.Do(ctx, call)) }()
		return
	}
	if err := c.prepare(ctx, call); err != nil {
		call.driver = nil
		call.result.set(err)
		return
	}
	c.lanes.start(ctx, call)
}

// prepare checks a call, and works out what every transport needs of it.
func (c *Client) prepare(ctx context.Context, call *Call) *Error {
	if call.outcome != nil {
		panic("rpc: a Call was started again before it had ended")
	}
	call.Reply, call.ReplyMetadata = call.Reply[:0], nil
	if err := c.check(ctx, call); err != nil {
		c.endpoint.counters.refused(err.Code)
		return err.unsent()
	}
	deadline, ok := ctx.Deadline()
	call.deadline, call.defaultTimeout = 0, !ok
	if ok {
		left := time.Until(deadline)
		call.started = now()
		call.deadline = max(1, call.started.add(left))
	} else if c.lanes == nil {
		c.stamp(call, now())
	}
	return nil
}

// stamp starts the default timeout of a call, if that has not begun. The engine
// does it for a whole packet at once: reading the clock is a tenth of the cost
// of a small call.
func (c *Client) stamp(call *Call, at instant) {
	if call.deadline == 0 {
		call.started, call.deadline = at, at.add(time.Duration(c.endpoint.Timeout))
	}
}

func (c *Client) check(ctx context.Context, call *Call) (err *Error) {
	switch {
	case ctx.Err() != nil:
		return contextError(ctx)
	case len(call.Method) == 0 || len(call.Method) > maxMethodSize:
		return newError(InvalidArgument, "a method's name must have 1 to %d bytes, not %d", maxMethodSize, len(call.Method))
	case len(call.Request) > c.endpoint.MaxMessageSize:
		return tooLarge("request", len(call.Request), c.endpoint.MaxMessageSize)
	case c.buffers.lingering.Load() > 0 && (c.buffers.busy(call.Request) || c.buffers.busy(call.Reply[:cap(call.Reply)])):
		return newError(FailedPrecondition, "the Buffer is still in use by a call that failed; call its Wait first")
	}
	md := call.Metadata
	if md == nil {
		md, _ = ctx.Value(metadataKey{}).(Metadata)
	}
	call.head, err = appendMetadata(append(call.head[:0], call.Method...), md)
	return err
}

// timeoutError is the failure of a call that ran into the default deadline.
func (c *Client) timeoutError() *Error {
	return newError(DeadlineExceeded, "no reply within %v (rpc_timeout_us)", c.endpoint.Timeout)
}

// Stats returns the client's counters.
func (c *Client) Stats() Stats {
	c.caller.connections() // brings them up to date
	return c.endpoint.snapshot()
}

// Connections describes the connections that are open now.
func (c *Client) Connections() []ConnectionInfo { return c.caller.connections() }

// Close fails the calls in flight and frees everything. Their errors, and
// those of later calls, match [net.ErrClosed].
func (c *Client) Close() error {
	c.closeOnce.Do(func() { c.closeErr = c.caller.close() })
	return c.closeErr
}
