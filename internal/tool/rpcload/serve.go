// Package rpcload has the methods that rpctool serves, and the load with which
// it measures a server.
package rpcload

import (
	"context"
	"strings"
	"time"

	"github.com/goverbs/goverbs/rpc"
)

// Register gives s the methods echo, sink and sleep.
func Register(s *rpc.Server) {
	s.Handle("echo", func(_ context.Context, req *rpc.Request) ([]byte, error) { return req.Payload, nil })
	s.Handle("sink", func(context.Context, *rpc.Request) ([]byte, error) { return nil, nil })
	s.Handle("sleep", sleep)
}

func sleep(ctx context.Context, req *rpc.Request) ([]byte, error) {
	const longest = 64 // bytes that are looked at
	text := string(req.Payload[:min(len(req.Payload), longest)])
	d, err := time.ParseDuration(strings.ToLower(strings.Trim(text, "\ufeff \t\r\n")))
	if err != nil || d < 0 || len(req.Payload) > longest {
		return nil, rpc.Errorf(rpc.InvalidArgument, "the request must be a duration such as 2s, not %q", text)
	}
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
