package rdmacm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/goverbs/goverbs/rdmacm"
)

// A server reads a request's private data before it spends anything on it.
func ExampleListener_Request() {
	ctx := context.Background()
	listener, err := rdmacm.Listen(ctx, "localhost:0", rdmacm.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer listener.Close()
	go func() {
		if request, err := listener.Request(ctx); err == nil {
			_ = request.Reject(fmt.Appendf(nil, "%s is too old", request.PeerData()[:2]))
		}
	}()

	_, err = rdmacm.Dial(ctx, listener.Addr().String(), rdmacm.Config{Data: []byte("v0")})
	if rejection, ok := errors.AsType[*rdmacm.RejectError](err); ok {
		fmt.Printf("%v: %s\n", rejection.Reason, bytes.TrimRight(rejection.Data, "\x00"))
	}
	// Output: the peer's program rejected it: v0 is too old
}
