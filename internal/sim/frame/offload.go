package frame

import "slices"

// This file has the work that a driver leaves to its card: checksums, and
// cutting a large packet into frames.

// Sum returns the ones' complement sum of the parts, all but the last of which
// have an even length.
func Sum(parts ...[]byte) uint16 {
	var sum uint64
	for _, part := range parts {
		for ; len(part) >= 2; part = part[2:] {
			sum += uint64(be.Uint16(part))
		}
		if len(part) == 1 {
			sum += uint64(part[0]) << 8
		}
	}
	for sum > 0xffff {
		sum = sum>>16 + sum&0xffff
	}
	return uint16(sum)
}

func (h *Headers) ipv4Header() []byte { return h.Network[:h.Network[0]&0xf*4] }

func (h *Headers) transportSum() uint16 {
	length := len(h.Transport)
	return Sum(h.Source, h.Destination, []byte{0, h.Protocol, byte(length >> 8), byte(length)}, h.Transport)
}

func (h *Headers) transportChecksum() []byte {
	if h.Protocol == UDP {
		return h.Transport[6:8]
	}
	return h.Transport[16:18]
}

// NetworkOK reports whether the frame has a right IP header.
func (h *Headers) NetworkOK() bool {
	return h.IPVersion == 6 || h.IPVersion == 4 && Sum(h.ipv4Header()) == 0xffff
}

// TransportOK reports whether the frame is TCP or UDP with a right checksum.
func (h *Headers) TransportOK() bool {
	if h.Transport == nil {
		return false
	}
	omitted := h.Protocol == UDP && be.Uint16(h.transportChecksum()) == 0
	return omitted || h.transportSum() == 0xffff
}

// SetNetworkChecksum fills in the checksum of an IPv4 header, if there is one.
func (h *Headers) SetNetworkChecksum() {
	if h.IPVersion == 4 {
		setIPv4Checksum(h.ipv4Header())
	}
}

func setIPv4Checksum(header []byte) {
	clear(header[10:12])
	be.PutUint16(header[10:], ^Sum(header))
}

// SetTransportChecksum fills in the checksum of TCP or UDP, if there is one.
func (h *Headers) SetTransportChecksum() {
	if h.Transport == nil {
		return
	}
	clear(h.transportChecksum())
	sum := ^h.transportSum()
	if sum == 0 && h.Protocol == UDP {
		sum = 0xffff // To UDP, zero means that there is no checksum.
	}
	be.PutUint16(h.transportChecksum(), sum)
}

// Segment cuts a payload into frames of at most size bytes of it, each behind a
// copy of the headers. It returns nil unless those are TCP's or UDP's.
func Segment(headers, payload []byte, size int) (frames [][]byte) {
	for sent := 0; sent < len(payload) && size > 0; sent += size {
		part := payload[sent:min(sent+size, len(payload))]
		frame := slices.Concat(headers, part)
		h, ok := parseResized(frame)
		if !ok {
			return nil
		}
		if h.IPVersion == 4 {
			be.PutUint16(h.Network[4:], be.Uint16(h.Network[4:])+uint16(len(frames)))
		}
		if h.Protocol == UDP {
			be.PutUint16(h.Transport[4:], uint16(len(h.Transport)))
		} else {
			advanceTCP(h.Transport, sent, sent+len(part) == len(payload))
		}
		h.SetNetworkChecksum()
		h.SetTransportChecksum()
		frames = append(frames, frame)
	}
	return frames
}

// parseResized sets the length in the IP header to what the frame holds.
func parseResized(frame []byte) (Headers, bool) {
	h, ok := Parse(frame)
	start := EthernetSize
	if h.Tag.Present {
		start += tagSize
	}
	if !ok || len(frame) < start+ipv4Size {
		return h, false
	}
	ip := frame[start:]
	if h.EtherType == IPv4 {
		be.PutUint16(ip[2:], uint16(len(ip)))
	} else {
		be.PutUint16(ip[4:], uint16(len(ip)-ipv6Size))
	}
	h, _ = Parse(frame)
	return h, h.Transport != nil
}

func advanceTCP(tcp []byte, sent int, last bool) {
	const flags, finAndPush, windowReduced = 13, 0x09, 0x80
	be.PutUint32(tcp[4:], be.Uint32(tcp[4:])+uint32(sent))
	if !last {
		tcp[flags] &^= finAndPush
	}
	if sent > 0 {
		tcp[flags] &^= windowReduced
	}
}
