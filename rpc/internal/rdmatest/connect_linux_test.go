package rdmatest

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// once turns retries off.
func once(cfg rpc.Config) rpc.Config {
	cfg.RDMA.ConnectRetries = new(0)
	return cfg
}

// routed leaves the source address to the routing table.
var routed suite.Transport

func TestAddresses(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	_, c := between(a.IPv6, b.IPv6).Pair(t, rpc.Config{})
	suite.Echo(t, c, 20_000)
	if info := c.Connections()[0]; info.Device != a.Name || netip.MustParseAddrPort(info.Local).Addr() != a.IPv6 {
		t.Errorf("from %v: %+v", a.IPv6, info)
	}
	for _, host := range []string{"localhost", "", "0.0.0.0"} {
		s := routed.ServeAt(t, "rdma://"+host+":0", rpc.Config{})
		suite.Echo(t, routed.Dial(t, s.URL, rpc.Config{}), 10)
		suite.Echo(t, routed.Dial(t, "rdma://localhost"+s.URL[strings.LastIndex(s.URL, ":"):], rpc.Config{}), 20_000)
	}
}

func TestDeviceSettings(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	s := routed.ServeAt(t, "rdma://:0", rpc.Config{})
	port := s.URL[strings.LastIndex(s.URL, ":"):]
	for _, test := range []struct {
		rdma   rpc.RDMAConfig
		host   string
		source netip.Addr
	}{
		{rpc.RDMAConfig{Device: a.Name, Port: 1}, b.IPv4.String(), a.IPv4},
		{rpc.RDMAConfig{Device: b.Name}, a.IPv4.String(), b.IPv4},
		{rpc.RDMAConfig{Device: a.Name, GIDIndex: new(a.GIDIndex(t, a.IPv6))}, "[" + b.IPv6.String() + "]", a.IPv6},
	} {
		info := routed.Dial(t, "rdma://"+test.host+port, rpc.Config{RDMA: test.rdma}).Connections()[0]
		if info.Device != test.rdma.Device || netip.MustParseAddrPort(info.Local).Addr() != test.source {
			t.Errorf("want a connection from %v, got %+v", test.source, info)
		}
	}
	for _, absent := range []rpc.RDMAConfig{{Device: "absent0"}, {Device: a.Name, Port: 2}, {Device: a.Name, GIDIndex: new(200)}} {
		if _, err := routed.TryDial(t, "rdma://"+b.IPv4.String()+port, once(rpc.Config{RDMA: absent})); !errors.Is(err, uverbs.ErrNoDevice) {
			t.Errorf("%+v gave %v", absent, err)
		}
	}
}

func TestQueueSettings(t *testing.T) {
	testenv.CheckLeaks(t)
	granted := func(cfg rpc.Config) rpc.ConnectionInfo {
		_, c := overWire().Pair(t, cfg)
		suite.Echo(t, c, 1)
		suite.Echo(t, c, 20_000)
		return c.Connections()[0]
	}
	info := granted(demanding(t))
	if info.SendSGE < 16 || info.SendSGE >= 128 || info.RecvSGE < 16 || info.RecvSGE >= 128 || info.Receives != 512 || info.MaxInlineData != 16 || info.CQEntries < 1024 {
		t.Errorf("for more than the device has: %+v", info)
	}
	info = granted(rpc.Config{RDMA: rpc.RDMAConfig{MaxSendWR: 5, MaxRecvWR: 6, MaxInlineData: new(0), CQEntries: 1, MaxRecvSGE: 2}})
	if info.SendWR < 5 || info.SendWR > 8 || info.RecvWR != 6 || info.Receives != 6 || info.RecvSGE != 2 || info.MaxInlineData != 0 || info.CQEntries >= 1024 {
		t.Errorf("for short queues: %+v", info)
	}
	info = granted(rpc.Config{RDMA: rpc.RDMAConfig{MaxInlineData: new(100_000), Spin: -1}})
	if info.MaxInlineData < 256 || info.MaxInlineData > 1024 {
		t.Errorf("for too much inline data: %+v", info)
	}
}

func TestShortResolveTimeoutIsTriedAgain(t *testing.T) {
	testenv.CheckLeaks(t)
	a, _ := testenv.Devices()
	// Nothing has this address, so no attempt ends but by its timeout. With a
	// long one the kernel gives up first, after its three probes.
	nobody := netip.AddrPortFrom(netip.MustParseAddr("192.0.2.77"), 7471)
	cfg := once(rpc.Config{RDMA: rpc.RDMAConfig{ResolveTimeout: ms(2)}})
	cfg.Client.Source = a.IPv4.String()
	ctx, cancel := context.WithTimeout(t.Context(), 150*time.Millisecond)
	defer cancel()
	_, err := rpc.Dial(ctx, "rdma://"+nobody.String(), cfg)
	if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v before the dial's deadline", err)
	}
	check.Says(t, err, "resolve address")
}

// TestListenBacklog stops a server while connection requests arrive. The kernel
// drops those beyond the backlog, and they come again only seconds later.
func TestListenBacklog(t *testing.T) {
	if testing.Short() {
		t.Skip("left to the full run")
	}
	testenv.CheckLeaks(t)
	_, b := testenv.Devices()
	const dials, backlog = 4, 2
	server, url := startServer(t, job{URL: urlAt(b.IPv4), Config: rpc.Config{Server: rpc.ServerConfig{ListenBacklog: backlog}}}.command(t, serverRole))
	cfg := once(rpc.Config{})
	overWire().Configure(&cfg)
	admitted := func(pause time.Duration) int {
		ctx, cancel := context.WithCancel(suite.Context(t))
		defer cancel()
		var all sync.WaitGroup
		var connected atomic.Int32
		server.Signal(syscall.SIGSTOP)
		for range dials {
			all.Go(func() {
				if c, err := rpc.Dial(ctx, url, cfg); err == nil {
					connected.Add(1)
					c.Close()
				}
			})
		}
		time.Sleep(pause)
		server.Signal(syscall.SIGCONT)
		check.Eventually(t, "those in the backlog connect", func() bool { return connected.Load() >= backlog })
		time.Sleep(pause)
		cancel()
		all.Wait()
		return int(connected.Load())
	}
	// On a slow machine some requests arrive only after the pause.
	for pause := 200 * time.Millisecond; admitted(pause) != backlog; pause *= 2 {
		if pause > time.Second {
			t.Fatalf("more than %d requests waited", backlog)
		}
	}
}

func TestFailedConnectsLeaveNothing(t *testing.T) {
	testenv.CheckLeaks(t)
	_, b := testenv.Devices()
	tr := overWire()

	// Nobody listens; somebody listens and never answers; he refuses.
	mute, err := rdmacm.Listen(t.Context(), netip.AddrPortFrom(b.IPv4, 0).String(), rdmacm.Config{})
	check.OK(t, err)
	url := "rdma://" + mute.Addr().String()
	_, err = tr.TryDial(t, url, once(rpc.Config{RDMA: rpc.RDMAConfig{CMEventTimeout: ms(30)}}))
	check.Says(t, err, "30ms")
	check.OK(t, mute.Close())
	if _, err := tr.TryDial(t, url, once(rpc.Config{})); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("without a listener: %v", err)
	}

	// The context ends at every step in turn.
	s := tr.Serve(t, rpc.Config{})
	cfg := rpc.Config{}
	tr.Configure(&cfg)
	for timeout := 200 * time.Microsecond; ; timeout += timeout / 3 {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		c, err := rpc.Dial(ctx, s.URL, cfg)
		cancel()
		if err == nil {
			check.OK(t, c.Close())
			break
		}
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("after %v: %v", timeout, err)
		}
	}
}

func TestDeviceRemoval(t *testing.T) {
	testenv.CheckLeaks(t)
	a, _ := testenv.Devices()
	for _, side := range []string{"server", "client"} {
		doomed := testenv.AddDevice(t)
		tr := between(a.IPv4, doomed.IPv4)
		if side == "client" {
			tr = between(doomed.IPv4, a.IPv4)
		}
		s, c := tr.Pair(t, once(rpc.Config{RDMA: rpc.RDMAConfig{CMEventTimeout: ms(2000)}}))
		_, err := c.NewBuffer(4096)
		check.OK(t, err)
		l, err := s.Listen(t.Context(), tr.URL(t))
		check.OK(t, err)
		call := suite.Go(suite.Context(t), c, "hold", make([]byte, 20_000))
		s.AwaitHeld(t, 1)

		// The kernel ends the removal only once everything has let go.
		check.OK(t, <-doomed.Remove(t))
		suite.WantError(t, call.Wait(), rpc.Unavailable, suite.MayHaveRun)
		if side == "server" && !errors.Is(l.Wait(), uverbs.ErrDeviceRemoved) {
			t.Errorf("the listener ended with %v", l.Wait())
		}
	}
}

func TestTrafficClassOnTheWire(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	for _, test := range []struct{ client, server, answer uint8 }{{104, 104, 104}, {104, 0, 104}, {32, 104, 104}} {
		s := overWire().Serve(t, rpc.Config{RDMA: rpc.RDMAConfig{TOS: test.server}})
		c := overWire().Dial(t, s.URL, rpc.Config{RDMA: rpc.RDMAConfig{TOS: test.client}})
		capture := testenv.CapturePackets(t)
		suite.Echo(t, c, 20_000)
		want, seen := map[netip.Addr]uint8{a.IPv4: test.client, b.IPv4: test.answer}, map[netip.Addr]bool{}
		for _, p := range capture.Packets() {
			// The two low bits are ECN's.
			if p.RC() && p.TOS&^3 != want[p.Source] {
				t.Fatalf("%+v: a packet from %v has the class %d", test, p.Source, p.TOS)
			}
			seen[p.Source] = seen[p.Source] || p.RC()
		}
		if !seen[a.IPv4] || !seen[b.IPv4] || c.Connections()[0].TOS != test.client {
			t.Errorf("%+v: packets came from %v, and the client reports %+v", test, seen, c.Connections())
		}
		check.OK(t, errors.Join(c.Close(), s.Close()))
	}
}

func TestLinkLocalZones(t *testing.T) {
	testenv.CheckLeaks(t)
	a, _ := testenv.Devices()
	a.AddAddr(t, netip.MustParseAddr("fe80::77"))
	for _, scheme := range []string{"rdma", "tcp"} {
		for _, zone := range []string{"%" + a.Netdev, "%25" + a.Netdev} {
			host := scheme + "://[fe80::77" + zone + "]"
			s := routed.ServeAt(t, host+":0", rpc.Config{})
			suite.Echo(t, routed.Dial(t, host+s.URL[strings.LastIndex(s.URL, ":"):], rpc.Config{}), 10)
			suite.Echo(t, routed.Dial(t, s.URL, rpc.Config{}), 10)
		}
	}
}

func TestZoneOfAnInterfaceMadeAnew(t *testing.T) {
	a, _ := testenv.Devices()
	var indexes []int
	for _, name := range []string{"first", "anew"} {
		t.Run(name, func(t *testing.T) {
			vlan := a.AddVLAN(t, 77, 1500)
			vlan.AddAddr(t, netip.MustParseAddr("fe80::77"))
			indexes = append(indexes, check.Must(net.InterfaceByName(vlan.Netdev)).Index)
			s := routed.ServeAt(t, "tcp://[fe80::77%"+vlan.Netdev+"]:0", rpc.Config{})
			suite.Echo(t, routed.Dial(t, s.URL, rpc.Config{}), 10)
		})
	}
	if len(indexes) != 2 || indexes[0] == indexes[1] {
		t.Errorf("the interface's indexes were %v, want two that differ", indexes)
	}
}
