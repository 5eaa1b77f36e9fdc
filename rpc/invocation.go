package rpc

import (
	"bytes"
	"context"
	"io"
	"runtime/debug"
	"sync/atomic"

	"github.com/goverbs/goverbs/rpc/internal/race"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// An invocation is what a handler is given. Unless its method is Borrowed, the
// server never touches it again after the call.
type invocation struct {
	Request
	ctx      callContext
	origin   *origin
	call     *serverCall // nil once the handler has returned; guarded by the connection's lock
	borrowed *borrowed
	extra    *extras
}

// An origin leads to a call's connection while that lasts, so that a request
// which is kept doesn't keep the connection's memory.
type origin struct {
	conn        atomic.Pointer[serverConn]
	intercepted bool
	ctx         context.Context // ends with the connection
	cancel      context.CancelFunc
}

// extras is what few calls have.
type extras struct {
	slices [][]byte // of the reply
	after  []func()
	placed bool // the payload is where the Placer said
}

func (v *invocation) extras() *extras {
	if v.extra == nil {
		v.extra = new(extras)
	}
	return v.extra
}

// A tinyInvocation saves the second allocation.
type tinyInvocation struct {
	invocation
	payload [64]byte
}

// invokeLocked gives a call its invocation, with room for size bytes of payload.
func (c *serverConn) invokeLocked(call *serverCall, size int) *invocation {
	var v *invocation
	switch {
	case call.method.borrowed:
		v = call.borrow(size)
	case size > 0 && size <= len(tinyInvocation{}.payload):
		tiny := new(tinyInvocation)
		v = &tiny.invocation
		v.Payload = tiny.payload[:size:size]
	default:
		v = new(invocation)
		v.Payload = make([]byte, size)
	}
	v.origin, v.call = c.origin, call
	v.invocation = v
	v.Peer = c.info.Remote
	call.invocation = v
	return v
}

// run calls the handler, and sets the answer even if that panics. If it calls
// runtime.Goexit, the deferred functions of run's callers find the answer set too.
func (call *serverCall) run(c *serverConn) {
	v, name := call.invocation, call.invocation.Method
	returned := false
	defer func() {
		if !returned {
			c.server.panicked(name, c.info.Remote, recover())
			call.fail(Internal, panicText)
		}
		v.ctx.cancel(Canceled)
	}()
	var reply []byte
	var err error
	if call.stream != nil {
		err = call.method.stream(call.stream.ctx, &v.Request, call.stream)
		if err == io.EOF { //nolint:errorlint // a wrapped one says more
			err = Errorf(Unknown, "the handler returned io.EOF, as Recv does once the client has no more messages")
		}
	} else {
		reply, err = call.method.handler(&v.ctx, &v.Request)
	}
	call.setAnswer(reply, err, c.info.MaxMessageSize)
	returned = true
}

func (call *serverCall) setAnswer(reply []byte, err error, maxReply int) {
	v := call.invocation
	call.reply, call.size = reply, len(reply)
	if v.extra != nil && len(v.extra.slices) > 0 && call.stream == nil {
		if len(reply) > 0 && err == nil {
			err = Errorf(Internal, "the handler called ReplySlices, and then returned another reply")
		}
		call.slices = append(call.slices[:0], v.extra.slices...)
		for _, part := range call.slices {
			call.size += len(part)
		}
	}
	head := call.head[:0]
	var badMetadata *Error
	if len(v.ReplyMetadata) > 0 {
		head, badMetadata = appendMetadata(head, v.ReplyMetadata)
	}
	switch {
	case err != nil:
		call.failWith(err)
	case badMetadata != nil:
		call.fail(Internal, badMetadata.Message)
	case call.size > maxReply:
		call.failWith(tooLarge("reply", call.size, maxReply))
	default:
		call.code = OK
	}
	call.head = head
	if race.Enabled && v.borrowed != nil {
		call.reply = bytes.Clone(call.reply)
		for i, part := range call.slices {
			call.slices[i] = bytes.Clone(part)
		}
		call.poison()
	}
}

// fail sets an answer that is an error.
func (call *serverCall) fail(code Code, text string) {
	call.code, call.head = code, call.head[:0]
	call.reply, call.slices = []byte(text), nil
	call.size = len(text)
}

func (call *serverCall) failWith(err error) { call.fail(wireError(err)) }

const panicText = "the handler panicked; the server's log has the details"

func (s *Server) panicked(method, peer string, value any) {
	s.endpoint.counters.panics.Add(1)
	s.endpoint.log.Error("rpc: a handler panicked", "method", method, "peer", peer, "panic", value, "stack", string(debug.Stack()))
}

// placeFirst wraps the handler of a method that has a Placer, for the payloads
// that came before it could be asked.
func placeFirst(place Placer, handler Handler) Handler {
	return func(ctx context.Context, req *Request) ([]byte, error) {
		if !req.invocation.extras().placed {
			received := req.Payload
			req.Payload = nil
			if err := req.invocation.place(place, len(received)); err != nil {
				return nil, err
			}
			copy(req.Payload, received)
		}
		return handler(ctx, req)
	}
}

func (v *invocation) place(place Placer, size int) error {
	payload, done, err := place(&v.Request, size)
	if done != nil {
		v.AfterReply(done)
	}
	if err == nil && len(payload) != size {
		err = Errorf(Internal, "the Placer of %s returned %d bytes for a payload of %d", wire.Printable(v.Method), len(payload), size)
	}
	v.Payload, v.extras().placed = payload, true
	return err
}
