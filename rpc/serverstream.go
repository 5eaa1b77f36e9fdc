package rpc

import (
	"context"
	"io"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// A StreamHandler serves a stream, which ends when it returns. Its error is the
// stream's status, and req.ReplyMetadata its trailer. The request has no payload.
//
// The context ends when the client's does, or the connection is lost. It has no
// deadline unless the client set one.
type StreamHandler func(ctx context.Context, req *Request, stream ServerStream) error

// A StreamServerInterceptor wraps the handlers of streams, also of unknown
// methods. To see the messages it gives next a ServerStream of its own.
type StreamServerInterceptor func(ctx context.Context, req *Request, stream ServerStream, next StreamHandler) error

// A ServerStream is the server's end of a stream of messages. One goroutine may
// send while another receives.
type ServerStream interface {
	// Send returns once message is on its way, and its memory free again. It
	// waits while the client is behind with reading.
	Send(message []byte) error
	// Recv returns the next message, which is the handler's to keep. It returns
	// io.EOF only after the client's CloseSend.
	Recv() ([]byte, error)
	// SendHeader sends metadata at once. It may be called once, before any Send.
	SendHeader(md Metadata) error
}

type serverStream struct {
	stream
	owner   *serverConn
	call    *serverCall // valid until ended
	ctx     context.Context
	cancel  context.CancelFunc
	stop    func() bool // ends the watch on the deadline
	ended   bool        // no more messages go either way
	failure *Error      // why, if the handler has not returned
}

func (c *serverConn) openStreamLocked(call *serverCall) {
	st := &serverStream{owner: c, call: call}
	st.init(&c.conn, call.id)
	st.inPlace = true
	if call.flags&wire.NoTimeout != 0 {
		st.ctx, st.cancel = context.WithCancel(context.Background())
	} else {
		st.ctx, st.cancel = context.WithDeadline(context.Background(), call.deadline.time())
	}
	st.stop = context.AfterFunc(st.ctx, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		st.failLocked(contextError(st.ctx))
	})
	call.stream, call.state = st, callRunning
	go call.runAlone()
}

func (st *serverStream) SendHeader(md Metadata) error {
	head, err := appendMetadata(nil, md)
	if err != nil {
		return err
	}
	st.sending.Lock()
	defer st.sending.Unlock()
	if st.hasSent {
		return newError(FailedPrecondition, "SendHeader must come before any Send, and only once")
	}
	st.conn.mu.Lock()
	defer st.conn.mu.Unlock()
	return st.sendLocked(wire.KindHeader, head, nil)
}

// checkBetweenItemsLocked refuses a frame that must not come inside an item, or
// after CloseSend.
func (st *serverStream) checkBetweenItemsLocked() error {
	if in := st.call.in; st.recvErr != nil || in != nil && in.unannounced() > 0 {
		return wire.Violation("a stream went on inside a message, or after its end")
	}
	return nil
}

func (st *serverStream) signalLocked(s wire.Signal) error {
	switch s.Kind {
	case wire.KindProceed:
		st.proceedLocked()
		return nil
	case wire.KindWindow:
		return st.growLocked(s.Count)
	default:
		err := st.checkBetweenItemsLocked()
		if err == nil {
			st.recvErr = io.EOF
			st.readable.Broadcast()
		}
		return err
	}
}

func (st *serverStream) cancelLocked(code Code) {
	if err := st.conn.err; err != nil {
		st.failLocked(newError(Canceled, "the connection to %s was lost: %w", st.conn.info.Remote, err))
	} else {
		st.failLocked(newError(code, "the client gave the stream up"))
	}
}

// failLocked ends the messages. The stream's status is then this failure,
// whatever the handler returns.
func (st *serverStream) failLocked(failure *Error) {
	if !st.ended {
		st.failure = failure
		if cut := st.endLocked(failure); cut {
			// The client has its Rooms back, however long the handler takes.
			st.conn.signalLocked(wire.Signal{Kind: wire.KindAbortItem, ID: st.id})
			st.conn.sendSoonLocked()
		}
	}
}

func (st *serverStream) endLocked(err *Error) (cut bool) {
	st.ended = true
	st.recvErr = err
	for st.items.Len() > 0 {
		st.owner.stopReceivingLocked(st.items.Pop().in)
	}
	st.readable.Broadcast()
	st.stop()
	// A deadline that the client saw first ends the context by itself, as such.
	if _, has := st.ctx.Deadline(); !has || err.Code != DeadlineExceeded {
		st.cancel()
	}
	return st.stopSendingLocked(err)
}

// finishLocked follows the handler's return.
func (st *serverStream) finishLocked() {
	call := st.call
	if st.failure != nil {
		head := call.head
		call.fail(st.failure.Code, st.failure.Message)
		call.head = head
	} else if cut := st.endLocked(newError(Canceled, "the stream's handler has returned")); cut && call.code == OK {
		call.fail(Internal, "the handler returned in the middle of a Send")
	}
	st.cancel()
}
