package rpc

import (
	"context"
	"io"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// A ClientStream is the client's end of a stream of messages. One goroutine may
// send while another receives.
//
// A stream holds its place on the connection until the server ends it, its
// context ends, or it is closed.
type ClientStream interface {
	// Send returns once message is on its way, and its memory free again. It
	// waits while the handler is behind with reading. Once the stream has ended
	// it returns the failure, or io.EOF if the handler returned nil.
	Send(message []byte) error
	// CloseSend tells the handler that no more messages come.
	CloseSend() error
	// Recv returns the next message, which is the caller's to keep. After the
	// last it returns io.EOF if the handler returned nil, and otherwise an [*Error].
	Recv() ([]byte, error)
	// Header waits for what the handler gave to SendHeader. That is nil if a
	// message or the end came first; the error is then the stream's failure.
	Header() (Metadata, error)
	// Trailer returns the handler's ReplyMetadata, once Recv has returned an error.
	Trailer() Metadata
	// Close cancels the stream, unless it has ended.
	Close() error
}

// A StreamOpener opens a stream.
type StreamOpener func(ctx context.Context, method string) (ClientStream, error)

// A StreamClientInterceptor wraps the opening of streams. To see their messages
// it returns a ClientStream that wraps that of next.
type StreamClientInterceptor func(ctx context.Context, method string, next StreamOpener) (ClientStream, error)

// OpenStream begins a stream with the handler that [Server.HandleStream] has
// for method. The context covers the whole stream, and [WithMetadata] sets its
// metadata. A stream gets no default deadline.
//
// It waits for a connection that has room for another stream, but not for the
// server: a refusal, such as Unimplemented, comes from Recv.
func (c *Client) OpenStream(ctx context.Context, method string) (ClientStream, error) {
	return c.open(ctx, method)
}

func (c *Client) openStream(ctx context.Context, method string) (ClientStream, error) {
	st := new(clientStream)
	if err := c.do(ctx, &Call{Method: method, opens: st}); err != nil {
		return nil, err
	}
	return st, nil
}

type clientStream struct {
	stream
	owner           *clientConn
	stop            func() bool // ends the watch on the context
	header, trailer Metadata
	hasHeader       bool
	ended           bool
}

// openedLocked turns the call in s, whose Request is on its way, into its stream.
func (c *clientConn) openedLocked(s *clientSlot) {
	call := s.call
	st, ctx := call.opens, call.ctx
	st.init(&c.conn, s.id)
	st.owner = c
	c.tally.streamsBegun++
	st.stop = context.AfterFunc(ctx, func() { st.cancel(contextError(ctx)) })
	s.call, s.stream = nil, st
	c.subchannel.endLocked(call, nil)
}

func (st *clientStream) headerLocked(head []byte) (err error) {
	if st.hasHeader {
		return unexpected(wire.KindHeader)
	}
	st.hasHeader = true
	st.header, err = wire.ParseMetadata(head)
	st.readable.Broadcast()
	return err
}

// endLocked ends the stream with a failure, or nil. The messages that are whole
// can still be read.
func (st *clientStream) endLocked(failure *Error) {
	whole := st.items.Len()
	st.items.DeleteFunc(func(it item) bool { return !it.whole() })
	if failure == nil && st.items.Len() < whole {
		failure = newError(Internal, "the stream ended in the middle of a message")
	}
	code := OK
	st.recvErr = io.EOF
	if failure != nil {
		code, st.recvErr = failure.Code, failure
	}
	st.ended = true
	st.stop()
	st.stopSendingLocked(st.recvErr)
	st.readable.Broadcast()
	st.conn.tally.finishStream(code)
}

func (st *clientStream) cancel(failure *Error) {
	c := st.owner
	c.mu.Lock()
	defer c.mu.Unlock()
	if st.ended {
		return
	}
	st.items.DeleteFunc(func(item) bool { return true })
	st.endLocked(failure)
	c.cancelLocked(c.slotLocked(st.id), failure.Code)
}

func (st *clientStream) Close() error {
	st.cancel(&Error{Code: Canceled, Message: "the stream was closed"})
	return nil
}

func (st *clientStream) CloseSend() error {
	st.sending.Lock()
	defer st.sending.Unlock()
	c := st.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if st.sendErr == nil {
		st.sendErr = newError(FailedPrecondition, "Send was called after CloseSend").unsent()
		c.signalLocked(wire.Signal{Kind: wire.KindCloseSend, ID: st.id})
		c.sendLocked()
	}
	return nil
}

func (st *clientStream) Header() (Metadata, error) {
	st.conn.mu.Lock()
	defer st.conn.mu.Unlock()
	for !st.hasHeader && !st.ended {
		st.readable.Wait()
	}
	if failure, failed := st.recvErr.(*Error); failed && !st.hasHeader { //nolint:errorlint // endLocked sets it bare
		return nil, failure
	}
	return st.header, nil
}

func (st *clientStream) Trailer() Metadata {
	st.conn.mu.Lock()
	defer st.conn.mu.Unlock()
	return st.trailer
}
