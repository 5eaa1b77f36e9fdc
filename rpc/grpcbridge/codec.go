package grpcbridge

import (
	"reflect"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	protoencoding "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

// A codec encodes into buffer(size) if it can, and may keep what it decodes.
type codec interface {
	marshal(message any, buffer func(size int) []byte) ([]byte, error)
	unmarshal(data []byte, message any) error
}

func newBuffer(size int) []byte { return make([]byte, size) }

// encode and decode name the message, in their errors, as what.
func encode(c codec, what string, message any, buffer func(size int) []byte) ([]byte, error) {
	if message == nil { // gRPC sends that as an empty message
		return nil, nil
	}
	data, err := c.marshal(message, buffer)
	if err != nil {
		return nil, status.Errorf(codes.Internal, "grpcbridge: encoding the %s: %v", what, err)
	}
	return data, nil
}

func decode(c codec, what string, data []byte, message any) error {
	if err := c.unmarshal(data, message); err != nil {
		return status.Errorf(codes.Internal, "grpcbridge: decoding the %s: %v", what, err)
	}
	return nil
}

// defaultCodec is looked up once, since gRPC lets only init functions register one.
var defaultCodec = sync.OnceValues(func() (codec, error) { return registeredCodec(protoencoding.Name) })

func codecNamed(name string) (codec, error) {
	if name == "" {
		return defaultCodec()
	}
	return registeredCodec(name)
}

func registeredCodec(name string) (codec, error) {
	if c := encoding.GetCodec(name); c != nil {
		return codecV1{c}, nil
	}
	c := encoding.GetCodecV2(name)
	if c == nil {
		return nil, status.Errorf(codes.Internal, "grpcbridge: no codec is registered for the content subtype %q", name)
	}
	if t := reflect.TypeOf(c); t.Kind() == reflect.Pointer && t.Elem().PkgPath() == "google.golang.org/grpc/encoding/proto" {
		return stockCodec{codecV2{c}}, nil
	}
	return codecV2{c}, nil
}

type codecV1 struct {
	codec interface {
		Marshal(message any) ([]byte, error)
		Unmarshal(data []byte, message any) error
	}
}

func (c codecV1) marshal(message any, _ func(int) []byte) ([]byte, error) {
	return c.codec.Marshal(message)
}

func (c codecV1) unmarshal(data []byte, message any) error { return c.codec.Unmarshal(data, message) }

type codecV2 struct{ codec encoding.CodecV2 }

// marshal copies the codec's buffers, which go back to its pool.
func (c codecV2) marshal(message any, buffer func(int) []byte) ([]byte, error) {
	parts, err := c.codec.Marshal(message)
	if err != nil {
		return nil, err
	}
	defer parts.Free()
	data := buffer(parts.Len())
	parts.CopyTo(data)
	return data, nil
}

func (c codecV2) unmarshal(data []byte, message any) error {
	return c.codec.Unmarshal(mem.BufferSlice{mem.SliceBuffer(data)}, message)
}

// stockCodec does the work of gRPC's own protobuf codec without that copy.
type stockCodec struct{ general codecV2 }

func (c stockCodec) marshal(message any, buffer func(int) []byte) ([]byte, error) {
	if m, ok := message.(proto.Message); ok {
		return proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(buffer(proto.Size(m))[:0], m)
	}
	return c.general.marshal(message, buffer)
}

func (c stockCodec) unmarshal(data []byte, message any) error {
	if m, ok := message.(proto.Message); ok {
		return proto.Unmarshal(data, m)
	}
	return c.general.unmarshal(data, message)
}
