package main

import (
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/testenv"
)

func rpingClientArgs(server string, source netip.Addr, more ...string) []string {
	to := netip.MustParseAddrPort(server)
	return append([]string{"-c", "-a", to.Addr().String(), "-p", strconv.Itoa(int(to.Port())), "-I", source.String(), "-V", "-v"}, more...)
}

func TestRpingAgainstLibrdmacm(t *testing.T) {
	a, b := testenv.Devices()
	rounds := []string{"-C", "60", "-S", "9000"} // more rounds than the text has letters

	server, address := startServer(t, "rping", "-s", "-a", b.IPv4.String(), "-p", "0", "-v")
	theirs := testenv.Run(t, testenv.Command{Path: "rping", Args: rpingClientArgs(address, a.IPv4, rounds...)}).Stdout
	if served := server.Wait(); served.Status != 0 || strings.Count(theirs, "ping data: ") != 60 || strings.ReplaceAll(served.Stdout, "server ", "") != theirs {
		t.Errorf("our server ended with %d, and printed other rounds than their client", served.Status)
	}

	server = testenv.Start(t, testenv.Command{Path: "stdbuf", Args: append([]string{"-oL", "rping", "-s", "-d", "-a", b.IPv6.String()}, rounds...)})
	server.WaitFor("rdma_listen")
	testenv.Eventually(t, "rping to listen", func() bool {
		return strings.Contains(testenv.Run(t, testenv.Command{Path: "rdma", Args: []string{"resource", "show", "cm_id"}}).Stdout, "LISTEN")
	})
	ours := runTool(t, append([]string{"rping"}, rpingClientArgs("["+b.IPv6.String()+"]:7174", a.IPv6, rounds...)...)...).Stdout
	if status := server.Wait().Status; status != 0 || ours != theirs {
		t.Errorf("their server ended with %d, and our client printed other rounds than theirs", status)
	}
}

// Two of librdmacm's rpings hang here.
func TestRpingFromTheLargerMTU(t *testing.T) {
	a, b := testenv.Devices()
	b.SetMTU(t, 1500)
	server, address := startServer(t, "rping", "-s", "-P", "-a", b.IPv4.String(), "-p", "0")
	output := runTool(t, append([]string{"rping"}, rpingClientArgs(address, a.IPv4, "-C", "2", "-S", "20K", "-v=false", "--json")...)...).Stdout
	if report := decode[map[string]float64](t, output); report["rounds"] != 2 || report["mean_us"] == 0 {
		t.Errorf("the client reported %s", output)
	}
	server.Signal(syscall.SIGTERM)
	if server.Wait().Status != 0 {
		t.Error("the server didn't stop cleanly")
	}
}

func TestRpingSendsInTheGivenClass(t *testing.T) {
	a, b := testenv.Devices()
	capture := testenv.CapturePackets(t)
	server, address := startServer(t, "rping", "-s", "-a", b.IPv4.String(), "-p", "0", "--tos", "32")
	runTool(t, append([]string{"rping"}, rpingClientArgs(address, a.IPv4, "-C", "1", "--tos", "104")...)...)
	server.Wait()
	seen := map[string]bool{}
	for _, packet := range capture.Packets() {
		if packet.RC() {
			seen[packet.Source.String()+" "+strconv.Itoa(int(packet.TOS&^3))] = true
		}
	}
	if len(seen) != 2 || !seen[a.IPv4.String()+" 104"] || !seen[b.IPv4.String()+" 32"] {
		t.Errorf("the senders and their classes are %v", seen)
	}
}

func TestRpingFailures(t *testing.T) {
	wantFailure(t, 1, "nothing listens", "rping", "-c", "-a", "localhost", "-p", "1")
	if testing.Short() {
		return
	}
	wantFailure(t, 2, "either -s or -c", "rping")
	wantFailure(t, 2, "outside 23 to 65535", "rping", "-c", "-a", "localhost", "-S", "64k")
}
