package grpcbridge_test

import (
	"context"
	"log/slog"
	"net"
	"strings"
	"testing"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/status"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/grpcbridge"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

type (
	request = testpb.SimpleRequest
	reply   = testpb.SimpleResponse
)

// A service is gRPC's generated test service, with the interceptors of both ends.
type service struct {
	testpb.UnimplementedTestServiceServer
	unary  func(context.Context, *request) (*reply, error)
	client []grpc.UnaryClientInterceptor
	server []grpc.UnaryServerInterceptor
}

func (s service) UnaryCall(ctx context.Context, in *request) (*reply, error) {
	if s.unary != nil {
		return s.unary(ctx, in)
	}
	return &reply{Payload: in.GetPayload()}, nil
}

func serve(t *testing.T, s service, url string) (*rpc.Server, string) {
	server := must(rpc.NewServer(rpc.Config{Logger: slog.New(slog.DiscardHandler)}))
	t.Cleanup(func() { server.Close() })
	testpb.RegisterTestServiceServer(grpcbridge.NewRegistrar(server, grpcbridge.ServerConfig{Interceptors: s.server}), s)
	return server, must(server.Listen(t.Context(), url)).URL()
}

func dial(t *testing.T, url string, cfg rpc.Config, bridge grpcbridge.ClientConfig) (*rpc.Client, *grpc.ClientConn) {
	client := must(rpc.Dial(t.Context(), url, cfg))
	conn := must(grpcbridge.NewClientConn(client, bridge))
	t.Cleanup(func() { conn.Close(); client.Close() })
	return client, conn
}

const anyPort = "tcp://127.0.0.1:0"

func overBridge(t *testing.T, s service) testpb.TestServiceClient {
	_, url := serve(t, s, anyPort)
	_, conn := dial(t, url, rpc.Config{}, grpcbridge.ClientConfig{Interceptors: s.client})
	return testpb.NewTestServiceClient(conn)
}

func overGRPC(t *testing.T, s service) testpb.TestServiceClient {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	server := grpc.NewServer(grpc.ChainUnaryInterceptor(s.server...))
	testpb.RegisterTestServiceServer(server, s)
	go func() { _ = server.Serve(listener) }()
	conn := must(grpc.NewClient("passthrough:///"+listener.Addr().String(),
		grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithChainUnaryInterceptor(s.client...)))
	t.Cleanup(func() { conn.Close(); server.Stop() })
	return testpb.NewTestServiceClient(conn)
}

// likeGRPC runs a test over gRPC itself too, which shows that what it expects
// of the bridge is what gRPC does.
func likeGRPC(t *testing.T, s service, test func(*testing.T, testpb.TestServiceClient)) {
	t.Run("grpc", func(t *testing.T) { test(t, overGRPC(t, s)) })
	t.Run("bridge", func(t *testing.T) { test(t, overBridge(t, s)) })
}

func wantStatus(t *testing.T, err error, code codes.Code, text string) {
	t.Helper()
	if st, ok := status.FromError(err); !ok || st.Code() != code || !strings.Contains(st.Message(), text) {
		t.Errorf("got %v; want %v with %q", err, code, text)
	}
}
