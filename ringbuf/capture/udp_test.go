package capture

import (
	"bytes"
	"encoding/binary"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/testenv"
)

const loopback = "127.0.0.1:0"

var numbered = Sequence{Width: 8}

func packet(number uint64) []byte {
	p := ringtest.Data(byte(number), DefaultPacketSize)
	binary.BigEndian.PutUint64(p, number)
	return p
}

func (s *station) datagrams(all ...[]byte) (from netip.AddrPort) {
	s.t.Helper()
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(s.Addr()))
	check.OK(s.t, err)
	defer conn.Close()
	for _, datagram := range all {
		_, err := conn.Write(datagram)
		check.OK(s.t, err)
	}
	return netip.MustParseAddrPort(conn.LocalAddr().String())
}

func sendFrom(t *testing.T, ns *testenv.Namespace, to netip.AddrPort, data []byte, cfg SendConfig) (wait func() error) {
	ctx, result := ringtest.Context(t), make(chan error, 1)
	cfg.Mode, cfg.Source = ModeUDP, ns.IPv4
	go func() {
		result <- ns.Do(func() error {
			_, err := Send(ctx, to.String(), bytes.NewReader(data), cfg)
			return err
		})
	}()
	return func() error { return <-result }
}

func TestUDPUnderLoss(t *testing.T) {
	skipBulkIfShort(t)
	const strip, stored = 64, 4096 // within the MTU: stray fragments would fill the kernel's pool for them
	ns := testenv.NewNamespace(t)
	_, b := testenv.Devices()
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 2}, b)
	sequence := Sequence{Offset: 8, Width: 6, Step: 512, First: new(uint64(1 << 40))}
	s := newStation(t, onDeviceB(), ringbuf.Config{BlockSize: 50 * stored, Blocks: 8},
		Config{Mode: ModeUDP, PacketSize: strip + stored, Strip: strip, Sequence: sequence, Single: true})
	data := ringtest.Data(1, 1000*stored)
	sent := sendFrom(t, ns, s.Addr(), data, SendConfig{PacketSize: strip + stored, HeaderSize: strip, Sequence: sequence, Rate: 20e6})
	_, got := s.read()
	check.OK(t, sent())
	wantPlacedOrZeroed(t, got, data, stored, s.wait())
	if loss.Dropped() == 0 {
		t.Error("the wire lost nothing")
	}
}

func TestLostARPRequestCostsNoPackets(t *testing.T) {
	ns := testenv.NewNamespace(t)
	_, b := testenv.Devices()
	s := newStation(t, onDeviceB(), ringbuf.Config{BlockSize: 64 * DefaultPacketSize, Blocks: 8}, Config{Mode: ModeUDP, ArrivalOrder: true, Single: true})
	data := ringtest.Data(1, 300*DefaultPacketSize) // more than Linux queues for an unknown neighbour
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 100}, b)
	var begun atomic.Bool
	sent := sendFrom(t, ns, s.Addr(), data, SendConfig{Progress: func(int64) { begun.Store(true) }})
	check.Eventually(t, "the first packet's ARP request to be lost", func() bool { return begun.Load() && loss.Dropped() > 0 })
	loss.Clear()
	s.wantData(data)
	check.OK(t, sent())
}

// awaitGroup sends packets of a wrong length until one arrives. A card's driver
// opens its filter to a group only some time after the join.
func (s *station) awaitGroup(from *testenv.Namespace) {
	s.t.Helper()
	var conn *net.UDPConn
	check.OK(s.t, from.Do(func() (err error) {
		conn, err = net.DialUDP("udp", &net.UDPAddr{IP: from.IPv4.AsSlice()}, net.UDPAddrFromAddrPort(s.Addr()))
		return err
	}))
	defer conn.Close()
	check.Eventually(s.t, "the group's packets to arrive", func() bool {
		check.Must(conn.Write([]byte{0}))
		return s.Stats().WrongLength > 0
	})
}

func TestMulticast(t *testing.T) {
	ns := testenv.NewNamespace(t)
	_, b := testenv.Devices()
	cfg := Config{Mode: ModeUDP, ArrivalOrder: true, Single: true}
	cfg.Device.Source = b.IPv4
	s := newStation(t, "239.255.7.1:7148", small, cfg)
	other := newStation(t, "239.255.7.2:7148", small, cfg)
	s.awaitGroup(ns)
	data := ringtest.Data(1, 3*small.BlockSize)
	check.OK(t, sendFrom(t, ns, s.Addr(), data, SendConfig{})())
	s.wantData(data)
	other.stop()
	if other.wait() != (Stats{}) {
		t.Errorf("another group on the same port got %+v", other.Stats())
	}
}

func TestFaultyPacketsAreCounted(t *testing.T) {
	s := newStation(t, "[::1]:0", small, Config{Mode: ModeUDP, Sequence: numbered, Single: true})
	s.datagrams(endMark{}.encode(), // of an earlier stream
		packet(10), packet(12), packet(12), packet(11), packet(9), packet(13)[:100], append(packet(13), 0), nil,
		packet(1<<40), packet(14), endMark{true, 16, 6}.encode())
	zeros := make([]byte, DefaultPacketSize)
	s.wantData(slices.Concat(packet(10), packet(11), packet(12), zeros, packet(14), zeros))
	got := s.wait()
	want := Stats{Observations: 1, Bytes: 6 * DefaultPacketSize, Packets: 4, Missing: 2, Late: 1, Duplicates: 1, WrongLength: 3, Stray: 1}
	if got != want {
		t.Errorf("counted %+v, want %+v", got, want)
	}
}

func TestSilenceEndsAnObservationAndTheNextKeepsTime(t *testing.T) {
	s := newStation(t, loopback, small, Config{
		Mode: ModeUDP, Sequence: Sequence{Width: 8, First: new(uint64(100))}, IdleTimeout: 50 * time.Millisecond,
		Header: ringtest.Header(t, "UTC_START 2024-05-06-07:08:09\nOBS_OFFSET 7"),
	})
	for _, number := range []uint64{100, 5000001} {
		s.datagrams(packet(number))
		header, got := s.read()
		offset, err := header.Int("OBS_OFFSET")
		check.OK(t, err)
		ringtest.Equal(t, got[7+int64(number-100)*DefaultPacketSize-offset:], packet(number))
		if start, _ := header.Get("UTC_START"); start != "2024-05-06-07:08:09" {
			t.Errorf("UTC_START became %s", start)
		}
	}
	s.stop()
	if s.wait().Interrupted != 2 {
		t.Errorf("%+v", s.Stats())
	}
}

func TestStampedStartIsNotAdvancedAgain(t *testing.T) {
	s := newStation(t, loopback, small, Config{Mode: ModeUDP, Sequence: Sequence{Width: 8, First: new(uint64(0))}, Single: true})
	s.datagrams(packet(8000), endMark{true, 8001, 8001}.encode())
	header, got := s.read()
	ringtest.Equal(t, got, packet(8000))
	if offset, err := header.Int("OBS_OFFSET"); offset != 0 || err != nil || s.wait().Lost != 0 {
		t.Errorf("OBS_OFFSET is %d: %v, %+v", offset, err, s.Stats())
	}
}

func TestLossThatLeavesNoGapIsCounted(t *testing.T) {
	for name, c := range map[string]struct {
		sequence      Sequence
		lost, missing int64
	}{"unnumbered": {Sequence{}, 3, 0}, "before the first": {numbered, 2, 1}} {
		s := newStation(t, loopback, small, Config{Mode: ModeUDP, Sequence: c.sequence, ArrivalOrder: c.sequence.Width == 0, Single: true})
		s.datagrams(packet(2), packet(4), endMark{true, 5, 5}.encode())
		if got := s.wait(); got.Lost != c.lost || got.Missing != c.missing {
			t.Errorf("%s: %+v", name, got)
		}
	}
}

func TestStopDeliversWhatHasArrived(t *testing.T) {
	s := newStation(t, loopback, small, Config{Mode: ModeUDP, ArrivalOrder: true})
	s.datagrams(packet(1), packet(2), packet(3))
	s.stop()
	if s.wait().Interrupted != 1 {
		t.Errorf("%+v", s.Stats())
	}
	s.wantData(slices.Concat(packet(1), packet(2), packet(3)))
}

func TestKernelDropsAreShown(t *testing.T) {
	s := newStation(t, loopback, small, Config{Mode: ModeUDP, ArrivalOrder: true})
	check.OK(t, unix.SetsockoptInt(s.sockets[0].fd, unix.SOL_SOCKET, unix.SO_RCVBUF, 4096))
	s.datagrams(slices.Repeat([][]byte{packet(0)}, 100)...)
	if drops := s.Stats().KernelDrops; drops == 0 {
		t.Errorf("%d of 100 packets were dropped before a ring of 32", drops)
	}
}

func TestUDPLaysOutFrames(t *testing.T) {
	s := newStation(t, loopback, telescope, Config{Mode: ModeUDP, PacketSize: 6414, Frames: true, Sequence: numbered, Single: true})
	payload := append(make([]byte, 8), ringtest.Data(1, 6406)...)
	from := s.datagrams(payload, endMark{}.encode())
	want := []byte{
		0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 8, 0,
		0x45, 0, 0x19, 0x2a, 0, 0, 0, 0, 64, 17, 0x63, 0xc1, 127, 0, 0, 1, 127, 0, 0, 1,
	}
	for _, n := range []uint16{from.Port(), s.Addr().Port(), 8 + 6414, 0} {
		want = binary.BigEndian.AppendUint16(want, n)
	}
	s.wantData(append(want, payload...))
}

func TestRateLimit(t *testing.T) {
	s := newStation(t, loopback, small, Config{Mode: ModeUDP, ArrivalOrder: true, Single: true})
	want := ringtest.Data(1, 10<<10)
	stats, err := Send(t.Context(), s.Addr().String(), iotest.HalfReader(bytes.NewReader(want)), SendConfig{Mode: ModeUDP, Rate: 100 << 10})
	if err != nil || stats.Elapsed < 90*time.Millisecond {
		t.Errorf("10 KiB at 100 KiB/s: %+v, %v", stats, err)
	}
	s.wantData(want)
}

func FuzzWire(f *testing.F) {
	f.Add(hello{ModeUD, 3228, 17, DefaultQKey, true}.encode())
	f.Add(endMark{true, 1 << 40, 77}.encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		if h, err := parseHello(b); err == nil {
			if again, err := parseHello(h.encode()); again != h {
				t.Errorf("%+v became %+v: %v", h, again, err)
			}
		}
		if mark, ok := parseEndMark(b); ok {
			if again, _ := parseEndMark(mark.encode()); again != mark {
				t.Errorf("%+v became %+v", mark, again)
			}
		}
		if len(b) >= grantSize && !bytes.Equal(appendGrant(nil, parseGrant(b)), b[:grantSize]) {
			t.Errorf("grant %x changed", b)
		}
	})
}
