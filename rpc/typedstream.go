package rpc

import (
	"context"
	"errors"
	"iter"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// A StreamMethod is a stream's name with the types of the messages that the
// client and the server send. Declare it as a [Method] is declared:
//
//	var Watch = rpc.JSONStream[Filter, Event]("files.Watch")
type StreamMethod[In, Out any] Method[In, Out]

// JSONStream returns a stream method whose messages travel as JSON.
func JSONStream[In, Out any](name string) StreamMethod[In, Out] {
	return StreamMethod[In, Out](JSONMethod[In, Out](name))
}

// A TypedClientStream is a [ClientStream] that sends In and receives Out.
type TypedClientStream[In, Out any] struct {
	ClientStream
	method StreamMethod[In, Out]
}

// A TypedServerStream is a [ServerStream] that receives In and sends Out.
type TypedServerStream[In, Out any] struct {
	ServerStream
	method StreamMethod[In, Out]
}

// Open opens the stream on c's server, as [Client.OpenStream] does.
func (m StreamMethod[In, Out]) Open(ctx context.Context, c *Client) (*TypedClientStream[In, Out], error) {
	stream, err := c.OpenStream(ctx, m.Name)
	if err != nil {
		return nil, err
	}
	return &TypedClientStream[In, Out]{stream, m}, nil
}

// Range sends one message, and yields the server's messages. A failure is the
// last thing that it yields. Leaving the loop cancels the stream.
//
//	for event, err := range Watch.Range(ctx, client, filter) {
func (m StreamMethod[In, Out]) Range(ctx context.Context, c *Client, in *In) iter.Seq2[*Out, error] {
	return func(yield func(*Out, error) bool) {
		stream, err := m.Open(ctx, c)
		if err != nil {
			yield(nil, err)
			return
		}
		defer stream.Close()
		// If the stream has ended, Recv has its messages and its status.
		if err := stream.Send(in); errors.Is(err, ErrNotSent) {
			yield(nil, err)
			return
		}
		_ = stream.CloseSend()
		stream.All()(yield)
	}
}

// Handle registers the stream's handler, as [Server.HandleStream] does. The
// handler finds the metadata with [RequestOf].
func (m StreamMethod[In, Out]) Handle(s *Server, handler func(ctx context.Context, stream *TypedServerStream[In, Out]) error) {
	if handler == nil || m.Request == nil || m.Reply == nil {
		panic("rpc: the handler or a codec of " + wire.Printable(m.Name) + " is nil")
	}
	s.HandleStream(m.Name, func(ctx context.Context, req *Request, stream ServerStream) error {
		return handler(context.WithValue(ctx, requestKey{}, req), &TypedServerStream[In, Out]{stream, m})
	})
}

// Send encodes and sends a message. One that can't be encoded gives InvalidArgument.
func (s *TypedClientStream[In, Out]) Send(in *In) error {
	return sendTyped(s.ClientStream.Send, s.method.Request, in, s.method.Name, InvalidArgument)
}

// Recv receives and decodes a message. One that can't be decoded gives Internal.
func (s *TypedClientStream[In, Out]) Recv() (*Out, error) {
	return recvTyped(s.ClientStream.Recv, s.method.Reply, s.method.Name, Internal)
}

// All is [Messages] of Recv.
func (s *TypedClientStream[In, Out]) All() iter.Seq2[*Out, error] { return Messages(s.Recv) }

// Send encodes and sends a message. One that can't be encoded gives Internal.
func (s *TypedServerStream[In, Out]) Send(out *Out) error {
	return sendTyped(s.ServerStream.Send, s.method.Reply, out, s.method.Name, Internal)
}

// Recv receives and decodes a message. One that can't be decoded gives InvalidArgument.
func (s *TypedServerStream[In, Out]) Recv() (*In, error) {
	return recvTyped(s.ServerStream.Recv, s.method.Request, s.method.Name, InvalidArgument)
}

// All is [Messages] of Recv.
func (s *TypedServerStream[In, Out]) All() iter.Seq2[*In, error] { return Messages(s.Recv) }

func sendTyped[T any](send func([]byte) error, codec Codec[T], value *T, method string, code Code) error {
	message, err := codec.Marshal(orZero(value), newBuffer)
	if err != nil {
		return newError(code, "encoding a message of %s: %w", method, err).unsent()
	}
	return send(message)
}

func recvTyped[T any](recv func() ([]byte, error), codec Codec[T], method string, code Code) (*T, error) {
	message, err := recv()
	if err != nil {
		return nil, err
	}
	value := new(T)
	if err := codec.Unmarshal(message, value); err != nil {
		// Not wrapped: a codec's io.EOF must not pass for the stream's end.
		return nil, newError(code, "decoding a message of %s: %s", method, err.Error())
	}
	return value, nil
}
