package rpc

import (
	"bytes"
	"context"
)

// A Handler serves a call. Its context ends when the caller's deadline passes,
// the caller gives up, the connection is lost, or the handler returns.
//
// The context and the request, with its payload and metadata, are the handler's
// to keep. The reply may be the payload or a part of it. It is sent after the
// handler has returned, and must not change until then: see [Request.AfterReply].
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

	invocation *invocation // nil unless a server made the request
}

// ReplyBuffer returns size bytes of zeros in which to build the reply. For more
// than 64 KiB it waits, until the call's context ends, while the connection has
// its limit of unsent replies.
func (r *Request) ReplyBuffer(size int) []byte {
	v := r.invocation
	if v == nil {
		return make([]byte, size)
	}
	if c := v.origin.conn.Load(); c != nil && size > smallReply {
		c.awaitReplyRoom(v, size)
	}
	if v.borrowed == nil || v.borrowed.replyLent {
		return make([]byte, size)
	}
	v.borrowed.replyLent = true
	reply := v.borrowed.reply.resize(size)
	clear(reply)
	return reply
}

// ReplySlices makes a reply of several slices, which the handler must return:
//
//	return req.ReplySlices(header, page1, page2), nil
//
// They are not joined first, so those that lie in a [Region] are not copied. The
// result is only a stand-in, and the call fails if the handler adds to it or returns
// other bytes. On a server with interceptors, which may want to read the reply,
// it is a joined copy.
func (r *Request) ReplySlices(slices ...[]byte) []byte {
	v := r.invocation
	if v == nil || v.origin.intercepted {
		return bytes.Join(slices, nil)
	}
	extra := v.extras()
	extra.slices = append(extra.slices[:0], slices...)
	return nil
}

// AfterReply has f called, in a goroutine of its own, once neither the server
// nor its device uses the reply's memory. That happens however the call ends.
// A handler calls it before returning, as often as it likes.
func (r *Request) AfterReply(f func()) {
	if v := r.invocation; v != nil {
		extra := v.extras()
		extra.after = append(extra.after, f)
	}
}

// Connection returns a context that is the same for all requests of one
// connection, and ends when that does. It suits state that is kept for a client.
func (r *Request) Connection() context.Context {
	if r.invocation == nil {
		return context.Background()
	}
	return r.invocation.origin.ctx
}

// A HandlerOption changes how a method is served.
type HandlerOption func(*method)

// Borrowed makes a method's calls allocate nothing. In return the handler, and
// the server's interceptors, only borrow what they are given. The context, the
// request, its payload and a ReplyBuffer serve other calls once the handler has
// returned, so it must copy what it keeps. A ReplyBuffer still starts as zeros.
//
// Under the race detector borrowed memory is overwritten when the handler
// returns, so that a test shows a mistake.
var Borrowed HandlerOption = func(m *method) { m.borrowed = true }

// A Placer chooses the memory for a request's payload. It sees the request
// without its payload, and before any interceptor does. It returns size bytes,
// or an error with which the call fails.
//
// Unless done is nil, it is called as [Request.AfterReply] would, also if the
// handler never runs.
type Placer func(req *Request, size int) (payload []byte, done func(), err error)

// Place has every payload of a method put where place says, such as in a buffer
// that is aligned for O_DIRECT. A large one lands there without a copy if that
// lies in a [Region], except for those that a connection sends before it has
// had its first reply from the method.
func Place(place Placer) HandlerOption { return func(m *method) { m.place = place } }
