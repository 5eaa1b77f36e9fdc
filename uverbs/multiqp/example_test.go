package multiqp_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/goverbs/goverbs/uverbs/multiqp"
)

func Example() {
	ctx := context.Background()
	listener, err := multiqp.Listen(ctx, "localhost:0", multiqp.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer listener.Close()

	go func() {
		conn, err := multiqp.Dial(ctx, listener.Addr().String(), multiqp.Config{})
		if err != nil {
			log.Fatal(err)
		}
		defer conn.Close()
		if _, err := conn.Send(ctx, strings.NewReader("a stream of any size\n")); err != nil {
			log.Fatal(err)
		}
	}()

	conn, err := listener.Accept(ctx)
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	if _, err := conn.Receive(ctx, os.Stdout); err != nil {
		log.Fatal(err)
	}
	fmt.Println("over", len(conn.Stats().QPs), "queue pairs")
	// Output:
	// a stream of any size
	// over 4 queue pairs
}
