// Package suite holds the tests that every link of package rpc must pass.
package suite

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/link"
)

// Patience bounds every wait for something that must happen.
const Patience = 60 * time.Second

// Quiet logs nothing.
var Quiet = slog.New(slog.DiscardHandler)

// A Transport says how to test one transport.
type Transport struct {
	// URL returns a new address to listen at.
	URL func(tb testing.TB) string
	// Configure, if set, adjusts each Config before it is used.
	Configure func(*rpc.Config)
	// CheckLeaks is called first in each test.
	CheckLeaks func(tb testing.TB)

	// Network is the link itself, for scripted peers.
	Network link.Network
	// Bulk is set where the server Reads and Writes, and RDMA where that is real.
	Bulk, RDMA bool
	// Emulated makes loads lighter.
	Emulated bool
}

type test struct {
	name string
	run  func(*testing.T, Transport)
}

// Run runs the suite.
func Run(t *testing.T, tr Transport) {
	tests := slices.Concat(callTests, ownershipTests, lifeTests, limitTests, fairnessTests, streamTests, regionTests, protocolTests)
	if tr.Bulk {
		tests = append(tests, bulkTests...)
	}
	if tr.RDMA {
		tests = append(tests, rdmaTests...)
	}
	for _, test := range tests {
		t.Run(test.name, func(t *testing.T) {
			tr.CheckLeaks(t)
			test.run(t, tr)
		})
	}
}

// load scales a count or a size down for emulation, and again for -short.
func (tr Transport) load(n int) int {
	if tr.Emulated {
		n /= 8
	}
	if testing.Short() {
		n /= 4
	}
	return max(n, 1)
}

func (tr Transport) config(cfg rpc.Config) rpc.Config {
	if cfg.Logger == nil {
		cfg.Logger = Quiet
	}
	if tr.Configure != nil {
		tr.Configure(&cfg)
	}
	return cfg
}

// A Server has the methods echo; borrow, a Borrowed echo; sink; hold, which echoes once it is let go;
// and fetch, which returns Pattern of as many KiB as the request has bytes.
type Server struct {
	*rpc.Server
	URL string

	Held    atomic.Int32 // calls of hold that are running
	Started atomic.Int32 // calls of hold so far
	Ended   chan error   // the contexts' errors of those that were cancelled
	letGo   chan struct{}
}

// LetGo ends all calls of hold, present and future.
func (s *Server) LetGo() { close(s.letGo) }

// AwaitHeld waits until n calls of hold are running.
func (s *Server) AwaitHeld(tb testing.TB, n int) {
	tb.Helper()
	check.Eventually(tb, "handlers are running", func() bool { return int(s.Held.Load()) == n })
}

// Serve starts a server that ends with the test.
func (tr Transport) Serve(tb testing.TB, cfg rpc.Config) *Server {
	tb.Helper()
	return tr.ServeAt(tb, tr.URL(tb), cfg)
}

// ServeAt is Serve at a given address.
func (tr Transport) ServeAt(tb testing.TB, url string, cfg rpc.Config) *Server {
	tb.Helper()
	server, err := rpc.NewServer(tr.config(cfg))
	check.OK(tb, err)
	tb.Cleanup(func() { check.OK(tb, server.Close()) })
	s := &Server{Server: server, Ended: make(chan error, 4096), letGo: make(chan struct{})}
	s.Handle("echo", func(_ context.Context, req *rpc.Request) ([]byte, error) { return req.Payload, nil })
	s.Handle("borrow", func(_ context.Context, req *rpc.Request) ([]byte, error) { return req.Payload, nil }, rpc.Borrowed)
	s.Handle("sink", func(context.Context, *rpc.Request) ([]byte, error) { return nil, nil })
	s.Handle("fetch", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		return Pattern(len(req.Payload)<<10, 0), nil
	})
	s.Handle("hold", func(ctx context.Context, req *rpc.Request) ([]byte, error) {
		s.Started.Add(1)
		s.Held.Add(1)
		defer s.Held.Add(-1)
		select {
		case <-s.letGo:
			return req.Payload, nil
		case <-ctx.Done():
			s.Ended <- ctx.Err()
			return nil, ctx.Err()
		}
	})
	l, err := s.Listen(Context(tb), url)
	check.OK(tb, err)
	s.URL = l.URL()
	return s
}

// Dial returns a client that ends with the test.
func (tr Transport) Dial(tb testing.TB, url string, cfg rpc.Config) *rpc.Client {
	tb.Helper()
	c, err := tr.TryDial(tb, url, cfg)
	check.OK(tb, err)
	return c
}

// TryDial is Dial for a dial that may fail.
func (tr Transport) TryDial(tb testing.TB, url string, cfg rpc.Config) (*rpc.Client, error) {
	tb.Helper()
	c, err := rpc.Dial(Context(tb), url, tr.config(cfg))
	if err == nil {
		tb.Cleanup(func() { check.OK(tb, c.Close()) })
	}
	return c, err
}

// Pair returns a server and its client.
func (tr Transport) Pair(tb testing.TB, cfg rpc.Config) (*Server, *rpc.Client) {
	tb.Helper()
	s := tr.Serve(tb, cfg)
	return s, tr.Dial(tb, s.URL, cfg)
}

// Both returns a Config with the same settings for both ends.
func Both(e rpc.EndpointConfig) rpc.Config {
	return rpc.Config{Client: rpc.ClientConfig{EndpointConfig: e}, Server: rpc.ServerConfig{EndpointConfig: e}}
}

// Context ends with the test, or when Patience runs out.
func Context(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	tb.Cleanup(cancel)
	return ctx
}

// Pattern returns bytes that depend on the seed, and repeat only with a period
// that is prime, so that a misplaced chunk shows.
func Pattern(size int, seed uint64) []byte {
	const period = 8191
	b := make([]byte, size)
	random := rand.NewPCG(seed, uint64(size))
	var word uint64
	for i := range min(size, period) {
		if i%8 == 0 {
			word = random.Uint64()
		}
		b[i] = byte(word >> (i % 8 * 8))
	}
	for n := period; n < size; n *= 2 {
		copy(b[n:], b[:n])
	}
	return b
}

// Echo checks that size bytes come back. It may run on any goroutine.
func Echo(tb testing.TB, c *rpc.Client, size int) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 2*Patience+time.Duration(size>>20)*10*time.Second)
	defer cancel()
	request := Pattern(size, echoes.Add(1))
	if reply, err := c.Call(ctx, "echo", request, nil); err != nil {
		tb.Errorf("echo of %d bytes: %v", size, err)
	} else if !bytes.Equal(reply, request) {
		tb.Errorf("echo of %d bytes returned %d other ones", size, len(reply))
	}
}

var echoes atomic.Uint64

// Go starts a call.
func Go(ctx context.Context, c *rpc.Client, method string, request []byte) *rpc.Call {
	call := &rpc.Call{Method: method, Request: request}
	c.Go(ctx, call)
	return call
}

// Whether the handler of a failed call can have run.
const (
	NotSent    = true
	MayHaveRun = false
)

// WantError checks an error's code, and whether it matches rpc.ErrNotSent.
func WantError(tb testing.TB, err error, code rpc.Code, notSent bool) {
	tb.Helper()
	if _, ok := errors.AsType[*rpc.Error](err); !ok || rpc.CodeOf(err) != code || errors.Is(err, rpc.ErrNotSent) != notSent {
		tb.Fatalf("got error %v; want the code %q, and not sent: %v", err, code, notSent)
	}
}

func ms(n int) rpc.Duration { return rpc.Duration(time.Duration(n) * time.Millisecond) }
