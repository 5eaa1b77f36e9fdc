//go:build linux

package shmipc_test

import (
	"context"
	"io"
	"testing"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/shmipc"
)

func init() {
	shmipc.ServeRPC = func(url string) (io.Closer, error) {
		s, err := rpc.NewServer(rpc.Config{})
		if err != nil {
			return nil, err
		}
		s.Handle("echo", func(_ context.Context, req *rpc.Request) ([]byte, error) { return req.Payload, nil })
		_, err = s.Listen(context.Background(), url)
		return s, err
	}
	shmipc.DialRPC = func(b *testing.B, url string, size int) func() func() error {
		c, err := rpc.Dial(b.Context(), url, rpc.Config{})
		if err != nil {
			b.Fatal(err)
		}
		b.Cleanup(func() { _ = c.Close() })
		return func() func() error {
			request, reply := make([]byte, size), make([]byte, size)
			return func() error {
				_, err := c.Call(context.Background(), "echo", request, reply)
				return err
			}
		}
	}
}
