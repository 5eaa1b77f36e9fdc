package capture

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"

	"github.com/goverbs/goverbs/uverbs"
)

// Endpoint is what a sender without a handshake must be told. It holds for
// every observation of one Receiver.
type Endpoint struct {
	GID  uverbs.GID `json:"gid"`
	QPN  uint32     `json:"qpn"`
	MTU  uverbs.MTU `json:"mtu"`
	PSN  uint32     `json:"psn"`  // the first that the receiver sends, in the RC modes
	QKey uint32     `json:"qkey"` // in ModeUD

	// In ModeWrite the block in slot i is at Address plus i times Stride. If
	// the ring needed several registrations, only the grants have the keys.
	RKey      uint32 `json:"rkey"`
	Address   uint64 `json:"address"`
	Stride    int    `json:"stride"`
	Blocks    int    `json:"blocks"`
	BlockSize int    `json:"block_size"`
}

// A staticLink is a link that needs no handshake. Its queue pair goes through
// RESET between streams, and so keeps its number.
type staticLink struct {
	*link
	local, peer uverbs.Endpoint
	config      uverbs.ConnectConfig
	connected   bool
}

func (f *fabric) openStatic(addrs []netip.AddrPort) (uverbs.Address, error) {
	local, err := f.choose(addrs[0].Addr())
	if err != nil {
		return local, err
	}
	device, err := uverbs.Open(local.Device)
	if err != nil {
		return local, err
	}
	m, err := f.acquire(device, device)
	if err != nil {
		return local, err
	}
	l, err := newLink(m.pd, nil, f.shape())
	if f.cfg.Mode == ModeRaw && errors.Is(err, errors.ErrUnsupported) {
		return local, fmt.Errorf("%w; udp mode can lay packets out as raw mode does, on any interface", err)
	} else if err != nil {
		return local, err
	}
	l.memory = m
	s := &staticLink{link: l, local: l.data.Endpoint(local), config: uverbs.ConnectConfig{TrafficClass: f.cfg.TOS, SL: f.cfg.ServiceLevel}}
	if peer := f.cfg.Static; peer != nil {
		s.config.QKey = cmp.Or(peer.QKey, DefaultQKey)
		s.peer = uverbs.Endpoint{QPN: peer.QPN, PSN: peer.PSN, GID: uverbs.GIDOf(peer.Addr), MTU: cmp.Or(peer.MTU, local.MTU)}
	}
	f.static = s
	if _, err := s.connect(); err != nil || f.cfg.Mode != ModeRaw {
		return local, err
	}
	for _, addr := range addrs {
		if _, err := l.data.CreateFlow(flowRule(local.Port, addr)); err != nil {
			return local, err
		}
	}
	return local, nil
}

func flowRule(port int, addr netip.AddrPort) uverbs.FlowRule {
	rule := uverbs.FlowRule{Port: port, UDP: true, DestPort: addr.Port()}
	if !addr.Addr().IsUnspecified() {
		rule.Dest = netip.PrefixFrom(addr.Addr(), 32)
	}
	if addr.Addr().IsMulticast() {
		ip := addr.Addr().As4()
		rule.DestMAC = []byte{0x01, 0x00, 0x5e, ip[1] & 0x7f, ip[2], ip[3]}
	}
	return rule
}

func (s *staticLink) connect() (*link, error) {
	if s.connected {
		return s.link, nil
	}
	s.connected = true
	return s.link, s.data.Connect(s.local, s.peer, s.config)
}

func (s *staticLink) reset() error {
	s.connected = false
	s.failure = nil
	s.halted = false
	s.controlSends = 0
	err := s.data.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState)
	for n := 1; n > 0 && err == nil; { // the next stream must not see this one's flushed receives
		n, err = s.cq.Poll(s.completions[:])
	}
	return err
}

func (f *fabric) endpoint() Endpoint {
	s := f.static
	e := Endpoint{GID: s.local.GID, QPN: s.local.QPN, MTU: min(s.local.MTU, s.peer.MTU), Blocks: f.ring.Blocks(), BlockSize: f.ring.BlockSize()}
	if f.cfg.Mode == ModeUD {
		e.QKey = s.config.QKey
		return e
	}
	e.PSN = s.local.PSN
	if f.cfg.Mode == ModeWrite {
		first := s.memory.region.Remote(0, 0, e.BlockSize)
		e.RKey = first.Key
		e.Address = first.Addr
		e.Stride = f.ring.Stride()
	}
	return e
}
