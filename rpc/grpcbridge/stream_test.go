package grpcbridge_test

import (
	"context"
	"errors"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/grpcbridge"
)

const duplexName = testpb.TestService_FullDuplexCall_FullMethodName

func sized(size int) *streamRequest {
	return &streamRequest{Payload: &testpb.Payload{Body: make([]byte, size)}}
}

// drain returns the number of messages that are left, and the stream's status.
func drain(stream grpc.ClientStream) (n int, err error) {
	for {
		err := stream.RecvMsg(&streamReply{})
		if errors.Is(err, io.EOF) {
			return n, nil
		}
		if err != nil {
			return n, err
		}
		n++
	}
}

func TestHeaderArrivesBeforeAnyMessage(t *testing.T) {
	detailed := check.Must(status.New(codes.Aborted, "the end").WithDetails(&testpb.Empty{}))
	handler := func(stream duplexStream) error {
		ctx := stream.Context()
		if deadline, ok := ctx.Deadline(); ok {
			t.Errorf("the stream has the deadline %v", deadline)
		}
		method, _ := grpc.MethodFromServerStream(stream)
		err := errors.Join(
			grpc.SetHeader(ctx, metadata.MD{"seen": metadata.ValueFromIncomingContext(ctx, "text")}),
			stream.SendHeader(metadata.Pairs("seen", method)))
		if err != nil || stream.SendHeader(nil) == nil || stream.SetHeader(metadata.Pairs("seen", "late")) == nil {
			t.Errorf("SendHeader gave %v, or a header was taken after it", err)
		}
		if _, err := stream.Recv(); err != nil { // the client sends once it has the header
			return err
		}
		stream.SetTrailer(metadata.Pairs("raw-bin", "\x00"))
		return detailed.Err()
	}
	likeGRPC(t, service{duplex: handler}, func(t *testing.T, stub testpb.TestServiceClient) {
		var header, trailer metadata.MD
		var server peer.Peer
		finished := make(chan error, 2)
		stream := check.Must(stub.FullDuplexCall(metadata.AppendToOutgoingContext(t.Context(), "text", "one"),
			grpc.Header(&header), grpc.Trailer(&trailer), grpc.Peer(&server), grpc.OnFinish(func(err error) { finished <- err })))
		early := check.Must(stream.Header())
		check.OK(t, stream.Send(sized(1)))
		_, err := stream.Recv()
		check.Is(t, err, detailed.Err())
		check.Is(t, <-finished, detailed.Err())
		_, again := stream.Recv()
		check.Is(t, again, detailed.Err())
		check.Is(t, stream.Send(sized(1)), io.EOF)

		got := [][]string{early["seen"], header["seen"], stream.Trailer()["raw-bin"], trailer["raw-bin"]}
		if diff := cmp.Diff([][]string{{"one", duplexName}, {"one", duplexName}, {"\x00"}, {"\x00"}}, got); diff != "" {
			t.Errorf("-want +got:\n%s", diff)
		}
		if p, ok := peer.FromContext(stream.Context()); !ok || p.Addr.String() != server.Addr.String() || len(finished) > 0 {
			t.Errorf("the peer is %v and %v, and OnFinish ran %d more times", p, server.Addr, len(finished))
		}
	})
}

func TestAHeaderThatWasOnlySetArrives(t *testing.T) {
	handler := func(stream duplexStream) error {
		in := check.Must(stream.Recv())
		if in.GetPayload() != nil {
			check.OK(t, stream.SetHeader(metadata.Pairs("key", "value")))
		}
		for range in.GetPayload().GetBody() {
			check.OK(t, stream.Send(&streamReply{}))
		}
		return status.Error(codes.NotFound, "the end")
	}
	likeGRPC(t, service{duplex: handler}, func(t *testing.T, stub testpb.TestServiceClient) {
		for _, in := range []*streamRequest{{}, sized(0), sized(3)} {
			stream := check.Must(stub.FullDuplexCall(t.Context()))
			check.OK(t, stream.Send(in))
			header := check.Must(stream.Header())
			n, err := drain(stream)
			wantStatus(t, err, codes.NotFound, "the end")
			if n != len(in.GetPayload().GetBody()) || (header == nil) != (in.GetPayload() == nil) || header != nil && len(header["key"]) != 1 {
				t.Errorf("%v gave the header %v and %d messages", in, header, n)
			}
		}
	})
}

func TestHowAClientEndsAStream(t *testing.T) {
	type ending struct {
		name    string
		options []grpc.CallOption
		end     func(*grpc.ClientConn, grpc.ClientStream, context.CancelFunc)
		want    codes.Code
	}
	send := func(message any) func(*grpc.ClientConn, grpc.ClientStream, context.CancelFunc) {
		return func(_ *grpc.ClientConn, stream grpc.ClientStream, _ context.CancelFunc) {
			if stream.SendMsg(message) == nil {
				_, _ = drain(stream)
			}
		}
	}
	endings := []ending{
		{"cancel", nil, func(_ *grpc.ClientConn, _ grpc.ClientStream, cancel context.CancelFunc) { cancel() }, codes.Canceled},
		{"close", nil, func(conn *grpc.ClientConn, _ grpc.ClientStream, _ context.CancelFunc) { conn.Close() }, codes.Canceled},
		{"no message", nil, send("text"), codes.Internal},
		{"large request", []grpc.CallOption{grpc.MaxCallSendMsgSize(50)}, send(sized(100)), codes.ResourceExhausted},
		{"large reply", []grpc.CallOption{grpc.MaxCallRecvMsgSize(50)}, send(sized(100)), codes.ResourceExhausted},
	}
	contexts := make(chan context.Context, 1)
	handler := func(stream duplexStream) error {
		contexts <- stream.Context()
		err := service{}.FullDuplexCall(stream)
		if status.Code(err) != codes.Canceled {
			t.Errorf("the handler got %v", err)
		}
		return err
	}
	for _, e := range endings {
		t.Run(e.name, func(t *testing.T) {
			overBoth(t, service{duplex: handler}, func(t *testing.T, conn *grpc.ClientConn) {
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				finished := make(chan error, 1)
				options := append(slices.Clone(e.options), grpc.OnFinish(func(err error) { finished <- err }))
				stream := check.Must(testpb.NewTestServiceClient(conn).FullDuplexCall(ctx, options...))
				handlers := <-contexts
				e.end(conn, stream, cancel)
				wantStatus(t, <-finished, e.want, "") // with no further RecvMsg
				<-handlers.Done()
				<-stream.Context().Done()
				if _, err := drain(stream); err == nil {
					t.Error("the stream ended well")
				}
			})
		})
	}
}

func TestAStreamsDeadline(t *testing.T) {
	handler := func(stream duplexStream) error {
		if _, ok := stream.Context().Deadline(); !ok {
			t.Error("the handler has no deadline")
		}
		return service{}.FullDuplexCall(stream)
	}
	likeGRPC(t, service{duplex: handler}, func(t *testing.T, stub testpb.TestServiceClient) {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		defer cancel()
		stream, err := stub.FullDuplexCall(ctx)
		if err == nil {
			_, err = drain(stream)
		}
		wantStatus(t, err, codes.DeadlineExceeded, "")
	})
}

func TestAFailedMessageFailsTheStream(t *testing.T) {
	for name, careless := range map[string]func(duplexStream){
		"send":    func(stream duplexStream) { _ = stream.SendMsg("text") },
		"receive": func(stream duplexStream) { _ = stream.RecvMsg(new(string)) },
	} {
		handler := func(stream duplexStream) error {
			careless(stream)
			<-stream.Context().Done()
			return nil
		}
		t.Run(name, func(t *testing.T) {
			likeGRPC(t, service{duplex: handler}, func(t *testing.T, stub testpb.TestServiceClient) {
				stream := check.Must(stub.FullDuplexCall(t.Context()))
				_ = stream.Send(sized(1))
				_, err := drain(stream)
				wantStatus(t, err, codes.Internal, "string")
			})
		})
	}
}

// One end takes a stream for two-way, and the other allows a single message.
func TestTheCountOfMessages(t *testing.T) {
	single := func(r reflection.GRPCServer) {
		r.RegisterService(&grpc.ServiceDesc{ServiceName: "single", Streams: []grpc.StreamDesc{{
			StreamName: "Request", ServerStreams: true,
			Handler: func(_ any, stream grpc.ServerStream) error { return stream.RecvMsg(&streamRequest{}) },
		}}}, nil)
	}
	overBoth(t, service{also: single}, func(t *testing.T, conn *grpc.ClientConn) {
		for method, desc := range map[string]*grpc.StreamDesc{
			duplexName:        {ClientStreams: true},
			"/single/Request": {ClientStreams: true, ServerStreams: true},
		} {
			for count, want := range []codes.Code{codes.Internal, codes.OK, codes.Internal} {
				stream := check.Must(conn.NewStream(t.Context(), desc, method))
				for range count {
					check.OK(t, stream.SendMsg(sized(1)))
				}
				check.OK(t, stream.CloseSend())
				_, err := drain(stream)
				wantStatus(t, err, want, "")
			}
		}
	})
}

// signing adds its name to each message that its end sends.
type (
	signingClient struct {
		grpc.ClientStream
		name string
	}
	signingServer struct {
		grpc.ServerStream
		name string
	}
)

func sign(message any, name string) any {
	payload := message.(interface{ GetPayload() *testpb.Payload }).GetPayload()
	payload.Body = append(payload.Body, name...)
	return message
}

func (s signingClient) SendMsg(m any) error { return s.ClientStream.SendMsg(sign(m, s.name)) }
func (s signingServer) SendMsg(m any) error { return s.ServerStream.SendMsg(sign(m, s.name)) }

func TestStreamInterceptorsNestInOrder(t *testing.T) {
	var s service
	for _, name := range []string{"a", "b", "c"} {
		s.client.StreamInterceptors = append(s.client.StreamInterceptors,
			func(ctx context.Context, desc *grpc.StreamDesc, conn *grpc.ClientConn, method string, next grpc.Streamer, options ...grpc.CallOption) (grpc.ClientStream, error) {
				stream, err := next(ctx, desc, conn, method, options...)
				return signingClient{stream, " client-" + name}, err
			})
		s.server.StreamInterceptors = append(s.server.StreamInterceptors,
			func(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
				if *info != (grpc.StreamServerInfo{FullMethod: duplexName, IsClientStream: true, IsServerStream: true}) {
					t.Errorf("the stream is %+v", info)
				}
				return next(service, signingServer{stream, " server-" + name})
			})
	}
	likeGRPC(t, s, func(t *testing.T, stub testpb.TestServiceClient) {
		stream := check.Must(stub.FullDuplexCall(t.Context()))
		check.OK(t, stream.Send(sized(0)))
		if got := string(check.Must(stream.Recv()).GetPayload().GetBody()); got != " client-a client-b client-c server-c server-b server-a" {
			t.Errorf("they signed in the order%s", got)
		}
	})
}

func TestALostServerIsNoCleanEnd(t *testing.T) {
	server, url := serve(t, service{}, anyPort)
	_, conn := dial(t, url, rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0)}}, grpcbridge.ClientConfig{})
	stub := testpb.NewTestServiceClient(conn)
	stream := check.Must(stub.FullDuplexCall(t.Context()))
	check.OK(t, stream.Send(sized(1)))
	check.Must(stream.Recv())
	server.Close()
	check.Eventually(t, "Send reports the end", func() bool { return errors.Is(stream.Send(sized(1)), io.EOF) })
	_, err := drain(stream)
	wantStatus(t, err, codes.Unavailable, "")

	_, err = stub.FullDuplexCall(t.Context())
	wantStatus(t, err, codes.Unavailable, "")
	check.Is(t, err, rpc.ErrNotSent)
	opened := make(chan error)
	go func() { _, err := stub.FullDuplexCall(t.Context(), grpc.WaitForReady(true)); opened <- err }()
	serve(t, service{}, url)
	check.OK(t, <-opened)
}

type refusingStream struct{ rpc.ClientStream }

func (refusingStream) Send([]byte) error { return rpc.Errorf(rpc.PermissionDenied, "not that") }

func TestAMessageThatRPCRefusesFailsTheStream(t *testing.T) {
	refuse := func(ctx context.Context, method string, next rpc.StreamOpener) (rpc.ClientStream, error) {
		stream, err := next(ctx, method)
		return refusingStream{stream}, err
	}
	_, url := serve(t, service{}, anyPort)
	for want, cfg := range map[codes.Code]rpc.ClientConfig{
		codes.PermissionDenied:  {StreamInterceptors: []rpc.StreamClientInterceptor{refuse}},
		codes.ResourceExhausted: {EndpointConfig: rpc.EndpointConfig{MaxMessageSize: 1 << 16}},
	} {
		_, conn := dial(t, url, rpc.Config{Client: cfg}, grpcbridge.ClientConfig{})
		stream := check.Must(testpb.NewTestServiceClient(conn).FullDuplexCall(t.Context()))
		if stream.Send(sized(1<<17)) == nil {
			t.Error("Send took the message")
		}
		check.OK(t, stream.CloseSend())
		_, err := drain(stream)
		wantStatus(t, err, want, "")
	}
}
