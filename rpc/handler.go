package rpc

import (
	"context"
	"math/bits"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"
)

// A Handler serves a call. Its context ends when the caller's deadline passes,
// the caller gives up, or the connection is lost.
//
// The context, the request and its payload are reused once the handler has
// returned, so copy what must be kept. The reply may be the payload or a part
// of it. It is sent after the handler has returned, and must not change then.
type Handler func(ctx context.Context, req *Request) (reply []byte, err error)

// A ServerInterceptor wraps handlers. It also sees calls of unknown methods.
type ServerInterceptor func(ctx context.Context, req *Request, next Handler) (reply []byte, err error)

// A Request is a call as its handler sees it.
type Request struct {
	Method   string
	Payload  []byte
	Metadata Metadata
	Peer     string // the client's address

	// ReplyMetadata may be set by the handler. It is sent with errors too.
	ReplyMetadata Metadata

	scratch recycled
}

// ReplyBuffer returns size bytes in which to build the reply, and which the
// server reuses once that is sent. They hold leftovers of other calls: fill all
// that is returned. A second call may return the same memory.
func (r *Request) ReplyBuffer(size int) []byte { return r.scratch.resize(size) }

// recycled is memory for a payload. A little stays with its request, and more
// comes from pools by size, which the collector empties when they are idle.
type recycled struct {
	small []byte
	large *[]byte
	class int
}

const maxSmallPayload = 8 << 10

// Eight classes to each power of two waste at most an eighth.
var payloadPools [8 * 64]sync.Pool

func (r *recycled) resize(size int) []byte {
	if size <= maxSmallPayload {
		if size > cap(r.small) {
			r.small = make([]byte, 1<<bits.Len(uint(size-1)))
		}
		return r.small[:size:size]
	}
	if r.large == nil || len(*r.large) < size {
		shift := bits.Len(uint(size-1)) - 4
		steps := (size-1)>>shift + 1 // 9 to 16
		r.class = 8*shift + steps - 9
		if r.large, _ = payloadPools[r.class].Get().(*[]byte); r.large == nil {
			r.large = new(make([]byte, steps<<shift))
		}
	}
	return (*r.large)[:size:size]
}

func (r *recycled) recycle() {
	if r.large != nil {
		payloadPools[r.class].Put(r.large)
		r.large = nil
	}
}

// A method is a registered handler, inside the server's interceptors.
type method struct {
	name    string
	handler Handler

	// A method that has been quick lately runs on the goroutine that polls its
	// connection. probation counts the quick runs that it needs before that,
	// and below zero, those that it has in hand.
	probation atomic.Int32
}

const (
	quickHandler = 20 * time.Microsecond
	slowHandler  = time.Millisecond

	shortProbation = 8    // at first, and after a slow run
	longProbation  = 4096 // after one that held up its connection

	// A run between quick and slow may only have been interrupted. It uses up
	// this many quick ones, of at most shortProbation in hand.
	lapse = 4
)

func (m *method) quick() bool { return m.probation.Load() <= 0 }

func (m *method) demote(probation int32) {
	if m.probation.Load() < probation {
		m.probation.Store(probation)
	}
}

func (m *method) observe(took time.Duration) {
	switch probation := m.probation.Load(); {
	case took > slowHandler:
		m.demote(shortProbation)
	case took > quickHandler:
		m.demote(min(probation+lapse, shortProbation))
	case probation > -shortProbation:
		m.probation.Add(-1)
	}
}

// An invocation runs handlers for a transport, one at a time and without
// allocating. For each call the transport fills in the request and the method,
// calls begin and run, sends the answer, and calls recycle.
type invocation struct {
	Request
	method *method
	ctx    *callContext

	// The answer: the payload or the error's text, and the encoded metadata.
	code      Code
	reply     []byte
	replyHead []byte
}

// begin gives the call a context, which ctx.cancel may end from then on.
func (v *invocation) begin(deadline instant) {
	if v.ctx == nil || !v.ctx.reuse(deadline) {
		v.ctx = new(callContext)
		v.ctx.deadline.Store(int64(deadline))
	}
}

// run calls the handler, and sets the answer even if that panics. If it calls
// runtime.Goexit, the transport's deferred functions find the answer set too.
func (v *invocation) run(s *Server, maxReply int) {
	returned := false
	defer func() {
		if !returned {
			v.panicked(s, recover())
		}
		v.ctx.cancel(Canceled)
	}()
	reply, err := v.method.handler(v.ctx, &v.Request)
	var badMetadata *Error
	v.replyHead, badMetadata = appendMetadata(v.replyHead[:0], v.ReplyMetadata)
	switch {
	case err != nil:
		v.code, v.reply = wireError(err)
	case badMetadata != nil:
		v.code, v.reply = Internal, []byte(badMetadata.Message)
	case len(reply) > maxReply:
		v.code, v.reply = wireError(tooLarge("reply", len(reply), maxReply))
	default:
		v.code, v.reply = OK, reply
	}
	returned = true
}

func (v *invocation) panicked(s *Server, value any) {
	s.endpoint.counters.panics.Add(1)
	s.endpoint.log.Error("rpc: a handler panicked", "method", v.Method, "peer", v.Peer, "panic", value, "stack", string(debug.Stack()))
	v.fail(Internal, "the handler panicked; the server's log has the details")
}

// fail sets an answer that is an error.
func (v *invocation) fail(code Code, text string) {
	v.code, v.reply, v.replyHead = code, []byte(text), v.replyHead[:0]
}

func (v *invocation) recycle() {
	v.scratch.recycle()
	v.Payload, v.Metadata, v.ReplyMetadata, v.reply = nil, nil, nil, nil
}

// A callContext is a handler's context. It has a channel and a timer only if
// somebody asks for Done, and is used again only if nobody has seen it end, so
// that one which is kept by mistake still behaves.
type callContext struct {
	deadline atomic.Int64
	state    atomic.Uint32 // the Code that ended it, and the flag below

	mu    sync.Mutex
	done  chan struct{}
	timer *time.Timer
}

const contextObserved = 1 << 16

func (c *callContext) reuse(deadline instant) bool {
	state := c.state.Load()
	if state&contextObserved != 0 || !c.state.CompareAndSwap(state, 0) {
		return false
	}
	c.deadline.Store(int64(deadline))
	return true
}

// cancel ends the context with Canceled or DeadlineExceeded, unless it has ended.
func (c *callContext) cancel(code Code) {
	if c.state.CompareAndSwap(0, uint32(code)) {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.state.CompareAndSwap(contextObserved, contextObserved|uint32(code)) && c.done != nil {
		c.timer.Stop()
		close(c.done)
	}
}

func (c *callContext) Deadline() (time.Time, bool) {
	return epoch.Add(time.Duration(c.deadline.Load())), true
}

func (c *callContext) remaining() time.Duration { return instant(c.deadline.Load()).sub(now()) }

func (c *callContext) Done() <-chan struct{} {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.done == nil {
		if Code(c.state.Or(contextObserved)) != OK {
			c.done = ended.done
		} else {
			c.done = make(chan struct{})
			c.timer = time.AfterFunc(c.remaining(), func() { c.cancel(DeadlineExceeded) })
		}
	}
	return c.done
}

func (c *callContext) Err() error {
	if Code(c.state.Load()) == OK {
		if c.remaining() > 0 {
			return nil
		}
		c.cancel(DeadlineExceeded)
	}
	c.mu.Lock() // Done is closed by the time that this returns
	defer c.mu.Unlock()
	if Code(c.state.Or(contextObserved)) == DeadlineExceeded {
		return context.DeadlineExceeded
	}
	return context.Canceled
}

func (c *callContext) Value(any) any { return nil }
