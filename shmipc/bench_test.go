//go:build linux

package shmipc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

// Every benchmark is between two processes, with default settings. For both on
// one core, run the test binary under `taskset -c 0`.

const (
	benchSize   = 64
	benchEcho   = 1
	benchTouch  = 2
	benchSocket = "socket"
	benchLine   = "line"
)

func init() {
	roles["bench-shmipc"] = func(r role) error {
		s, err := Open(context.Background(), testName, r.Config)
		if err != nil {
			return err
		}
		touch := func(_ context.Context, in, out []byte) (int, error) {
			copy(out[:benchSize], in)
			return len(out), nil
		}
		if err := errors.Join(s.Register(benchEcho, echo), s.Register(benchTouch, touch)); err != nil {
			return err
		}
		readyUntilEOF()
		return s.Close()
	}
	roles["bench-socket"] = func(r role) error {
		l, err := net.Listen("unix", filepath.Join(r.Config.Dir, benchSocket))
		if err != nil {
			return err
		}
		go func() {
			for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
				go func() {
					buf := make([]byte, benchSize)
					for n, err := conn.Read(buf); err == nil; n, err = conn.Read(buf) {
						_, _ = conn.Write(buf[:n]) // the next read fails too
					}
				}()
			}
		}()
		readyUntilEOF()
		return nil
	}
	roles["bench-line"] = func(r role) error {
		word, err := mapLine(r.Config.Dir)
		if err != nil {
			return err
		}
		go func() {
			for {
				if v := word.Load(); v%2 == 1 {
					word.Store(v + 1)
				}
			}
		}()
		readyUntilEOF()
		return nil
	}
}

func mapLine(dir string) (*atomic.Uint64, error) {
	f, err := os.OpenFile(filepath.Join(dir, benchLine), os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := f.Truncate(line); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	mem, err := unix.Mmap(int(f.Fd()), 0, line, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err = errors.Join(err, f.Close()); err != nil {
		return nil, err
	}
	return &cast[atomic.Uint64](mem, 0, 1)[0], nil
}

// A peer starts a server, and returns what makes one goroutine's call function.
type peer func(b *testing.B) (newCaller func() func() error)

func cacheLinePeer(b *testing.B) func() func() error {
	if runtime.NumCPU() < 2 {
		b.Skip("two spinning processes need two cores")
	}
	cfg := testConfig(b, Geometry{})
	spawn(b, role{Name: "bench-line", Config: cfg}).ready()
	word, err := mapLine(cfg.Dir)
	check.OK(b, err)
	var turn uint64
	return func() func() error {
		return func() error {
			word.Store(turn + 1)
			for turn += 2; word.Load() != turn; {
			}
			return nil
		}
	}
}

func socketPeer(b *testing.B) func() func() error {
	cfg := testConfig(b, Geometry{})
	spawn(b, role{Name: "bench-socket", Config: cfg}).ready()
	return func() func() error {
		conn, err := net.Dial("unix", filepath.Join(cfg.Dir, benchSocket))
		check.OK(b, err)
		b.Cleanup(func() { check.OK(b, conn.Close()) })
		buf := make([]byte, benchSize)
		return func() error {
			if _, err := conn.Write(buf); err != nil {
				return err
			}
			_, err := io.ReadFull(conn, buf)
			return err
		}
	}
}

func benchSegment(b *testing.B) (*Segment, *child) {
	cfg := testConfig(b, Geometry{})
	server := spawn(b, role{Name: "bench-shmipc", Config: cfg}).ready()
	return mustOpen(b, cfg), server
}

func shmipcPeer(b *testing.B) func() func() error {
	s, _ := benchSegment(b)
	return func() func() error {
		ctx := context.Background()
		in, out := make([]byte, benchSize), make([]byte, benchSize)
		return func() error {
			_, err := s.Call(ctx, benchEcho, in, out)
			return err
		}
	}
}

// inPlacePeer passes size bytes each way, and touches the first 64 of them.
func inPlacePeer(size int, skipZeroing bool) peer {
	return func(b *testing.B) func() func() error {
		s, _ := benchSegment(b)
		return func() func() error {
			ctx, buf := context.Background(), make([]byte, benchSize)
			return func() error {
				return s.CallInPlace(ctx, benchTouch, InPlace{
					InputSize: size, OutputSize: size, SkipZeroing: skipZeroing,
					Build: func(in []byte) { copy(in, buf) },
					Read:  func(out []byte) { copy(buf, out) },
				})
			}
		}
	}
}

func roundTrips(p peer) func(*testing.B) {
	return func(b *testing.B) {
		call := p(b)()
		b.ReportAllocs()
		for b.Loop() {
			if err := call(); err != nil {
				b.Fatal(err)
			}
		}
	}
}

func concurrently(p peer) func(*testing.B) {
	return func(b *testing.B) {
		const goroutines, share = 32, 64
		newCaller := p(b)
		var calls []func() error
		for range goroutines {
			calls = append(calls, newCaller())
		}
		var started atomic.Int64
		var wg sync.WaitGroup
		b.ReportAllocs()
		b.ResetTimer()
		for _, call := range calls {
			wg.Go(func() {
				for left := 1; left > 0; {
					left = min(share, b.N+share-int(started.Add(share)))
					for range left {
						if err := call(); err != nil {
							b.Error(err)
							return
						}
					}
				}
			})
		}
		wg.Wait()
		b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "calls/s")
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	b.Run("cacheline", roundTrips(cacheLinePeer))
	b.Run("shmipc", roundTrips(shmipcPeer))
	b.Run("socket", roundTrips(socketPeer))
}

func Benchmark32Goroutines(b *testing.B) {
	b.Run("socket", concurrently(socketPeer))
	b.Run("shmipc", concurrently(shmipcPeer))
}

func BenchmarkInPlace(b *testing.B) {
	b.Run("64B", roundTrips(inPlacePeer(benchSize, false)))
	b.Run("1MiB", roundTrips(inPlacePeer(1<<20, false)))
	b.Run("1MiB-skip-zeroing", roundTrips(inPlacePeer(1<<20, true)))
}

// BenchmarkIdle reports the share of a core that a server takes after its last call.
func BenchmarkIdle(b *testing.B) {
	s, server := benchSegment(b)
	for range 1000 {
		mustEcho(b, s, benchEcho)
	}
	before := cpuTime(b, server.cmd)
	for b.Loop() {
		time.Sleep(time.Second)
	}
	b.ReportMetric(100*(cpuTime(b, server.cmd)-before).Seconds()/b.Elapsed().Seconds(), "%core")
}

func cpuTime(tb testing.TB, cmd *exec.Cmd) (total time.Duration) {
	threads, err := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", cmd.Process.Pid))
	check.OK(tb, err)
	if len(threads) == 0 {
		tb.Skip("this kernel has no schedstat")
	}
	for _, path := range threads {
		text, err := os.ReadFile(path)
		check.OK(tb, err)
		ns, err := strconv.ParseInt(strings.Fields(string(text))[0], 10, 64)
		check.OK(tb, err)
		total += time.Duration(ns)
	}
	return total
}
