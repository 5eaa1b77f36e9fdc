package capture

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/testenv"
)

const rawPayload = 6414

// A rawStation is a receiver in raw mode on the stand-in for an mlx5 card.
type rawStation struct {
	*station
	card *mlx5test.Card
	mac  net.HardwareAddr
}

func newRawStation(t *testing.T, group string, cfg Config) rawStation {
	_, b := testenv.Devices() // the card borrows its address, so that a socket can hold the port
	card := mlx5test.Attach(t, mlx5test.Config{Addr: b.IPv4})
	cfg.Mode = ModeRaw
	cfg.PacketSize = rawPayload
	cfg.Device.Device = card.Name
	cfg.Device.Source = b.IPv4
	geometry := telescope
	geometry.BlockSize -= 64 * cfg.Strip
	if group != "" {
		return rawStation{newStation(t, group, geometry, cfg), card, net.HardwareAddr{1, 0, 0x5e, 0x7f, 7, 1}}
	}
	return rawStation{newStation(t, onDeviceB(), geometry, cfg), card, card.MAC}
}

func (s rawStation) frame(to netip.AddrPort, payload []byte) []byte {
	frame := append(make([]byte, FrameHeaderSize), payload...)
	putFrameHeader(frame, netip.MustParseAddrPort("192.0.2.9:5000"), to, len(payload))
	copy(frame, s.mac)
	return frame
}

// inject delivers a payload as soon as a receive is posted, and returns its frame.
func (s rawStation) inject(payload []byte) []byte {
	frame := s.frame(s.Addr(), payload)
	if !s.card.Inject(frame) {
		check.Eventually(s.t, "the card takes a frame", func() bool { return s.card.Inject(frame) })
	}
	return frame
}

func rawPacket(number uint64) []byte {
	return append(packet(number), make([]byte, rawPayload-DefaultPacketSize)...)
}

func TestRawFrames(t *testing.T) {
	s := newRawStation(t, "", Config{Sequence: numbered})
	otherPort := netip.AddrPortFrom(s.Addr().Addr(), s.Addr().Port()^1)
	if s.card.Inject(s.frame(otherPort, rawPacket(0))) {
		t.Error("the flow rule took a frame for another port")
	}
	var want []byte
	for number := range uint64(5*64 + 3) {
		want = append(want, s.inject(rawPacket(number))...)
	}
	s.inject(endMark{}.encode())
	s.wantData(want)
	check.Eventually(t, "the observation is counted", func() bool { return s.Stats().Observations == 1 })
	if got := s.Stats(); got != (Stats{Observations: 1, Bytes: int64(len(want)), Packets: 5*64 + 3}) {
		t.Errorf("in order: %+v", got)
	}

	// The flow rule outlives the queue pair's reset.
	first, third := s.inject(rawPacket(0)), s.inject(rawPacket(2))
	s.inject(append(rawPacket(3), "too long"...))
	fifth := s.inject(rawPacket(4))
	second := s.inject(rawPacket(1))
	s.stop()
	s.wantData(slices.Concat(first, second, third, make([]byte, len(first)), fifth))
	if got := s.wait(); got.Missing != 1 || got.WrongLength != 1 {
		t.Errorf("with faults: %+v", got)
	}
}

func TestRawMulticast(t *testing.T) {
	s := newRawStation(t, "239.255.7.1:7148", Config{ArrivalOrder: true, Single: true})
	if s.card.Inject(s.frame(netip.MustParseAddrPort("239.127.7.1:7148"), rawPacket(0))) {
		t.Error("the flow rule took another group with the same MAC address")
	}
	want := s.inject(rawPacket(1))
	s.inject(endMark{}.encode())
	s.wantData(want)
	s.wait()
}

func TestRawStripsTheFrameAndPacketHeaders(t *testing.T) {
	const strip = FrameHeaderSize + 14
	s := newRawStation(t, "", Config{Strip: strip, Sequence: numbered, Single: true})
	frames := make([][]byte, 3)
	for _, number := range []uint64{0, 2, 1} {
		frames[number] = s.inject(rawPacket(number))[strip:]
	}
	s.inject(endMark{}.encode())
	s.wantData(slices.Concat(frames...))
	s.wait()
}

func TestRawWithAFormatOfPiecesOnTwoPorts(t *testing.T) {
	const half = ringtest.BlockSize / 128
	format := &Format{PlaceSize: 2 * half, Locate: func(p []byte, _ int) (Position, error) {
		return Position{Time: uint64(p[0]), Offset: int(p[1]) * half, Payload: p[2:]}, nil
	}}
	s := newRawStation(t, "", Config{Format: format, MoreAddresses: []string{onDeviceB()}, Depth: 4, Single: true})
	want := ringtest.Data(1, 10*half)
	for _, i := range []int{1, 0, 2, 3, 5, 4, 6, 8, 9} {
		frame := s.frame(s.Addrs()[i%2], append([]byte{byte(i / 2), byte(i % 2)}, want[i*half:][:half]...))
		check.Eventually(t, "the card takes a frame", func() bool { return s.card.Inject(frame) })
	}
	s.inject(endMark{}.encode())
	clear(want[7*half:][:half])
	s.wantData(want)
}

func TestRawThroughTheKernelsDriver(t *testing.T) {
	a, b := testenv.Devices()
	if !b.IsEmulatedCard() {
		t.Skip("needs GOVERBS_CARD=mlx5")
	}
	const strip, stored = 8, DefaultPacketSize - 8
	s := newStation(t, onDeviceB(), ringbuf.Config{BlockSize: 16 * stored, Blocks: 8},
		Config{Mode: ModeRaw, Strip: FrameHeaderSize + strip, Sequence: numbered, Single: true})
	data := ringtest.Data(1, 40*stored)
	check.OK(t, sendFrom(t, a.NewPod(t), s.Addr(), data, SendConfig{HeaderSize: strip, Sequence: numbered})())
	s.wantData(data)
}
