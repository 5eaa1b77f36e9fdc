// Command interoptest runs grpc-go's own interoperability cases over the bridge,
// with client and server in one process. It leaves out those that need
// credentials, a load balancer or ORCA.
//
//	interoptest URL [SOURCE_ADDRESS]
//
// It is a program because a case that fails ends its process.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	"google.golang.org/grpc"
	"google.golang.org/grpc/interop"
	testpb "google.golang.org/grpc/interop/grpc_testing"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/grpcbridge"
)

type testCase func(context.Context, *grpc.ClientConn)

func withStub(do func(context.Context, testpb.TestServiceClient, ...grpc.CallOption)) testCase {
	return func(ctx context.Context, conn *grpc.ClientConn) { do(ctx, testpb.NewTestServiceClient(conn)) }
}

var cases = []struct {
	name string
	run  testCase
}{
	{"empty_unary", withStub(interop.DoEmptyUnaryCall)},
	{"large_unary", withStub(interop.DoLargeUnaryCall)},
	{"client_streaming", withStub(interop.DoClientStreaming)},
	{"server_streaming", withStub(interop.DoServerStreaming)},
	{"ping_pong", withStub(interop.DoPingPong)},
	{"empty_stream", withStub(interop.DoEmptyStream)},
	{"timeout_on_sleeping_server", withStub(interop.DoTimeoutOnSleepingServer)},
	{"cancel_after_begin", withStub(interop.DoCancelAfterBegin)},
	{"cancel_after_first_response", withStub(interop.DoCancelAfterFirstResponse)},
	{"custom_metadata", withStub(interop.DoCustomMetadata)},
	{"status_code_and_message", withStub(interop.DoStatusCodeAndMessage)},
	{"special_status_message", withStub(interop.DoSpecialStatusMessage)},
	{"unimplemented_method", interop.DoUnimplementedMethod},
	{"unimplemented_service", func(ctx context.Context, conn *grpc.ClientConn) {
		interop.DoUnimplementedService(ctx, testpb.NewUnimplementedServiceClient(conn))
	}},
}

func main() {
	if len(os.Args) < 2 {
		log.Fatal("usage: interoptest URL [SOURCE_ADDRESS]")
	}
	var cfg rpc.Config
	if len(os.Args) > 2 {
		cfg.Client.Source = os.Args[2]
	}
	if err := run(context.Background(), os.Args[1], cfg, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, url string, cfg rpc.Config, report io.Writer) error {
	server, err := rpc.NewServer(cfg)
	if err != nil {
		return err
	}
	defer server.Close()
	testpb.RegisterTestServiceServer(grpcbridge.NewRegistrar(server, grpcbridge.ServerConfig{}), interop.NewTestServer())
	listener, err := server.Listen(ctx, url)
	if err != nil {
		return err
	}
	client, err := rpc.Dial(ctx, listener.URL(), cfg)
	if err != nil {
		return err
	}
	defer client.Close()
	conn, err := grpcbridge.NewClientConn(client, grpcbridge.ClientConfig{})
	if err != nil {
		return err
	}
	for _, c := range cases {
		c.run(ctx, conn)
		fmt.Fprintln(report, "passed", c.name)
	}
	// Shutdown would wait for a stream that a case has left open.
	return errors.Join(server.Shutdown(ctx), conn.Close())
}
