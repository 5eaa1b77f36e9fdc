package rdmacm_test

import (
	"errors"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func TestWildcardListenerServesEveryDeviceAndFamily(t *testing.T) {
	slow(t)
	a, b := testenv.Devices()
	l := listen(t, ":0", rdmacm.Config{})
	for _, ends := range [][2]netip.Addr{{a.IPv4, b.IPv4}, {b.IPv4, a.IPv4}, {a.IPv6, b.IPv6}, {b.IPv6, a.IPv6}} {
		client, server := connect(t, l, at(ends[1], l.Addr().Port()), rdmacm.Config{Source: ends[0]})
		if server.RemoteAddr().Addr() != ends[0] || server.LocalAddr().Addr() != ends[1] || client.Context() == server.Context() {
			t.Errorf("%v became %s<-%s", ends, server.LocalAddr(), server.RemoteAddr())
		}
		exercise(client.QP(), server.QP())
	}
	for _, taken := range []netip.Addr{a.IPv4, netip.IPv4Unspecified(), netip.IPv6Loopback()} {
		_, err := rdmacm.Listen(t.Context(), at(taken, l.Addr().Port()), rdmacm.Config{})
		check.Is(t, err, syscall.EADDRINUSE)
	}

	onlyIPv4 := listen(t, "0.0.0.0:0", rdmacm.Config{})
	_, err := rdmacm.Dial(limited(t), at(b.IPv6, onlyIPv4.Addr().Port()), rdmacm.Config{Source: a.IPv6})
	check.Is(t, err, syscall.ECONNREFUSED)
}

func TestLoopbackMeansThisHost(t *testing.T) {
	_, b := testenv.Devices()
	l := listen(t, "localhost:0", rdmacm.Config{})
	port := strconv.Itoa(int(l.Addr().Port()))
	if l.Addr().String() != "127.0.0.1:"+port {
		t.Errorf("it listens on %s", l.Addr())
	}
	for address, config := range map[string]rdmacm.Config{
		"LocalHost:": {}, "127.0.0.1:": {Source: b.IPv6}, "[::1]:": {Device: uverbs.Selector{Device: b.Name}}, ":": {},
		b.IPv4.String() + ":": {},
	} {
		client, server := connect(t, l, address+port, config)
		exercise(client.QP(), server.QP())
	}
}

func TestLoopbackListenerRefusesOtherHosts(t *testing.T) {
	a, b := testenv.Devices()
	l := listen(t, "localhost:0", rdmacm.Config{})
	// By the time that the request is looked at, its source is not this host's.
	stranger := netip.MustParseAddr("192.0.2.77")
	arrived := make(chan struct{}, 1)
	t.Run("dial", func(t *testing.T) {
		a.AddAddr(t, stranger)
		c := check.Must(rdmacm.Resolve(limited(t), at(b.IPv4, l.Addr().Port()), rdmacm.Config{Source: stranger}))
		defer c.Close()
		check.OK(t, c.CreateQP(uverbs.QPConfig{}))
		onCommand(t, "rdma_cm GET_EVENT", func() { arrived <- struct{}{} })
		connected := background(func() (bool, error) { return true, c.Connect(limited(t), nil) })
		<-arrived
		check.OK(t, c.Close())
		_, _ = connected()
	})
	dialed := dialing(limited(t), l.Addr().String(), rdmacm.Config{})
	request := check.Must(l.Request(limited(t)))
	if request.RemoteAddr().Addr() == stranger {
		t.Error("the stranger's request was handed out")
	}
	check.OK(t, request.Close())
	_, err := dialed()
	check.Is(t, err, syscall.ECONNREFUSED)
}

func TestNamedDeviceAndGIDIndex(t *testing.T) {
	slow(t)
	a, b := testenv.Devices()
	l := listen(t, ":0", rdmacm.Config{Device: uverbs.Selector{Device: b.Name, GIDIndex: new(b.GIDIndex(t, b.IPv6))}})
	client, server := connect(t, l, l.Addr().String(), rdmacm.Config{Device: uverbs.Selector{Device: a.Name, Port: 1}})
	if l.Addr().Addr() != b.IPv6 || client.LocalAddr().Addr() != a.IPv6 {
		t.Errorf("it is %s->%s", client.LocalAddr(), l.Addr())
	}
	exercise(client.QP(), server.QP())

	_, err := rdmacm.Dial(limited(t), l.Addr().String(), rdmacm.Config{Device: uverbs.Selector{Device: a.Name, GIDIndex: new(a.GIDIndex(t, a.IPv4))}})
	check.Is(t, err, uverbs.ErrNoDevice, "another family")
	_, err = rdmacm.Listen(t.Context(), at(a.IPv4, 0), rdmacm.Config{Device: uverbs.Selector{Device: b.Name}})
	check.Is(t, err, uverbs.ErrNoDevice, a.IPv4.String())
}

func TestLinkLocal(t *testing.T) {
	slow(t)
	a, b := testenv.Devices()
	from, to := netip.MustParseAddr("fe80::a"), netip.MustParseAddr("fe80::b")
	a.AddAddr(t, from)
	b.AddAddr(t, to)
	l := listen(t, at(to.WithZone(b.Netdev), 0), rdmacm.Config{})
	client, server := connect(t, l, at(to, l.Addr().Port()), rdmacm.Config{Device: uverbs.Selector{Device: a.Name, GIDIndex: new(a.GIDIndex(t, from))}})
	exercise(client.QP(), server.QP())
}

func TestAddressMovesToAnotherSlot(t *testing.T) {
	slow(t)
	a, b := testenv.Devices()
	l := listen(t, ":0", rdmacm.Config{})
	filler, moving := netip.MustParseAddr("2001:db8::71"), netip.MustParseAddr("2001:db8::72")
	b.AddAddr(t, filler)
	b.AddAddr(t, moving)
	before := b.GIDIndex(t, moving)
	use := func() {
		client, server := connect(t, l, at(moving, l.Addr().Port()), rdmacm.Config{Source: a.IPv6})
		exercise(client.QP(), server.QP())
		check.OK(t, errors.Join(client.Close(), server.Close()))
	}
	use()
	b.RemoveAddr(t, filler)
	b.RemoveAddr(t, moving)
	b.AddAddr(t, moving)
	if b.GIDIndex(t, moving) == before {
		t.Fatal("the address kept its slot")
	}
	use()
}

func TestBondFailoverIsAnAddressChange(t *testing.T) {
	slow(t)
	if os.Getenv("GOVERBS_DEVICE") != "" {
		t.Skip("it makes interfaces, so it runs only in a guest")
	}
	ip := func(commands string) {
		testenv.Run(t, testenv.Command{Path: "ip", Args: []string{"-batch", "-"}, Stdin: strings.NewReader(commands)})
	}
	// The bond takes the link-layer address of its active port.
	ip(`link add bond0 type bond mode active-backup fail_over_mac active
		link add port0 master bond0 type dummy
		link add port1 master bond0 type dummy
		address add 203.0.113.1/24 dev bond0
		link set bond0 up
	`)
	t.Cleanup(func() {
		check.OK(t, netlink.RdmaLinkDel("bonded"))
		ip("link del bond0\nlink del port0\nlink del port1\n")
	})
	check.OK(t, netlink.RdmaLinkAdd("bonded", "rxe", "bond0"))
	config := rdmacm.Config{Device: uverbs.Selector{Device: "bonded", Source: netip.MustParseAddr("203.0.113.1")}}
	check.Eventually(t, "the bond's GID", func() bool { _, err := uverbs.Choose(config.Device); return err == nil })

	l := listen(t, ":0", config)
	client, _ := connect(t, l, l.Addr().String(), config)
	ip("link set bond0 type bond active_slave port1\n")
	check.Eventually(t, "the end", func() bool { return client.Err() != nil })
	check.Is(t, client.Err(), rdmacm.ErrAddrChanged)
	client, server := connect(t, l, l.Addr().String(), config)
	exercise(client.QP(), server.QP())
}
