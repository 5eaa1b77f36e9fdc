package capture

import (
	"bytes"
	"context"
	"net"
	"net/netip"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/names"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/testenv"
)

func TestSilentDiallerHoldsNobodyUp(t *testing.T) {
	ctx, s := ringtest.Context(t), newStation(t, onDeviceB(), small, Config{})
	a, _ := testenv.Devices()
	// With a cold neighbour cache, the id below could wait out its whole timeout.
	check.OK(t, check.Must(rdmacm.Resolve(ctx, s.Addr().String(), rdmacm.Config{Source: a.IPv4})).Close())
	channel := rdmacm.NewChannel()
	ringtest.CloseLater(t, channel)
	id := check.Must(channel.NewID(rdmacm.TCP))
	expect := func(err error, want rdmacm.EventType) {
		t.Helper()
		check.OK(t, err)
		if event := check.Must(channel.Next(ctx)); event.Type != want {
			t.Fatalf("got %+v, want %v", event, want)
		}
	}
	expect(id.ResolveAddr(netip.AddrPortFrom(a.IPv4, 0), s.Addr(), time.Minute), rdmacm.EventAddrResolved)
	expect(id.ResolveRoute(time.Minute), rdmacm.EventRouteResolved)
	expect(id.Connect(rdmacm.ConnParam{Data: hello{}.encode(), QPN: 0x1234}), rdmacm.EventConnectResponse) // and it never confirms

	data := ringtest.Data(1, 100)
	check.OK(t, s.send(bytes.NewReader(data), SendConfig{})())
	s.wantData(data)
	moment, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	if event, err := channel.Next(moment); err == nil {
		t.Errorf("the sender got through only once the silent dialler had %+v", event)
	}
}

func TestTypeOfServiceOnTheWire(t *testing.T) {
	a, b := testenv.Devices()
	for name, c := range map[string]struct {
		mode             Mode
		receiver, answer uint8
	}{"write": {ModeWrite, 0, 104}, "send": {ModeSend, 32, 32}, "ud": {ModeUD, 0, 104}} {
		t.Run(name, func(t *testing.T) {
			s := newStation(t, onDeviceB(), small, Config{Mode: c.mode, TOS: c.receiver, Single: true})
			wire, data := testenv.CapturePackets(t), ringtest.Data(1, small.BlockSize)
			check.OK(t, s.send(bytes.NewReader(data), SendConfig{TOS: 104})())
			s.wantData(data)
			want := map[netip.Addr]uint8{a.IPv4: 104, b.IPv4: c.answer}
			seen := map[netip.Addr]int{}
			for _, p := range wire.Packets() {
				const connectionManager, ecn = 1, 3
				if p.DestQP == connectionManager {
					continue
				}
				seen[p.Source] += p.Size
				if p.TOS&^ecn != want[p.Source] {
					t.Fatalf("saw %+v", p)
				}
			}
			if seen[a.IPv4] < len(data) || seen[b.IPv4] == 0 {
				t.Errorf("saw the bytes %v", seen)
			}
		})
	}
}

func TestTypeOfServiceOfAStaticSetUp(t *testing.T) {
	a, _ := testenv.Devices()
	s := newStation(t, onDeviceB(), small, Config{TOS: 104, Static: &Peer{Addr: a.IPv4, QPN: 0x11}})
	if path := check.Must(s.fabric.static.data.Query()).Path; path.TrafficClass != 104 {
		t.Errorf("its path is %+v", path)
	}
}

func TestTypeOfServiceOverUDP(t *testing.T) {
	for address, option := range map[string][2]int{loopback: {unix.IPPROTO_IP, unix.IP_RECVTOS}, "[::1]:0": {unix.IPPROTO_IPV6, unix.IPV6_RECVTCLASS}} {
		conn := check.Must(net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(address))))
		ringtest.CloseLater(t, conn)
		check.OK(t, withDescriptor(check.Must(conn.SyscallConn()), func(fd int) error { return unix.SetsockoptInt(fd, option[0], option[1], 1) }))
		check.Must(Send(t.Context(), conn.LocalAddr().String(), bytes.NewReader(packet(0)), SendConfig{Mode: ModeUDP, TOS: 104}))
		control := make([]byte, 64)
		_, n, _, _, err := conn.ReadMsgUDP(make([]byte, DefaultPacketSize), control)
		check.OK(t, err)
		if got := check.Must(unix.ParseSocketControlMessage(control[:n])); len(got) != 1 || got[0].Data[0] != 104 {
			t.Errorf("a packet to %s came with %v", address, got)
		}
	}
}

func linkLocal(t *testing.T, d testenv.Device) string {
	for _, addr := range check.Must(check.Must(net.InterfaceByName(d.Netdev)).Addrs()) {
		if ip := netip.MustParsePrefix(addr.String()).Addr(); ip.Is6() && ip.IsLinkLocalUnicast() {
			return ip.String()
		}
	}
	t.Fatalf("%s has no link-local address", d.Netdev)
	return ""
}

func sendOnePacket(s *station, host string) {
	s.t.Helper()
	address := net.JoinHostPort(host, strconv.Itoa(int(s.Addr().Port())))
	_, err := Send(ringtest.Context(s.t), address, bytes.NewReader(packet(0)), SendConfig{Mode: s.cfg.Mode})
	check.OK(s.t, err)
	s.wantData(packet(0))
}

func TestLinkLocalZonesInBothSpellings(t *testing.T) {
	if testing.Short() {
		t.Skip("waits for neighbour discovery")
	}
	a, b := testenv.Devices()
	eachMode(t, []Mode{ModeWrite, ModeUDP}, func(t *testing.T, mode Mode) {
		for _, percent := range []string{"%", "%25"} {
			host := linkLocal(t, b) + percent
			s := newStation(t, "["+host+b.Netdev+"]:0", small, Config{Mode: mode, ArrivalOrder: true, Single: true})
			sendOnePacket(s, host+a.Netdev)
		}
	})
}

func TestNameWhoseFirstAddressHasNoReceiver(t *testing.T) {
	_, b := testenv.Devices()
	name := names.Serve(t, b.IPv4, b.IPv6)
	eachMode(t, []Mode{ModeWrite, ModeUDP}, func(t *testing.T, mode Mode) {
		sendOnePacket(newStation(t, netip.AddrPortFrom(b.IPv6, 0).String(), small, Config{Mode: mode, ArrivalOrder: true, Single: true}), name)
	})
}

func TestReceiverThatCannotBeReachedFails(t *testing.T) {
	_, b := testenv.Devices()
	monitorPeriod = 50 * time.Millisecond
	t.Cleanup(func() { monitorPeriod = time.Second })
	floating := netip.MustParseAddr("192.0.2.77")
	b.AddAddr(t, floating)
	var stations []*station
	for _, cfg := range []Config{{}, {Mode: ModeUDP, Sequence: numbered}, {Mode: ModeUD, Sequence: numbered, Static: &Peer{}}} {
		stations = append(stations, newStation(t, netip.AddrPortFrom(floating, 0).String(), small, cfg))
	}
	b.RemoveAddr(t, floating)
	for _, s := range stations {
		check.Says(t, <-s.result, floating.String())
	}
}
