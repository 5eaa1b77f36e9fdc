package suite

import (
	"bytes"
	"context"
	"errors"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
)

var lifeTests = []test{
	{"ClientClose", testClientClose},
	{"CloseUnderLoad", testCloseUnderLoad},
	{"NoServer", testNoServer},
	{"Reconnect", testReconnect},
	{"ClientBeforeServer", testClientBeforeServer},
	{"Shutdown", testShutdown},
	{"ShutdownDeadline", testShutdownDeadline},
	{"MaxCalls", testMaxCalls},
	{"MaxHandlers", testMaxHandlers},
}

func testClientClose(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	call := Go(Context(t), c, "hold", nil)
	s.AwaitHeld(t, 1)
	check.OK(t, c.Close())
	_, later := c.Call(Context(t), "echo", nil, nil)
	_, buffer := c.NewBuffer(1)
	WantError(t, call.Wait(), rpc.Canceled, MayHaveRun)
	WantError(t, later, rpc.Canceled, NotSent)
	for _, err := range []error{call.Wait(), later, buffer} {
		if !errors.Is(err, net.ErrClosed) {
			t.Errorf("got %v, want net.ErrClosed", err)
		}
	}
	wantEnded(t, s, context.Canceled)
	check.OK(t, s.Close())
	if _, err := s.Listen(Context(t), tr.URL(t)); !errors.Is(err, net.ErrClosed) {
		t.Errorf("Listen after Close gave %v", err)
	}
	for _, stats := range []rpc.Stats{c.Stats(), s.Stats()} {
		if stats.Connections+stats.MetadataPoolBytes+stats.DataPoolBytes != 0 {
			t.Errorf("after Close: %+v", stats)
		}
	}
}

func testCloseUnderLoad(t *testing.T, tr Transport) {
	for round := range 2 * tr.load(8) {
		s, c := tr.Pair(t, rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0), ConnectRetryInterval: ms(1)}})
		ctx := Context(t)
		var callers sync.WaitGroup
		for g := range 1 + round%4 {
			callers.Go(func() {
				request := Pattern(1+g*g*10_000, 0)
				for {
					reply, err := c.Call(ctx, "echo", request, nil)
					if err != nil {
						return
					}
					if !bytes.Equal(reply, request) {
						t.Error("a wrong reply")
					}
				}
			})
		}
		check.Eventually(t, "calls are flowing", func() bool { return c.Stats().Calls > 5 })
		if round%2 == 0 {
			check.OK(t, s.Close())
		} else {
			check.OK(t, c.Close())
		}
		callers.Wait()
		check.OK(t, ctx.Err())
	}
}

func testNoServer(t *testing.T, tr Transport) {
	s := tr.Serve(t, rpc.Config{})
	check.OK(t, s.Close())
	cfg := rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0)}}
	_, err := tr.TryDial(t, s.URL, cfg)
	check.Says(t, err, s.URL)
}

func testReconnect(t *testing.T, tr Transport) {
	cfg := rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(1 << 20), ConnectRetryInterval: ms(5)}}
	s, c := tr.Pair(t, cfg)
	impatient := tr.Dial(t, s.URL, rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0), ConnectRetryInterval: ms(1)}})
	buffer, err := c.NewBuffer(100_000)
	check.OK(t, err)
	copy(buffer.Bytes(), Pattern(100_000, 0))

	lost := Go(Context(t), c, "hold", nil)
	s.AwaitHeld(t, 1)
	check.OK(t, s.Close())
	WantError(t, lost.Wait(), rpc.Unavailable, MayHaveRun)
	check.Eventually(t, "a call fails as not sent", func() bool {
		_, err := impatient.Call(Context(t), "echo", nil, nil)
		return rpc.CodeOf(err) == rpc.Unavailable && errors.Is(err, rpc.ErrNotSent)
	})

	waiting := Go(Context(t), c, "echo", buffer.Bytes())
	s = tr.ServeAt(t, s.URL, cfg)
	if err := waiting.Wait(); err != nil || !bytes.Equal(waiting.Reply, buffer.Bytes()) {
		t.Errorf("a call made while the server was down has a wrong reply: %v", err)
	}
	Echo(t, impatient, 10)
	if s.Started.Load() != 0 {
		t.Error("a call that may have run was sent again")
	}
}

func testClientBeforeServer(t *testing.T, tr Transport) {
	s := tr.Serve(t, rpc.Config{})
	check.OK(t, s.Close())
	c, err := rpc.NewClient(s.URL, tr.config(rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(1 << 20), ConnectRetryInterval: ms(5)}}))
	check.OK(t, err)
	defer c.Close()
	await := func(want rpc.State) {
		t.Helper()
		for state := c.State(); state != want; {
			state, err = c.WaitForChange(Context(t), state)
			check.OK(t, err)
		}
	}
	if state, tries := c.State(), c.Stats().ConnectFailures; state != rpc.Idle || tries != 0 {
		t.Errorf("a new client is %v, after %d attempts", state, tries)
	}
	_, err = c.Call(rpc.FailFast(Context(t)), "echo", nil, nil)
	WantError(t, err, rpc.Unavailable, NotSent)
	check.Says(t, err, s.URL)
	await(rpc.Down)
	_, err = c.OpenStream(rpc.FailFast(Context(t)), "echo")
	WantError(t, err, rpc.Unavailable, NotSent)

	waiting := Go(Context(t), c, "echo", nil)
	s = tr.ServeAt(t, s.URL, rpc.Config{})
	check.OK(t, waiting.Wait())
	await(rpc.Ready)
	_, err = c.Call(rpc.FailFast(Context(t)), "echo", nil, nil)
	check.OK(t, err)
	check.OK(t, s.Close())
	await(rpc.Down)
	check.OK(t, c.Close())
	await(rpc.Closed)
	WantError(t, new(rpc.Call).Wait(), rpc.FailedPrecondition, NotSent)
}

func testShutdown(t *testing.T, tr Transport) {
	cfg := rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0), ConnectRetryInterval: ms(1)}}
	s, c := tr.Pair(t, cfg)
	Echo(t, tr.Dial(t, s.URL, cfg), 1) // and then idle
	call := Go(Context(t), c, "hold", Pattern(300_000, 0))
	s.AwaitHeld(t, 1)
	done := make(chan error, 1)
	go func() { done <- s.Shutdown(Context(t)) }()

	var err error
	check.Eventually(t, "calls are refused", func() bool {
		_, err = c.Call(Context(t), "echo", nil, nil)
		return err != nil
	})
	WantError(t, err, rpc.Unavailable, NotSent)
	select {
	case err := <-done:
		t.Fatalf("Shutdown returned %v while a handler ran", err)
	default:
	}
	s.LetGo()
	check.OK(t, <-done)
	if err := call.Wait(); err != nil || !bytes.Equal(call.Reply, call.Request) {
		t.Errorf("the call in flight has a wrong reply: %v", err)
	}
}

func testShutdownDeadline(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	call := Go(Context(t), c, "hold", nil)
	s.AwaitHeld(t, 1)
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Millisecond)
	defer cancel()
	if err := s.Shutdown(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Shutdown gave %v", err)
	}
	wantEnded(t, s, context.Canceled)
	WantError(t, call.Wait(), rpc.Unavailable, MayHaveRun)
}

// holdExactly starts more calls than may run, and checks how many do.
func holdExactly(t *testing.T, s *Server, c *rpc.Client, limit, size int) []*rpc.Call {
	t.Helper()
	var calls []*rpc.Call
	for range limit + 3 {
		calls = append(calls, Go(Context(t), c, "hold", make([]byte, size)))
	}
	s.AwaitHeld(t, limit)
	time.Sleep(30 * time.Millisecond)
	if n := int(s.Held.Load()); n != limit {
		t.Fatalf("%d handlers run, want %d", n, limit)
	}
	return calls
}

func letGo(t *testing.T, s *Server, calls []*rpc.Call) {
	t.Helper()
	s.LetGo()
	for _, call := range calls {
		check.OK(t, call.Wait())
	}
}

func testMaxCalls(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{Client: rpc.ClientConfig{MaxCalls: 5}})
	calls := holdExactly(t, s, c, 5, 0)
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Millisecond)
	defer cancel()
	_, err := c.Call(ctx, "echo", nil, nil)
	WantError(t, err, rpc.DeadlineExceeded, NotSent)
	letGo(t, s, calls)
}

func testMaxHandlers(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{Server: rpc.ServerConfig{MaxHandlers: 3}})
	letGo(t, s, holdExactly(t, s, c, 3, 0))
}
