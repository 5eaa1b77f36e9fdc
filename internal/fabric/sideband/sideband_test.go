package sideband

import (
	"context"
	"net"
	"net/netip"
	"strconv"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/goverbs/goverbs/internal/testkit/check"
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
	for _, address := range []string{"[fe80::1%25]:1", "[fe80::1%251]:1", "host:1", "no port"} {
		if got := unescapeZone(address); got != address {
			t.Errorf("%s became %s", address, got)
		}
	}
}

// resolveTo gives every name the IPv4 addresses, until the test ends.
func resolveTo(t *testing.T, addrs ...netip.Addr) {
	dns := check.Must(net.ListenPacket("udp", "127.0.0.1:0"))
	go func() {
		packet := make([]byte, 1500)
		for {
			n, from, err := dns.ReadFrom(packet)
			var message dnsmessage.Message
			if err != nil || message.Unpack(packet[:n]) != nil {
				return
			}
			message.Response, message.Authoritative = true, true
			for _, addr := range addrs {
				if question := message.Questions[0]; question.Type == dnsmessage.TypeA {
					message.Answers = append(message.Answers, dnsmessage.Resource{
						Header: dnsmessage.ResourceHeader{Name: question.Name, Class: question.Class},
						Body:   &dnsmessage.AResource{A: addr.As4()},
					})
				}
			}
			_, _ = dns.WriteTo(check.Must(message.Pack()), from)
		}
	}()
	net.DefaultResolver.PreferGo = true
	net.DefaultResolver.Dial = func(context.Context, string, string) (net.Conn, error) {
		return net.Dial("udp", dns.LocalAddr().String())
	}
	t.Cleanup(func() {
		net.DefaultResolver.Dial = nil
		dns.Close()
	})
}

func TestNameWithSeveralAddresses(t *testing.T) {
	a, b := testenv.Devices()
	resolveTo(t, a.IPv4, b.IPv4)
	for _, d := range []testenv.Device{a, b} {
		if got := meet(t, d.IPv4.String(), "twin.test."); got.Device != d.Name {
			t.Errorf("a server on %s chose %+v", d.IPv4, got)
		}
	}
}
