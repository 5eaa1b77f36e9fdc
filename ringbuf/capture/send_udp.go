package capture

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
)

const (
	// Over UDP the end mark is repeated, and held back so as not to overtake.
	endMarkRepeats = 3
	endMarkPause   = 20 * time.Millisecond

	probeWait = 300 * time.Millisecond

	// neighbourWait is how long Linux asks for a MAC address by default.
	neighbourWait = 3 * time.Second
)

func (s *sender) overSocket(ctx context.Context, address string) (err error) {
	conn, err := firstThatWorks(ctx, address, func(to netip.AddrPort, last bool) (*net.UDPConn, error) {
		conn, err := s.dialUDP(ctx, to)
		if err != nil || last {
			return conn, err
		}
		if err := probeUDP(conn); err != nil {
			return nil, errors.Join(err, conn.Close())
		}
		return conn, nil
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, conn.Close()) }()
	mark, err := s.sendPackets(ctx, &socketOutlet{conn: conn, packet: make([]byte, s.cfg.PacketSize)})
	for i := 0; i < endMarkRepeats && err == nil; i++ {
		sleep(ctx, endMarkPause, nil)
		// The receiver may well have left after the first.
		if _, err = conn.Write(mark.encode()); i > 0 && errors.Is(err, syscall.ECONNREFUSED) {
			return nil
		}
	}
	if errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("%w: nothing is capturing UDP there", err)
	}
	return err
}

func (s *sender) dialUDP(ctx context.Context, to netip.AddrPort) (*net.UDPConn, error) {
	level, option := unix.IPPROTO_IP, unix.IP_TOS
	if to.Addr().Is6() {
		level, option = unix.IPPROTO_IPV6, unix.IPV6_TCLASS
	}
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		return withDescriptor(raw, func(fd int) error {
			return os.NewSyscallError("setsockopt", unix.SetsockoptInt(fd, level, option, int(s.cfg.TOS)))
		})
	}}
	source, err := ifaddr.NumberZone(s.cfg.Source)
	if err != nil {
		return nil, err
	}
	if source.IsValid() { // this also chooses the interface for multicast
		dialer.LocalAddr = net.UDPAddrFromAddrPort(netip.AddrPortFrom(source, 0))
	}
	address, err := ifaddr.NumberHostZone(to.String())
	if err != nil {
		return nil, err
	}
	conn, err := dialer.DialContext(ctx, "udp", address)
	if err != nil {
		return nil, err
	}
	return conn.(*net.UDPConn), nil
}

// probeUDP fails if the address is known to have no receiver. It sends an end
// mark, which an idle receiver ignores, and waits for the network to object.
func probeUDP(conn net.Conn) error {
	if _, err := conn.Write(endMark{}.encode()); err != nil {
		return err
	}
	if err := conn.SetReadDeadline(time.Now().Add(probeWait)); err != nil {
		return err
	}
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	return nil
}

type socketOutlet struct {
	conn   *net.UDPConn
	packet []byte
	sent   int64
}

func (o *socketOutlet) buffer(ctx context.Context) ([]byte, error) {
	if o.sent == 1 {
		if err := o.awaitNeighbour(ctx); err != nil {
			return nil, err
		}
	}
	return o.packet, ctx.Err()
}

// awaitNeighbour waits until the first packet has left this host. Until Linux
// has the next hop's MAC address, it keeps only the latest few packets, and
// drops the others without an error.
func (o *socketOutlet) awaitNeighbour(ctx context.Context) error {
	raw, err := o.conn.SyscallConn()
	if err != nil {
		return err
	}
	return withDescriptor(raw, func(fd int) error {
		for start := time.Now(); ctx.Err() == nil && time.Since(start) < neighbourWait; {
			queued, err := unix.IoctlGetInt(fd, unix.SIOCOUTQ)
			if queued == 0 || err != nil {
				return os.NewSyscallError("ioctl SIOCOUTQ", err)
			}
			sleep(ctx, time.Millisecond, nil)
		}
		return nil
	})
}

func (o *socketOutlet) send(length int) error {
	o.sent++
	_, err := o.conn.Write(o.packet[:length])
	return err
}

func (o *socketOutlet) flush() error { return nil }
