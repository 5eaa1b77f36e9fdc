// Greeter is the program of the tutorial "From two hosts to a first call".
//
//	greeter serve rdma://0.0.0.0:7471
//	greeter call rdma://192.0.2.2:7471 Ada
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/goverbs/goverbs/rpc"
)

func serve(ctx context.Context, url string) error {
	server, err := rpc.NewServer(rpc.Config{})
	if err != nil {
		return err
	}
	defer server.Close()
	server.Handle("greet", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		if len(req.Payload) == 0 {
			return nil, rpc.Errorf(rpc.InvalidArgument, "whom?")
		}
		return fmt.Appendf(nil, "Hello, %s", req.Payload), nil
	})
	listener, err := server.Listen(ctx, url)
	if err != nil {
		return err
	}
	fmt.Println("listening on", listener.URL())
	return listener.Wait()
}

func call(ctx context.Context, url, name string) error {
	client, err := rpc.Dial(ctx, url, rpc.Config{})
	if err != nil {
		return err
	}
	defer client.Close()
	reply, err := client.Call(ctx, "greet", []byte(name), nil)
	if err != nil {
		return err
	}
	fmt.Printf("%q\n", reply)
	return nil
}

func main() {
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 2 && args[0] == "serve":
		err = serve(context.Background(), args[1])
	case len(args) == 3 && args[0] == "call":
		err = call(context.Background(), args[1], args[2])
	default:
		log.Fatal("usage: greeter serve URL, or greeter call URL NAME")
	}
	if err != nil {
		log.Fatal(err)
	}
}
