package spead_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/internal/testkit/ringtest/loopback"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture"
	"github.com/goverbs/goverbs/ringbuf/capture/spead"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

const (
	packetsPerHeap = 64
	trialTime      = 150 * time.Millisecond
	trialSteps     = 3
)

// socketBuffer is what both receivers ask for: no more than spead2 can get.
func socketBuffer() int {
	limit := check.Must(os.ReadFile("/proc/sys/net/core/rmem_max"))
	return min(check.Must(strconv.Atoi(strings.TrimSpace(string(limit)))), 4<<20)
}

// A trial is a run of spead2_send.
type trial struct {
	packetSize, heaps int
	rate              float64 // packets a second; 0 for no limit
}

// heapSize fills whole packets, behind their item pointers.
func (r trial) heapSize() int { return packetsPerHeap*(r.packetSize-40) - 8 }

// send returns the packets a second that were sent.
func (r trial) send(b *testing.B, address string) float64 {
	args := fmt.Sprintf("--packet %d --heap-size %d --heaps %d --rate %f %s", r.packetSize, r.heapSize(), r.heaps, r.rate*float64(r.packetSize)*8e-9, address)
	output := check.Must(spead2(b, "spead2_send", strings.Fields(args)...).Output())
	var bytes, seconds float64
	check.Must(fmt.Sscanf(string(output), "Sent %f bytes in %f", &bytes, &seconds))
	return bytes / float64(r.packetSize) / seconds
}

// A result is what a receiver made of a trial.
type result struct {
	rate     float64
	lossless bool
	cpu      time.Duration
}

// stop ends a receiver, even if it lost the sender's own stop heap.
func stop(b *testing.B, address string) {
	cfg := capture.SendConfig{Mode: capture.ModeUDP}
	check.OK(b, spead.Stream{HeapSize: 8}.ConfigureSender(&cfg))
	_, _ = capture.Send(b.Context(), address, strings.NewReader(""), cfg) // it may have ended already
}

func (r trial) theirs(b *testing.B) result {
	address, wait := startSpead2Receiver(b, strings.Fields(fmt.Sprintf(
		"--quiet --buffer %d --packet %d --mem-pool --mem-lower 1 --mem-upper %d", socketBuffer(), r.packetSize, 2*r.heapSize()))...)
	rate := r.send(b, address)
	time.Sleep(10 * time.Millisecond)
	stop(b, address)
	output, state := wait()
	return result{rate, strings.Contains(output, fmt.Sprintf("Received %d heaps", r.heaps)), state.UserTime() + state.SystemTime()}
}

const readerVariable = "SPEAD_TEST_READER"

// TestMain doubles as a reader that releases each block unread, until its ring
// is destroyed.
func TestMain(m *testing.M) {
	key := os.Getenv(readerVariable)
	if key == "" {
		os.Exit(m.Run())
	}
	ctx, ring := context.Background(), check.Must(ringbuf.Attach(check.Must(ringbuf.ParseKey(key))))
	reader := check.Must(ring.LockReader(ctx))
	for _, err := reader.Next(ctx); err == nil; _, err = reader.Next(ctx) {
		_ = reader.Release() // the next call fails too
	}
}

// ours captures into a ring whose reader is another process, as at a telescope.
// The CPU time is the capture's alone.
func (r trial) ours(b *testing.B) result {
	ctx, cancel := context.WithCancel(b.Context())
	defer cancel()
	key := ringtest.Key(b)
	ring := check.Must(ringbuf.Create(key, ringbuf.Config{BlockSize: (4 << 20) / r.heapSize() * r.heapSize(), Blocks: 8}))
	cfg := capture.Config{Mode: capture.ModeUDP, Header: new(dada.Header), SocketBuffer: socketBuffer(), Single: true}
	check.OK(b, spead.Stream{HeapSize: r.heapSize(), Timestamp: spead.HeapCounter}.Configure(&cfg))
	receiver := check.Must(capture.Listen(ctx, loopback.Address, ring, cfg))
	reader := exec.CommandContext(b.Context(), os.Args[0])
	reader.Env = append(os.Environ(), readerVariable+"="+key.String())
	check.OK(b, reader.Start())
	check.Eventually(b, "the reader is attached", func() bool { return check.Must(ring.Status()).Readers[0].Attached })
	captured := make(chan error)
	go func() { captured <- receiver.Run(ctx) }()
	before := loopback.CPUTime()
	rate := r.send(b, receiver.Addr().String())
	cancel()
	check.OK(b, <-captured)
	cpu := loopback.CPUTime() - before
	check.OK(b, errors.Join(receiver.Close(), ring.Close(), ringbuf.Destroy(key), reader.Wait()))
	stats := receiver.Stats()
	return result{rate, stats.Missing == 0 && stats.Bytes == int64(r.heaps*r.heapSize()), cpu}
}

// highestLossless tries the sender's full speed, and after a loss searches below
// that by halves. It returns the best rate, and the CPU time a packet there.
func highestLossless(b *testing.B, packetSize int, full float64, receive func(trial, *testing.B) result) (best, cpu float64) {
	low, high := 0.0, full
	for step := 0; step <= trialSteps || best == 0 && step < 3*trialSteps; step++ {
		r := trial{packetSize: packetSize}
		if step > 0 {
			r.rate = (low + high) / 2
		}
		r.heaps = max(int(cmp.Or(r.rate, full)*trialTime.Seconds()/packetsPerHeap), 1)
		got := receive(r, b)
		if !got.lossless {
			high = cmp.Or(r.rate, got.rate)
			continue
		}
		low, best = r.rate, got.rate
		cpu = float64(got.cpu) / float64(r.heaps*packetsPerHeap)
		if step == 0 {
			break
		}
	}
	return best, cpu
}

// BenchmarkLosslessRate sends from spead2_send over loopback, to a capture and
// to spead2_recv in turn.
func BenchmarkLosslessRate(b *testing.B) {
	defer slog.SetLogLoggerLevel(slog.SetLogLoggerLevel(slog.LevelError))
	for _, size := range []int{1 << 10, 8 << 10} {
		b.Run(fmt.Sprintf("%dKiB", size>>10), func(b *testing.B) {
			full := trial{packetSize: size, heaps: 500}.theirs(b).rate
			sums := map[string]float64{}
			for b.Loop() {
				for name, receive := range map[string]func(trial, *testing.B) result{"": trial.ours, "spead2-": trial.theirs} {
					rate, cpu := highestLossless(b, size, full, receive)
					sums[name+"packets/s"] += rate
					sums[name+"cpu-ns/packet"] += cpu
				}
			}
			b.ReportMetric(0, "ns/op")
			for unit, sum := range sums {
				b.ReportMetric(sum/float64(b.N), unit)
			}
		})
	}
}
