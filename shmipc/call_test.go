//go:build linux

package shmipc

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func randomBytes(seed byte, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b) // never fails
	return b
}

func TestEchoAtEveryBoundary(t *testing.T) {
	const most = 16 << 20
	client, _ := pair(t, Geometry{Blocks: 2 * most / 4096})
	for _, edge := range []int{1, inlineSize / 2, inlineSize, 2048, 4096, 32 * 4096, 1 << 20, most - 1} {
		for size := edge - 1; size <= edge+1; size++ {
			in, out := randomBytes(byte(size), size), make([]byte, size)
			if n, err := client.Call(t.Context(), 1, in, out); err != nil || n != size || !bytes.Equal(in, out) {
				t.Fatalf("%d bytes: got %d, %v", size, n, err)
			}
		}
	}
	_, err := client.Call(t.Context(), 1, make([]byte, most), make([]byte, most+1))
	check.Is(t, err, ErrTooLarge)
	check.Is(t, client.CallInPlace(t.Context(), 1, InPlace{InputSize: MaxPayload + 1}), ErrTooLarge)
	if err := client.CallInPlace(t.Context(), 1, InPlace{OutputSize: -1}); err == nil || !strings.Contains(err.Error(), "negative") {
		t.Errorf("a negative size gave %v", err)
	}
	if st := statusOf(t, client); !allFree(st) {
		t.Errorf("left in use: %+v", st)
	}
}

func TestInPlaceIsAlignedAndInTheSegment(t *testing.T) {
	for _, align := range []int{32, 64, 128} {
		client, _ := pair(t, Geometry{Align: align, Blocks: 64})
		inSegment := func(b []byte) {
			if addr := uintptr(unsafe.Pointer(&b[0])); addr%uintptr(align) != 0 || !client.contains(addr) || cap(b) != len(b) {
				t.Errorf("Align %d: %d bytes of %d at %#x", align, len(b), cap(b), addr)
			}
		}
		for _, size := range []int{1, 33, 5001} {
			want := randomBytes(1, size)
			var got []byte
			check.OK(t, client.CallInPlace(t.Context(), 1, InPlace{
				InputSize: size, OutputSize: size + 9,
				Build: func(in []byte) { inSegment(in); copy(in, want) },
				Read:  func(out []byte) { inSegment(out); got = bytes.Clone(out) },
			}))
			if !bytes.Equal(got, want) {
				t.Errorf("Align %d: %d bytes came back wrong", align, size)
			}
		}
	}
}

func TestCallersPanicReachesItAndFreesAll(t *testing.T) {
	client, _ := pair(t, small)
	fail := func([]byte) { panic("mine") }
	for _, p := range []InPlace{{InputSize: 9000, OutputSize: 9000, Build: fail}, {OutputSize: 9000, Read: fail}} {
		for _, call := range []func() error{
			func() error { return client.CallInPlace(t.Context(), 1, p) },
			func() error { return client.CallBatch(t.Context(), []Call{{ID: 1}, {ID: 1, InPlace: &p}}) },
		} {
			func() {
				defer func() {
					if r := recover(); r != "mine" {
						t.Errorf("recovered %v", r)
					}
				}()
				t.Error("the call returned", call())
			}()
		}
	}
	wantAllFree(t, client, 2)
}

func TestRegistration(t *testing.T) {
	other, server := pair(t, small)
	check.Is(t, server.Register(1, echo), ErrRegistered)
	check.Is(t, other.Register(1, echo), ErrRegistered)
	check.Is(t, other.Withdraw(1), ErrUnknownID)
	if other.Register(2, nil) == nil {
		t.Error("a nil handler was accepted")
	}
	mustEcho(t, other, 1)

	check.OK(t, server.Withdraw(1))
	check.Is(t, receive(t, callAsync(t.Context(), other, 1, 0)), ErrUnknownID)
	check.OK(t, other.Register(1, echo))
	mustEcho(t, server, 1)
	mustEcho(t, other, 1)

	for id := range uint32(small.Services - 1) {
		check.OK(t, server.Register(-id, echo)) // 0, and the highest ids
		mustEcho(t, other, -id)
	}
	if err := server.Register(77, echo); err == nil || !strings.Contains(err.Error(), "Geometry.Services") {
		t.Errorf("a full table gave %v", err)
	}
	check.OK(t, server.Withdraw(0))
	check.OK(t, other.Register(77, echo))
}

func TestOneOfRacingRegistrationsWins(t *testing.T) {
	cfg := testConfig(t, small)
	var wins atomic.Int32
	var wg sync.WaitGroup
	for range 8 {
		s := mustOpen(t, cfg)
		wg.Go(func() {
			for id := range uint32(50) {
				if err := s.Register(id, echo); err == nil {
					wins.Add(1)
				} else if !errors.Is(err, ErrRegistered) {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	if wins.Load() != 50 {
		t.Errorf("50 ids were registered %d times", wins.Load())
	}
}

func TestBatchGivesEachCallItsResult(t *testing.T) {
	client, first := pair(t, small)
	second := mustOpen(t, first.cfg)
	// Neither returns until both run, so the calls must go out together.
	var both sync.WaitGroup
	both.Add(2)
	meet := func(ctx context.Context, in, out []byte) (int, error) {
		both.Done()
		both.Wait()
		return echo(ctx, in, out)
	}
	check.OK(t, first.Register(2, meet))
	check.OK(t, second.Register(3, meet))
	check.OK(t, second.Register(4, func(context.Context, []byte, []byte) (int, error) { return 0, errors.New("no") }))

	big := randomBytes(2, 7000)
	var inPlace string
	calls := []Call{
		{ID: 2, Input: []byte("two"), Output: make([]byte, 8)},
		{ID: 99},
		{ID: 3, Input: big, Output: make([]byte, len(big))},
		{ID: 4},
		{ID: 1, Input: []byte("long"), Output: make([]byte, 2)},
		{ID: 1, InPlace: &InPlace{
			InputSize: 2, OutputSize: 2000,
			Build: func(in []byte) { copy(in, "ok") },
			Read:  func(out []byte) { inPlace = string(out) },
		}},
	}
	check.Is(t, client.CallBatch(t.Context(), calls), ErrUnknownID)
	check.OK(t, errors.Join(calls[0].Err, calls[2].Err, calls[5].Err))
	if string(calls[0].Output[:calls[0].N]) != "two" || !bytes.Equal(calls[2].Output, big) || inPlace != "ok" {
		t.Error("an output is wrong")
	}
	check.Is(t, calls[1].Err, ErrUnknownID)
	if e, ok := errors.AsType[*HandlerError](calls[3].Err); !ok || e.Message != "no" {
		t.Errorf("the failing call gave %v", calls[3].Err)
	}
	if e, ok := errors.AsType[*ShortOutputError](calls[4].Err); !ok || *e != (ShortOutputError{Need: 4, Have: 2}) {
		t.Errorf("the call with little room gave %v", calls[4].Err)
	}

	calls = make([]Call, client.Geometry().MaxBatch+1)
	for i := range calls {
		calls[i].ID = 1
	}
	check.Is(t, client.CallBatch(t.Context(), calls), ErrTooLarge)
	check.Is(t, calls[1].Err, ErrTooLarge)
	check.OK(t, client.CallBatch(t.Context(), calls[1:]))
	check.OK(t, client.CallBatch(t.Context(), nil))
	wantAllFree(t, client, 3)
}

func TestBatchKeepsWhatArrivedBeforeItsDeadline(t *testing.T) {
	client, server := pair(t, small)
	stuck := newBlocker(t)
	check.OK(t, server.Register(2, stuck.handle))
	ctx, cancel := context.WithCancel(t.Context())
	calls := []Call{{ID: 2}, {ID: 1}}
	result := make(chan error)
	go func() { result <- client.CallBatch(ctx, calls) }()
	receive(t, stuck.entered)
	check.Eventually(t, "only the stuck call is left", func() bool {
		o := statusOf(t, client).Owners[0]
		return o.Pending == 0 && o.InService == 1 && client.self.replies.asleep.Load() == 1
	})
	cancel()
	check.Is(t, receive(t, result), context.Canceled)
	check.OK(t, calls[1].Err)
}

func TestHandlersThatMisbehave(t *testing.T) {
	client, server := pair(t, small)
	for want, h := range map[string]Handler{
		"panic: oops":         func(context.Context, []byte, []byte) (int, error) { panic("oops") },
		"size of -1":          func(context.Context, []byte, []byte) (int, error) { return -1, nil },
		"ended its goroutine": func(context.Context, []byte, []byte) (int, error) { runtime.Goexit(); return 0, nil },
		`\x1bxxx`: func(context.Context, []byte, []byte) (int, error) {
			return 0, errors.New("\x1b" + strings.Repeat("x", 5000))
		},
	} {
		check.OK(t, server.Register(2, h))
		for range 24 { // enough to be run inline too
			if err := receive(t, callAsync(t.Context(), client, 2, 0)); err == nil || !strings.Contains(err.Error(), want) {
				t.Fatalf("got %v, want %s", err, want)
			}
		}
		check.OK(t, server.Withdraw(2))
	}
	mustEcho(t, client, 1)
}

func TestNestedCalls(t *testing.T) {
	client, server := pair(t, small)
	check.OK(t, server.Register(2, func(ctx context.Context, _, _ []byte) (int, error) {
		if err := receive(t, callAsync(t.Context(), server, 1, 0)); err != nil {
			t.Errorf("another goroutine's call failed: %v", err)
		}
		if err := server.CallBatch(ctx, []Call{{ID: 1}}); !errors.Is(err, ErrNested) {
			t.Errorf("a nested batch gave %v", err)
		}
		derived, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
		defer cancel()
		return server.Call(derived, 1, nil, nil)
	}))
	check.Is(t, receive(t, callAsync(t.Context(), client, 2, 0)), ErrNested)
}

func TestTimeoutEndsANestedCallThatTheCheckCannotSee(t *testing.T) {
	cfg := testConfig(t, small)
	client := mustOpen(t, cfg)
	cfg.MaxHandlers, cfg.Timeout = 1, 30*time.Millisecond
	server := mustOpen(t, cfg)
	check.OK(t, server.Register(1, func(context.Context, []byte, []byte) (int, error) {
		return server.Call(context.Background(), 1, nil, nil)
	}))
	err := receive(t, callAsync(t.Context(), client, 1, 0))
	check.Is(t, err, context.DeadlineExceeded)
	if !strings.Contains(err.Error(), "Config.Timeout") {
		t.Errorf("the error doesn't name the setting: %v", err)
	}
}

func TestDeadlineAndCancellationReachTheHandler(t *testing.T) {
	client, server := pair(t, small)
	deadlines, ends := make(chan time.Time, 1), make(chan error, 1)
	check.OK(t, server.Register(2, func(ctx context.Context, _, _ []byte) (int, error) {
		derived, cancel := context.WithCancel(ctx)
		defer cancel()
		deadline, _ := ctx.Deadline()
		deadlines <- deadline
		<-derived.Done()
		ends <- ctx.Err()
		return 0, ctx.Err()
	}))
	for _, want := range []time.Time{time.Now().Add(time.Hour), {}} {
		ctx, cancel := context.WithCancel(t.Context())
		if !want.IsZero() {
			ctx, cancel = context.WithDeadline(t.Context(), want)
		}
		result := callAsync(ctx, client, 2, 0)
		if got := receive(t, deadlines); !got.Equal(want) {
			t.Errorf("the handler's deadline is %v, want %v", got, want)
		}
		cancel()
		check.Is(t, receive(t, result), context.Canceled)
		check.Is(t, receive(t, ends), context.Canceled)
		check.Is(t, receive(t, callAsync(ctx, client, 1, 0)), context.Canceled)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	check.Is(t, receive(t, callAsync(ctx, client, 2, 0)), context.DeadlineExceeded)
}

func TestAbandonedBlocksStayUntilTheServerIsDone(t *testing.T) {
	for _, closing := range []bool{false, true} {
		client, server := pair(t, small)
		stuck := newBlocker(t)
		check.OK(t, server.Register(2, stuck.handle))
		ctx, cancel := context.WithCancel(t.Context())
		result := callAsync(ctx, client, 2, 10*small.BlockSize)
		receive(t, stuck.entered)
		members := 2
		if closing {
			check.OK(t, client.Close())
			check.Is(t, receive(t, result), net.ErrClosed)
			server.reap()
			members = 1
		} else {
			cancel()
			check.Is(t, receive(t, result), context.Canceled)
			client.client.wakeFinished()
		}
		if st := statusOf(t, server); st.BlocksFree != st.BlocksTotal-10 || st.NodesFree != st.NodesTotal-1 {
			t.Errorf("while the handler runs: %+v", st)
		}
		stuck.release()
		wantAllFree(t, server, members)
		cancel()
	}
}

func TestFullSegmentWaitsUnderTheContext(t *testing.T) {
	for name, g := range map[string]Geometry{"nodes": {Nodes: 1}, "blocks": {Blocks: 1}} {
		t.Run(name, func(t *testing.T) {
			client, server := pair(t, g)
			stuck := newBlocker(t)
			check.OK(t, server.Register(2, stuck.handle))
			first := callAsync(t.Context(), server, 2, 1000)
			receive(t, stuck.entered)
			ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
			defer cancel()
			_, err := client.Call(ctx, 2, make([]byte, 1000), nil)
			check.Is(t, err, context.DeadlineExceeded)
			second := callAsync(t.Context(), client, 2, 1000)
			check.Eventually(t, "the call waits for room", client.client.room.waiting.Load)
			stuck.release()
			check.OK(t, errors.Join(receive(t, first), receive(t, second)))
		})
	}
}

func TestBatchesThatEachNeedMostOfTheSegmentAllFinish(t *testing.T) {
	_, server := pair(t, Geometry{Slots: 2, Nodes: 4, Blocks: 8})
	var wg sync.WaitGroup
	for range 3 {
		client := mustOpen(t, server.cfg)
		for seed := range byte(4) {
			wg.Go(func() {
				in := randomBytes(seed, 4000)
				for range 30 {
					calls := make([]Call, 3)
					for i := range calls {
						calls[i] = Call{ID: 1, Input: in[i:], Output: make([]byte, 4000-i)}
					}
					err := client.CallBatch(t.Context(), calls)
					for _, c := range calls {
						if err != nil || !bytes.Equal(c.Input, c.Output) {
							t.Errorf("a wrong reply, or %v", err)
							return
						}
					}
				}
			})
		}
	}
	wg.Wait()
	wantAllFree(t, server, 5)
}

func TestQuickHandlerThatBlocksHoldsUpNoOtherCall(t *testing.T) {
	client, server := pair(t, small)
	stuck := newBlocker(t)
	check.OK(t, server.Register(2, stuck.handle))
	history := &server.server.service(2).history
	for !history.Quick() {
		history.Observe(0)
	}
	var results []<-chan error
	for range 5 {
		results = append(results, callAsync(t.Context(), client, 2, 0))
		receive(t, stuck.entered)
		mustEcho(t, client, 1)
	}
	stuck.release()
	for _, result := range results {
		check.OK(t, receive(t, result))
	}
	check.Eventually(t, "the handler counts as slow", func() bool { return !history.Quick() })
}

func TestMaxHandlers(t *testing.T) {
	cfg := testConfig(t, small)
	cfg.MaxHandlers = 3
	s := mustOpen(t, cfg)
	stuck := newBlocker(t)
	check.OK(t, s.Register(1, stuck.handle))
	var results []<-chan error
	for range 8 {
		results = append(results, callAsync(t.Context(), s, 1, 0))
	}
	check.Eventually(t, "three run and five wait", func() bool {
		o := statusOf(t, s).Owners[0]
		return o.InService == 3 && o.Pending == 5
	})
	stuck.release()
	for _, result := range results {
		check.OK(t, receive(t, result))
	}
}

func TestNoWakeUpIsLost(t *testing.T) {
	// Without spinning, every call goes through both futexes. The monitor and
	// the futexes' timeouts would hide a loss, but not thousands.
	cfg := testConfig(t, small)
	cfg.Spin = -1
	client, server := mustOpen(t, cfg), mustOpen(t, cfg)
	check.OK(t, server.Register(1, echo))
	check.OK(t, client.Register(2, echo))
	ctx, cancel := context.WithTimeout(t.Context(), check.Patience)
	defer cancel()
	for range 1000 {
		_, err := client.Call(ctx, 1, nil, nil)
		check.OK(t, errors.Join(err, client.CallBatch(ctx, []Call{{ID: 1}, {ID: 2}, {ID: 1}})))
	}
}

func TestIdleServerSleeps(t *testing.T) {
	client, server := pair(t, small)
	for range 100 {
		mustEcho(t, client, 1)
	}
	check.Eventually(t, "the server sleeps", func() bool {
		return server.self.requests.asleep.Load() == 1 && server.server.watchdogIdle.Load()
	})
	mustEcho(t, client, 1)
}

// The handlers' contexts are allocated many at a time, which rounds down to nothing.
func TestCallsHardlyAllocate(t *testing.T) {
	if raceDetector {
		t.Skip("sync.Pool drops items at random under the race detector")
	}
	for _, spin := range []time.Duration{0, -1} {
		cfg := testConfig(t, small)
		cfg.Spin = spin
		s := mustOpen(t, cfg)
		check.OK(t, s.Register(1, echo))
		ctx := t.Context()
		if n := testing.AllocsPerRun(300, func() {
			var in, out [5000]byte
			_, err1 := s.Call(ctx, 1, in[:64], out[:64])
			err2 := s.CallInPlace(ctx, 1, InPlace{
				InputSize: 5000, OutputSize: 5000,
				Build: func(b []byte) { copy(b, in[:]) },
				Read:  func(b []byte) { copy(out[:], b) },
			})
			err3 := s.CallBatch(ctx, []Call{{ID: 1}, {ID: 1, Input: in[:], Output: out[:]}})
			check.OK(t, errors.Join(err1, err2, err3))
		}); n != 0 {
			t.Errorf("Spin %v: %v allocations", spin, n)
		}
	}
}

func TestCloseRacingWithCalls(t *testing.T) {
	for round := range 20 {
		client, server := pair(t, small)
		var calls atomic.Int32
		var wg sync.WaitGroup
		for range 4 {
			wg.Go(func() {
				var err error
				for in := make([]byte, 3000); err == nil; calls.Add(1) {
					_, err = client.Call(t.Context(), 1, in, in)
				}
				if !errors.Is(err, net.ErrClosed) && !errors.Is(err, ErrPeerDied) && !errors.Is(err, ErrUnknownID) {
					t.Error(err)
				}
			})
		}
		check.Eventually(t, "calls flow", func() bool { return calls.Load() > 20 })
		closed := []*Segment{client, server}[round%2]
		check.OK(t, errors.Join(closed.Close(), closed.Close()))
		wg.Wait()
		_, err := closed.Call(t.Context(), 1, nil, nil)
		for _, err := range []error{err, closed.Register(5, echo), closed.Withdraw(1), closed.Err()} {
			check.Is(t, err, net.ErrClosed)
		}
	}
}

func TestCloseCancelsHandlersAndDeliversTheirAnswers(t *testing.T) {
	client, server := pair(t, small)
	entered := make(chan struct{})
	check.OK(t, server.Register(2, func(ctx context.Context, _, _ []byte) (int, error) {
		close(entered)
		<-ctx.Done()
		return 0, fmt.Errorf("stopping: %w", ctx.Err())
	}))
	result := callAsync(t.Context(), client, 2, 0)
	receive(t, entered)
	check.OK(t, server.Close())
	if _, ok := errors.AsType[*HandlerError](receive(t, result)); !ok {
		t.Error("the handler's answer was lost")
	}
	check.OK(t, client.Register(2, echo))
}
