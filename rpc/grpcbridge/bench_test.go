package grpcbridge_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/grpcbridge"
)

// serveVariable makes the test binary the benchmark's server.
const serveVariable = "GRPCBRIDGE_SERVE"

const grpcWindow = 4 << 20

// serveBenchmark serves until its input ends. gRPC gets the settings that suit
// it best: standing workers, and windows that are large and fixed.
func serveBenchmark(name string) {
	server := check.Must(rpc.NewServer(rpc.Config{}))
	service{}.register(grpcbridge.NewRegistrar(server, grpcbridge.ServerConfig{}))
	check.Must(server.Listen(context.Background(), "shm://"+name))

	peer := grpc.NewServer(grpc.NumStreamWorkers(32), grpc.StaticStreamWindowSize(grpcWindow), grpc.StaticConnWindowSize(grpcWindow))
	service{}.register(peer)
	listener := check.Must(net.Listen("unix", "@"+name))
	go func() { _ = peer.Serve(listener) }()

	fmt.Println("listening")
	check.Must(io.Copy(io.Discard, os.Stdin))
}

// BenchmarkStub echoes 64 bytes through a generated stub, to another process.
func BenchmarkStub(b *testing.B) {
	if runtime.GOOS != "linux" {
		b.Skip("shm:// needs Linux")
	}
	name := fmt.Sprintf("grpcbridge-%d", os.Getpid())
	server := exec.Command(check.Must(os.Executable()))
	server.Env = append(os.Environ(), serveVariable+"="+name)
	input, output := check.Must(server.StdinPipe()), check.Must(server.StdoutPipe())
	check.OK(b, server.Start())
	b.Cleanup(func() {
		input.Close()
		check.OK(b, server.Wait())
	})
	check.Must(output.Read(make([]byte, 1)))

	_, bridge := dial(b, "shm://"+name, rpc.Config{}, grpcbridge.ClientConfig{})
	socket := check.Must(grpc.NewClient("unix-abstract:"+name, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStaticStreamWindowSize(grpcWindow), grpc.WithStaticConnWindowSize(grpcWindow)))
	defer socket.Close()
	for _, callers := range []int{1, 32} {
		b.Run(fmt.Sprintf("bridge/callers=%d", callers), func(b *testing.B) { echo(b, bridge, callers) })
		b.Run(fmt.Sprintf("grpc/callers=%d", callers), func(b *testing.B) { echo(b, socket, callers) })
	}
}

func echo(b *testing.B, conn *grpc.ClientConn, callers int) {
	b.ReportAllocs()
	stub := testpb.NewTestServiceClient(conn)
	var all sync.WaitGroup
	for caller := range callers {
		all.Go(func() {
			in := &request{Payload: &testpb.Payload{Body: make([]byte, 64)}}
			for range (b.N + caller) / callers {
				if out, err := stub.UnaryCall(context.Background(), in); len(out.GetPayload().GetBody()) != 64 {
					b.Errorf("the reply is %v, with the error %v", out, err)
					return
				}
			}
		})
	}
	all.Wait()
	b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "calls/s")
}
