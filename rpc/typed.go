package rpc

import (
	"context"
	"encoding/json"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// A Codec turns values of one type into bytes and back. It must be safe for
// concurrent use. Package protocodec has one for protocol buffers.
type Codec[T any] interface {
	// Marshal encodes value. A codec that knows the size beforehand should fill
	// and return buffer(size), which it may call once.
	Marshal(value *T, buffer func(size int) []byte) ([]byte, error)
	// Unmarshal decodes data into value, which is zero. It may keep data, unless
	// the method is [Borrowed].
	Unmarshal(data []byte, value *T) error
}

// A Method is a method's name with the types of its request and reply. Declare
// it once, in a package that client and server share:
//
//	var Stat = rpc.JSONMethod[StatRequest, StatReply]("files.Stat")
type Method[In, Out any] struct {
	Name    string
	Request Codec[In]
	Reply   Codec[Out]
}

// JSONMethod returns a method whose request and reply travel as JSON.
func JSONMethod[In, Out any](name string) Method[In, Out] {
	return Method[In, Out]{Name: name, Request: jsonCodec[In]{}, Reply: jsonCodec[Out]{}}
}

type jsonCodec[T any] struct{}

func (jsonCodec[T]) Marshal(value *T, _ func(int) []byte) ([]byte, error) { return json.Marshal(value) }

func (jsonCodec[T]) Unmarshal(data []byte, value *T) error { return json.Unmarshal(data, value) }

// Call calls the method on c's server. A nil request stands for the zero value.
//
// Besides the errors of [Client.Call], a request that can't be encoded gives
// InvalidArgument, and a reply that can't be decoded, Internal.
func (m Method[In, Out]) Call(ctx context.Context, c *Client, in *In) (*Out, error) {
	out, _, err := m.Do(ctx, c, in)
	return out, err
}

// Do is [Method.Call] that also returns the reply's metadata, whether or not
// the handler failed. [WithMetadata] sets that of the request.
func (m Method[In, Out]) Do(ctx context.Context, c *Client, in *In) (*Out, Metadata, error) {
	request, err := m.Request.Marshal(orZero(in), newBuffer)
	if err != nil {
		return nil, nil, newError(InvalidArgument, "encoding the request of %s: %w", m.Name, err).unsent()
	}
	reply, md, err := c.call(ctx, m.Name, request, nil)
	if err != nil {
		return nil, md, err
	}
	out := new(Out)
	if err := m.Reply.Unmarshal(reply, out); err != nil {
		return nil, md, newError(Internal, "decoding the reply of %s: %w", m.Name, err)
	}
	return out, md, nil
}

func newBuffer(size int) []byte { return make([]byte, size) }

// Handle registers the method's handler, as [Server.Handle] does. The handler
// owns in, and finds the metadata with [RequestOf]. A request that can't be
// decoded fails with InvalidArgument, and never reaches it.
func (m Method[In, Out]) Handle(s *Server, handler func(ctx context.Context, in *In) (*Out, error), options ...HandlerOption) {
	if handler == nil || m.Request == nil || m.Reply == nil {
		panic("rpc: the handler or a codec of " + wire.Printable(m.Name) + " is nil")
	}
	s.Handle(m.Name, func(ctx context.Context, req *Request) ([]byte, error) {
		in := new(In)
		if err := m.Request.Unmarshal(req.Payload, in); err != nil {
			return nil, Errorf(InvalidArgument, "decoding the request of %s: %w", m.Name, err)
		}
		out, err := handler(context.WithValue(ctx, requestKey{}, req), in)
		if err != nil {
			return nil, err
		}
		reply, err := m.Reply.Marshal(orZero(out), req.ReplyBuffer)
		if err != nil {
			return nil, Errorf(Internal, "encoding the reply of %s: %w", m.Name, err)
		}
		return reply, nil
	}, options...)
}

type requestKey struct{}

// RequestOf returns the call that the handler of a [Method] or a [StreamMethod]
// is serving, for its metadata and peer. For any other context it returns nil.
func RequestOf(ctx context.Context) *Request {
	req, _ := ctx.Value(requestKey{}).(*Request)
	return req
}

func orZero[T any](value *T) *T {
	if value == nil {
		return new(T)
	}
	return value
}
