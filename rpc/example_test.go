package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/goverbs/goverbs/rpc"
)

func Example() {
	ctx := context.Background()
	server, err := rpc.NewServer(rpc.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	server.Handle("upper", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		if len(req.Payload) == 0 {
			return nil, rpc.Errorf(rpc.InvalidArgument, "nothing to shout")
		}
		return bytes.ToUpper(req.Payload), nil
	})
	listener, err := server.Listen(ctx, "tcp://127.0.0.1:0") // or rdma://, or shm://
	if err != nil {
		log.Fatal(err)
	}

	client, err := rpc.Dial(ctx, listener.URL(), rpc.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	reply, err := client.Call(ctx, "upper", []byte("hello"), nil)
	fmt.Println(string(reply), err)
	_, err = client.Call(ctx, "upper", nil, nil)
	fmt.Println(err, "| safe to repeat:", errors.Is(err, rpc.ErrNotSent))
	// Output:
	// HELLO <nil>
	// rpc: invalid argument: nothing to shout | safe to repeat: false
}
