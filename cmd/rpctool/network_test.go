package main

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/peertools"
	"github.com/goverbs/goverbs/testenv"
)

// wantTOS runs traffic, and checks that both devices sent packets, all of class
// 104. Those of the connection manager don't count.
func wantTOS(t *testing.T, traffic func()) {
	t.Helper()
	capture := testenv.CapturePackets(t)
	traffic()
	senders := map[netip.Addr]bool{}
	for _, p := range capture.Packets() {
		if p.DestQP == 1 {
			continue
		}
		senders[p.Source] = true
		if p.TOS != 104 {
			t.Fatalf("a packet has the wrong class: %+v", p)
		}
	}
	if len(senders) != 2 {
		t.Fatalf("packets came only from %v", senders)
	}
}

// runVerbsPair runs a command between the two devices. The client reaches the
// server at host, and both get their further flags.
func runVerbsPair(t *testing.T, command []string, host string, serverFlags, clientFlags []string) {
	t.Helper()
	a, b := testenv.Devices()
	server, port := startOnFreePort(t, slices.Concat(command, []string{"-d", b.Name}, serverFlags)...)
	runTool(t, slices.Concat(command, []string{host, "-d", a.Name, "-p", port}, clientFlags)...)
	peertools.Output(t, server)
}

func TestTOSOnTheWire(t *testing.T) {
	a, b := testenv.Devices()
	host, tos := b.IPv4.String(), []string{"--tos", "104"}
	for name, traffic := range map[string]func(*testing.T){
		"call": func(t *testing.T) {
			_, url := startServer(t, "serve", "rdma://"+host+":0", "--tos", "104")
			runTool(t, "call", url, "echo", "--source", a.IPv4.String(), "--tos", "104")
		},
		"bench, in whose class the server answers": func(t *testing.T) {
			_, url := startServer(t, "serve", "rdma://"+host+":0")
			runTool(t, "bench", url, "--duration", "1ms", "--source", a.IPv4.String(), "--tos", "0x68")
		},
		"perf, in whose class the server answers": func(t *testing.T) {
			runVerbsPair(t, []string{"perf", "read", "-n", "3"}, host, nil, tos)
		},
		"pingpong rc": func(t *testing.T) { runVerbsPair(t, []string{"pingpong", "-n", "3", "-e"}, host, tos, tos) },
		"pingpong ud": func(t *testing.T) {
			runVerbsPair(t, []string{"pingpong", "-n", "3", "-e", "--type", "ud"}, host, tos, tos)
		},
		"multiqp": func(t *testing.T) {
			server, _ := startServer(t, "multiqp", "server", "--tos", "104")
			runTool(t, "multiqp", "client", host, a.Name, "--tos", "104")
			peertools.Output(t, server)
		},
	} {
		t.Run(name, func(t *testing.T) { wantTOS(t, func() { traffic(t) }) })
	}
}

func TestPerfOnAVLANWithASmallerMTU(t *testing.T) {
	a, b := testenv.Devices()
	a, b = a.AddVLAN(t, 10, 1500), b.AddVLAN(t, 10, 1500)
	gid := []string{"-g", strconv.Itoa(a.GIDIndex(t, a.IPv4))}
	runVerbsPair(t, []string{"perf", "write", "-n", "3"}, b.IPv4.String(), nil, gid)
}

func TestPerfNamesBothEndsOfABrokenPath(t *testing.T) {
	a, b := testenv.Devices()
	b.SetWireMTU(t, 1500)
	_, port := startOnFreePort(t, "perf", "write")
	ends := fmt.Sprintf("from %s (%s) to %s", a.IPv4, a.Name, b.IPv4)
	wantFailure(t, 1, ends, "perf", "write", b.IPv4.String(), "-d", a.Name, "-p", port, "-n", "1")
}
