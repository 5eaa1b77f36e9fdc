package main

import (
	"net"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/peertools"
	"github.com/goverbs/goverbs/testenv"
)

// serveTransfer starts a server, and returns its ticket.
func serveTransfer(t testing.TB, args ...string) (*testenv.Process, string) {
	t.Helper()
	server, _ := startServer(t, append([]string{"transfer", "serve"}, args...)...)
	server.WaitFor("goverbs1_")
	words := strings.Fields(server.Stdout())
	if len(words) != 1 {
		t.Fatalf("standard output has %d words, and should have the ticket alone", len(words))
	}
	return server, words[0]
}

func benchTransfer(t testing.TB, ticket string, args ...string) batchReport {
	t.Helper()
	report := decode[batchReport](t, runTool(t, append([]string{"transfer", "bench", ticket, "--json"}, args...)...).Stdout)
	if report.Bytes == 0 || report.Errors > 0 || report.Corrupt > 0 || report.MBPerS <= 0 || report.P50Us <= 0 {
		t.Fatalf("the report is %+v", report)
	}
	return report
}

func TestTransferServeAndBench(t *testing.T) {
	a, b := testenv.Devices()
	server, ticket := serveTransfer(t, b.IPv4.String()+":0", "--size", "1M", "--tos", "104")
	capture := testenv.CapturePackets(t)
	for _, op := range []string{"write", "read"} {
		benchTransfer(t, ticket, "--op", op, "--block", "48K", "--batch", "5", "--duration", "50ms", "--verify", "--source", a.IPv4.String(), "--tos", "96")
	}
	want, seen := map[netip.Addr]uint8{a.IPv4: 96, b.IPv4: 104}, map[netip.Addr]bool{}
	for _, packet := range capture.Packets() {
		seen[packet.Source] = true
		if packet.RC() && packet.TOS != want[packet.Source] {
			t.Fatalf("a packet from %v has the type of service %d", packet.Source, packet.TOS)
		}
	}
	if len(seen) != 2 {
		t.Errorf("the wire had packets from %v", seen)
	}

	wantFailure(t, 1, "cut short or altered", "transfer", "bench", ticket[:len(ticket)-3])
	server.Signal(syscall.SIGTERM)
	peertools.Output(t, server)
	wantFailure(t, 1, "owner has ended", "transfer", "bench", ticket)
}

func TestTransferOverTCPWithTicketOnStandardInput(t *testing.T) {
	server, _ := serveTransfer(t, "localhost:0", "--size", "64K", "--tcp")
	bench := tool(t, "transfer", "bench", "-", "--tcp", "--batch", "2", "--duration", "10ms", "--verify")
	bench.Stdin = strings.NewReader(server.Stdout())
	if output := testenv.Run(t, bench).Stdout; !strings.Contains(output, "0 errors, 0 corrupt") {
		t.Errorf("the output is:\n%s", output)
	}
}

func TestTransferOnLinkLocalAddresses(t *testing.T) {
	a, b := testenv.Devices()
	_, ticket := serveTransfer(t, "["+linkLocalOf(t, b).String()+"%25"+b.Netdev+"]:0", "--size", "64K")
	report := benchTransfer(t, ticket, "--source", linkLocalOf(t, a).String()+"%25"+a.Netdev, "--batch", "2", "--duration", "10ms", "--verify")
	if len(report.Paths) != 1 || strings.Count(report.Paths[0].Name, "fe80::") != 2 {
		t.Errorf("the paths are %+v", report.Paths)
	}
}

func linkLocalOf(t *testing.T, d testenv.Device) netip.Addr {
	t.Helper()
	for _, addr := range check.Must(check.Must(net.InterfaceByName(d.Netdev)).Addrs()) {
		if ip := netip.MustParsePrefix(addr.String()).Addr(); ip.IsLinkLocalUnicast() {
			return ip
		}
	}
	t.Fatalf("%s has no link-local address", d.Netdev)
	return netip.Addr{}
}

func TestTransferUsage(t *testing.T) {
	wantFailure(t, 2, "is not ADDR:PORT", "transfer", "serve", "rdma://localhost:1")
	wantFailure(t, 2, "must be read or write", "transfer", "bench", "x", "--op", "send")
	wantFailure(t, 2, "is a file", "transfer", "bench", "transfer_test.go")
	wantFailure(t, 2, "more than the limit", "transfer", "bench", "x", "--block", "4000000T")
}

// BenchmarkTransfer runs perftest and then ours. Use -benchtime 1x.
func BenchmarkTransfer(b *testing.B) {
	holder, owner := testenv.Devices()
	for _, test := range []struct {
		name  string
		peer  peertools.Bulk
		batch int
	}{
		{"write", peertools.Bulk{Verb: "write", Size: 64 << 10, Iters: 1000}, 100},
		{"read", peertools.Bulk{Verb: "read", Size: 64 << 10, Iters: 1000}, 100},
		{"scattered", peertools.Bulk{Verb: "write", Size: 4 << 10, Iters: 10_000}, 1000},
	} {
		b.Run(test.name, func(b *testing.B) {
			_, ticket := serveTransfer(b, owner.IPv4.String()+":0", "--size", "16M")
			for b.Loop() {
				b.ReportMetric(test.peer.Theirs(b), "peer-MB/s")
				report := benchTransfer(b, ticket, "--source", holder.IPv4.String(), "--duration", "1s",
					"--op", test.peer.Verb, "--block", strconv.Itoa(test.peer.Size), "--batch", strconv.Itoa(test.batch))
				b.ReportMetric(report.MBPerS, "MB/s")
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}
