package main

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/tool/inventory"
	"github.com/goverbs/goverbs/internal/tool/monitor"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func TestDevicesAgreesWithIbvDevinfo(t *testing.T) {
	a, _ := testenv.Devices()
	devices := decode[[]inventory.Device](t, runTool(t, "devices", "--json").Stdout)
	d := devices[slices.IndexFunc(devices, func(d inventory.Device) bool { return d.Name == a.Name })]
	if !d.Supported || d.Error != "" || !d.Ports[0].Active {
		t.Fatalf("got %+v", d)
	}
	theirs := strings.Join(strings.Fields(testenv.Run(t, testenv.Command{Path: "ibv_devinfo", Args: []string{"-v", "-d", a.Name}}).Stdout), " ")
	for key, value := range map[string]any{"node_guid": d.GUID, "max_qp": d.Limits.QPs, "max_cqe": d.Limits.CQEntries, "active_mtu": d.Ports[0].MTU} {
		if want := fmt.Sprintf("%s: %v ", key, value); !strings.Contains(theirs, want) {
			t.Errorf("ibv_devinfo doesn't say %q", want)
		}
	}
	want := inventory.GID{Index: a.GIDIndex(t, a.IPv4), GID: uverbs.GIDOf(a.IPv4), Type: uverbs.RoCEv2.String(), Netdev: a.Netdev, MTU: d.Ports[0].MTU}
	if !slices.Contains(d.Ports[0].GIDs, want) {
		t.Errorf("%+v is missing from %+v", want, d.Ports[0].GIDs)
	}
}

func TestDevicesAsTextWithTrace(t *testing.T) {
	a, _ := testenv.Devices()
	r := runTool(t, "devices", "--trace")
	if !strings.Contains(r.Stdout, a.IPv4.String()) || strings.Contains(r.Stdout, "\x1b") {
		t.Error("the address is missing, or there is colour in a pipe")
	}
	if !strings.Contains(r.Stderr, "trace: QUERY_PORT") {
		t.Error("no kernel command was traced")
	}
}

func TestTraceDecodes(t *testing.T) {
	a, b := testenv.Devices()
	_, url := startServer(t, "serve", "rdma://"+b.IPv4.String()+":0")
	trace := runTool(t, "call", url, "echo", "--source", a.IPv4.String(), "--trace").Stderr
	for _, want := range []string{"DstAddr:" + strings.TrimPrefix(url, "rdma://"), "Event:ROUTE_RESOLVED", "DGID:" + b.IPv4.String(), "QPState:RTS", "AttrMask:0x"} {
		if !strings.Contains(trace, want) {
			t.Errorf("the trace lacks %q", want)
		}
	}
}

func TestRxeAddAndDel(t *testing.T) {
	c := testenv.AddDevice(t)
	wantFailure(t, 1, "has an rxe device already", "rxe", "add", "other", c.Netdev)
	wantFailure(t, 1, "no network interface", "rxe", "add", "other", "absent0")
	unprivileged := tool(t, "rxe", "del", c.Name)
	unprivileged.NonRoot = true
	if r := testenv.Start(t, unprivileged).Wait(); r.Status != 1 || !strings.Contains(r.Stderr, "takes root") {
		t.Errorf("without root: %+v", r)
	}
	runTool(t, "rxe", "del", c.Name)
	wantFailure(t, 1, "no device named", "rxe", "del", c.Name)
	runTool(t, "rxe", "add", c.Name, c.Netdev)
	device, err := uverbs.Open(c.Name)
	if err != nil {
		t.Fatal(err)
	}
	device.Close()
}

func TestTopSeesTrafficErrorsAndOwners(t *testing.T) {
	a, b := testenv.Devices()
	server, url := startServer(t, "serve", "rdma://"+b.IPv4.String()+":0")
	testenv.Impair(t, testenv.Faults{DuplicatePercent: 50}, b)
	testenv.Start(t, tool(t, "bench", url, "--source", a.IPv4.String(), "--duration", "5m"))
	check.Eventually(t, "top to show the load", func() bool {
		s := decode[monitor.Sample](t, runTool(t, "top", "--json", "--interval", "200ms").Stdout)
		p := s.Find(b.Name, 1)
		return p.RxPackets > 0 && p.TxPackets > 0 && p.RxBytes > p.RxPackets &&
			slices.ContainsFunc(p.Errors, func(e monitor.ErrorCounter) bool { return e.Name == "duplicate_request" && e.Rate > 0 }) &&
			slices.ContainsFunc(s.Owners, func(o monitor.Owner) bool {
				return o.PID == server.Pid() && o.Device == b.Name && o.QPs == 1 && o.CQs > 0 && o.MRBytes > 0
			})
	})
	if text := runTool(t, "top", "--interval", "1ms").Stdout; !strings.Contains(text, "duplicate_request") || !strings.Contains(text, "[kernel]") ||
		strings.Contains(text, "ack_deferred") {
		t.Error("the text lacks the error counter or the kernel's objects, or takes a delayed ACK for an error")
	}
}
