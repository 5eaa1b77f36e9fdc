// This program starts an RPC server, and calls it in three ways.
//
//	go run ./examples/rpc rdma://localhost:0
package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/goverbs/goverbs/rpc"
)

func main() {
	if len(os.Args) != 2 {
		log.Fatal("usage: rpc URL, such as rdma://localhost:0 or tcp://localhost:0")
	}
	if err := run(os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func run(url string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	server, err := rpc.NewServer(rpc.Config{})
	if err != nil {
		return err
	}
	defer server.Close()
	server.Handle("upper", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		return bytes.ToUpper(req.Payload), nil
	})
	server.Handle("sha256", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		sum := sha256.Sum256(req.Payload)
		return sum[:], nil
	})
	listener, err := server.Listen(ctx, url)
	if err != nil {
		return err
	}

	client, err := rpc.Dial(ctx, listener.URL(), rpc.Config{})
	if err != nil {
		return err
	}
	defer client.Close()

	// One call.
	reply, err := client.Call(ctx, "upper", []byte("hello"), nil)
	if err != nil {
		return err
	}
	fmt.Printf("%s\n", reply)

	// Several at once.
	calls := []*rpc.Call{{Method: "upper", Request: []byte("one")}, {Method: "upper", Request: []byte("two")}}
	for _, call := range calls {
		client.Go(ctx, call)
	}
	for _, call := range calls {
		if err := call.Wait(); err != nil {
			return err
		}
		fmt.Printf("%s\n", call.Reply)
	}

	// A large request, which the server reads straight from the caller's memory.
	buffer, err := client.NewBuffer(1 << 20)
	if err != nil {
		return err
	}
	copy(buffer.Bytes(), "a block of data")
	if reply, err = client.Call(ctx, "sha256", buffer.Bytes(), reply); err != nil {
		return err
	}
	fmt.Println("the hashes agree:", [sha256.Size]byte(reply) == sha256.Sum256(buffer.Bytes()))

	return errors.Join(buffer.Close(), server.Shutdown(ctx))
}
