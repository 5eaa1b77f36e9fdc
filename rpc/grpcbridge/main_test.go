package grpcbridge_test

import (
	"context"
	"log/slog"
	"net"
	"os"
	"strings"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/grpcbridge"
)

func TestMain(m *testing.M) {
	if name := os.Getenv(serveVariable); name != "" {
		serveBenchmark(name)
		return
	}
	goleak.VerifyTestMain(m)
}

type (
	request = testpb.SimpleRequest
	reply   = testpb.SimpleResponse

	streamRequest = testpb.StreamingOutputCallRequest
	streamReply   = testpb.StreamingOutputCallResponse
	duplexStream  = testpb.TestService_FullDuplexCallServer
)

// A service is gRPC's generated test service, with the settings of both ends.
type service struct {
	testpb.UnimplementedTestServiceServer
	unary  func(context.Context, *request) (*reply, error)
	duplex func(duplexStream) error
	also   func(reflection.GRPCServer) // registers further services
	client grpcbridge.ClientConfig
	server grpcbridge.ServerConfig
}

func (s service) register(r reflection.GRPCServer) {
	testpb.RegisterTestServiceServer(r, s)
	if s.also != nil {
		s.also(r)
	}
}

func (s service) FullDuplexCall(stream duplexStream) error {
	if s.duplex != nil {
		return s.duplex(stream)
	}
	for in, err := range rpc.Messages(stream.Recv) {
		if err != nil {
			return err
		}
		if err := stream.Send(&streamReply{Payload: in.GetPayload()}); err != nil {
			return err
		}
	}
	return nil
}

func (s service) UnaryCall(ctx context.Context, in *request) (*reply, error) {
	if s.unary != nil {
		return s.unary(ctx, in)
	}
	return &reply{Payload: in.GetPayload()}, nil
}

func serve(t *testing.T, s service, url string) (*rpc.Server, string) {
	server := check.Must(rpc.NewServer(rpc.Config{Logger: slog.New(slog.DiscardHandler)}))
	t.Cleanup(func() { server.Close() })
	s.register(grpcbridge.NewRegistrar(server, s.server))
	return server, check.Must(server.Listen(t.Context(), url)).URL()
}

func dial(t testing.TB, url string, cfg rpc.Config, bridge grpcbridge.ClientConfig) (*rpc.Client, *grpc.ClientConn) {
	client := check.Must(rpc.Dial(t.Context(), url, cfg))
	conn := check.Must(grpcbridge.NewClientConn(client, bridge))
	t.Cleanup(func() { conn.Close(); client.Close() })
	return client, conn
}

const anyPort = "tcp://127.0.0.1:0"

func overBridge(t *testing.T, s service) *grpc.ClientConn {
	_, url := serve(t, s, anyPort)
	_, conn := dial(t, url, rpc.Config{}, s.client)
	return conn
}

func overGRPC(t *testing.T, s service) *grpc.ClientConn {
	serverOptions := []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(s.server.Interceptors...), grpc.ChainStreamInterceptor(s.server.StreamInterceptors...),
	}
	for _, h := range s.server.StatsHandlers {
		serverOptions = append(serverOptions, grpc.StatsHandler(h))
	}
	options := []grpc.DialOption{
		grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithChainUnaryInterceptor(s.client.Interceptors...), grpc.WithChainStreamInterceptor(s.client.StreamInterceptors...),
	}
	for _, h := range s.client.StatsHandlers {
		options = append(options, grpc.WithStatsHandler(h))
	}
	listener, server := check.Must(net.Listen("tcp", "127.0.0.1:0")), grpc.NewServer(serverOptions...)
	s.register(server)
	go func() { _ = server.Serve(listener) }()
	conn := check.Must(grpc.NewClient("passthrough:///"+listener.Addr().String(), options...))
	t.Cleanup(func() { conn.Close(); server.Stop() })
	return conn
}

// overBoth runs a test over gRPC itself too, which shows that what it expects
// of the bridge is what gRPC does.
func overBoth(t *testing.T, s service, test func(*testing.T, *grpc.ClientConn)) {
	t.Run("grpc", func(t *testing.T) { test(t, overGRPC(t, s)) })
	t.Run("bridge", func(t *testing.T) { test(t, overBridge(t, s)) })
}

// likeGRPC is overBoth for a test that needs only the stub.
func likeGRPC(t *testing.T, s service, test func(*testing.T, testpb.TestServiceClient)) {
	overBoth(t, s, func(t *testing.T, conn *grpc.ClientConn) { test(t, testpb.NewTestServiceClient(conn)) })
}

func wantStatus(t *testing.T, err error, code codes.Code, text string) {
	t.Helper()
	if st, ok := status.FromError(err); !ok || st.Code() != code || !strings.Contains(st.Message(), text) {
		t.Errorf("got %v; want %v with %q", err, code, text)
	}
}
