// Command stream serves HTTP over RDMA, and fetches a page from itself.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"

	"github.com/goverbs/goverbs/rdmacm/stream"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	listener, err := stream.Listen(ctx, "localhost:0", stream.Config{})
	if err != nil {
		return err
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "hello over ", listener.Addr().Network())
	})}
	go func() { _ = server.Serve(listener) }() // ends at Close
	defer server.Close()

	client := &http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return stream.Dial(ctx, address, stream.Config{})
		},
	}}
	response, err := client.Get("http://" + listener.Addr().String())
	if err != nil {
		return err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err != nil {
		return err
	}
	fmt.Printf("%s: %s\n", response.Status, body)
	return nil
}
