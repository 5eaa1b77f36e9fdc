package doctor

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/tool/rpcload"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/testenv"
)

var quiet = slog.New(slog.DiscardHandler)

// serve starts a server on the second device, and returns its URL.
func serve(t *testing.T, register func(*rpc.Server)) string {
	t.Helper()
	server, err := rpc.NewServer(rpc.Config{Logger: quiet})
	check.OK(t, err)
	t.Cleanup(func() { server.Close() })
	if register != nil {
		register(server)
	}
	_, b := testenv.Devices()
	listener, err := server.Listen(context.Background(), "rdma://"+b.IPv4.String()+":0")
	check.OK(t, err)
	return listener.URL()
}

// across returns the settings for a peer that is reached over the wire.
func across(peer string) Config {
	a, _ := testenv.Devices()
	cfg := usual
	cfg.Peer = peer
	cfg.RPC.Client.Source = a.IPv4.String()
	cfg.RPC.Logger = quiet
	return cfg
}

// await runs with a short timeout until the finding id shows. The timeout
// doubles, since on a busy host a sound probe may miss it too.
func await(t *testing.T, cfg Config, id string) (r Report) {
	t.Helper()
	for cfg.Timeout = time.Second; cfg.Timeout < 20*time.Second && !has(r, id); cfg.Timeout *= 2 {
		r = Run(t.Context(), cfg)
	}
	return r
}

func TestHealthyPeer(t *testing.T) {
	testenv.CheckLeaks(t)
	want(t, await(t, across(serve(t, rpcload.Register)), "path"), OK, "path", "MTU 4096", "")
}

func TestPeerWithoutEcho(t *testing.T) {
	want(t, await(t, across(serve(t, nil)), "path"), OK, "path", "MTU 4096", "")
}

func TestRoutes(t *testing.T) {
	a, _ := testenv.Devices()
	a.SetMTU(t, 4200) // which skips the test on a host whose routes are not ours
	cfg := usual
	cfg.Peer = "rdma://198.51.100.9:7471"
	want(t, Run(t.Context(), cfg), Failure, "no-route", "198.51.100.9", "ip route add 198.51.100.9")

	link := &netlink.Dummy{LinkAttrs: netlink.LinkAttrs{Name: "mgmt0", Flags: net.FlagUp}}
	check.OK(t, netlink.LinkAdd(link))
	t.Cleanup(func() { check.OK(t, netlink.LinkDel(link)) })
	addr, err := netlink.ParseAddr("198.51.100.1/24")
	check.OK(t, err)
	check.OK(t, netlink.AddrAdd(link, addr))
	want(t, Run(t.Context(), cfg), Failure, "route-not-rdma", "leaves by mgmt0", "rxe add NAME mgmt0")

	cfg.RPC.Client.Source = "198.51.100.1"
	want(t, Run(t.Context(), cfg), Failure, "route-not-rdma", "source address 198.51.100.1", "rpctool devices")
}

func TestNobodyListens(t *testing.T) {
	_, b := testenv.Devices()
	for _, scheme := range []string{"rdma", "tcp"} {
		url := fmt.Sprintf("%s://%s:9", scheme, b.IPv4)
		want(t, Run(t.Context(), across(url)), Failure, "no-listener", "refused", "rpctool serve "+url)
	}
}

func TestTCPWorksButRDMADoesNot(t *testing.T) {
	cfg := across("rdma://" + testenv.NewNamespace(t).IPv4.String() + ":7471")
	want(t, await(t, cfg, "rdma-unreachable"), Failure, "rdma-unreachable", "answers over TCP", "4791")

	loss := testenv.Impair(t, testenv.Faults{LossPercent: 100})
	want(t, await(t, cfg, "peer-unreachable"), Failure, "peer-unreachable", "", "ping")
	if loss.Dropped() == 0 {
		t.Error("nothing was dropped")
	}
}

func TestMTUBlackHole(t *testing.T) {
	a, b := testenv.Devices()
	b.SetWireMTU(t, 1500)
	want(t, await(t, across(serve(t, rpcload.Register)), "mtu-black-hole"), Failure, "mtu-black-hole", "RDMA MTU of 4096", "set "+a.Netdev+" mtu 1500")
}

func TestLoss(t *testing.T) {
	cfg := across(serve(t, rpcload.Register))
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 5})
	a, _ := testenv.Devices()
	want(t, await(t, cfg, "loss"), Warning, "loss", "the counters of "+a.Name+" rose", "ethtool -S "+a.Netdev)
	if loss.Dropped() == 0 {
		t.Error("nothing was dropped")
	}
}

func TestPeerIsNoRPCServer(t *testing.T) {
	_, b := testenv.Devices()
	listener, err := rdmacm.Listen(t.Context(), b.IPv4.String()+":0", rdmacm.Config{})
	check.OK(t, err)
	defer listener.Close()
	go func() {
		if conn, err := listener.Accept(t.Context()); err == nil {
			<-t.Context().Done()
			conn.Close()
		}
	}()
	url := "rdma://" + listener.Addr().String()
	want(t, Run(t.Context(), across(url)), Failure, "peer-error", url, "rpctool serve -v")
}

func TestPeerStopsAnswering(t *testing.T) {
	url := serve(t, func(s *rpc.Server) {
		s.Handle("echo", func(context.Context, *rpc.Request) ([]byte, error) {
			<-t.Context().Done()
			return nil, nil
		})
	})
	want(t, await(t, across(url), "calls-fail"), Failure, "calls-fail", "after 0 calls", "ethtool")
}

// The resolver refuses this name without asking a server.
func TestBadName(t *testing.T) {
	want(t, Run(t.Context(), across("rdma://no..such:7471")), Failure, "peer-name", "no..such", "getent")
}
