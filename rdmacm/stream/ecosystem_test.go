package stream_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm/stream"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/grpcbridge"
	"github.com/goverbs/goverbs/testenv"
)

func dial(ctx context.Context, address string) (net.Conn, error) {
	return stream.Dial(ctx, address, across(stream.Config{}))
}

func TestHTTP(t *testing.T) {
	for _, protocol := range []string{"HTTP/1.1", "HTTP/2.0"} {
		t.Run(protocol, func(t *testing.T) {
			testenv.CheckLeaks(t)
			server := &httptest.Server{Listener: listen(t, stream.Config{}), EnableHTTP2: true, Config: &http.Server{
				Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { check.Must(w.Write(check.Must(io.ReadAll(r.Body)))) }),
			}}
			defer server.Close()
			secure := protocol == "HTTP/2.0"
			if secure {
				server.StartTLS()
			} else {
				server.Start()
			}
			dials := 0
			transport := server.Client().Transport.(*http.Transport)
			transport.DialContext = func(ctx context.Context, _, address string) (net.Conn, error) {
				dials++
				return dial(ctx, address)
			}
			if secure {
				transport.TLSClientConfig.ServerName = "example.com" // in httptest's certificate
			}
			for _, size := range []int{0, 1, 300_000} {
				body := random(size)
				response := check.Must(server.Client().Post(server.URL, "application/octet-stream", bytes.NewReader(body)))
				got := check.Must(io.ReadAll(response.Body))
				response.Body.Close()
				if !bytes.Equal(got, body) || response.Proto != protocol || (response.TLS != nil) != secure {
					t.Errorf("%d of %d bytes came back by %s", len(got), size, response.Proto)
				}
			}
			if dials != 1 {
				t.Errorf("it took %d connections", dials)
			}
		})
	}
}

type echoService struct {
	testpb.UnimplementedTestServiceServer
}

func (echoService) FullDuplexCall(call testpb.TestService_FullDuplexCallServer) error {
	for {
		request, err := call.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = call.Send(&testpb.StreamingOutputCallResponse{Payload: request.GetPayload()})
		}
		if err != nil {
			return err
		}
	}
}

func (echoService) UnaryCall(_ context.Context, in *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	return &testpb.SimpleResponse{Payload: in.GetPayload()}, nil
}

// The other way to run that service over RDMA. The bridge's own tests need no guest.
func TestUnaryGRPCOverTheBridge(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	server := check.Must(rpc.NewServer(rpc.Config{}))
	defer server.Close()
	testpb.RegisterTestServiceServer(grpcbridge.NewRegistrar(server, grpcbridge.ServerConfig{}), echoService{})
	url := check.Must(server.Listen(t.Context(), "rdma://"+b.IPv4.String()+":0")).URL()

	client := check.Must(rpc.Dial(t.Context(), url, rpc.Config{Client: rpc.ClientConfig{Source: a.IPv4.String()}}))
	defer client.Close()
	conn := check.Must(grpcbridge.NewClientConn(client, grpcbridge.ClientConfig{}))
	defer conn.Close()
	for _, size := range []int{1, 300_000} {
		in := &testpb.SimpleRequest{Payload: &testpb.Payload{Body: random(size)}}
		out, err := testpb.NewTestServiceClient(conn).UnaryCall(t.Context(), in)
		if err != nil || !bytes.Equal(out.GetPayload().GetBody(), in.GetPayload().GetBody()) {
			t.Errorf("a message of %d bytes came back changed: %v", size, err)
		}
	}
}

func TestStreamingGRPC(t *testing.T) {
	testenv.CheckLeaks(t)
	l := listen(t, stream.Config{})
	server := grpc.NewServer()
	testpb.RegisterTestServiceServer(server, echoService{})
	go func() { _ = server.Serve(l) }()
	defer server.Stop()

	client := check.Must(grpc.NewClient("passthrough:///"+l.Addr().String(),
		grpc.WithContextDialer(dial), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer client.Close()
	call := check.Must(testpb.NewTestServiceClient(client).FullDuplexCall(t.Context()))
	for size := 1; size < 1<<20; size *= 5 {
		body := random(size)
		check.OK(t, call.Send(&testpb.StreamingOutputCallRequest{Payload: &testpb.Payload{Body: body}}))
		if !bytes.Equal(check.Must(call.Recv()).GetPayload().GetBody(), body) {
			t.Errorf("a message of %d bytes came back changed", size)
		}
	}
	check.OK(t, call.CloseSend())
	_, err := call.Recv()
	check.Is(t, err, io.EOF)
}
