package doctor

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/names"
	"github.com/goverbs/goverbs/internal/tool/inventory"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func portOf(url string) string { return url[strings.LastIndex(url, ":"):] }

func TestClassInEffect(t *testing.T) {
	want(t, Run(t.Context(), usual), OK, "class", "default class", "")
	cfg := across(serve(t, nil))
	cfg.RPC.RDMA.TOS = 104
	want(t, await(t, cfg, "peer-class"), OK, "peer-class", "type of service 104 (DSCP 26)", "")
}

func TestNameWhoseFirstAddressRefuses(t *testing.T) {
	a, b := testenv.Devices()
	url := "rdma://" + names.Serve(t, a.IPv4, b.IPv4) + portOf(serve(t, nil))
	want(t, await(t, across(url), "name-addresses"), Warning, "name-addresses", fmt.Sprintf("answers at %s, but not at [%s]", b.IPv4, a.IPv4), "getent")
}

func TestLinkLocalPeer(t *testing.T) {
	a, b := testenv.Devices()
	peer := netip.MustParseAddr("fe80::b")
	b.AddAddr(t, peer)
	server := check.Must(rpc.NewServer(rpc.Config{Logger: quiet}))
	defer server.Close()
	port := portOf(check.Must(server.Listen(t.Context(), "rdma://:0")).URL())
	to := func(zone string) Config {
		cfg := usual
		cfg.Peer = "rdma://[" + peer.String() + zone + "]" + port
		return cfg
	}
	for _, zone := range []string{"%" + a.Netdev, "%25" + a.Netdev} {
		want(t, await(t, to(zone), "peer"), OK, "peer", "accepts a connection", "")
	}
	want(t, Run(t.Context(), to("")), Failure, "peer-zone", "has no zone", "%eth0")
	want(t, Run(t.Context(), to("%absent")), Failure, "peer-zone", `"absent"`, "%eth0")
}

func TestPods(t *testing.T) {
	a, _ := testenv.Devices()
	inside := func(ns *testenv.Namespace) Report {
		return reports(t, testenv.Run(t, testenv.Command{Role: childRole, Namespace: ns}))[0]
	}
	want(t, inside(testenv.NewNamespace(t)), Failure, "gid-foreign", a.Name, "macvlan")

	pod := a.NewPod(t)
	r := inside(pod)
	if check.Must(uverbs.Devices())[0].PCIAddress == "" {
		r.Findings = slices.DeleteFunc(r.Findings, func(f Finding) bool { return f.ID == "gid-foreign" }) // the other device
		want(t, r, Failure, "pod-without-card", pod.IPv4.String(), "--network host")
	} else {
		want(t, r, OK, "port", pod.IPv4.String(), "")
	}
	if text := fmt.Sprint(r); strings.Contains(text, a.IPv4.String()+",") {
		t.Errorf("the pod is offered the host's address: %s", text)
	}
}

func TestVLANWithASmallerMTU(t *testing.T) {
	a, _ := testenv.Devices()
	vlan := a.AddVLAN(t, 10, 1500)
	want(t, Run(t.Context(), usual), Warning, "vlan-mtu", vlan.Netdev+" carries an RDMA MTU of 1024", "set "+vlan.Netdev+" mtu 4200")
}

func TestListenerWhoseAddressHasMoved(t *testing.T) {
	a, b := testenv.Devices()
	floating := netip.MustParseAddrPort("192.0.2.77:7474")
	b.AddAddr(t, floating.Addr())
	channel := rdmacm.NewChannel()
	defer channel.Close()
	id := check.Must(channel.NewID(rdmacm.TCP)) // which, like librdmacm's, stays where it was bound
	check.OK(t, errors.Join(id.Bind(floating), id.Listen(0)))
	if r := Run(t.Context(), usual); has(r, "listener-deaf") {
		t.Errorf("before the move: %+v", r)
	}
	b.RemoveAddr(t, floating.Addr())
	a.AddAddr(t, floating.Addr())
	want(t, Run(t.Context(), usual), Warning, "listener-deaf", fmt.Sprintf("process %d listens on %s at %s", os.Getpid(), floating, b.Name), "restart")
}

func TestMissingKernelCommand(t *testing.T) {
	missing := fmt.Errorf("query the GID table: %w", errors.ErrUnsupported)
	if f := whyClosed(inventory.Device{Node: "uverbs0", Supported: true, Err: missing}); f.ID != "kernel-lacks-feature" || f.Seen != missing.Error() {
		t.Errorf("got %+v", f)
	}
}

func TestStoppedManagementQP(t *testing.T) {
	d := testenv.AddDevice(t)
	_, peer := testenv.Devices()
	dial := func() {
		cfg := rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0), CMEventTimeout: rpc.Duration(time.Second)}}
		cfg.Client.Source = d.IPv4.String()
		if _, err := rpc.Dial(t.Context(), "rdma://"+peer.IPv4.String()+":7471", cfg); err == nil {
			t.Fatal("a dial to nobody succeeded")
		}
	}
	dial() // finds the peer's link-layer address
	if r := Run(t.Context(), usual); has(r, "cm-stopped") {
		t.Fatalf("a sound device: %+v", r)
	}
	if testenv.Kernel() != "6.12" {
		return // earlier kernels send the packet again
	}
	refuse := testenv.Run(t, testenv.Command{Path: "tc", Args: []string{"qdisc", "add", "dev", d.Netdev, "root", "pfifo", "limit", "0"}})
	if refuse.Status != 0 {
		t.Fatalf("%+v", refuse)
	}
	dial()
	want(t, Run(t.Context(), usual), Failure, "cm-stopped", d.Name, "rdma link delete "+d.Name)
}
