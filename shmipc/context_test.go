//go:build linux

package shmipc

import (
	"context"
	"encoding/binary"
	"os/exec"
	"runtime"
	"testing"
	"time"
	"unsafe"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func TestKeptContextStaysItsOwnCalls(t *testing.T) {
	client, server := pair(t, small)
	kept, stuck := make(chan context.Context, 1), newBlocker(t)
	check.OK(t, server.Register(2, func(ctx context.Context, in, _ []byte) (int, error) {
		kept <- ctx
		if len(in) == 1 {
			return 0, ctx.Err()
		}
		return 0, nil
	}))
	check.OK(t, server.Register(3, stuck.handle))

	// Every other handler looks at its context, and every third call has no deadline.
	contexts := make([]context.Context, 3*contextsAtOnce)
	deadlines := make([]time.Time, len(contexts))
	for i := range contexts {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		if i%3 != 0 {
			deadlines[i] = time.Now().Add(time.Duration(i) * time.Hour)
			ctx, cancel = context.WithDeadline(ctx, deadlines[i])
			defer cancel()
		}
		check.OK(t, receive(t, callAsync(ctx, client, 2, i%2)))
		contexts[i] = receive(t, kept)
	}
	callAsync(t.Context(), client, 3, 0)
	receive(t, stuck.entered)
	for i, ctx := range contexts {
		if deadline, _ := ctx.Deadline(); !deadline.Equal(deadlines[i]) {
			t.Fatalf("call %d has the deadline %v, want %v", i, deadline, deadlines[i])
		}
		check.Is(t, ctx.Err(), context.Canceled)
		receive(t, ctx.Done())
	}
	check.Eventually(t, "the server forgets the contexts", func() bool {
		server.server.contextsMu.Lock()
		defer server.server.contextsMu.Unlock()
		return len(server.server.contexts) == 0
	})
}

func TestContextFirstUsedAsItsHandlerReturnsEnds(t *testing.T) {
	client, server := pair(t, small)
	ended := make(chan struct{})
	check.OK(t, server.Register(2, func(ctx context.Context, _, _ []byte) (int, error) {
		go context.AfterFunc(ctx, func() { ended <- struct{}{} })
		runtime.Gosched()
		return 0, nil
	}))
	for range 500 {
		check.OK(t, receive(t, callAsync(t.Context(), client, 2, 0)))
		receive(t, ended)
	}
}

// timeLeft answers with the time until its deadline.
func timeLeft(ctx context.Context, _, out []byte) (int, error) {
	deadline, _ := ctx.Deadline()
	binary.LittleEndian.PutUint64(out, uint64(time.Until(deadline)))
	return 8, ctx.Err()
}

// wantAnHourLeft calls timeLeft with a deadline that is an hour away.
func wantAnHourLeft(t *testing.T, s *Segment, id uint32, deadline time.Time) {
	t.Helper()
	ctx, cancel := context.WithDeadline(t.Context(), deadline)
	defer cancel()
	out := make([]byte, 8)
	_, err := s.Call(ctx, id, nil, out)
	check.OK(t, err)
	if left := time.Duration(binary.LittleEndian.Uint64(out)); (left - time.Hour).Abs() > check.Patience {
		t.Errorf("the handler has %v left, want an hour", left)
	}
}

// fromBeforeAClockStep returns t as it would be had the date been set forward
// by step since t was taken. Only root can really do that, and only for the
// whole host, so this moves the wall reading inside t and keeps the monotonic one.
func fromBeforeAClockStep(t time.Time, step time.Duration) time.Time {
	type readings struct{ wall, monotonic int64 }
	moved := t.Add(-step)
	(*readings)(unsafe.Pointer(&moved)).monotonic += int64(step)
	return moved
}

func TestDeadlineIgnoresTheWallClock(t *testing.T) {
	client, server := pair(t, small)
	check.OK(t, server.Register(2, timeLeft))
	deadline := time.Now().Add(time.Hour)
	for _, step := range []time.Duration{24 * time.Hour, -24 * time.Hour} {
		stepped := fromBeforeAClockStep(deadline, step)
		if !stepped.Equal(deadline) || deadline.UnixNano()-stepped.UnixNano() != int64(step) {
			t.Fatalf("%v is not %v from before a step of %v", stepped, deadline, step)
		}
		wantAnHourLeft(t, client, 2, stepped)
	}
	wantAnHourLeft(t, client, 2, time.Unix(deadline.Unix(), 0)) // a date, with no monotonic reading
}

func init() {
	roles["time-left"] = withSegment(func(s *Segment, r role) error {
		if err := s.Register(r.Base, timeLeft); err != nil {
			return err
		}
		readyUntilEOF()
		return nil
	})
}

func TestDeadlineReachesAnotherTimeNamespace(t *testing.T) {
	unshare := []string{"unshare", "--map-root-user", "--time", "--monotonic=1000000", "--kill-child"}
	if out, err := exec.Command(unshare[0], append(unshare[1:], "true")...).CombinedOutput(); err != nil {
		t.Skipf("this host allows no time namespaces: %v: %s", err, out)
	}
	cfg := testConfig(t, small)
	s := mustOpen(t, cfg)
	server := spawn(t, role{Name: "time-left", Config: cfg, Base: 2}, func(cmd *exec.Cmd) {
		cmd.Args = append(unshare, cmd.Path)
		cmd.Path = check.Must(exec.LookPath(unshare[0]))
	}).ready()
	wantAnHourLeft(t, s, 2, time.Now().Add(time.Hour))
	server.finish()
}
