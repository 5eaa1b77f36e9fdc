package frame

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"net/netip"
)

// A GID is a RoCE address: an IPv6 address, or an IPv4 address mapped to one.
type GID [16]byte

// A Route is what a RoCE packet has before its transport headers.
type Route struct {
	DestMAC, SourceMAC  MAC
	Tag                 Tag
	V1                  bool // straight in Ethernet, rather than in UDP
	Source, Destination GID
	TOS, HopLimit       uint8
	FlowLabel           uint32
	SourcePort          uint16
}

// IsIPv4 reports whether the packet has an IPv4 header.
func (r *Route) IsIPv4() bool { return !r.V1 && netip.AddrFrom16(r.Source).Is4In6() }

// A Packet is a RoCE packet. Its Service and Op say which other fields it has.
type Packet struct {
	Route

	Service               Service
	Op                    Op
	Solicited, AckRequest bool
	DestQP, PSN           uint32

	QKey, SourceQP   uint32 // UD
	SRQ              uint32 // XRC requests
	Addr             uint64 // Writes, Reads and atomics
	RKey, Length     uint32
	SwapAdd, Compare uint64
	Syndrome         uint8 // responses
	MSN              uint32
	Original         uint64 // what an atomic found
	Imm              uint32 // or the key to invalidate
	Payload          []byte

	// NetworkHeader is the IP header or the GRH of a packet that was parsed.
	NetworkHeader []byte
}

const (
	rocePort    = 4791
	nextIsBTH   = 0x1b
	bthSize     = 12
	icrcSize    = 4
	defaultPKey = 0xffff
	mask24      = 1<<24 - 1
)

// Frame returns p as it goes on the wire.
func (p *Packet) Frame() []byte {
	b := make([]byte, 0, 128+len(p.Payload))
	b = append(append(b, p.DestMAC[:]...), p.SourceMAC[:]...)
	if p.Tag.Present {
		b = InsertTag(b, p.Tag.Control)
	}
	headers := p.appendTransport(make([]byte, 0, 48))
	padding := -len(p.Payload) & 3
	network := len(b) + 2
	b = p.appendNetwork(b, len(headers)+len(p.Payload)+padding+icrcSize)
	bth := len(b)
	b = append(append(b, headers...), p.Payload...)
	b = append(b, make([]byte, padding)...)
	return binary.LittleEndian.AppendUint32(b, icrc(b[network:], bth-network))
}

// appendNetwork appends the EtherType, and the headers before size bytes of transport.
func (r *Route) appendNetwork(b []byte, size int) []byte {
	etherType, next := uint16(roceV1), byte(nextIsBTH)
	if !r.V1 {
		etherType, next = IPv6, UDP
		size += udpSize
	}
	if r.IsIPv4() {
		const dontFragment = 0x40
		b = append(be.AppendUint16(b, IPv4), 0x45, r.TOS)
		b = append(be.AppendUint16(b, uint16(ipv4Size+size)), 0, 0, dontFragment, 0, r.HopLimit, UDP, 0, 0)
		b = append(append(b, r.Source[12:]...), r.Destination[12:]...)
		setIPv4Checksum(b[len(b)-ipv4Size:])
	} else {
		b = be.AppendUint32(be.AppendUint16(b, etherType), 6<<28|uint32(r.TOS)<<20|r.FlowLabel&0xfffff)
		b = append(be.AppendUint16(b, uint16(size)), next, r.HopLimit)
		b = append(append(b, r.Source[:]...), r.Destination[:]...)
	}
	if r.V1 {
		return b
	}
	b = be.AppendUint16(be.AppendUint16(b, r.SourcePort), rocePort)
	return append(be.AppendUint16(b, uint16(size)), 0, 0)
}

func bit(set bool) byte {
	if set {
		return 1
	}
	return 0
}

func (p *Packet) appendTransport(b []byte) []byte {
	const migrated = 0x40
	b = append(b, byte(p.Service)<<5|byte(p.Op), bit(p.Solicited)<<7|migrated|byte(-len(p.Payload)&3)<<4)
	b = be.AppendUint32(be.AppendUint16(b, defaultPKey), p.DestQP&mask24)
	b = be.AppendUint32(b, uint32(bit(p.AckRequest))<<31|p.PSN&mask24)
	p.extensions(func(word *uint32) { b = be.AppendUint32(b, *word) })
	return b
}

// extensions visits the 32-bit words that follow the base transport header, in
// order. The visitor may read or set each.
func (p *Packet) extensions(visit func(word *uint32)) {
	visit64 := func(value *uint64) {
		high, low := uint32(*value>>32), uint32(*value)
		visit(&high)
		visit(&low)
		*value = uint64(high)<<32 | uint64(low)
	}
	request := !p.Op.Is(Response)
	if p.Service == UD {
		visit(&p.QKey)
		visit(&p.SourceQP)
	}
	if p.Service == XRC && request {
		visit(&p.SRQ)
	}
	if p.Op.Is(hasRemote) {
		visit64(&p.Addr)
		visit(&p.RKey)
		visit(&p.Length)
	}
	if p.Op.Is(Atomic) && request {
		visit64(&p.Addr)
		visit(&p.RKey)
		visit64(&p.SwapAdd)
		visit64(&p.Compare)
	}
	if p.Op.Is(hasAck) {
		word := uint32(p.Syndrome)<<24 | p.MSN&mask24
		visit(&word)
		p.Syndrome, p.MSN = uint8(word>>24), word&mask24
	}
	if p.Op == AtomicAck {
		visit64(&p.Original)
	}
	if p.Op.Is(Imm | Invalidate) {
		visit(&p.Imm)
	}
}

// icrc returns the invariant CRC of a packet whose base transport header is at
// bth. The fields that routers may change count as all ones.
func icrc(packet []byte, bth int) uint32 {
	const absentLRH = 8
	masked := append(bytes.Repeat([]byte{0xff}, absentLRH), packet[:bth+bthSize]...)
	h := masked[absentLRH:]
	variant := []int{1, 8, 10, 11, bth + 4} // IPv4's TOS, TTL and checksum
	if h[0]>>4 == 6 {
		h[0] |= 0xf
		variant = []int{1, 2, 3, 7, bth + 4} // IPv6's class, flow label and hop limit
	}
	if bth != ipv6Size {
		variant = append(variant, bth-2, bth-1) // UDP's checksum
	}
	for _, i := range variant {
		h[i] = 0xff
	}
	return crc32.Update(crc32.ChecksumIEEE(masked), crc32.IEEETable, packet[bth+bthSize:])
}

// RoCE returns the frame's RoCE packet, if it has one with a right CRC.
func (h *Headers) RoCE() (*Packet, bool) {
	p := &Packet{Route: Route{DestMAC: h.DestMAC, SourceMAC: h.SourceMAC, Tag: h.Tag, V1: h.EtherType == roceV1}}
	ip := *h
	var bth int
	switch {
	case p.V1:
		ip.parseIPv6() // A GRH looks the same.
		bth = ipv6Size
	case h.Protocol == UDP && h.Transport != nil && be.Uint16(h.Transport[2:]) == rocePort:
		p.SourcePort = be.Uint16(h.Transport)
		bth = len(h.Network) - len(h.Transport) + udpSize
	default:
		return nil, false
	}
	end := len(ip.Network) - icrcSize
	if ip.IPVersion == 0 || end < bth+bthSize || icrc(ip.Network[:end], bth) != binary.LittleEndian.Uint32(ip.Network[end:]) {
		return nil, false
	}
	p.Source, p.Destination = toGID(ip.Source), toGID(ip.Destination)
	p.TOS, p.HopLimit = ip.TOS, ip.HopLimit
	p.NetworkHeader = ip.Network[:ipv4Size]
	if ip.IPVersion == 6 {
		p.NetworkHeader = ip.Network[:ipv6Size]
		p.FlowLabel = be.Uint32(ip.Network) & 0xfffff
	}
	return p, p.parseTransport(ip.Network[bth:end])
}

func toGID(address []byte) GID {
	addr, _ := netip.AddrFromSlice(address)
	return addr.As16()
}

func (p *Packet) parseTransport(b []byte) bool {
	p.Service, p.Op = Service(b[0]>>5), Op(b[0]&0x1f)
	p.Solicited, p.AckRequest = b[1]>>7 != 0, b[8]>>7 != 0
	p.DestQP, p.PSN = be.Uint32(b[4:])&mask24, be.Uint32(b[8:])&mask24
	end := len(b) - int(b[1]>>4&3)
	next := bthSize
	p.extensions(func(word *uint32) {
		if next+4 <= end {
			*word = be.Uint32(b[next:])
		}
		next += 4
	})
	if next > end || traits[p.Op] == 0 {
		return false
	}
	p.Payload = b[next:end]
	return true
}
