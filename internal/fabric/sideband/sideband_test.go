package sideband

import (
	"net"
	"net/netip"
	"strconv"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/names"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// meet connects to a listener by way of host, and returns the address that the
// listener's end chooses for RDMA.
func meet(t *testing.T, listenHost, host string) uverbs.Address {
	t.Helper()
	listener, err := Listen(t.Context(), net.JoinHostPort(listenHost, "0"), uverbs.Selector{})
	check.OK(t, err)
	defer listener.Close()
	port := strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
	client, err := Dial(t.Context(), net.JoinHostPort(host, port), uverbs.Selector{}, check.Patience)
	check.OK(t, err)
	defer client.Close()
	server, err := Accept(t.Context(), listener)
	check.OK(t, err)
	defer server.Close()
	device, address, err := Open(server, uverbs.Selector{})
	check.OK(t, err)
	check.OK(t, device.Close())
	return address
}

func TestLinkLocalZoneInBothSpellings(t *testing.T) {
	_, b := testenv.Devices()
	var linkLocal netip.Addr
	for _, addr := range check.Must(check.Must(net.InterfaceByName(b.Netdev)).Addrs()) {
		if ip := netip.MustParsePrefix(addr.String()).Addr(); ip.Is6() && ip.IsLinkLocalUnicast() {
			linkLocal = ip
		}
	}
	for _, percent := range []string{"%", "%25"} {
		host := linkLocal.String() + percent + b.Netdev
		if got := meet(t, host, host); got.Device != b.Name || got.GID.Addr() != linkLocal {
			t.Errorf("%s leads to %+v", host, got)
		}
	}
	_, err := Dial(t.Context(), "[fe80::1%absent0]:1", uverbs.Selector{}, check.Patience)
	check.Says(t, err, `the zone "absent0" is no network interface`)
}

func TestNameWithSeveralAddresses(t *testing.T) {
	a, b := testenv.Devices()
	twin := names.Serve(t, a.IPv4, b.IPv4)
	for _, d := range []testenv.Device{a, b} {
		if got := meet(t, d.IPv4.String(), twin); got.Device != d.Name {
			t.Errorf("a server on %s chose %+v", d.IPv4, got)
		}
	}
}
