package capture

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/peertools"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf/dada"
	"github.com/goverbs/goverbs/testenv"
)

const benchBlocks = 250

// untouched yields buffers as they are, as perftest sends them.
type untouched struct{}

func (untouched) Read(b []byte) (int, error) { return len(b), nil }

var benchSender = testenv.NewRole("sender", func(args []string) error {
	a, _ := testenv.Devices()
	stats, err := Send(context.Background(), args[0], io.LimitReader(untouched{}, benchBlocks*ringtest.BlockSize), SendConfig{Source: a.IPv4})
	fmt.Println("MB/s", float64(stats.Bytes)/stats.Elapsed.Seconds()/1e6)
	return err
})

// BenchmarkWriteCapture sends blocks across the wire into a ring that has a
// reader, in turn with ib_write_bw at the same size.
func BenchmarkWriteCapture(b *testing.B) {
	var ours, theirs float64
	for b.Loop() {
		ours += captureRate(b)
		theirs += peertools.Bulk{Verb: "write", Size: ringtest.BlockSize, Iters: benchBlocks}.Theirs(b)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(ours/float64(b.N), "MB/s")
	b.ReportMetric(theirs/float64(b.N), "ib_write_bw-MB/s")
}

func captureRate(b *testing.B) float64 {
	ctx, ring := ringtest.Context(b), ringtest.New(b, telescope)
	receiver, err := Listen(ctx, onDeviceB(), ring, Config{Header: new(dada.Header), Single: true})
	check.OK(b, err)
	reader, err := ring.LockReader(ctx)
	check.OK(b, err)
	result := make(chan error)
	go func() { result <- receiver.Run(ctx) }()
	sender := testenv.Start(b, testenv.Command{Role: benchSender, Args: []string{receiver.Addr().String()}})
	n := 0
	for last := false; !last; { // in place, since perftest copies nothing either
		block, err := reader.Next(ctx)
		check.OK(b, errors.Join(err, reader.Release()))
		n, last = n+len(block.Data), block.Last
	}
	check.OK(b, errors.Join(<-result, reader.Close(), receiver.Close()))
	rate, err := strconv.ParseFloat(sender.WaitFor("MB/s "), 64)
	if err != nil || n != benchBlocks*ringtest.BlockSize || sender.Wait().Status != 0 {
		b.Fatalf("captured %d bytes: %v", n, err)
	}
	return rate
}
