package grpcbridge_test

import (
	"context"
	"fmt"
	"log"

	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/grpcbridge"
)

// gRPC's own health service and its generated client, unchanged.
func Example() {
	ctx := context.Background()
	server, err := rpc.NewServer(rpc.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	healthpb.RegisterHealthServer(grpcbridge.NewRegistrar(server, grpcbridge.ServerConfig{}), health.NewServer())
	listener, err := server.Listen(ctx, "tcp://127.0.0.1:0") // or rdma://, or shm://
	if err != nil {
		log.Fatal(err)
	}

	client, err := rpc.Dial(ctx, listener.URL(), rpc.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	conn, err := grpcbridge.NewClientConn(client, grpcbridge.ClientConfig{})
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()

	stub := healthpb.NewHealthClient(conn)
	reply, err := stub.Check(ctx, &healthpb.HealthCheckRequest{})
	fmt.Println(reply.GetStatus(), err)
	_, err = stub.Check(ctx, &healthpb.HealthCheckRequest{Service: "absent"})
	fmt.Println(err)
	// Output:
	// SERVING <nil>
	// rpc error: code = NotFound desc = unknown service
}
