package stream_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strconv"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/peertools"
	"github.com/goverbs/goverbs/rdmacm/stream"
	"github.com/goverbs/goverbs/testenv"
)

// sink reads one connection to its end, and then closes it.
var sink = testenv.NewRole("sink", func(args []string) error {
	_, b := testenv.Devices()
	l := check.Must(stream.Listen(context.Background(), b.IPv4.String()+":0", stream.Config{BufferSize: check.Must(strconv.Atoi(args[0]))}))
	fmt.Println("listening on", l.Addr().String())
	c := check.Must(l.Accept())
	for buffer := make([]byte, 1<<20); ; {
		if _, err := c.Read(buffer); errors.Is(err, io.EOF) {
			return c.Close()
		} else if err != nil {
			return err
		}
	}
})

// block is the unit of b.N, whatever the size of a write.
const block = 64 << 10

// BenchmarkBulk sends to another process across the wire, and then has
// ib_send_bw send as much in messages of the same size. Run it with
// -benchtime 640x or more.
func BenchmarkBulk(b *testing.B) { bulk(b, block, 0) }

// BenchmarkLargeWrites is the same with writes and a buffer 16 times as large.
func BenchmarkLargeWrites(b *testing.B) { bulk(b, 1<<20, 4<<20) }

func bulk(b *testing.B, size, buffer int) {
	address := testenv.Start(b, testenv.Command{Role: sink, Args: []string{strconv.Itoa(buffer)}}).WaitFor("listening on ")
	c := check.Must(stream.Dial(b.Context(), address, across(stream.Config{BufferSize: buffer})))
	defer c.Close()
	data := random(size)
	b.SetBytes(block)
	b.ReportAllocs()
	b.ResetTimer()
	for left := b.N * block; left > 0; left -= size {
		check.Must(c.Write(data[:min(left, size)]))
	}
	if err := c.CloseWrite(); err != nil {
		b.Fatal(err)
	}
	check.Must(io.ReadAll(c))
	b.StopTimer()
	if b.N >= 100 {
		peer := peertools.Bulk{Verb: "send", Size: size, Iters: b.N * block / size}.Theirs(b)
		b.ReportMetric(peer, "ib_send_bw-MB/s")
		b.ReportMetric(float64(b.N)*block/1e6/b.Elapsed().Seconds()/peer, "ratio")
	}
}
