package main

import (
	"fmt"
	"net"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/peertools"
	"github.com/goverbs/goverbs/internal/tool/conformance"
	"github.com/goverbs/goverbs/internal/tool/perf"
	"github.com/goverbs/goverbs/testenv"
)

// startOnFreePort starts a server of the verbs commands, and returns its port.
func startOnFreePort(t testing.TB, args ...string) (server *testenv.Process, port string) {
	t.Helper()
	server, address := startServer(t, append(args, "-p", "0")...)
	_, port, err := net.SplitHostPort(address)
	if err != nil {
		t.Fatal(err)
	}
	return server, port
}

func TestSelftestInLoopback(t *testing.T) {
	a, _ := testenv.Devices()
	if testing.Short() {
		if out := runTool(t, "selftest", "--run", "RC/write").Stdout; !strings.Contains(out, "2 passed, 0 failed") {
			t.Errorf("got:\n%s", out)
		}
		return
	}
	report := decode[selftestReport](t, runTool(t, "selftest", "-d", a.Name, "--json").Stdout)
	if report.Passed+report.Unsupported+len(report.NotOffered) != len(conformance.Cases()) || report.Passed < 60 || report.PeerDevice != a.Name {
		t.Errorf("got %+v", report)
	}
}

func TestPingpongWithTheCTools(t *testing.T) {
	a, b := testenv.Devices()
	kinds := map[string][]string{"rc": {"-n", "40", "-r", "8"}, "uc": {"-n", "40", "-e"}, "ud": {"-n", "40"}}
	for kind, common := range kinds {
		if testing.Short() && kind != "rc" {
			continue
		}
		cTool := "ibv_" + kind + "_pingpong"
		cArgs := append([]string{"-d", a.Name, "-g", strconv.Itoa(a.GIDIndex(t, a.IPv4))}, common...)
		ours := append([]string{"pingpong", "--type", kind, "-d", b.Name, "--json", "--timeout", "1m"}, common...)
		wantAgreement := func(t *testing.T, output, cOutput string) {
			r := decode[pingpongReport](t, output)
			if r.Iters != 40 || r.MeanUs <= 0 || r.P50Us <= 0 || r.P99Us < r.P50Us || r.MaxUs < r.P999Us {
				t.Errorf("got %+v", r)
			}
			if !strings.Contains(cOutput, "40 iters") || !strings.Contains(cOutput, fmt.Sprintf("%d bytes", 2*40*r.Size)) {
				t.Errorf("with our size of %d, %s printed:\n%s", r.Size, cTool, cOutput)
			}
		}
		t.Run(kind+"/server", func(t *testing.T) {
			server, port := startOnFreePort(t, ours...)
			client := testenv.Run(t, testenv.Command{Path: cTool, Args: append(cArgs, "-p", port, b.IPv4.String())})
			wantAgreement(t, peertools.Output(t, server), client.Stdout)
		})
		t.Run(kind+"/client", func(t *testing.T) {
			server := peertools.StartServer(t, cTool, cArgs...)
			wantAgreement(t, runTool(t, append(ours, a.IPv4.String())...).Stdout, peertools.Output(t, server))
		})
	}
}

func TestPingpongEndsWhenThePeerStops(t *testing.T) {
	server, port := startOnFreePort(t, "pingpong", "--type", "ud", "-n", "3", "-e")
	wantFailure(t, 1, "after 3 of 5 messages", "pingpong", "--type", "ud", "-n", "5", "-e", "--timeout", "2s", "-p", port, "localhost")
	peertools.Output(t, server)
}

func TestPerf(t *testing.T) {
	a, b := testenv.Devices()
	for verb, args := range map[string][]string{
		"write":  {"-n", "41", "--qps", "3", "--depth", "9"},
		"read":   {"--duration", "20ms", "--size", "5k"},
		"send":   {"-n", "700", "--size", "100"},
		"atomic": {"-n", "50", "--lat", "--qps", "2"},
	} {
		if testing.Short() && verb != "send" {
			continue
		}
		t.Run(verb, func(t *testing.T) {
			server, port := startOnFreePort(t, "perf", verb, "--json")
			out := runTool(t, append([]string{"perf", verb, b.IPv4.String(), "-d", a.Name, "-p", port}, args...)...).Stdout
			s := decode[perf.Summary](t, peertools.Output(t, server))
			if s.Iters == 0 || args[0] == "-n" && strconv.Itoa(s.Iters) != args[1] || s.MBPerS <= 0 || (s.P50Us > 0) != (verb == "atomic") {
				t.Errorf("the server reports %+v", s)
			}
			if !strings.Contains(out, fmt.Sprintf(" %d in ", s.Iters)) || strings.Contains(out, "\n\n") != (verb == "atomic") {
				t.Errorf("the client printed:\n%s", out)
			}
		})
	}
}

func TestVerbsCommandsRefuseAndStop(t *testing.T) {
	if testing.Short() {
		t.Skip("starts many processes")
	}
	wantFailure(t, 2, "it must be 256, 512", "pingpong", "-m", "1500")
	wantFailure(t, 2, "an atomic has 8 bytes", "perf", "atomic", "--size", "4k")

	server, port := startOnFreePort(t, "perf", "read")
	wantFailure(t, 1, "the client runs perf write, and the server perf read", "perf", "write", "localhost", "-p", port)
	if r := server.Wait(); r.Status != 1 {
		t.Errorf("the server ended with status %d", r.Status)
	}
	server, port = startOnFreePort(t, "perf", "read")
	wantFailure(t, 1, "the peer is no pingpong program", "pingpong", "localhost", "-p", port)
	if r := server.Wait(); r.Status != 1 || !strings.Contains(r.Stderr, "the peer is no rpctool perf") {
		t.Errorf("the server gave %+v", r)
	}
	server, _ = startOnFreePort(t, "pingpong")
	server.Signal(syscall.SIGTERM)
	peertools.Output(t, server)
}
