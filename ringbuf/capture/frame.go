package capture

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// putFrameHeader writes the headers that a datagram would have had on an
// Ethernet, as far as a socket shows them.
func putFrameHeader(frame []byte, from, to netip.AddrPort, length int) {
	const ipSize, udpSize = 20, 8
	clear(frame[:FrameHeaderSize])
	ip, udp := frame[14:][:ipSize], frame[14+ipSize:]
	source, destination := from.Addr().As4(), to.Addr().As4()
	binary.BigEndian.PutUint16(frame[12:], unix.ETH_P_IP)
	ip[0] = 0x45
	ip[8] = 64
	ip[9] = unix.IPPROTO_UDP // version and length, time to live, protocol
	binary.BigEndian.PutUint16(ip[2:], uint16(ipSize+udpSize+length))
	copy(ip[12:], source[:])
	copy(ip[16:], destination[:])
	var sum uint32
	for i := 0; i < ipSize; i += 2 {
		sum += uint32(binary.BigEndian.Uint16(ip[i:]))
	}
	sum = sum&0xffff + sum>>16
	binary.BigEndian.PutUint16(ip[10:], ^uint16(sum+sum>>16))
	binary.BigEndian.PutUint16(udp, from.Port())
	binary.BigEndian.PutUint16(udp[2:], to.Port())
	binary.BigEndian.PutUint16(udp[4:], uint16(udpSize+length))
}
