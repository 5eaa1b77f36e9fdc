// Package frame reads and writes what an emulated card has on its wire:
// Ethernet frames, the IP packets in them, and RoCE.
package frame

import (
	"encoding/binary"
	"slices"
)

var be = binary.BigEndian

// EtherTypes and IP protocols.
const (
	IPv4   = 0x0800
	IPv6   = 0x86dd
	vlan   = 0x8100
	roceV1 = 0x8915

	TCP = 6
	UDP = 17
)

// Sizes of headers.
const (
	EthernetSize = 14
	macsSize     = 12
	tagSize      = 4
	ipv4Size     = 20
	ipv6Size     = 40
	udpSize      = 8
	tcpSize      = 20
)

// MAC is an Ethernet address.
type MAC [6]byte

// IsMulticast reports whether m names a group, or everyone.
func (m MAC) IsMulticast() bool { return m[0]&1 != 0 }

// A Tag is a frame's VLAN tag, if it has one.
type Tag struct {
	Present bool
	Control uint16 // the priority in the top three bits, and the VLAN in the low twelve
}

// VLAN returns the VLAN's number, which is 0 without a tag.
func (t Tag) VLAN() uint16 { return t.Control & 0xfff }

// Headers are the parts of a frame. The slices point into it, and each runs to
// the end of the packet.
type Headers struct {
	DestMAC, SourceMAC MAC
	Tag                Tag
	EtherType          uint16
	Network            []byte // what follows the Ethernet header; without padding if it is IP

	// These are set for a sound IP packet only.
	IPVersion           uint8
	Source, Destination []byte
	TOS, HopLimit       uint8
	Protocol            uint8
	Fragment            bool
	Transport           []byte // a whole TCP or UDP header and what follows, or nil
}

// Parse finds the headers of a frame, unless it is too short to be one.
func Parse(frame []byte) (h Headers, ok bool) {
	if len(frame) < EthernetSize {
		return h, false
	}
	h.DestMAC, h.SourceMAC = MAC(frame), MAC(frame[6:])
	rest := frame[macsSize:]
	if be.Uint16(rest) == vlan && len(rest) >= tagSize+2 {
		h.Tag = Tag{Present: true, Control: be.Uint16(rest[2:])}
		rest = rest[tagSize:]
	}
	h.EtherType, h.Network = be.Uint16(rest), rest[2:]
	switch h.EtherType {
	case IPv4:
		h.parseIPv4()
	case IPv6:
		h.parseIPv6()
	}
	return h, true
}

func (h *Headers) parseIPv4() {
	ip := h.Network
	if len(ip) < ipv4Size || ip[0]>>4 != 4 {
		return
	}
	size, total := int(ip[0]&0xf)*4, int(be.Uint16(ip[2:]))
	if size < ipv4Size || total < size || total > len(ip) {
		return
	}
	h.Network = ip[:total]
	h.IPVersion = 4
	h.TOS, h.HopLimit = ip[1], ip[8]
	h.Source, h.Destination = ip[12:16], ip[16:20]
	h.Fragment = be.Uint16(ip[6:])&0x3fff != 0
	h.parseTransport(ip[9], ip[size:total])
}

func (h *Headers) parseIPv6() {
	ip := h.Network
	if len(ip) < ipv6Size || ip[0]>>4 != 6 {
		return
	}
	total := ipv6Size + int(be.Uint16(ip[4:]))
	if total > len(ip) {
		return
	}
	h.Network = ip[:total]
	h.IPVersion = 6
	h.TOS, h.HopLimit = ip[0]<<4|ip[1]>>4, ip[7]
	h.Source, h.Destination = ip[8:24], ip[24:40]
	h.parseTransport(ip[6], ip[ipv6Size:total])
}

func (h *Headers) parseTransport(protocol uint8, payload []byte) {
	h.Protocol = protocol
	whole := protocol == TCP && len(payload) >= tcpSize || protocol == UDP && len(payload) >= udpSize
	if whole && !h.Fragment {
		h.Transport = payload
	}
}

// InsertTag returns the frame with a VLAN tag.
func InsertTag(frame []byte, control uint16) []byte {
	return slices.Insert(frame, min(macsSize, len(frame)), vlan>>8, vlan&0xff, byte(control>>8), byte(control))
}

// StripTag returns a copy of a tagged frame without its tag.
func StripTag(frame []byte) []byte {
	return slices.Concat(frame[:macsSize], frame[macsSize+tagSize:])
}
