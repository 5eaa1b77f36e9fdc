package grpcbridge

import (
	"context"
	"errors"
	"io"
	"net"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/goverbs/goverbs/rpc"
)

// A clientStream is a [grpc.ClientStream] over one of rpc.
type clientStream struct {
	clientCall
	desc   *grpc.StreamDesc
	stream rpc.ClientStream
	ctx    context.Context // ends with the stream
	cancel context.CancelCauseFunc

	sendClosed bool                  // only the sender uses it
	sendErr    atomic.Pointer[error] // why a Send failed
	hasReply   bool                  // only the receiver uses it

	headerOnce sync.Once
	header     rpc.Metadata
	hasHeader  bool // the server has sent a header, a message or a clean end

	endOnce sync.Once
	outcome error // a status, or io.EOF
}

var errStreamClosed = rpc.Errorf(rpc.Canceled, "grpcbridge: the ClientConn was closed (%w)", net.ErrClosed)

func (b *bridge) newStream(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, _ grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
	s := &clientStream{clientCall: clientCall{bridge: b, method: method, options: options}, desc: desc}
	ctx, wire, err := s.begin(ctx, desc)
	if err != nil {
		s.end(nil, nil, err)
		return nil, err
	}
	s.ctx, s.cancel = context.WithCancelCause(ctx)
	stopWatching := context.AfterFunc(b.open, func() { s.cancel(errStreamClosed) })
	err = s.whenReady(s.ctx, conn, func() (err error) {
		s.stream, err = b.client.OpenStream(rpc.WithMetadata(s.ctx, wire), method)
		return err
	})
	if err != nil {
		stopWatching()
		s.cancel(nil)
		err = decodeStatus(nil, err)
		s.end(nil, nil, err)
		return nil, err
	}
	// The stream must end with its context, also if nobody calls RecvMsg again.
	context.AfterFunc(s.ctx, func() {
		stopWatching()
		_ = s.finish(s.contextStatus())
	})
	return s, nil
}

func (s *clientStream) contextStatus() error {
	if errors.Is(context.Cause(s.ctx), errStreamClosed) {
		return decodeStatus(nil, errStreamClosed)
	}
	return decodeStatus(nil, s.ctx.Err())
}

func (s *clientStream) Context() context.Context { return peer.NewContext(s.ctx, s.bridge.peer()) }

// Header gives no error, as in gRPC: RecvMsg has the status.
func (s *clientStream) Header() (metadata.MD, error) {
	s.awaitHeader()
	var header metadata.MD
	if s.hasHeader {
		header = headerOf(s.header)
	}
	return header, nil
}

func (s *clientStream) awaitHeader() {
	s.headerOnce.Do(func() {
		header, err := s.stream.Header()
		if err == nil {
			s.header, s.hasHeader = header, true
			s.observer.receivedHeader(header)
		}
	})
}

func (s *clientStream) Trailer() metadata.MD { return trailerOf(s.stream.Trailer()) }

// SendMsg returns a status only for a fault of this message. If the stream has
// ended it returns io.EOF, and RecvMsg has the status.
func (s *clientStream) SendMsg(message any) error {
	if s.sendClosed {
		return s.abort(status.Error(codes.Internal, "grpcbridge: SendMsg was called after CloseSend"))
	}
	data, err := s.encode(message)
	if err != nil {
		return s.abort(err)
	}
	if err := s.stream.Send(data); err != nil {
		return s.sendFailed(err)
	}
	s.observer.sent(message, len(data))
	if !s.desc.ClientStreams {
		return s.CloseSend()
	}
	return nil
}

func (s *clientStream) sendFailed(err error) error {
	if rpc.CodeOf(err) == rpc.ResourceExhausted && errors.Is(err, rpc.ErrNotSent) {
		return s.abort(decodeStatus(nil, err))
	}
	if !isEOF(err) {
		// If an interceptor of rpc failed the Send, the stream is still open. It
		// must not go on, and end well, without that message.
		s.sendErr.CompareAndSwap(nil, new(err))
		_ = s.stream.Close()
	}
	if !s.desc.ClientStreams {
		return nil // generated code would return io.EOF in place of the stream
	}
	return io.EOF
}

// abort ends the stream for a fault at this end, and returns that.
func (s *clientStream) abort(err error) error {
	_ = s.finish(err)
	return err
}

func (s *clientStream) CloseSend() error {
	if !s.sendClosed {
		s.sendClosed = true
		_ = s.stream.CloseSend() // RecvMsg has any failure
	}
	return nil
}

func (s *clientStream) RecvMsg(message any) error {
	if s.ctx.Err() != nil {
		return s.finish(s.contextStatus())
	}
	data, err := s.receive()
	if isEOF(err) && !s.desc.ServerStreams && !s.hasReply {
		err = status.Error(codes.Internal, "grpcbridge: the method has one reply, and the server sent none")
	}
	if err == nil {
		err = s.decode(data, message)
	}
	if err != nil {
		return s.finish(err)
	}
	s.hasReply = true
	if s.desc.ServerStreams {
		return nil
	}
	// The one reply counts only with the status that follows it.
	if _, err = s.receive(); err == nil {
		err = status.Error(codes.Internal, "grpcbridge: the method has one reply, and the server sent more")
	}
	if err := s.finish(err); !isEOF(err) {
		return err
	}
	return nil
}

// receive returns the next message, io.EOF or a status.
func (s *clientStream) receive() ([]byte, error) {
	s.awaitHeader()
	data, err := s.stream.Recv()
	if err == nil {
		return data, nil
	}
	if sendErr := s.sendErr.Load(); sendErr != nil {
		err = *sendErr
	}
	trailer := s.stream.Trailer()
	s.observer.receivedTrailer(trailer, err)
	if isEOF(err) {
		return nil, io.EOF
	}
	return nil, decodeStatus(trailer, err)
}

// finish ends the stream with a status or io.EOF, unless it has ended. It
// returns the outcome that came first.
func (s *clientStream) finish(outcome error) error {
	s.endOnce.Do(func() {
		s.outcome = outcome
		_ = s.stream.Close()
		s.awaitHeader()
		if isEOF(outcome) {
			outcome = nil
		}
		s.end(s.header, s.stream.Trailer(), outcome)
		s.cancel(nil)
	})
	return s.outcome
}

func isEOF(err error) bool { return err == io.EOF } //nolint:errorlint // only a bare one is a stream's clean end
