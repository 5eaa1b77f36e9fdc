// Package protocodec gives typed calls of package rpc protocol buffers. It
// stands apart so that only the programs that use it link the protobuf runtime.
package protocodec

import (
	"google.golang.org/protobuf/proto"

	"github.com/goverbs/goverbs/rpc"
)

// Message is a pointer to the generated type T.
type Message[T any] interface {
	*T
	proto.Message
}

// Method returns a method whose request and reply are protocol buffers. The
// last two type arguments are inferred:
//
//	var Read = protocodec.Method[pb.ReadRequest, pb.ReadReply]("blocks.Read")
func Method[In, Out any, PIn Message[In], POut Message[Out]](name string) rpc.Method[In, Out] {
	return rpc.Method[In, Out]{Name: name, Request: codec[In, PIn]{}, Reply: codec[Out, POut]{}}
}

// Stream is [Method] for a stream.
func Stream[In, Out any, PIn Message[In], POut Message[Out]](name string) rpc.StreamMethod[In, Out] {
	return rpc.StreamMethod[In, Out](Method[In, Out, PIn, POut](name))
}

type codec[T any, P Message[T]] struct{}

func (codec[T, P]) Marshal(value *T, buffer func(size int) []byte) ([]byte, error) {
	room := buffer(proto.Size(P(value)))
	return proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(room[:0], P(value))
}

func (codec[T, P]) Unmarshal(data []byte, value *T) error { return proto.Unmarshal(data, P(value)) }
