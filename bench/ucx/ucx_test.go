//go:build linux

package ucx

import (
	"bytes"
	"encoding/csv"
	"net"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

// perftest runs both ends of a test of 64-byte messages through shared memory,
// and returns a column of its result.
func perftest(b *testing.B, test, column string) float64 {
	b.Helper()
	if _, err := exec.LookPath("ucx_perftest"); err != nil {
		b.Skip("ucx_perftest is not on PATH; Debian has it in ucx-utils")
	}
	b.Setenv("UCX_TLS", "posix,self")
	probe := check.Must(net.Listen("tcp", "127.0.0.1:0"))
	port := strconv.Itoa(probe.Addr().(*net.TCPAddr).Port)
	check.OK(b, probe.Close())

	server := exec.CommandContext(b.Context(), "ucx_perftest", "-p", port)
	check.OK(b, server.Start())
	var output []byte
	check.Eventually(b, "ucx_perftest's server listens", func() bool {
		var err error
		client := exec.CommandContext(b.Context(), "ucx_perftest", "127.0.0.1", "-p", port, "-t", test, "-s", "64", "-n", "500000", "-f", "-v")
		output, err = client.CombinedOutput()
		if err != nil && !bytes.Contains(output, []byte("Connection refused")) {
			b.Fatalf("%v:\n%s", err, output)
		}
		return err == nil
	})
	check.OK(b, server.Wait())

	// Warnings may come before the table's two lines.
	lines := strings.Split(strings.TrimSpace(string(output)), "\n")
	table, err := csv.NewReader(strings.NewReader(strings.Join(lines[max(len(lines)-2, 0):], "\n"))).ReadAll()
	if err != nil || len(table) != 2 || !slices.Contains(table[0], column) {
		b.Fatalf("no %s in:\n%s", column, output)
	}
	return check.Must(strconv.ParseFloat(table[1][slices.Index(table[0], column)], 64))
}

// BenchmarkRoundTrip is a ping-pong of active messages. Use -benchtime 1x.
func BenchmarkRoundTrip(b *testing.B) {
	var oneWayMicros float64
	for b.Loop() {
		oneWayMicros = perftest(b, "ucp_am_lat", "overall_lat")
	}
	b.ReportMetric(2*oneWayMicros*1e3, "ns/op")
}

// BenchmarkMessageRate sends active messages one way, and gets no replies.
func BenchmarkMessageRate(b *testing.B) {
	var rate float64
	for b.Loop() {
		rate = perftest(b, "ucp_am_bw", "overall_mr")
	}
	b.ReportMetric(rate, "messages/s")
	b.ReportMetric(0, "ns/op")
}
