package grpcbridge

import (
	"context"
	"io"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

// A serverStream is a [grpc.ServerStream] over one of rpc.
type serverStream struct {
	call       *serverCall
	desc       *grpc.StreamDesc
	ctx        context.Context
	cancel     context.CancelFunc
	failure    atomic.Pointer[error]
	hasRequest bool // only the receiver uses it
}

func (s *serverStream) Context() context.Context { return s.ctx }

func (s *serverStream) SetHeader(md metadata.MD) error { return s.call.SetHeader(md) }

func (s *serverStream) SendHeader(md metadata.MD) error { return s.call.SendHeader(md) }

// SetTrailer can't return an error, so a malformed trailer fails the stream.
func (s *serverStream) SetTrailer(md metadata.MD) { _ = s.settle(s.call.SetTrailer(md)) }

func (s *serverStream) SendMsg(message any) error {
	if err := s.failed(); err != nil {
		return err
	}
	return s.settle(s.send(message))
}

func (s *serverStream) send(message any) error {
	c := s.call
	data, err := encode(c.codec, "reply", message, newBuffer)
	if err != nil {
		return err
	}
	if err := c.ensureHeader(); err != nil {
		return err
	}
	if err := c.stream.Send(data); err != nil {
		return decodeStatus(nil, err)
	}
	c.observer.sent(message, len(data))
	return nil
}

func (s *serverStream) RecvMsg(message any) error {
	if err := s.failed(); err != nil {
		return err
	}
	return s.settle(s.receiveInto(message))
}

func (s *serverStream) receiveInto(message any) error {
	data, err := s.receive()
	if isEOF(err) && !s.desc.ClientStreams && !s.hasRequest {
		return status.Error(codes.Internal, "grpcbridge: the method has one request, and the client sent none")
	}
	if err != nil {
		return err
	}
	s.hasRequest = true
	if err := s.call.decode(data, message); err != nil || s.desc.ClientStreams {
		return err
	}
	switch _, err := s.receive(); {
	case err == nil:
		return status.Error(codes.Internal, "grpcbridge: the method has one request, and the client sent more")
	case isEOF(err):
		return nil
	default:
		return err
	}
}

// receive returns the next message, io.EOF or a status.
func (s *serverStream) receive() ([]byte, error) {
	data, err := s.call.stream.Recv()
	switch {
	case err == nil:
		return data, nil
	case isEOF(err):
		return nil, io.EOF
	}
	return nil, decodeStatus(nil, err)
}

// settle returns err. As in gRPC, the first failure is the stream's status,
// whatever the handler returns, so that a lost message never goes unnoticed.
func (s *serverStream) settle(err error) error {
	if err == nil || isEOF(err) {
		return err
	}
	s.failure.CompareAndSwap(nil, new(err))
	if status.Code(err) != codes.DeadlineExceeded { // that ends the context by itself, as such
		s.cancel()
	}
	return err
}

func (s *serverStream) failed() error {
	if failure := s.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}
