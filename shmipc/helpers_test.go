//go:build linux

package shmipc

import (
	"context"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

const testName = "test"

// testConfig gives a test a directory of its own in shared memory.
func testConfig(tb testing.TB, g Geometry) Config {
	tb.Helper()
	dir, err := os.MkdirTemp(defaultDir, "shmipc-test-")
	check.OK(tb, err)
	tb.Cleanup(func() { check.OK(tb, os.RemoveAll(dir)) })
	return Config{Dir: dir, Geometry: g}
}

var small = Geometry{Members: 16, Services: 64, Slots: 64, Nodes: 256, Blocks: 512, BlockSize: 1024}

func mustOpen(tb testing.TB, cfg Config) *Segment {
	tb.Helper()
	s, err := Open(tb.Context(), testName, cfg)
	check.OK(tb, err)
	tb.Cleanup(func() { check.OK(tb, s.Close()) })
	return s
}

// pair opens a segment twice, with echo registered as id 1.
func pair(tb testing.TB, g Geometry) (client, server *Segment) {
	tb.Helper()
	cfg := testConfig(tb, g)
	server = mustOpen(tb, cfg)
	check.OK(tb, server.Register(1, echo))
	return mustOpen(tb, cfg), server
}

func echo(_ context.Context, in, out []byte) (int, error) {
	copy(out, in)
	return len(in), nil
}

func mustEcho(tb testing.TB, s *Segment, id uint32) {
	tb.Helper()
	out := make([]byte, 5)
	if n, err := s.Call(tb.Context(), id, []byte("hello"), out); err != nil || string(out[:n]) != "hello" {
		tb.Fatalf("echo through id %d: %q, %v", id, out[:n], err)
	}
}

func statusOf(tb testing.TB, s *Segment) Status {
	tb.Helper()
	st, err := Inspect(s.cfg.Dir, testName)
	check.OK(tb, err)
	return st
}

func allFree(st Status) bool {
	return st.SlotsFree == st.SlotsTotal && st.NodesFree == st.NodesTotal && st.BlocksFree == st.BlocksTotal
}

func wantAllFree(tb testing.TB, s *Segment, members int) {
	tb.Helper()
	check.Eventually(tb, "all is reclaimed", func() bool {
		st := statusOf(tb, s)
		return allFree(st) && len(st.Owners) == members
	})
}

// callAsync makes a call with no output, and delivers its error.
func callAsync(ctx context.Context, s *Segment, id uint32, inputSize int) <-chan error {
	result := make(chan error, 1)
	go func() {
		_, err := s.Call(ctx, id, make([]byte, inputSize), nil)
		result <- err
	}()
	return result
}

func receive[T any](tb testing.TB, c <-chan T) T {
	tb.Helper()
	select {
	case v := <-c:
		return v
	case <-time.After(check.Patience):
		tb.Fatal("nothing arrived")
		panic("unreachable")
	}
}

// A blocker is a handler that ignores its context and returns when released.
type blocker struct {
	entered  chan struct{}
	released chan struct{}
	release  func()
}

func newBlocker(tb testing.TB) *blocker {
	b := &blocker{entered: make(chan struct{}, 1024), released: make(chan struct{})}
	b.release = sync.OnceFunc(func() { close(b.released) })
	tb.Cleanup(b.release)
	return b
}

func (b *blocker) handle(context.Context, []byte, []byte) (int, error) {
	b.entered <- struct{}{}
	<-b.released
	return 0, nil
}

// stepPassed says that the process has sent its signal, and outlived it.
var stepPassed atomic.Bool

// signalAt aims at its own thread, which therefore goes no further.
func signalAt(at protocolStep, signal syscall.Signal) func(protocolStep) {
	send := sync.OnceFunc(func() {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		_ = unix.Tgkill(os.Getpid(), unix.Gettid(), signal) // the parent checks that it arrived
		stepPassed.Store(true)
	})
	return func(s protocolStep) {
		if s == at {
			send()
		}
	}
}
