package stream_test

import (
	"context"
	"io"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/rdmacm/stream"
	"github.com/goverbs/goverbs/testenv"
)

const bulkWrite = 64 << 10

// sink reads one connection to its end, and then closes it.
var sink = testenv.NewRole("sink", func([]string) error {
	_, b := testenv.Devices()
	l := must(stream.Listen(context.Background(), b.IPv4.String()+":0", stream.Config{}))
	println("listening on", l.Addr().String())
	c := must(l.Accept())
	for buffer := make([]byte, bulkWrite); ; {
		if _, err := c.Read(buffer); err == io.EOF {
			return c.Close()
		} else if err != nil {
			return err
		}
	}
})

// BenchmarkBulk sends 64 KiB at a time to another process across the wire, and
// then has ib_send_bw send as much. Run it with -benchtime 1000x or more.
func BenchmarkBulk(b *testing.B) {
	address := testenv.Start(b, testenv.Command{Role: sink}).WaitFor("listening on ")
	c := must(stream.Dial(b.Context(), address, across(stream.Config{})))
	defer c.Close()
	data := random(bulkWrite)
	b.SetBytes(bulkWrite)
	b.ReportAllocs()
	b.ResetTimer()
	for range b.N {
		must(c.Write(data))
	}
	if err := c.CloseWrite(); err != nil {
		b.Fatal(err)
	}
	must(io.ReadAll(c))
	b.StopTimer()
	if b.N >= 100 {
		peer := sendBandwidth(b)
		b.ReportMetric(peer/1e6, "ib_send_bw-MB/s")
		b.ReportMetric(float64(b.N)*bulkWrite/b.Elapsed().Seconds()/peer, "ratio")
	}
}

// sendBandwidth returns ib_send_bw's average, in bytes per second.
func sendBandwidth(b *testing.B) float64 {
	from, to := testenv.Devices()
	command := func(d testenv.Device, more ...string) testenv.Command {
		return testenv.Command{Path: "stdbuf", Args: append([]string{
			"-oL", "ib_send_bw", "-F", "-N", "-d", d.Name, "-x", strconv.Itoa(d.GIDIndex(b, d.IPv4)), "-s", strconv.Itoa(bulkWrite), "-n", strconv.Itoa(b.N),
		}, more...)}
	}
	server := testenv.Start(b, command(to))
	server.WaitFor("Waiting for client")
	testenv.Eventually(b, "ib_send_bw to listen", func() bool {
		return testenv.Run(b, testenv.Command{Path: "ss", Args: []string{"-Hltn", "sport", "18515"}}).Stdout != ""
	})
	report := testenv.Run(b, command(from, "127.0.0.1")).Stdout
	server.Wait()
	for line := range strings.Lines(report) {
		if fields := strings.Fields(line); len(fields) == 5 && fields[0] == strconv.Itoa(bulkWrite) {
			return must(strconv.ParseFloat(fields[3], 64)) * (1 << 20)
		}
	}
	b.Fatalf("no result in:\n%s", report)
	return 0
}

func BenchmarkRoundTrip(b *testing.B) {
	client, server := pair(b, stream.Config{})
	go func() { _, _ = io.Copy(server, server) }()
	message := make([]byte, 64)
	b.ReportAllocs()
	for b.Loop() {
		must(client.Write(message))
		must(io.ReadFull(client, message))
	}
}
