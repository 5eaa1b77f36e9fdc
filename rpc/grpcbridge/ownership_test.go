package grpcbridge_test

import (
	"bytes"
	"context"
	"strconv"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/grpcbridge"
)

// The messages of these codecs are their payloads' bodies, which they don't copy.
type (
	aliasingV1 struct{}
	aliasingV2 struct{}
)

func init() {
	encoding.RegisterCodec(aliasingV1{})
	encoding.RegisterCodecV2(aliasingV2{})
}

func (aliasingV1) Name() string { return "aliasing1" }
func (aliasingV2) Name() string { return "aliasing2" }

func (aliasingV1) Marshal(message any) ([]byte, error) {
	return message.(interface{ GetPayload() *testpb.Payload }).GetPayload().GetBody(), nil
}

func (aliasingV1) Unmarshal(data []byte, message any) error {
	m := message.(proto.Message).ProtoReflect()
	payload := m.Mutable(m.Descriptor().Fields().ByName("payload")).Message().Interface()
	payload.(*testpb.Payload).Body = data
	return nil
}

func (aliasingV2) Marshal(message any) (mem.BufferSlice, error) {
	data, err := aliasingV1{}.Marshal(message)
	return mem.BufferSlice{mem.SliceBuffer(data)}, err
}

func (aliasingV2) Unmarshal(data mem.BufferSlice, message any) error {
	data.Ref()
	return aliasingV1{}.Unmarshal(data[0].ReadOnlyData(), message)
}

const keptCalls = 40

// body differs for each i, and has sizes that travel in every way.
func body(i int) []byte {
	return bytes.Repeat([]byte{byte(i)}, []int{10, 1000, 16 << 10, 300 << 10}[i%4])
}

func TestCodecsMayKeepWhatTheyDecode(t *testing.T) {
	for _, codec := range []string{"aliasing1", "aliasing2"} {
		kept := make(chan *testpb.Payload, 4*keptCalls)
		s := service{
			unary: func(_ context.Context, in *request) (*reply, error) {
				kept <- in.GetPayload()
				return &reply{Payload: in.GetPayload()}, nil
			},
			duplex: func(stream duplexStream) error {
				for range keptCalls {
					in := check.Must(stream.Recv())
					kept <- in.GetPayload()
					check.OK(t, stream.Send(&streamReply{Payload: in.GetPayload()}))
				}
				return nil
			},
		}
		s.client.CallOptions = []grpc.CallOption{grpc.CallContentSubtype(codec)}
		stub := testpb.NewTestServiceClient(overBridge(t, s))
		stream := check.Must(stub.FullDuplexCall(t.Context()))
		for i := range keptCalls {
			payload := &testpb.Payload{Body: body(i)}
			kept <- check.Must(stub.UnaryCall(t.Context(), &request{Payload: payload})).GetPayload()
			check.OK(t, stream.Send(&streamRequest{Payload: payload}))
			kept <- check.Must(stream.Recv()).GetPayload()
			clear(payload.GetBody())
		}
		for i := range 4 * keptCalls {
			if !bytes.Equal((<-kept).GetBody(), body(i/4)) {
				t.Errorf("%s: message %d of round %d has changed", codec, i%4, i/4)
			}
		}
	}
}

func TestInterceptorsAndHandlersMayKeepWhatTheyGet(t *testing.T) {
	var calls []*rpc.Call
	keepCall := func(ctx context.Context, call *rpc.Call, next rpc.Invoker) error {
		calls = append(calls, call)
		return next(ctx, call)
	}
	contexts := make(chan context.Context, keptCalls)
	_, url := serve(t, service{unary: func(ctx context.Context, in *request) (*reply, error) {
		contexts <- ctx
		return &reply{Payload: in.GetPayload()}, nil
	}}, anyPort)
	_, conn := dial(t, url, rpc.Config{Client: rpc.ClientConfig{Interceptors: []rpc.ClientInterceptor{keepCall}}}, grpcbridge.ClientConfig{})
	for i := range keptCalls {
		ctx := metadata.AppendToOutgoingContext(t.Context(), "call", strconv.Itoa(i))
		check.Must(testpb.NewTestServiceClient(conn).UnaryCall(ctx, &request{Payload: &testpb.Payload{Body: body(i)}}))
	}
	for i, call := range calls {
		in, out := new(request), new(reply)
		check.OK(t, proto.Unmarshal(call.Request, in))
		check.OK(t, proto.Unmarshal(call.Reply, out))
		if !bytes.Equal(in.GetPayload().GetBody(), body(i)) || !bytes.Equal(out.GetPayload().GetBody(), body(i)) || call.Metadata.Get("call") != strconv.Itoa(i) {
			t.Errorf("call %d has changed", i)
		}
		ctx := <-contexts
		if got := metadata.ValueFromIncomingContext(ctx, "call"); ctx.Err() == nil || got[0] != strconv.Itoa(i) {
			t.Errorf("the context of call %d has the error %v, and the metadata of call %s", i, ctx.Err(), got)
		}
		check.Says(t, grpc.SetTrailer(ctx, metadata.Pairs("late", "yes")), "after the handler had returned")
	}
}
