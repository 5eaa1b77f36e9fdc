//go:build linux

package testenv

import (
	"encoding/binary"
	"errors"
	"math"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func TestMain(m *testing.M) { Main(m) }

var lastPort = 7200

// rping makes RDMA round trips from one address to another.
func rping(t *testing.T, from, to netip.Addr, count int) {
	t.Helper()
	lastPort++
	args := []string{"-a", to.String(), "-p", strconv.Itoa(lastPort), "-C", strconv.Itoa(count), "-V"}
	server := Start(t, Command{Path: "stdbuf", Args: append([]string{"-oL", "rping", "-s", "-d"}, args...)})
	server.WaitFor("rdma_listen")
	Eventually(t, "rping to connect", func() bool {
		return Start(t, Command{Path: "rping", Args: append([]string{"-c", "-I", from.String()}, args...)}).Wait().Status == 0
	})
}

// socketPair returns a UDP socket across the wire that is connected to one on d.
func socketPair(t *testing.T, d Device) (far, near *net.UDPConn) {
	t.Helper()
	near, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(d.IPv4, 0)))
	check.OK(t, err)
	undo(t, near.Close)
	check.OK(t, NewNamespace(t).Do(func() (err error) {
		far, err = net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.MustParseAddrPort(near.LocalAddr().String())))
		return err
	}))
	undo(t, far.Close)
	if !passes(t, far, near, 1, patience) {
		t.Fatal("the wire passes nothing")
	}
	return far, near
}

func passes(t *testing.T, from, to *net.UDPConn, size int, wait time.Duration) bool {
	t.Helper()
	packet := make([]byte, size)
	_, err := from.Write(packet)
	check.OK(t, errors.Join(err, to.SetReadDeadline(time.Now().Add(wait))))
	_, err = to.Read(packet)
	return err == nil
}

const briefly = 100 * time.Millisecond

// If they were off, the packet would get its stamp only as it is read.
func TestTimestampsStayOn(t *testing.T) {
	if !env.Guest {
		t.Skip("the host's kernel is left as it is")
	}
	a, _ := Devices()
	far, near := socketPair(t, a)
	check.Must(far.Write([]byte{1}))
	var fd int
	check.OK(t, check.Must(near.SyscallConn()).Control(func(s uintptr) { fd = int(s) }))
	Eventually(t, "the packet to arrive", func() bool { return check.Must(unix.IoctlGetInt(fd, unix.SIOCINQ)) > 0 })

	asked := time.Now()
	check.OK(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TIMESTAMPNS, 1))
	control := make([]byte, 64)
	_, n, _, _, err := near.ReadMsgUDP(make([]byte, 1), control)
	check.OK(t, err)
	var stamp unix.Timespec
	check.Must(binary.Decode(control[unix.CmsgLen(0):n], binary.NativeEndian, &stamp))
	if stamped := time.Unix(stamp.Unix()); stamped.After(asked) {
		t.Errorf("the packet was stamped %v after the socket asked", stamped.Sub(asked))
	}
}

func TestRDMACrossesTheWire(t *testing.T) {
	a, b := Devices()
	for name, addrs := range map[string][2]netip.Addr{"IPv4": {a.IPv4, b.IPv4}, "IPv6": {b.IPv6, a.IPv6}} {
		t.Run(name, func(t *testing.T) {
			before := a.Counter(t, "duplicate_request") + b.Counter(t, "duplicate_request")
			Impair(t, Faults{DuplicatePercent: 100})
			rping(t, addrs[0], addrs[1], 2)
			if a.Counter(t, "duplicate_request")+b.Counter(t, "duplicate_request") == before {
				t.Error("no device saw a packet that the wire had duplicated")
			}
		})
	}
}

func TestLossIsCountedAndCleared(t *testing.T) {
	a, b := Devices()
	far, near := socketPair(t, a)
	elsewhere := Impair(t, Faults{LossPercent: 100}, b)
	if !passes(t, far, near, 1, patience) {
		t.Error("loss towards b hit a")
	}
	elsewhere.Clear()
	loss := Impair(t, Faults{LossPercent: 100})
	if passes(t, far, near, 1, briefly) {
		t.Error("a packet passed total loss")
	}
	loss.Clear()
	if loss.Dropped() == 0 {
		t.Error("the drop was not counted")
	}
	if !passes(t, far, near, 1, patience) {
		t.Error("loss outlasts Clear")
	}
}

func TestDelay(t *testing.T) {
	a, _ := Devices()
	far, near := socketPair(t, a)
	Impair(t, Faults{Delay: briefly}, a)
	start := time.Now()
	if !passes(t, far, near, 1, patience) || time.Since(start) < briefly*9/10 {
		t.Errorf("a delayed packet took %v", time.Since(start))
	}
}

func TestBlackHole(t *testing.T) {
	a, _ := Devices()
	far, near := socketPair(t, a)
	t.Run("fault", func(t *testing.T) {
		a.SetWireMTU(t, 1500)
		if passes(t, far, near, 4000, briefly) || !passes(t, far, near, 1000, patience) {
			t.Error("only small packets should pass")
		}
	})
	if !passes(t, far, near, 4000, patience) {
		t.Error("the black hole outlasts its test")
	}
}

func TestChangesAreUndone(t *testing.T) {
	a, b := Devices()
	extra := netip.MustParseAddr("198.51.100.7")
	t.Run("change", func(t *testing.T) {
		a.SetMTU(t, 1500)
		t.Run("nested", func(t *testing.T) { a.SetMTU(t, 2200) })
		if info := Run(t, Command{Path: "ibv_devinfo", Args: []string{"-d", a.Name}}).Stdout; !strings.Contains(info, "1024 (3)") {
			t.Errorf("the RDMA MTU is not 1024:\n%s", info)
		}
		slot := a.GIDIndex(t, a.IPv4)
		a.RemoveAddr(t, a.IPv4)
		a.AddAddr(t, extra)
		if got := a.GIDIndex(t, extra); got != slot {
			t.Errorf("the new GID is in slot %d, not in the hole at %d", got, slot)
		}
		a.RemoveAddr(t, a.IPv6)
		a.Unplug(t)()
		a.Unplug(t)
		if state, _ := a.read("state"); state != "1: DOWN" {
			t.Errorf("unplugged, the port's state is %q", state)
		}
		check.OK(t, <-b.Remove(t))
		if _, err := b.read("state"); !errors.Is(err, os.ErrNotExist) {
			t.Errorf("the removed device: %v", err)
		}
	})
	if _, err := a.gidIndex(extra); err == nil {
		t.Error("the added address outlasts its test")
	}
	rping(t, a.IPv4, b.IPv4, 1)
	rping(t, a.IPv6, b.IPv6, 1)
}

func TestAddDevice(t *testing.T) {
	a, _ := Devices()
	var c Device
	t.Run("add", func(t *testing.T) {
		c = AddDevice(t)
		rping(t, a.IPv4, c.IPv4, 1)
		if c.Counter(t, "rcvd_pkts") == 0 {
			t.Error("the new device received nothing")
		}
	})
	if _, err := c.read("state"); err == nil {
		t.Error("the device outlasts its test")
	}
}

func TestSenselessFaultsAreRefused(t *testing.T) {
	for _, f := range []Faults{{LossPercent: 101}, {DuplicatePercent: -1}, {LossPercent: float32(math.NaN())}, {ReorderPercent: 5}, {Delay: time.Hour}} {
		if f.check() == nil {
			t.Errorf("%+v passes", f)
		}
	}
}

func TestWireMTUTellsTheSenderNothing(t *testing.T) {
	a, _ := Devices()
	a.SetWireMTU(t, 1500)
	fd := check.Must(unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0))
	defer unix.Close(fd)
	from := &unix.SockaddrLinklayer{Ifindex: check.Must(net.InterfaceByName(a.Netdev)).Index}
	check.OK(t, unix.Sendto(fd, make([]byte, 3000), 0, from))
}
