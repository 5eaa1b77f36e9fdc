package frame

import (
	"bytes"
	"net/netip"
	"reflect"
	"testing"
)

func samples() (packets []Packet) {
	v4, v6 := netip.MustParseAddr("192.0.2.1").As16(), netip.MustParseAddr("2001:db8::1").As16()
	for _, route := range []Route{
		{Source: v4, Destination: v4, TOS: 104, HopLimit: 64, SourcePort: 0xc001, Tag: Tag{true, 10}},
		{Source: v6, Destination: v6, TOS: 104, FlowLabel: 0x12345, SourcePort: 0xc001},
		{Source: v4, Destination: v4, V1: true},
	} {
		packets = append(packets,
			Packet{Route: route, Service: UD, Op: SendOnlyImm, Solicited: true, DestQP: 1, PSN: 2, QKey: 3, SourceQP: 4, Imm: 5, Payload: []byte("odd")},
			Packet{Route: route, Service: XRC, Op: WriteFirst, AckRequest: true, SRQ: 1, Addr: 1 << 40, RKey: 3, Length: 4, Payload: []byte("even")},
			Packet{Route: route, Op: CompareSwap, Addr: 8, RKey: 2, SwapAdd: 3 << 33, Compare: 4, Payload: []byte{}},
			Packet{Route: route, Op: AtomicAck, Syndrome: Acknowledged, MSN: 2, Original: 3 << 33, Payload: []byte{}})
	}
	return packets
}

func parse(frame []byte) (*Packet, bool) {
	h, _ := Parse(frame)
	p, ok := h.RoCE()
	if ok {
		p.NetworkHeader = nil
	}
	return p, ok
}

func TestPacketsSurviveTheWire(t *testing.T) {
	for _, want := range samples() {
		frame := want.Frame()
		if got, ok := parse(frame); !ok || !reflect.DeepEqual(*got, want) {
			t.Errorf("got %+v, want %+v", got, want)
		}
		frame[len(frame)-5] ^= 1
		if _, ok := parse(frame); ok {
			t.Errorf("a damaged %+v passes", want)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, p := range samples() {
		f.Add(p.Frame(), uint8(46))
		f.Add(p.Frame(), uint8(62))
	}
	f.Fuzz(func(t *testing.T, frame []byte, cut uint8) {
		parse(frame)
		h, _ := Parse(frame)
		h.SetNetworkChecksum()
		h.SetTransportChecksum()
		if h.NetworkOK() != (h.IPVersion != 0) || h.TransportOK() != (h.Transport != nil) {
			t.Errorf("the checksums of %x are wrong", frame)
		}
		headers, payload := frame[:min(int(cut), len(frame))], frame[min(int(cut), len(frame)):]
		frames := Segment(headers, payload, 7)
		if frames != nil && len(frames) != (len(payload)+6)/7 {
			t.Errorf("%d bytes make %d frames", len(payload), len(frames))
		}
	})
}

func TestSegmentKeepsThePayload(t *testing.T) {
	headers := samples()[0].Frame()[:EthernetSize+tagSize+ipv4Size+udpSize]
	want := []byte("one payload in three frames")
	var got []byte
	for _, frame := range Segment(headers, want, 10) {
		h, _ := Parse(frame)
		if !h.NetworkOK() || !h.TransportOK() || int(be.Uint16(h.Transport[4:])) != len(h.Transport) {
			t.Errorf("frame %x is wrong", frame)
		}
		got = append(got, h.Transport[udpSize:]...)
	}
	if !bytes.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
