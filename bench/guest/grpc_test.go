//go:build linux

package guest

// The gRPC peer does the work of rpctool's serve and bench, with the settings
// that suit it best: bytes pass without protobuf, windows are large and fixed,
// and streams have standing workers.

import (
	"context"
	"errors"
	"net"
	"os"
	"runtime"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/rpcload"
	"github.com/goverbs/goverbs/testenv"
)

const grpcWindow = 4 << 20

type rawCodec struct{}

func (rawCodec) Name() string { return "raw" }

func (rawCodec) Marshal(v any) ([]byte, error) {
	message, ok := v.(*[]byte)
	if !ok {
		return nil, errors.ErrUnsupported
	}
	return *message, nil
}

func (rawCodec) Unmarshal(data []byte, v any) error {
	message, ok := v.(*[]byte)
	if !ok {
		return errors.ErrUnsupported
	}
	*message = append((*message)[:0], data...)
	return nil
}

var grpcServer = testenv.NewRole("grpc-server", func(args []string) error {
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", args[0])
	if err != nil {
		return err
	}
	server := grpc.NewServer(grpc.ForceServerCodec(rawCodec{}), grpc.NumStreamWorkers(32),
		grpc.StaticStreamWindowSize(grpcWindow), grpc.StaticConnWindowSize(grpcWindow))
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "bench", Methods: []grpc.MethodDesc{{
		MethodName: "echo",
		Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			message := new([]byte)
			return message, decode(message)
		},
	}}, Streams: []grpc.StreamDesc{grpcScan}}, nil)
	runtime.GC()
	cli.Listening(os.Stderr, listener.Addr().String())
	return server.Serve(listener)
})

func dialGRPC(address string) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+address, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(),
		grpc.WithStaticStreamWindowSize(grpcWindow), grpc.WithStaticConnWindowSize(grpcWindow),
		grpc.WithDefaultCallOptions(grpc.ForceCodec(rawCodec{})))
}

var grpcClient = newClientRole("grpc-client", func(j job) (result, error) {
	conn, err := dialGRPC(j.Address)
	if err != nil {
		return result{}, err
	}
	defer conn.Close()
	return callFromGoroutines(j.Load, func(request, reply *[]byte) error {
		return conn.Invoke(context.Background(), "/bench/echo", request, reply)
	})
})

// overGRPC measures echo between a namespace and the second device's address,
// so that TCP crosses the same wire as RDMA.
func overGRPC(b *testing.B, load rpcload.Load) result { return overGRPCFrom(b, grpcClient, load) }

func overGRPCFrom(b *testing.B, client testenv.Role, load rpcload.Load) result {
	_, to := testenv.Devices()
	server := testenv.Command{Role: grpcServer, Args: []string{to.IPv4.String() + ":0"}}
	return measure(b, server, testenv.Command{Role: client, Namespace: testenv.NewNamespace(b)}, load)
}
