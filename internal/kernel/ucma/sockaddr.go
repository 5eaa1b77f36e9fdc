package ucma

import (
	"encoding/binary"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
)

// Offsets in sockaddr_in and sockaddr_in6.
const (
	portAt  = 2
	ipv4At  = 4
	ipv6At  = 8
	scopeAt = 24
)

// putSockaddr encodes addr and returns its size, which is 0 for the zero addr.
func putSockaddr(raw *abi.SockaddrStorage, addr netip.AddrPort) (uint16, error) {
	if !addr.IsValid() {
		return 0, nil
	}
	ip := addr.Addr().Unmap()
	binary.BigEndian.PutUint16(raw[portAt:], addr.Port())
	if ip.Is4() {
		binary.NativeEndian.PutUint16(raw[:], unix.AF_INET)
		copy(raw[ipv4At:], ip.AsSlice())
		return unix.SizeofSockaddrInet4, nil
	}
	binary.NativeEndian.PutUint16(raw[:], unix.AF_INET6)
	copy(raw[ipv6At:], ip.AsSlice())
	if zone := ip.Zone(); zone != "" {
		link, err := ifaddr.Zone(zone)
		if err != nil {
			return 0, err
		}
		binary.NativeEndian.PutUint32(raw[scopeAt:], uint32(link.Index))
	}
	return unix.SizeofSockaddrInet6, nil
}

// Sockaddr decodes an IP address and port. Any other family gives the zero value.
func Sockaddr(raw *abi.SockaddrStorage) netip.AddrPort {
	port := binary.BigEndian.Uint16(raw[portAt:])
	switch binary.NativeEndian.Uint16(raw[:]) {
	case unix.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(raw[ipv4At:])), port)
	case unix.AF_INET6:
		ip := netip.AddrFrom16([16]byte(raw[ipv6At:]))
		if scope := binary.NativeEndian.Uint32(raw[scopeAt:]); scope != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(strconv.FormatUint(uint64(scope), 10))
		}
		return netip.AddrPortFrom(ip, port)
	}
	return netip.AddrPort{}
}
