package mlx5_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

var toMAC, fromMAC = net.HardwareAddr{2, 0, 0, 0, 0, 1}, net.HardwareAddr{2, 0, 0, 0, 0, 2}

// udpFrame goes from 192.0.2.2:1000 to 192.0.2.1:2000, in VLAN 100 with priority 5.
func udpFrame() []byte {
	frame := slices.Concat(toMAC, fromMAC, []byte{0x81, 0, 0xa0, 100, 0x08, 0},
		[]byte{0x45, 0, 0, 60, 0, 0, 0, 0, 64, 17, 0xf6, 0xad, 192, 0, 2, 2, 192, 0, 2, 1})
	for _, field := range []uint16{1000, 2000, 40, 0} {
		frame = binary.BigEndian.AppendUint16(frame, field)
	}
	return append(frame, "thirty-two bytes of UDP payload."...)
}

func (h *host) rawQP() *uverbs.QP {
	return h.connect(uverbs.QPConfig{Type: uverbs.RawPacket, SendCQ: h.newCQ(16), SendSGE: 4, InlineSize: 128})
}

func TestFlowRulesMatch(t *testing.T) {
	prefix := netip.MustParsePrefix
	h := newHost(t, mlx5test.Config{})
	for _, c := range []struct{ matching, other uverbs.FlowRule }{
		{uverbs.FlowRule{}, uverbs.FlowRule{EtherType: 0x86dd}},
		{uverbs.FlowRule{DestMAC: toMAC, EtherType: 0x0800}, uverbs.FlowRule{DestMAC: fromMAC}},
		{uverbs.FlowRule{SourceMAC: fromMAC}, uverbs.FlowRule{SourceMAC: toMAC}},
		{uverbs.FlowRule{VLAN: 100}, uverbs.FlowRule{VLAN: 101}},
		{uverbs.FlowRule{Source: prefix("192.0.2.3/31")}, uverbs.FlowRule{Source: prefix("192.0.2.1/31")}},
		{uverbs.FlowRule{Dest: prefix("192.0.2.1/32"), UDP: true}, uverbs.FlowRule{Dest: prefix("192.0.2.2/32")}},
		{uverbs.FlowRule{SourcePort: 1000}, uverbs.FlowRule{SourcePort: 2000}},
		{uverbs.FlowRule{DestPort: 2000}, uverbs.FlowRule{DestPort: 1000}},
	} {
		qp, frame := h.rawQP(), udpFrame()
		check.Must(qp.PostRecv([]work.Recv{{Local: h.local(0, 200)}, {Local: h.local(200, 200)}}))
		check.Must(qp.CreateFlow(c.other))
		if h.card.Inject(frame) {
			t.Errorf("%+v matched", c.other)
		}
		flow := check.Must(qp.CreateFlow(c.matching))
		if !h.card.Inject(frame) {
			t.Fatalf("%+v didn't match", c.matching)
		}
		if got := h.succeed(qp.Config().RecvCQ, 1)[0]; got.Flags != work.ChecksumOK || !bytes.Equal(h.mr.Bytes()[:got.Length], frame) {
			t.Errorf("%+v gave %+v", c.matching, got)
		}
		check.OK(t, flow.Close())
		if h.card.Inject(frame) {
			t.Errorf("%+v matched after Close", c.matching)
		}
		check.OK(t, qp.Close()) // and its other rule
	}
}

func TestBadFlowRules(t *testing.T) {
	h := newHost(t, mlx5test.Config{})
	qp := h.rawQP()
	for want, rule := range map[string]uverbs.FlowRule{
		"not an Ethernet address": {DestMAC: make(net.HardwareAddr, 8)},
		"not an IPv4 prefix":      {Dest: netip.MustParsePrefix("2001:db8::/32")},
		"rules out":               {EtherType: 0x86dd, DestPort: 1},
		"VLAN":                    {VLAN: 4095},
		"past mlx5's last":        {Priority: 16},
		"port":                    {Port: 2},
	} {
		if _, err := qp.CreateFlow(rule); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	sender := h.connect(uverbs.QPConfig{Type: uverbs.RawPacket, SendCQ: h.newCQ(1), RecvDepth: -1})
	if _, err := sender.CreateFlow(uverbs.FlowRule{}); err == nil || !strings.Contains(err.Error(), "no receive queue") {
		t.Errorf("a rule for a queue pair without receives gave %v", err)
	}
}

// TestFrameCutAnywhere covers each way to split the header that some cards want
// inside the WQE.
func TestFrameCutAnywhere(t *testing.T) {
	for _, inlineHeaders := range []bool{false, true} {
		h := newHost(t, mlx5test.Config{InlineHeaders: inlineHeaders})
		qp, frame := h.rawQP(), udpFrame()
		check.Must(qp.CreateFlow(uverbs.FlowRule{}))
		copy(h.mr.Bytes(), frame)
		requests := []work.Send{{Inline: frame}}
		for first := range 21 {
			for second := first; second < 21; second++ {
				requests = append(requests, work.Send{Local: []work.Local{
					h.mr.Local(0, first), h.mr.Local(first, second-first), h.mr.Local(second, 30-second), h.mr.Local(30, len(frame)-30),
				}})
			}
		}
		for _, request := range requests {
			request.Flags = work.Signaled
			clear(h.mr.Bytes()[1000:1200])
			check.Must(qp.PostRecv([]work.Recv{{Local: h.local(1000, 200)}}))
			check.Must(qp.PostSend([]work.Send{request}))
			if got := h.succeed(qp.Config().SendCQ, 2)[0]; !bytes.Equal(h.mr.Bytes()[1000:][:got.Length], frame) {
				t.Fatalf("%+v arrived as %x", request, h.mr.Bytes()[1000:][:got.Length])
			}
		}
	}
}

func TestHeaderMustBeReadable(t *testing.T) {
	h := newHost(t, mlx5test.Config{InlineHeaders: true})
	qp, closed := h.rawQP(), check.Must(h.pd.Alloc(100, 0))
	gone, outside := closed.Local(0, 100), h.mr.Local(1<<16-10, 10)
	outside.Length = 100
	check.OK(t, closed.Close())
	for _, local := range []work.Local{h.mr.Local(0, 17), gone, outside, {Addr: 1, Length: 100, Key: outside.Key}} {
		if n, err := qp.PostSend([]work.Send{{Local: h.local(0, 60)}, {Local: []work.Local{local}}}); n != 1 || !errors.Is(err, work.ErrInvalid) {
			t.Errorf("%+v: posted %d, %v", local, n, err)
		}
	}
}
