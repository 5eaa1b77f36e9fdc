package uverbs

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider"
)

// FlowRule matches received frames. Each zero field matches everything.
type FlowRule struct {
	// Port defaults to 1.
	Port int
	// Priority orders rules that overlap; the lowest number wins. On mlx5 the
	// highest is 15.
	Priority uint16

	SourceMAC, DestMAC net.HardwareAddr
	EtherType          uint16
	// VLAN is a VLAN id, 1 to 4094.
	VLAN uint16
	// Source and Dest are IPv4 prefixes.
	Source, Dest netip.Prefix
	// UDP matches UDP over IPv4 only. Naming either port implies it.
	UDP                  bool
	SourcePort, DestPort uint16
}

// Flow is a rule that steers frames to a queue pair, and away from the
// kernel's network stack.
type Flow struct{ life lifetime }

// CreateFlow steers the frames that match to a raw packet queue pair. It needs
// CAP_NET_RAW.
func (qp *QP) CreateFlow(rule FlowRule) (*Flow, error) {
	c, flow := qp.context, &Flow{}
	rule.Port = cmp.Or(rule.Port, 1)
	err := use(func() error {
		steerer, ok := c.driver.(provider.Steerer)
		if !ok || qp.config.Type != RawPacket {
			return fmt.Errorf("only a raw packet queue pair takes flow rules: %w", errors.ErrUnsupported)
		}
		if qp.config.RecvDepth == 0 {
			return invalid("it has no receive queue to steer frames to")
		}
		if err := cmp.Or(c.checkPort(rule.Port), rule.check()); err != nil {
			return err
		}
		handle, err := steerer.CreateFlow(abi.CreateFlow{
			QPHandle: qp.driver.Handle(), FlowAttr: abi.FlowAttr{Priority: rule.Priority, Port: uint8(rule.Port)},
		}, rule.specs())
		if errors.Is(err, unix.EPERM) {
			return fmt.Errorf("%w: flow rules need CAP_NET_RAW", err)
		} else if err != nil {
			return err
		}
		flow.life.rank, flow.life.release = rankOther, c.destroyer("a flow rule", abi.ObjectFlow, handle)
		flow.life.dependOn(&qp.life)
		return nil
	}, &qp.life)
	if err != nil {
		return nil, qp.failure("add a flow rule to", err)
	}
	return flow, nil
}

// Close removes the rule.
func (f *Flow) Close() error { return f.life.close() }

func (r *FlowRule) check() error {
	for _, mac := range []net.HardwareAddr{r.SourceMAC, r.DestMAC} {
		if len(mac) != 0 && len(mac) != 6 {
			return invalidf("%s is not an Ethernet address", mac)
		}
	}
	for _, prefix := range []netip.Prefix{r.Source, r.Dest} {
		if prefix != (netip.Prefix{}) && (!prefix.IsValid() || !prefix.Addr().Is4()) {
			return invalidf("%s is not an IPv4 prefix", prefix)
		}
	}
	if r.matchesIPv4() && r.EtherType != 0 && r.EtherType != unix.ETH_P_IP {
		return invalidf("EtherType %#04x rules out the IPv4 or UDP fields", r.EtherType)
	}
	return inRange("VLAN", int(r.VLAN), 0, 4094)
}

func (r *FlowRule) matchesUDP() bool { return r.UDP || r.SourcePort != 0 || r.DestPort != 0 }
func (r *FlowRule) matchesIPv4() bool {
	return r.matchesUDP() || r.Source.IsValid() || r.Dest.IsValid()
}

func (r *FlowRule) specs() [][]byte {
	var eth abi.FlowSpec[abi.EthFilter]
	eth.Val.SrcMAC, eth.Mask.SrcMAC = matchMAC(r.SourceMAC)
	eth.Val.DstMAC, eth.Mask.DstMAC = matchMAC(r.DestMAC)
	eth.Val.EtherType, eth.Mask.EtherType = matchField(r.EtherType, 0xffff)
	eth.Val.VLANTag, eth.Mask.VLANTag = matchField(r.VLAN, 0x0fff)
	specs := [][]byte{specBytes(abi.FlowSpecEth, &eth)}
	if r.matchesIPv4() {
		var ip abi.FlowSpec[abi.IPv4Filter]
		ip.Val.SrcIP, ip.Mask.SrcIP = matchPrefix(r.Source)
		ip.Val.DstIP, ip.Mask.DstIP = matchPrefix(r.Dest)
		specs = append(specs, specBytes(abi.FlowSpecIPv4, &ip))
	}
	if r.matchesUDP() {
		var udp abi.FlowSpec[abi.PortFilter]
		udp.Val.SrcPort, udp.Mask.SrcPort = matchField(r.SourcePort, 0xffff)
		udp.Val.DstPort, udp.Mask.DstPort = matchField(r.DestPort, 0xffff)
		specs = append(specs, specBytes(abi.FlowSpecUDP, &udp))
	}
	return specs
}

func specBytes[Filter abi.EthFilter | abi.IPv4Filter | abi.PortFilter](kind uint32, spec *abi.FlowSpec[Filter]) []byte {
	raw := abi.Bytes(spec)
	spec.Type, spec.Size = kind, uint16(len(raw))
	return raw
}

func matchMAC(mac net.HardwareAddr) (value, mask [6]byte) {
	if len(mac) == 0 {
		return value, mask
	}
	return [6]byte(mac), [6]byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff}
}

func matchField(field, bits uint16) (value, mask [2]byte) {
	if field != 0 {
		binary.BigEndian.PutUint16(value[:], field)
		binary.BigEndian.PutUint16(mask[:], bits)
	}
	return value, mask
}

func matchPrefix(prefix netip.Prefix) (value, mask [4]byte) {
	if !prefix.IsValid() {
		return value, mask
	}
	return prefix.Masked().Addr().As4(), [4]byte(net.CIDRMask(prefix.Bits(), 32))
}
