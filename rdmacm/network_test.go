package rdmacm_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/goverbs/goverbs/internal/kernel/trace"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/names"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func TestTrafficClassOnTheWire(t *testing.T) {
	slow(t)
	a, b := testenv.Devices()
	for _, c := range []struct {
		from, to                 netip.Addr
		dialer, listener, answer uint8
	}{
		{a.IPv4, b.IPv4, 104, 0, 104},
		{a.IPv6, b.IPv6, 104, 0, 104},
		{a.IPv4, b.IPv4, 0, 104, 104},
		{a.IPv4, b.IPv4, 104, 32, 32},
	} {
		t.Run(fmt.Sprintf("%s with %d to %d", c.from, c.dialer, c.listener), func(t *testing.T) {
			capture := testenv.CapturePackets(t)
			l := listen(t, at(c.to, 0), rdmacm.Config{TOS: c.listener})
			client, server := connect(t, l, l.Addr().String(), rdmacm.Config{Source: c.from, TOS: c.dialer})
			exercise(client.QP(), server.QP())
			if client.TOS() != c.dialer || server.TOS() != c.answer {
				t.Errorf("the ends report %d and %d", client.TOS(), server.TOS())
			}
			want := map[netip.Addr]uint8{c.from: c.dialer, c.to: c.answer}
			seen := map[netip.Addr]bool{}
			for _, packet := range capture.Packets() {
				const dscp = 0xfc // a card sets the ECN bits itself
				if packet.RC() && packet.TOS&dscp != want[packet.Source] {
					t.Fatalf("the wrong class in %+v", packet)
				}
				seen[packet.Source] = seen[packet.Source] || packet.RC()
			}
			if !seen[c.from] || !seen[c.to] {
				t.Errorf("RC packets were seen only from %v", seen)
			}
		})
	}
}

func TestServiceLevel(t *testing.T) {
	l, config := listenAcross(t, rdmacm.Config{ServiceLevel: 5})
	config.ServiceLevel = 3
	// Soft-RoCE keeps no service level, so only the commands show it.
	var commands sync.Map
	trace.Set(func(line string) {
		for _, level := range regexp.MustCompile(`\bSL.(\d+)`).FindAllStringSubmatch(line, -1) {
			commands.Store(level[1], true)
		}
	})
	defer trace.Set(nil)
	client, server := connect(t, l, l.Addr().String(), config)
	for c, want := range map[*rdmacm.Conn]uint8{client: 3, server: 5} {
		if _, sent := commands.Load(fmt.Sprint(want)); !sent || c.ServiceLevel() != want {
			t.Errorf("the Conn has %d, want %d; the kernel got it: %v", c.ServiceLevel(), want, sent)
		}
	}
	config.ServiceLevel = 16
	_, err := rdmacm.Dial(limited(t), l.Addr().String(), config)
	check.Says(t, err, "service level of 16")
}

func TestNameWithSeveralAddresses(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	config := rdmacm.Config{Source: a.IPv4, ResolveTimeout: 100 * time.Millisecond}
	absent := netip.MustParseAddrPort(nobody).Addr()

	l := listen(t, names.Serve(t, absent, b.IPv4)+":0", rdmacm.Config{})
	if l.Addr().Addr() != b.IPv4 {
		t.Fatalf("it listens on %s", l.Addr())
	}
	port := ":" + strconv.Itoa(int(l.Addr().Port()))
	address := names.Serve(t, a.IPv4, absent, b.IPv4) + port
	client, server := connect(t, l, address, config)
	exercise(client.QP(), server.QP())

	dialed := dialing(limited(t), address, config)
	check.OK(t, check.Must(l.Request(limited(t))).Reject([]byte("no")))
	_, err := dialed()
	wantRejection(t, err, rdmacm.RejectApplication)
	check.Says(t, err, a.IPv4.String()+port, absent.String()+port, b.IPv4.String()+port)
}

func TestEachAddressGetsAShareOfTheTime(t *testing.T) {
	a, b := testenv.Devices()
	ctx := within(t, time.Hour)
	var left []time.Duration
	c, err := rdmacm.DialFunc(ctx, names.Serve(t, a.IPv4, b.IPv4)+":1", rdmacm.Config{Source: a.IPv4}, func(ctx context.Context, _ *rdmacm.Conn) error {
		deadline, _ := ctx.Deadline()
		left = append(left, time.Until(deadline).Round(10*time.Minute))
		if len(left) == 1 {
			return context.DeadlineExceeded
		}
		return nil
	})
	check.OK(t, err)
	closing(t, c)
	if fmt.Sprint(left) != "[30m0s 1h0m0s]" {
		t.Errorf("the handshakes had %v", left)
	}
}

func TestZoneSpellings(t *testing.T) {
	slow(t)
	a, b := testenv.Devices()
	from, to := netip.MustParseAddr("fe80::a"), netip.MustParseAddr("fe80::b")
	a.AddAddr(t, from)
	b.AddAddr(t, to)
	l := listen(t, at(to.WithZone("25"+b.Netdev), 0), rdmacm.Config{})
	for _, zone := range []string{a.Netdev, "25" + a.Netdev, strconv.Itoa(check.Must(net.InterfaceByName(a.Netdev)).Index)} {
		connect(t, l, at(to.WithZone(zone), l.Addr().Port()), rdmacm.Config{Source: from.WithZone(zone)})
	}
	_, err := rdmacm.Dial(limited(t), at(to.WithZone("absent"), 1), rdmacm.Config{})
	check.Says(t, err, `the zone "absent" is no network interface`)
}

func TestListenerOnAVLANWithASmallerMTU(t *testing.T) {
	slow(t)
	a, b := testenv.Devices()
	from, to := a.AddVLAN(t, 10, 4200), b.AddVLAN(t, 10, 1500)
	l := listen(t, ":0", rdmacm.Config{})
	client, server := connect(t, l, at(to.IPv4, l.Addr().Port()), rdmacm.Config{Source: from.IPv4})
	if client.MTU() != 1024 || server.MTU() != 1024 {
		t.Fatalf("the MTUs are %d and %d", client.MTU(), server.MTU())
	}
	exercise(client.QP(), server.QP())
	client, _ = connect(t, l, at(b.IPv4, l.Addr().Port()), rdmacm.Config{Source: a.IPv4})
	if client.MTU() != 4096 {
		t.Errorf("beside the VLAN the MTU is %d", client.MTU())
	}
}

var podListener = testenv.NewRole("pod-listener", func(args []string) error {
	l, err := rdmacm.Listen(context.Background(), "0.0.0.0:0", rdmacm.Config{Device: uverbs.Selector{Device: args[0]}})
	if err != nil {
		return err
	}
	fmt.Print(l.Addr().Addr())
	return l.Close()
})

func TestListenerInAPodTakesThePodsAddress(t *testing.T) {
	slow(t)
	a, _ := testenv.Devices()
	pod := a.NewPod(t)
	if got := testenv.Run(t, testenv.Command{Role: podListener, Args: []string{a.Name}, Namespace: pod}).Stdout; got != pod.IPv4.String() {
		t.Errorf("it listens on %s, want %s", got, pod.IPv4)
	}
}

// connectSoon dials until the listener has caught up with a change.
func connectSoon(t *testing.T, l *rdmacm.Listener, config rdmacm.Config) (server *rdmacm.Conn) {
	t.Helper()
	ctx := limited(t)
	accepted := background(func() (*rdmacm.Conn, error) { return l.Accept(ctx) })
	client, err := rdmacm.Dial(ctx, l.Addr().String(), config)
	for errors.Is(err, syscall.ECONNREFUSED) {
		client, err = rdmacm.Dial(ctx, l.Addr().String(), config)
	}
	check.OK(t, err)
	defer client.Close()
	server = check.Must(accepted())
	defer server.Close()
	exercise(client.QP(), server.QP())
	return server
}

var floating = netip.MustParseAddr("192.0.2.77")

func TestListenerFollowsItsAddressToAnotherDevice(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	b.AddAddr(t, floating)
	l := listen(t, at(floating, 0), rdmacm.Config{RebindTimeout: -1})
	b.RemoveAddr(t, floating)
	a.AddAddr(t, floating)
	if got := connectSoon(t, l, rdmacm.Config{Source: b.IPv4}).Context().Device().Name; got != a.Name {
		t.Errorf("the connection is on %s", got)
	}
}

func TestListenerOutlivesItsInterface(t *testing.T) {
	slow(t)
	a, b := testenv.Devices()
	from := a.AddVLAN(t, 11, 1500)
	var l *rdmacm.Listener
	t.Run("the first interface", func(inner *testing.T) {
		l = listen(t, at(b.AddVLAN(inner, 11, 1500).IPv4, 0), rdmacm.Config{RebindTimeout: -1})
	})
	b.AddVLAN(t, 11, 1500)
	connectSoon(t, l, rdmacm.Config{Source: from.IPv4})
}

func TestListenerEndsWithoutItsAddress(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	b.AddAddr(t, floating)
	anywhere := listen(t, at(floating, 0), rdmacm.Config{RebindTimeout: time.Millisecond})
	named := listen(t, at(floating, 0), rdmacm.Config{RebindTimeout: time.Second, Device: uverbs.Selector{Device: b.Name}})
	b.RemoveAddr(t, floating)
	_, err := anywhere.Request(limited(t))
	check.Is(t, err, rdmacm.ErrAddrChanged, "lost its address", "no interface of this host has had 192.0.2.77")
	_, err = anywhere.Accept(limited(t))
	check.Is(t, err, rdmacm.ErrAddrChanged)

	a.AddAddr(t, floating) // of no use to a listener that was given the other device
	_, err = named.Accept(limited(t))
	check.Is(t, err, rdmacm.ErrAddrChanged)
}

func TestRejectText(t *testing.T) {
	for text, want := range map[string]string{
		"it fits: exactly 20.":             "it fits: exactly 20.",
		"out of memory; raise the limit":   "out of memory",
		"no: the reason goes on and on":    "no: the reason...",
		"a" + strings.Repeat("é", 20):      "a" + strings.Repeat("é", 8) + "...",
		"ab" + strings.Repeat("é", 20):     "ab" + strings.Repeat("é", 7) + "...",
		"a clause of 20 bytes: and others": "a clause of 20 bytes",
	} {
		if got := rdmacm.RejectText(text, 20); got != want {
			t.Errorf("%q became %q, want %q", text, got, want)
		}
		for size := range 40 {
			if got := rdmacm.RejectText(text, size); len(got) > size || !utf8.ValidString(got) {
				t.Errorf("in %d bytes, %q became %q", size, text, got)
			}
		}
	}
}
