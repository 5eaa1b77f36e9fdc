package capture

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
)

// A socket is a bound UDP socket. It is kept out of the runtime's poller, which
// would be woken for each packet.
type socket struct {
	fd   int
	addr netip.AddrPort
	link *net.Interface // that has the address or has joined the group, if known
}

func listenUDP(ctx context.Context, address string, cfg *Config) (*socket, error) {
	return firstThatWorks(ctx, address, func(addr netip.AddrPort, _ bool) (*socket, error) { return bindUDP(addr, cfg) })
}

func bindUDP(addr netip.AddrPort, cfg *Config) (_ *socket, err error) {
	ip, network := addr.Addr(), "udp4"
	if ip.Is6() {
		network = "udp"
		if cfg.Mode == ModeRaw || cfg.Frames {
			return nil, invalid("frames with a %d-byte header are IPv4, and %v is not", FrameHeaderSize, ip)
		}
	}
	numbered, err := ifaddr.NumberZone(ip)
	if err != nil {
		return nil, err
	}
	local := net.UDPAddrFromAddrPort(netip.AddrPortFrom(numbered, addr.Port()))
	s := new(socket)
	var conn *net.UDPConn
	if ip.IsMulticast() {
		if s.link, err = groupInterface(ip, cfg.Device.Source); err != nil {
			return nil, err
		}
		conn, err = net.ListenMulticastUDP(network, s.link, local)
	} else {
		s.link, _ = interfaceWith(ip) // none has a wildcard
		conn, err = net.ListenUDP(network, local)
	}
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	s.addr = netip.AddrPortFrom(ip, conn.LocalAddr().(*net.UDPAddr).AddrPort().Port())
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	return s, withDescriptor(raw, func(fd int) (err error) {
		if err := tuneSocket(fd, ip, cfg); err != nil {
			return os.NewSyscallError("setsockopt", err)
		}
		s.fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return os.NewSyscallError("fcntl", err)
	})
}

// groupInterface returns the interface on which to join a group: the one named
// by an address or the zone, or else the one that the group is routed to.
func groupInterface(group, source netip.Addr) (*net.Interface, error) {
	switch {
	case source.IsValid():
		return interfaceWith(source)
	case group.Zone() != "":
		return net.InterfaceByName(group.Zone())
	}
	routes, err := netlink.RouteGet(group.AsSlice())
	if err != nil || len(routes) == 0 {
		return nil, fmt.Errorf("no route leads to the group %v: give the address of the interface to join on (--interface)", group)
	}
	return net.InterfaceByIndex(routes[0].LinkIndex)
}

func withDescriptor(raw syscall.RawConn, f func(fd int) error) error {
	var failure error
	err := raw.Control(func(fd uintptr) { failure = f(int(fd)) })
	return errors.Join(err, failure)
}

func tuneSocket(fd int, ip netip.Addr, cfg *Config) error {
	// Otherwise it also gets the groups that others have joined on this port.
	level, allGroups := unix.IPPROTO_IP, unix.IP_MULTICAST_ALL
	if ip.Is6() {
		level, allGroups = unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_ALL
	}
	if err := unix.SetsockoptInt(fd, level, allGroups, 0); err != nil || cfg.Mode == ModeRaw {
		return err
	}
	err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, cfg.SocketBuffer)
	if err != nil {
		err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, cfg.SocketBuffer)
	}
	return errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_GRO, 1), unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TIMESTAMPNS, 1))
}

// drops returns the number of datagrams for which the socket had no room.
func (s *socket) drops() (int64, bool) {
	var info [unix.SK_MEMINFO_VARS]uint32
	size := uint32(unsafe.Sizeof(info))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(s.fd), unix.SOL_SOCKET, unix.SO_MEMINFO,
		uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	return int64(info[unix.SK_MEMINFO_DROPS]), errno == 0
}

func (s *socket) close() error { return os.NewSyscallError("close", unix.Close(s.fd)) }
