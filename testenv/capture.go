//go:build linux

package testenv

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// A Packet is a RoCE v2 packet that entered the wire.
type Packet struct {
	Source, Destination netip.Addr

	TOS    uint8  // IPv4's type-of-service byte, or IPv6's traffic class
	Opcode uint8  // of the base transport header
	DestQP uint32 // 1 for the connection manager's own packets
	Size   int    // from the IP header on
}

// RC reports whether the packet belongs to a reliable connection.
func (p Packet) RC() bool { return p.Opcode>>5 == 0 }

// A Capture records the RoCE packets on the wire.
type Capture struct {
	t       testing.TB
	socket  int
	bridge  int // the index of the bridge's own interface
	packets []Packet
}

// CapturePackets records the RoCE packets that devices send to the wire, from
// now until the test ends. A device's packets to itself never reach the wire.
func CapturePackets(t testing.TB) *Capture {
	t.Helper()
	needWire(t)
	useWire(t)
	c := &Capture{t: t}
	must(t, onWirePort(bridgeName, func(bridge netlink.Link) (err error) {
		c.bridge = bridge.Attrs().Index
		everyProtocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
		c.socket, err = unix.Socket(unix.AF_PACKET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, int(everyProtocol))
		return err
	}))
	undo(t, func() error { return unix.Close(c.socket) })
	must(t, unix.SetsockoptInt(c.socket, unix.SOL_PACKET, unix.PACKET_IGNORE_OUTGOING, 1))
	must(t, unix.SetsockoptInt(c.socket, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 128<<20))
	return c
}

// Packets returns all the packets so far, oldest first. It fails the test if
// any were missed, which takes over 10,000 between two calls.
func (c *Capture) Packets() []Packet {
	c.t.Helper()
	for buffer := make([]byte, 128); ; {
		size, from, err := unix.Recvfrom(c.socket, buffer, unix.MSG_TRUNC)
		if errors.Is(err, unix.EAGAIN) {
			break
		}
		must(c.t, err)
		link, _ := from.(*unix.SockaddrLinklayer)
		if link == nil || link.Ifindex == c.bridge {
			continue // The bridge gets a second copy of what it floods.
		}
		if packet, ok := parsePacket(buffer[:min(size, len(buffer))]); ok {
			packet.Size = size
			c.packets = append(c.packets, packet)
		}
	}
	stats, err := unix.GetsockoptTpacketStats(c.socket, unix.SOL_PACKET, unix.PACKET_STATISTICS)
	must(c.t, err)
	if stats.Drops > 0 {
		c.t.Fatalf("testenv: the capture missed %d packets: call Packets more often", stats.Drops)
	}
	return slices.Clone(c.packets)
}

// parsePacket reads the headers of an IP packet, if it is RoCE v2.
func parsePacket(ip []byte) (p Packet, ok bool) {
	const roceV2Port, udpAndBTH = 4791, 8 + 12
	var udp []byte
	switch {
	case len(ip) >= 20+udpAndBTH && ip[0] == 0x45 && ip[9] == unix.IPPROTO_UDP:
		p.TOS = ip[1]
		p.Source = netip.AddrFrom4([4]byte(ip[12:]))
		p.Destination = netip.AddrFrom4([4]byte(ip[16:]))
		udp = ip[20:]
	case len(ip) >= 40+udpAndBTH && ip[0]>>4 == 6 && ip[6] == unix.IPPROTO_UDP:
		p.TOS = ip[0]<<4 | ip[1]>>4
		p.Source = netip.AddrFrom16([16]byte(ip[8:]))
		p.Destination = netip.AddrFrom16([16]byte(ip[24:]))
		udp = ip[40:]
	default:
		return p, false
	}
	p.Opcode = udp[8]
	p.DestQP = binary.BigEndian.Uint32(udp[12:]) & 0xffffff
	return p, binary.BigEndian.Uint16(udp[2:]) == roceV2Port
}
