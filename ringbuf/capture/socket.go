package capture

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/ringbuf/capture/internal/place"
)

// socketBuffer is asked for; without CAP_NET_ADMIN, net.core.rmem_max caps it.
const socketBuffer = 64 << 20

// resolve looks up "host:port", and prefers IPv4.
func resolve(ctx context.Context, address string) (netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return netip.AddrPort{}, invalid("%v", err)
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "udp", service)
	if err != nil {
		return netip.AddrPort{}, invalid("%v", err)
	}
	if host == "" {
		return netip.AddrPortFrom(netip.IPv4Unspecified(), uint16(port)), nil
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return netip.AddrPort{}, err
	}
	best := addrs[0].Unmap()
	for _, addr := range addrs {
		if !best.Is4() && addr.Unmap().Is4() {
			best = addr.Unmap()
		}
	}
	return netip.AddrPortFrom(best, uint16(port)), nil
}

func interfaceWith(addr netip.Addr) (*net.Interface, error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	for _, link := range links {
		addrs, err := link.Addrs()
		if err != nil {
			return nil, err
		}
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil && prefix.Addr() == addr.WithZone("") {
				return &link, nil
			}
		}
	}
	return nil, fmt.Errorf("no interface of this host has the address %v", addr)
}

func listenUDP(ctx context.Context, address string, cfg *Config) (conn *net.UDPConn, addr netip.AddrPort, err error) {
	if addr, err = resolve(ctx, address); err != nil {
		return nil, addr, err
	}
	network := "udp4"
	if addr.Addr().Is6() {
		network = "udp"
		if cfg.Mode == ModeRaw || cfg.Frames {
			return nil, addr, invalid("frames with a %d-byte header are IPv4, and %v is not", FrameHeaderSize, addr.Addr())
		}
	}
	if addr.Addr().IsMulticast() {
		var link *net.Interface
		if source := cfg.Device.Source; source.IsValid() {
			if link, err = interfaceWith(source); err != nil {
				return nil, addr, err
			}
		}
		conn, err = net.ListenMulticastUDP(network, link, net.UDPAddrFromAddrPort(addr))
	} else {
		conn, err = net.ListenUDP(network, net.UDPAddrFromAddrPort(addr))
	}
	if err != nil {
		return nil, addr, err
	}
	if err := tuneSocket(conn, addr.Addr()); err != nil {
		return nil, addr, errors.Join(err, conn.Close())
	}
	bound, err := netip.ParseAddrPort(conn.LocalAddr().String())
	return conn, netip.AddrPortFrom(addr.Addr(), bound.Port()), err
}

func tuneSocket(conn *net.UDPConn, addr netip.Addr) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var optionErr error
	err = raw.Control(func(fd uintptr) {
		if unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer) != nil {
			optionErr = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer)
		}
		// Otherwise it also gets the groups that others have joined on this port.
		level, option := unix.IPPROTO_IP, unix.IP_MULTICAST_ALL
		if addr.Is6() {
			level, option = unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_ALL
		}
		optionErr = errors.Join(optionErr, unix.SetsockoptInt(int(fd), level, option, 0))
	})
	return errors.Join(err, os.NewSyscallError("setsockopt", optionErr))
}

// message is struct mmsghdr.
type message struct {
	header unix.Msghdr
	length uint32
}

// A socketSource takes packets from a UDP socket, a batch to a system call.
type socketSource struct {
	conn   *net.UDPConn
	raw    syscall.RawConn
	addr   netip.AddrPort
	layout layout
	memory []byte // scratch packets, then prefixes

	posted   int
	targets  [batchSize][]byte
	messages [batchSize]message
	vectors  [batchSize][2]unix.Iovec
	senders  [batchSize]unix.RawSockaddrInet4
	arrivals [batchSize]arrival

	deadline time.Time
	read     func(fd uintptr) bool // recvmmsg, made once so that it isn't allocated each time
	wait     bool
	received int
	errno    unix.Errno
}

func newSocketSource(r *Receiver) (_ packetSource, err error) {
	l := r.layout
	s := &socketSource{conn: r.socket, addr: r.addr, layout: l, memory: make([]byte, l.scratchSlots*l.stored+batchSize*l.prefix)}
	s.read = s.recvmmsg
	s.raw, err = r.socket.SyscallConn()
	return s, err
}

func (s *socketSource) forgets() bool   { return true }
func (s *socketSource) flush() error    { return nil }
func (s *socketSource) scratch() []byte { return s.memory[:s.layout.scratchSlots*s.layout.stored] }

func (s *socketSource) post(t place.Target) {
	i := s.posted
	s.posted++
	s.targets[i] = t.Data
	s.arrivals[i].prefix = s.memory[len(s.scratch())+i*s.layout.prefix:][:s.layout.prefix]
	for j, part := range [][]byte{s.arrivals[i].prefix, t.Data[s.layout.framing:]} {
		s.vectors[i][j] = unix.Iovec{Base: unsafe.SliceData(part), Len: uint64(len(part))}
	}
	s.messages[i].header = unix.Msghdr{
		Name: (*byte)(unsafe.Pointer(&s.senders[i])), Namelen: unix.SizeofSockaddrInet4,
		Iov: &s.vectors[i][0], Iovlen: uint64(len(s.vectors[i])),
	}
}

func (s *socketSource) recvmmsg(fd uintptr) bool {
	// MSG_TRUNC reports a long packet's true length.
	n, _, errno := unix.Syscall6(unix.SYS_RECVMMSG, fd, uintptr(unsafe.Pointer(&s.messages[0])), uintptr(s.posted),
		unix.MSG_DONTWAIT|unix.MSG_TRUNC, 0, 0)
	if errno == unix.EAGAIN {
		return !s.wait
	}
	s.errno = errno
	if errno == 0 {
		s.received = int(n)
	}
	return true
}

func (s *socketSource) receive(ctx context.Context, wait bool) ([]arrival, error) {
	if s.posted == 0 {
		return nil, nil
	}
	defer func() { s.posted = 0 }()
	deadline, _ := ctx.Deadline()
	if !wait {
		deadline = time.Time{}
	}
	if !deadline.Equal(s.deadline) {
		if err := s.conn.SetReadDeadline(deadline); err != nil {
			return nil, err
		}
		s.deadline = deadline
	}
	s.wait = wait
	s.received = 0
	s.errno = 0
	if err := s.raw.Read(s.read); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		return nil, err
	}
	if s.errno != 0 && s.errno != unix.EINTR {
		return nil, os.NewSyscallError("recvmmsg", s.errno)
	}
	for i := range s.received {
		length := int(s.messages[i].length)
		s.arrivals[i].length = s.layout.framing + length
		if s.layout.framing > 0 {
			port := (*[2]byte)(unsafe.Pointer(&s.senders[i].Port)) // already in network order
			from := netip.AddrPortFrom(netip.AddrFrom4(s.senders[i].Addr), binary.BigEndian.Uint16(port[:]))
			putFrameHeader(s.targets[i], from, s.addr, length)
		}
	}
	return s.arrivals[:s.received], nil
}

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
