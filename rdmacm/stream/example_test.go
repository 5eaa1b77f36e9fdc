package stream_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/goverbs/goverbs/rdmacm/stream"
)

func Example() {
	ctx := context.Background()
	listener, err := stream.Listen(ctx, "localhost:0", stream.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(); err == nil {
			defer conn.Close()
			fmt.Fprintln(conn, "hello over", conn.LocalAddr().Network())
		}
	}()

	conn, err := stream.Dial(ctx, listener.Addr().String(), stream.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	if _, err := io.Copy(os.Stdout, conn); err != nil {
		log.Fatal(err)
	}
	// Output: hello over rdma
}
