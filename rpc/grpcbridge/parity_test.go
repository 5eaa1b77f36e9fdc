package grpcbridge_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/testing/protocmp"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func TestMessagesOutliveLaterCalls(t *testing.T) {
	likeGRPC(t, service{}, func(t *testing.T, stub testpb.TestServiceClient) {
		var callers sync.WaitGroup
		for fill := range byte(4) {
			callers.Go(func() {
				var want, got [][]byte
				for i, size := range []int{0, 1, 8192, 1 << 20, 100, 20_000, 100} {
					body := bytes.Repeat([]byte{fill<<4 + byte(i)}, size)
					out := check.Must(stub.UnaryCall(t.Context(), &request{Payload: &testpb.Payload{Body: body}}))
					want, got = append(want, body), append(got, out.GetPayload().GetBody())
				}
				if !slices.EqualFunc(want, got, bytes.Equal) {
					t.Error("a reply differs from its request")
				}
			})
		}
		callers.Wait()
	})
}

func TestStatuses(t *testing.T) {
	detailed := check.Must(status.New(codes.Aborted, "try 再").WithDetails(&testpb.Payload{Body: []byte{0, 255}}, &testpb.Empty{}))
	type test struct {
		returned error
		want     *status.Status
	}
	tests := []test{
		{detailed.Err(), detailed},
		{errors.New("plain"), status.New(codes.Unknown, "plain")},
		{context.Canceled, status.FromContextError(context.Canceled)},
		{context.DeadlineExceeded, status.FromContextError(context.DeadlineExceeded)},
		{fmt.Errorf("a: %w", status.Error(codes.NotFound, "b")), status.New(codes.NotFound, "a: rpc error: code = NotFound desc = b")},
	}
	for _, code := range []codes.Code{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 99, 1 << 16} {
		tests = append(tests, test{status.Error(code, "two\nlines"), status.New(code, "two\nlines")})
	}
	fail := func(_ context.Context, in *request) (*reply, error) { return nil, tests[in.GetResponseSize()].returned }
	likeGRPC(t, service{unary: fail}, func(t *testing.T, stub testpb.TestServiceClient) {
		for i, test := range tests {
			_, err := stub.UnaryCall(t.Context(), &request{ResponseSize: int32(i)})
			if diff := cmp.Diff(test.want.Proto(), status.Convert(err).Proto(), protocmp.Transform()); diff != "" || !errors.Is(err, test.want.Err()) {
				t.Errorf("%v arrived as %v:\n%s", test.returned, err, diff)
			}
		}
		_, err := stub.EmptyCall(t.Context(), &testpb.Empty{})
		wantStatus(t, err, codes.Unimplemented, "EmptyCall")
	})
}

type token struct {
	secure bool
	err    error
}

func (c token) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"Authorization": "test"}, c.err
}

func (c token) RequireTransportSecurity() bool { return c.secure }

func TestMetadata(t *testing.T) {
	mirror := func(ctx context.Context, in *request) (*reply, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		method, _ := grpc.Method(ctx)
		from, _ := peer.FromContext(ctx)
		err := errors.Join(
			grpc.SetHeader(ctx, metadata.MD{"both": md["text"]}),
			grpc.SendHeader(ctx, metadata.MD{"seen": append(md["authorization"], method, from.Addr.(*net.TCPAddr).IP.String())}),
			grpc.SetTrailer(ctx, metadata.MD{"both": {"trailer"}, "raw-bin": md["raw-bin"]}))
		if grpc.SetHeader(ctx, metadata.Pairs("both", "late")) == nil {
			t.Error("a header was set after SendHeader")
		}
		return &reply{}, errors.Join(err, status.Error(codes.Code(in.GetResponseSize()), "asked for"))
	}
	likeGRPC(t, service{unary: mirror}, func(t *testing.T, stub testpb.TestServiceClient) {
		ctx := metadata.AppendToOutgoingContext(t.Context(), "Text", "one", "text", "two", "raw-bin", "\x00\xff\n")
		for _, code := range []codes.Code{codes.OK, codes.NotFound} {
			var header, trailer metadata.MD
			var server peer.Peer
			var finished []codes.Code
			_, err := stub.UnaryCall(ctx, &request{ResponseSize: int32(code)}, grpc.Header(&header), grpc.Trailer(&trailer), grpc.Peer(&server),
				grpc.PerRPCCredentials(token{}), grpc.OnFinish(func(err error) { finished = append(finished, status.Code(err)) }))
			wantStatus(t, err, code, "")
			header.Delete("content-type")
			want := []metadata.MD{
				{"both": {"one", "two"}, "seen": {"test", testpb.TestService_UnaryCall_FullMethodName, "127.0.0.1"}},
				{"both": {"trailer"}, "raw-bin": {"\x00\xff\n"}},
			}
			if diff := cmp.Diff(want, []metadata.MD{header, trailer}); diff != "" {
				t.Errorf("with %v (-want +got):\n%s", code, diff)
			}
			if !server.Addr.(*net.TCPAddr).IP.IsLoopback() || !slices.Equal(finished, []codes.Code{code}) {
				t.Errorf("the peer is %v, and OnFinish saw %v", server.Addr, finished)
			}
		}
		for _, bad := range []metadata.MD{{"a b": {"x"}}, {"text": {"\n"}}, {"": {"x"}}} {
			_, err := stub.UnaryCall(metadata.NewOutgoingContext(t.Context(), bad), &request{})
			wantStatus(t, err, codes.Internal, "")
		}
		_, err := stub.UnaryCall(ctx, &request{}, grpc.PerRPCCredentials(token{secure: true}))
		wantStatus(t, err, codes.Unauthenticated, "")
		for failure, want := range map[error]codes.Code{
			errors.New("no token"):                      codes.Internal,
			status.Error(codes.NotFound, "no token"):    codes.Internal,
			status.Error(codes.Unavailable, "no token"): codes.Unavailable,
		} {
			_, err := stub.UnaryCall(ctx, &request{}, grpc.PerRPCCredentials(token{err: failure}))
			wantStatus(t, err, want, "no token")
		}
	})
}

func TestDeadlineAndCancellationReachTheHandler(t *testing.T) {
	contexts := make(chan context.Context, 1)
	wait := func(ctx context.Context, in *request) (*reply, error) {
		if in.GetFillUsername() {
			contexts <- ctx
		}
		<-ctx.Done()
		return nil, ctx.Err()
	}
	likeGRPC(t, service{unary: wait}, func(t *testing.T, stub testpb.TestServiceClient) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		ended := make(chan error)
		go func() { _, err := stub.UnaryCall(ctx, &request{FillUsername: true}); ended <- err }()
		handlers := <-contexts
		if deadline, _ := handlers.Deadline(); time.Until(deadline).Round(10*time.Minute) != time.Hour {
			t.Errorf("the handler's deadline is %v away", time.Until(deadline))
		}
		cancel()
		wantStatus(t, <-ended, codes.Canceled, "")
		<-handlers.Done()

		ctx, cancel = context.WithTimeout(t.Context(), 20*time.Millisecond)
		defer cancel()
		_, err := stub.UnaryCall(ctx, &request{})
		wantStatus(t, err, codes.DeadlineExceeded, "")
	})
}

func TestAKeptContextStaysEnded(t *testing.T) {
	contexts := make(chan context.Context, 1)
	keep := func(ctx context.Context, _ *request) (*reply, error) {
		select {
		case earlier := <-contexts:
			<-earlier.Done()
		default:
		}
		contexts <- ctx
		return &reply{}, ctx.Err()
	}
	likeGRPC(t, service{unary: keep}, func(t *testing.T, stub testpb.TestServiceClient) {
		for range 20 {
			check.Must(stub.UnaryCall(t.Context(), &request{}))
		}
	})
}

func TestInterceptorsNestInOrder(t *testing.T) {
	var s service
	for _, name := range []string{"a", "b", "c"} {
		s.client.Interceptors = append(s.client.Interceptors, func(ctx context.Context, method string, in, out any, conn *grpc.ClientConn, next grpc.UnaryInvoker, options ...grpc.CallOption) error {
			err := next(ctx, method, in, out, conn, options...)
			out.(*reply).Username += " client-" + name
			return err
		})
		s.server.Interceptors = append(s.server.Interceptors, func(ctx context.Context, in any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			if info.FullMethod != testpb.TestService_UnaryCall_FullMethodName {
				t.Errorf("the method is %q", info.FullMethod)
			}
			out, err := next(ctx, in)
			out.(*reply).Username += " server-" + name
			return out, err
		})
	}
	likeGRPC(t, s, func(t *testing.T, stub testpb.TestServiceClient) {
		if got := check.Must(stub.UnaryCall(t.Context(), &request{})).GetUsername(); got != " server-c server-b server-a client-c client-b client-a" {
			t.Errorf("they returned in the order%s", got)
		}
	})
}

// jsonCodec signs the replies that it encodes.
type jsonCodec struct{}

func init() { encoding.RegisterCodec(jsonCodec{}) }

func (jsonCodec) Name() string { return "json" }

func (jsonCodec) Marshal(message any) ([]byte, error) {
	if out, ok := message.(*reply); ok {
		out.Username = "json"
	}
	return protojson.Marshal(message.(proto.Message))
}

func (jsonCodec) Unmarshal(data []byte, message any) error {
	return protojson.Unmarshal(data, message.(proto.Message))
}

func TestCodecsAndSizeLimits(t *testing.T) {
	likeGRPC(t, service{}, func(t *testing.T, stub testpb.TestServiceClient) {
		in := &request{Payload: &testpb.Payload{Body: make([]byte, 100)}}
		for _, option := range []grpc.CallOption{grpc.CallContentSubtype("JSON"), grpc.ForceCodec(jsonCodec{})} {
			if out, err := stub.UnaryCall(t.Context(), in, option); out.GetUsername() != "json" || len(out.GetPayload().GetBody()) != 100 {
				t.Errorf("%T gave %v, %v", option, out, err)
			}
		}
		check.Must(stub.UnaryCall(t.Context(), in, grpc.ForceCodecV2(encoding.GetCodecV2("proto"))))
		_, err := stub.UnaryCall(t.Context(), in, grpc.CallContentSubtype("absent"))
		wantStatus(t, err, codes.Internal, "absent")
		for _, option := range []grpc.CallOption{grpc.MaxCallSendMsgSize(100), grpc.MaxCallRecvMsgSize(100)} {
			_, err := stub.UnaryCall(t.Context(), in, option)
			wantStatus(t, err, codes.ResourceExhausted, "100")
		}
	})
}
