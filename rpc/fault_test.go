package rpc_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/link/mem"
	"github.com/goverbs/goverbs/rpc/internal/suite"
)

// TestFaults is the fault test of rdma://, at the speed of memory:
// links are cut and servers replaced under load.
func TestFaults(t *testing.T) {
	tiny := rpc.EndpointConfig{Receives: 4, MetadataBlockSize: 512, DataPoolCapacity: 4}
	for _, tr := range nativeLinks {
		for seed, pools := range []rpc.EndpointConfig{{}, tiny} {
			t.Run(fmt.Sprint(tr.URL(t)[:3], seed), func(t *testing.T) {
				checkLeaks(t)
				ledger, err := suite.OpenLedger(filepath.Join(t.TempDir(), "ledger"))
				check.OK(t, err)
				t.Cleanup(func() { ledger.Close() })

				cfg := suite.Both(pools)
				cfg.Client.Connections, cfg.RDMA.ConnectRetryInterval = 1+seed, rpc.Duration(100*time.Microsecond)
				cfg.Server.MaxHandlers, cfg.Server.MaxBufferedBytes = 4, 400_000
				var handlers sync.RWMutex // held by each, since Close does not wait for them
				cfg.Server.Interceptors = []rpc.ServerInterceptor{func(ctx context.Context, req *rpc.Request, _ rpc.Handler) ([]byte, error) {
					if !handlers.TryRLock() {
						return nil, errors.New("the test is over")
					}
					defer handlers.RUnlock()
					return ledger.Handle(ctx, req)
				}}
				cfg.Server.StreamInterceptors = []rpc.StreamServerInterceptor{func(ctx context.Context, req *rpc.Request, stream rpc.ServerStream, _ rpc.StreamHandler) error {
					if !handlers.TryRLock() {
						return errors.New("the test is over")
					}
					defer handlers.RUnlock()
					return ledger.HandleStream(ctx, req, stream)
				}}
				s, c := tr.Pair(t, cfg)
				ctx, stop := context.WithCancel(t.Context())
				defer stop()
				loaded := make(chan error, 1)
				go func() { loaded <- ledger.Load(ctx, c, 8) }()

				random := rand.New(rand.NewPCG(uint64(seed), 0))
				for range 30 {
					goal := ledger.Succeeded() + 1 + random.IntN(50)
					check.Eventually(t, "calls succeed", func() bool { return ledger.Succeeded() >= goal })
					switch fault := random.IntN(3); {
					case fault == 0 && mem.Cut() > 0:
						continue
					case fault == 1:
						check.OK(t, s.Shutdown(suite.Context(t)))
					default:
						check.OK(t, s.Close())
					}
					if stats := s.Stats(); stats.DataPoolBytes+stats.Connections != 0 {
						t.Errorf("a server that has ended holds something: %+v", stats)
					}
					s = tr.ServeAt(t, s.URL, cfg)
				}
				stop()
				check.OK(t, <-loaded)
				check.OK(t, errors.Join(s.Shutdown(suite.Context(t)), c.Close()))
				handlers.Lock()
				if stats := c.Stats(); stats.InFlight+stats.MetadataPoolBytes+stats.DataPoolBytes != 0 {
					t.Errorf("a closed client holds something: %+v", stats)
				}
				ledger.Audit(t)
			})
		}
	}
}

// heldCall times a large call out while the device has yet to read its request
// or write its reply.
func heldCall(t *testing.T, c *rpc.Client, method string, request, reply []byte) (resume func()) {
	t.Helper()
	held, resume := mem.Hold()
	t.Cleanup(resume)
	ctx, cancel := context.WithCancel(t.Context())
	call := &rpc.Call{Method: method, Request: request, Reply: reply}
	c.Go(ctx, call)
	check.Eventually(t, "a transfer is held", func() bool { return held() > 0 })
	cancel()
	suite.WantError(t, call.Wait(), rpc.Canceled, suite.MayHaveRun)
	return resume
}

func TestAbandonedBlocksStayOutOfThePool(t *testing.T) {
	for _, method := range []string{"sink", "fetch"} {
		checkLeaks(t)
		_, c := overMemory.Pair(t, rpc.Config{})
		request, reply := make([]byte, 100_000), make([]byte, 100<<10)
		if method == "fetch" {
			request = request[:100]
		}
		resume := heldCall(t, c, method, request, reply)
		if rpc.ExposedChunks(c) == 0 {
			t.Errorf("%s: blocks went back to the pool while the device had them", method)
		}
		resume()
		check.Eventually(t, "the blocks are back", func() bool { return rpc.ExposedChunks(c) == 0 })
		suite.Echo(t, c, 100_000)
		if !bytes.Equal(reply, make([]byte, len(reply))) {
			t.Errorf("%s: the reply was written after the call had ended", method)
		}
	}
}

func TestAbandonedBufferIsRefusedUntilIdle(t *testing.T) {
	for _, method := range []string{"sink", "fetch"} {
		checkLeaks(t)
		_, c := overMemory.Pair(t, rpc.Config{})
		buffer, err := c.NewBuffer(200 << 10)
		check.OK(t, err)
		used, other := buffer.Bytes()[:100<<10:100<<10], buffer.Bytes()[100<<10:]
		request, reply := used, []byte(nil)
		if method == "fetch" {
			request, reply = make([]byte, 100), used
		}
		resume := heldCall(t, c, method, request, reply)

		_, err = c.Call(t.Context(), "echo", nil, used)
		suite.WantError(t, err, rpc.FailedPrecondition, suite.NotSent)
		elsewhere := &rpc.Call{Method: "echo", Request: other[:10], Reply: other}
		c.Go(t.Context(), elsewhere)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		if err := buffer.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s: Wait gave %v while the device had the Buffer", method, err)
		}
		cancel()
		resume()
		check.OK(t, errors.Join(elsewhere.Wait(), buffer.Wait(suite.Context(t))))
		_, err = c.Call(t.Context(), "echo", used, used)
		check.OK(t, err)
	}
}

func TestRepliesThatAreNotFetchedStopTheHandlers(t *testing.T) {
	checkLeaks(t)
	cfg := suite.Both(rpc.EndpointConfig{DataPoolCapacity: 8})
	cfg.Server.MaxHandlers, cfg.Server.MaxBufferedBytes = 1, 12<<20
	s, c := overMemory.Pair(t, cfg)
	_, resume := mem.Hold()
	defer resume()
	var calls []*rpc.Call
	for range 20 {
		calls = append(calls, suite.Go(suite.Context(t), c, "fetch", make([]byte, 1024)))
	}
	check.Eventually(t, "three replies are made", func() bool { return s.Stats().Calls >= 3 })
	time.Sleep(30 * time.Millisecond)
	if n := s.Stats().Calls; n > 3 {
		t.Errorf("%d replies wait for one client", n)
	}
	resume()
	for _, call := range calls {
		check.OK(t, call.Wait())
	}
}

func TestHalfSentRequestIsSentAgain(t *testing.T) {
	checkLeaks(t)
	s, c := overMemory.Pair(t, suite.Both(rpc.EndpointConfig{DataPoolCapacity: 8}))
	held, resume := mem.Hold()
	defer resume()
	call := suite.Go(suite.Context(t), c, "hold", suite.Pattern(1<<20, 0))
	check.Eventually(t, "a transfer is held", func() bool { return held() > 0 })
	mem.Cut()
	resume()
	s.LetGo()
	if err := call.Wait(); err != nil || !bytes.Equal(call.Reply, call.Request) || s.Started.Load() != 1 || c.Stats().Connects != 2 {
		t.Errorf("got %v after %d runs and %d connections", err, s.Started.Load(), c.Stats().Connects)
	}
}

func TestSteadyBacklogIsNoStall(t *testing.T) {
	checkLeaks(t)
	cfg := suite.Both(rpc.EndpointConfig{Receives: 4, MetadataBlockSize: 64})
	cfg.Server.Timeout = rpc.Duration(400 * time.Millisecond)
	_, c := overTCP.Pair(t, cfg)
	ctx := suite.Context(t)
	calls := make([]rpc.Call, 8)
	for i, start := 0, time.Now(); time.Since(start) < 700*time.Millisecond; i++ {
		call := &calls[i%len(calls)]
		if i >= len(calls) {
			check.OK(t, call.Wait())
		}
		call.Method, call.Request = "fetch", make([]byte, 8)
		c.Go(ctx, call)
	}
}

func TestCallInFlightIsNotStartedAgain(t *testing.T) {
	checkLeaks(t)
	s, c := overMemory.Pair(t, rpc.Config{})
	call := suite.Go(suite.Context(t), c, "hold", []byte("once"))
	s.AwaitHeld(t, 1)
	func() {
		defer func() { check.Says(t, fmt.Errorf("%v", recover()), "started again") }()
		c.Go(t.Context(), call)
	}()
	s.LetGo()
	if err := call.Wait(); err != nil || string(call.Reply) != "once" || s.Started.Load() != 1 {
		t.Errorf("got %q, %v after %d runs", call.Reply, err, s.Started.Load())
	}
}

func TestReadThatSlipsIsNeverDelivered(t *testing.T) {
	mem.Checksums.Store(true)
	defer mem.Checksums.Store(false)
	checkLeaks(t)
	var log suite.Log
	s, c := overMemory.Pair(t, rpc.Config{Logger: log.Logger()})
	s.LetGo()
	const size = 200 << 10
	buffer, err := c.NewBuffer(size)
	check.OK(t, err)
	for _, memory := range [][]byte{make([]byte, size), buffer.Bytes()} {
		copy(memory, suite.Pattern(size, 0))
		mem.Slips.Store(1)
		_, err = c.Call(suite.Context(t), "hold", memory, nil)
		suite.WantError(t, err, rpc.Unavailable, suite.MayHaveRun)
		check.OK(t, buffer.Wait(suite.Context(t)))
		check.Eventually(t, "the damage is logged", func() bool { return log.Has("other bytes than were offered") })
		suite.Echo(t, c, 3*size+1)
	}
	if n := s.Started.Load(); n != 0 {
		t.Errorf("%d damaged requests reached the handler", n)
	}
}

func TestTransfersGoOnWithoutDataBlocks(t *testing.T) {
	defer mem.Starved.Store(0)
	for _, percent := range []int32{100, 50} {
		checkLeaks(t)
		mem.Starved.Store(percent)
		s, c := overMemory.Pair(t, suite.Both(rpc.EndpointConfig{DataPoolCapacity: 16}))
		buffer, err := c.NewBuffer(600_000)
		check.OK(t, err)
		copy(buffer.Bytes(), suite.Pattern(600_000, 0))
		for range 20 {
			suite.Echo(t, c, 600_000)
			reply, err := c.Call(suite.Context(t), "echo", buffer.Bytes(), buffer.Bytes())
			if err != nil || !bytes.Equal(reply, suite.Pattern(600_000, 0)) {
				t.Fatalf("a wrong reply in a Buffer: %v", err)
			}
		}
		if c.Stats().PoolStalls == 0 || s.Stats().PoolStalls == 0 {
			t.Errorf("an end never lacked a block: %+v, %+v", c.Stats(), s.Stats())
		}
	}
}

func TestClientNoticesItsServersReturn(t *testing.T) {
	checkLeaks(t)
	s, c := overMemory.Pair(t, rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0)}})
	check.OK(t, s.Close())
	check.Eventually(t, "the server is known to be down", func() bool { return c.State() == rpc.Down })
	overMemory.ServeAt(t, s.URL, rpc.Config{})
	if state, err := c.WaitForChange(suite.Context(t), rpc.Down); state != rpc.Ready {
		t.Errorf("got %v, %v", state, err)
	}
}

func TestCancelledStreamGivesItsRoomsBack(t *testing.T) {
	checkLeaks(t)
	s, c := overMemory.Pair(t, rpc.Config{})
	finish := make(chan struct{})
	defer close(finish)
	s.HandleStream("deaf", func(_ context.Context, _ *rpc.Request, stream rpc.ServerStream) error {
		defer func() { <-finish }()
		return stream.Send(make([]byte, 3<<20))
	})
	held, resume := mem.Hold()
	stream, err := c.OpenStream(t.Context(), "deaf")
	check.OK(t, err)
	check.Eventually(t, "a Write is held", func() bool { return held() > 0 })
	check.OK(t, stream.Close())
	time.Sleep(10 * time.Millisecond) // mostly enough for the server to hear of it
	resume()
	check.Eventually(t, "the Rooms are back", func() bool { return rpc.ExposedChunks(c) == 0 })
	suite.Echo(t, c, 3<<20)
}
