// Package grh reads the 40 bytes that precede a datagram: an InfiniBand or
// IPv6 header or, under RoCE v2, an IPv4 header in their last 20 bytes.
package grh

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
)

const (
	size        = 40
	ipv4Start   = 20
	ipv4Plain   = 0x45 // version 4, no options
	protocolUDP = 17
)

// Header is what a reply needs to know. An IPv4 address is in its mapped form.
type Header struct {
	Source, Destination [16]byte
	FlowLabel           uint32
	TrafficClass        uint8
	OverUDP             bool // RoCE v2
}

// Parse reads the header at the start of a received buffer.
func Parse(b []byte) (Header, error) {
	if len(b) < size {
		return Header{}, fmt.Errorf("a routing header has %d bytes, not %d", size, len(b))
	}
	ipv4, isIPv6 := b[ipv4Start:size], b[0]>>4 == 6
	// Cards leave junk before an IPv4 header, so either can look like the other.
	if ipv4[0] == ipv4Plain && (!isIPv6 || checksumOK(ipv4)) {
		return Header{
			Source:       netip.AddrFrom4([4]byte(ipv4[12:])).As16(),
			Destination:  netip.AddrFrom4([4]byte(ipv4[16:])).As16(),
			TrafficClass: ipv4[1],
			OverUDP:      true,
		}, nil
	}
	if !isIPv6 {
		return Header{}, errors.New("the buffer doesn't start with a routing header")
	}
	first := binary.BigEndian.Uint32(b)
	return Header{
		Source: [16]byte(b[8:]), Destination: [16]byte(b[24:]),
		FlowLabel: first & 0xfffff, TrafficClass: uint8(first >> 20), OverUDP: b[6] == protocolUDP,
	}, nil
}

func checksumOK(header []byte) bool {
	var sum uint32
	for i := 0; i < len(header); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	return sum%0xffff == 0
}
