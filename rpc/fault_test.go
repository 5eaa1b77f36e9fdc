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

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
)

// TestFaults is the fault test of the RDMA transport, at the speed of memory:
// links are cut and servers replaced under load.
func TestFaults(t *testing.T) {
	tiny := rpc.EndpointConfig{Receives: 4, MetadataBlockSize: 512, DataPoolCapacity: 4}
	for _, tr := range []suite.Transport{overMemory, overTCP} {
		for seed, pools := range []rpc.EndpointConfig{{}, tiny} {
			t.Run(fmt.Sprint(tr.URL(t)[:3], seed), func(t *testing.T) {
				checkLeaks(t)
				ledger, err := suite.OpenLedger(filepath.Join(t.TempDir(), "ledger"))
				suite.Must(t, err)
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
				s, c := tr.Pair(t, cfg)
				ctx, stop := context.WithCancel(t.Context())
				defer stop()
				loaded := make(chan error, 1)
				go func() { loaded <- ledger.Load(ctx, c, 8) }()

				random := rand.New(rand.NewPCG(uint64(seed), 0))
				for range 30 {
					goal := ledger.Succeeded() + 1 + random.IntN(50)
					suite.Eventually(t, "calls succeed", func() bool { return ledger.Succeeded() >= goal })
					switch fault := random.IntN(3); {
					case fault == 0 && rpc.CutMemLinks() > 0:
						continue
					case fault == 1:
						suite.Must(t, s.Shutdown(suite.Context(t)))
					default:
						suite.Must(t, s.Close())
					}
					if stats := s.Stats(); stats.MetadataPoolBytes+stats.DataPoolBytes+stats.Connections != 0 {
						t.Errorf("a server that has ended holds something: %+v", stats)
					}
					s = tr.ServeAt(t, s.URL, cfg)
				}
				stop()
				suite.Must(t, <-loaded)
				suite.Must(t, errors.Join(s.Shutdown(suite.Context(t)), c.Close()))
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
// or, if reply is set, its reply.
func heldCall(t *testing.T, c *rpc.Client, method string, request, reply []byte) (resume func()) {
	t.Helper()
	held, resume := rpc.HoldMemReads()
	t.Cleanup(resume)
	ctx, cancel := context.WithCancel(t.Context())
	call := &rpc.Call{Method: method, Request: request, Reply: reply}
	c.Go(ctx, call)
	suite.Eventually(t, "a Read is held", func() bool { return held() > 0 })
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
		if rpc.DataBlocksTaken(c) == 0 {
			t.Errorf("%s: blocks went back to the pool while the device had them", method)
		}
		suite.Echo(t, c, 10)
		resume()
		suite.Eventually(t, "the blocks are back", func() bool { return rpc.DataBlocksTaken(c) == 0 })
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
		suite.Must(t, err)
		used, other := buffer.Bytes()[:100<<10:100<<10], buffer.Bytes()[100<<10:]
		request, reply := used, []byte(nil)
		if method == "fetch" {
			request, reply = make([]byte, 100), used
		}
		resume := heldCall(t, c, method, request, reply)

		_, err = c.Call(t.Context(), "echo", nil, used)
		suite.WantError(t, err, rpc.FailedPrecondition, suite.NotSent)
		_, err = c.Call(t.Context(), "echo", other[:10], other)
		suite.Must(t, err)
		ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
		if err := buffer.Wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("%s: Wait gave %v while the device had the Buffer", method, err)
		}
		cancel()
		resume()
		suite.Must(t, buffer.Wait(suite.Context(t)))
		_, err = c.Call(t.Context(), "echo", used, used)
		suite.Must(t, err)
	}
}

func TestServerThatNeverReleasesLosesItsConnection(t *testing.T) {
	checkLeaks(t)
	var log suite.Log
	cfg := rpc.Config{Logger: log.Logger()}
	cfg.Client.KeepaliveTimeout = rpc.Duration(500 * time.Millisecond)
	_, c := overMemory.Pair(t, cfg)
	buffer, err := c.NewBuffer(100_000)
	suite.Must(t, err)
	heldCall(t, c, "sink", buffer.Bytes(), nil)
	suite.Must(t, buffer.Wait(suite.Context(t)))
	suite.Eventually(t, "the stall is logged", func() bool { return log.Has("without progress") })
}

func TestClientThatNeverReleasesLosesItsConnection(t *testing.T) {
	checkLeaks(t)
	var log suite.Log
	cfg := suite.Both(rpc.EndpointConfig{DataPoolCapacity: 1})
	cfg.Logger, cfg.Server.Timeout = log.Logger(), rpc.Duration(500*time.Millisecond)
	s, c := overMemory.Pair(t, cfg)
	held, resume := rpc.HoldMemReads()
	defer resume()
	stuck := suite.Go(suite.Context(t), c, "fetch", make([]byte, 100))
	suite.Eventually(t, "a Read is held", func() bool { return held() > 0 })

	// It has the server's whole data pool, and yet another client is served.
	reply, err := overMemory.Dial(t, s.URL, cfg).Call(suite.Context(t), "fetch", make([]byte, 100), nil)
	if err != nil || !bytes.Equal(reply, suite.Pattern(100<<10, 0)) {
		t.Errorf("another client has a wrong reply: %v", err)
	}
	suite.WantError(t, stuck.Wait(), rpc.Unavailable, suite.MayHaveRun)
	suite.Eventually(t, "the stall is logged", func() bool { return log.Has("without progress") })
}

func TestRepliesThatAreNotFetchedStopTheHandlers(t *testing.T) {
	checkLeaks(t)
	cfg := suite.Both(rpc.EndpointConfig{MaxMessageSize: 1 << 20, DataPoolCapacity: 8})
	cfg.Server.MaxHandlers = 1
	s, c := overMemory.Pair(t, cfg)
	_, resume := rpc.HoldMemReads()
	defer resume()
	var calls []*rpc.Call
	for range 20 {
		calls = append(calls, suite.Go(suite.Context(t), c, "fetch", make([]byte, 1024)))
	}
	suite.Eventually(t, "three replies are made", func() bool { return s.Stats().Calls >= 3 })
	time.Sleep(30 * time.Millisecond)
	if n := s.Stats().Calls; n > 3 {
		t.Errorf("%d replies of the largest size wait for one client", n)
	}
	resume()
	for _, call := range calls {
		suite.Must(t, call.Wait())
	}
}

func TestHalfSentRequestIsSentAgain(t *testing.T) {
	checkLeaks(t)
	s, c := overMemory.Pair(t, suite.Both(rpc.EndpointConfig{DataPoolCapacity: 8}))
	held, resume := rpc.HoldMemReads()
	defer resume()
	call := suite.Go(suite.Context(t), c, "hold", suite.Pattern(1<<20, 0))
	suite.Eventually(t, "a Read is held", func() bool { return held() > 0 })
	rpc.CutMemLinks()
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
			suite.Must(t, call.Wait())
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
		defer func() { suite.WantText(t, fmt.Errorf("%v", recover()), "started again") }()
		c.Go(t.Context(), call)
	}()
	s.LetGo()
	if err := call.Wait(); err != nil || string(call.Reply) != "once" || s.Started.Load() != 1 {
		t.Errorf("got %q, %v after %d runs", call.Reply, err, s.Started.Load())
	}
}

func TestReadThatSlipsIsNeverDelivered(t *testing.T) {
	rpc.MemSoftware.Store(true)
	defer rpc.MemSoftware.Store(false)
	checkLeaks(t)
	var log suite.Log
	s, c := overMemory.Pair(t, rpc.Config{Logger: log.Logger()})
	s.LetGo()
	const size = 200 << 10 // one offer, and several Reads
	buffer, err := c.NewBuffer(size)
	suite.Must(t, err)
	for _, memory := range [][]byte{make([]byte, size), buffer.Bytes()} {
		copy(memory, suite.Pattern(size, 0))
		rpc.MemSlips.Store(1)
		_, err = c.Call(suite.Context(t), "hold", memory, nil)
		suite.WantError(t, err, rpc.Unavailable, suite.MayHaveRun)
		suite.Must(t, buffer.Wait(suite.Context(t)))

		rpc.MemSlips.Store(1)
		_, err = c.Call(suite.Context(t), "fetch", make([]byte, size>>10), memory)
		suite.WantText(t, err, "other bytes than were offered")
		suite.Must(t, buffer.Wait(suite.Context(t)))
		suite.Echo(t, c, 3*size+1)
	}
	if n := s.Started.Load(); n != 0 {
		t.Errorf("%d damaged requests reached the handler", n)
	}
}
