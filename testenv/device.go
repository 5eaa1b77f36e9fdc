//go:build linux

package testenv

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

const sysfsDevices = "/sys/class/infiniband"

// A Device is an RDMA device with one port. Its methods that change something
// undo that when the test ends, and skip the test on a device that the user
// named. Tests that call them must not run in parallel.
type Device struct {
	Name       string // such as rxe0
	Netdev     string // the network interface under it
	IPv4, IPv6 netip.Addr
}

// Devices returns two devices that reach each other. In a guest they are rxe0
// with 192.0.2.1 and 2001:db8::1, and rxe1 with 192.0.2.2 and 2001:db8::2; with
// GOVERBS_CARD set, mlx5_0 and mlx5_1 have those addresses.
// A connection crosses the wire if its source is bound to the other device.
// It works in roles too.
func Devices() (a, b Device) {
	mustHaveDevices()
	return env.Devices[0], env.Devices[1]
}

func mustHaveDevices() {
	if env.Devices[0].Name == "" {
		panic("testenv: there are no devices: call testenv.Main from TestMain")
	}
}

// Kernel returns the running kernel's series, such as "6.1" or "6.12".
func Kernel() string {
	var uts unix.Utsname
	_ = unix.Uname(&uts) // It fails only on a bad pointer.
	var major, minor int
	_, _ = fmt.Sscanf(unix.ByteSliceToString(uts.Release[:]), "%d.%d", &major, &minor)
	return fmt.Sprintf("%d.%d", major, minor)
}

// useDevices adopts one device of the host, or two with a comma between them.
func useDevices(names string) error {
	first, second, two := strings.Cut(names, ",")
	if !two {
		second = first
	}
	for i, name := range []string{first, second} {
		d := Device{Name: strings.TrimSpace(name)}
		if _, err := d.read("state"); err != nil {
			return fmt.Errorf("%s names %q, which is no RDMA device of this host: %w", deviceVar, d.Name, err)
		}
		for _, g := range d.gids() {
			switch {
			case !g.addr.IsGlobalUnicast():
			case g.addr.Is4() && !d.IPv4.IsValid():
				d.IPv4, d.Netdev = g.addr, g.netdev
			case g.addr.Is6() && !d.IPv6.IsValid():
				d.IPv6, d.Netdev = g.addr, g.netdev
			}
		}
		if d.Netdev == "" {
			return fmt.Errorf("device %s has no RoCE v2 GID with an IP address: give its interface one", d.Name)
		}
		env.Devices[i] = d
	}
	return publish()
}

func (d Device) read(file string) (string, error) {
	text, err := os.ReadFile(filepath.Join(sysfsDevices, d.Name, "ports/1", file))
	return strings.TrimSpace(string(text)), err
}

type gid struct {
	index  int
	addr   netip.Addr
	netdev string
}

// gids lists the RoCE v2 entries among the first of the table's slots: the
// kernel fills the lowest free one, and reading all 1024 of rxe's is slow.
func (d Device) gids() []gid {
	const maxGap = 16
	var gids []gid
	for index, gap := 0, 0; gap < maxGap; index++ {
		n := strconv.Itoa(index)
		kind, err := d.read("gid_attrs/types/" + n)
		if err != nil {
			gap++
			continue
		}
		gap = 0
		text, _ := d.read("gids/" + n)
		netdev, _ := d.read("gid_attrs/ndevs/" + n)
		if addr, err := netip.ParseAddr(text); err == nil && kind == "RoCE v2" {
			gids = append(gids, gid{index, addr.Unmap(), netdev})
		}
	}
	return gids
}

func (d Device) gidIndex(addr netip.Addr) (int, error) {
	for _, g := range d.gids() {
		if g.addr == addr {
			return g.index, nil
		}
	}
	return 0, fmt.Errorf("%s has no GID for %v", d.Name, addr)
}

// GIDIndex returns the slot of addr in d's GID table, as the -g flag of
// ibv_rc_pingpong and the -x flag of perftest want it.
func (d Device) GIDIndex(t testing.TB, addr netip.Addr) int {
	t.Helper()
	index, err := d.gidIndex(addr)
	must(t, err)
	return index
}

// Counter reads one of the driver's counters, such as rxe's sent_pkts,
// completer_retry_err or rcvd_rnr_err. On mlx5, rxe's names for retries and
// RNR NAKs stand for its own.
func (d Device) Counter(t testing.TB, name string) uint64 {
	t.Helper()
	if env.Wired {
		// The kernel otherwise serves values that are up to 10 ms old.
		_ = os.WriteFile(filepath.Join(sysfsDevices, d.Name, "ports/1/hw_counters/lifespan"), []byte("0"), 0)
	}
	text, err := d.read("hw_counters/" + name)
	if other, ok := cardCounters[name]; ok && err != nil {
		text, err = d.read("hw_counters/" + other)
	}
	must(t, err)
	n, err := strconv.ParseUint(text, 10, 64)
	must(t, err)
	return n
}

func (d Device) awaitGID(addr netip.Addr, present bool) error {
	return poll(patience, func() error {
		_, err := d.gidIndex(addr)
		if present {
			return err
		}
		if err == nil {
			return fmt.Errorf("%s keeps its GID for %v", d.Name, addr)
		}
		return nil
	})
}

func (d Device) awaitGIDs(present bool) error {
	return errors.Join(d.awaitGID(d.IPv4, present), d.awaitGID(d.IPv6, present))
}

func (d Device) awaitPort(active bool) error {
	return poll(patience, func() error {
		state, err := d.read("state")
		if err == nil && strings.HasSuffix(state, "ACTIVE") != active {
			err = fmt.Errorf("the port of %s stays in state %s", d.Name, state)
		}
		return err
	})
}

func needWire(t testing.TB) {
	t.Helper()
	mustHaveDevices()
	if !env.Wired {
		t.Skip("testenv: this test changes the network, which is left alone on a device that the user named")
	}
}

// newSlot reserves a slot of the bridge until the test ends.
func newSlot(t testing.TB) Device {
	t.Helper()
	needWire(t)
	slot, release, err := takeSlot()
	must(t, err)
	t.Cleanup(release)
	return slotDevice(slot)
}

// AddDevice plugs a further rxe device into the wire until the test ends.
func AddDevice(t testing.TB) Device {
	t.Helper()
	d := newSlot(t)
	undo(t, func() error {
		if _, err := d.read("state"); err == nil {
			if err := awaitRemoval(d.remove()); err != nil {
				return err
			}
		}
		return withLink(d.Netdev, netlink.LinkDel)
	})
	must(t, d.create())
	return d
}

// Remove starts to delete the RDMA device, as "rdma link del" does, and leaves
// its interface. The kernel finishes only once every process has let go of the
// device; the channel then yields the outcome and is closed. An emulated card
// is unbound from its driver, and loses its interface too.
func (d Device) Remove(t testing.TB) <-chan error {
	t.Helper()
	needWire(t)
	done := d.remove()
	undo(t, func() error {
		if err := awaitRemoval(done); err != nil {
			return err
		}
		return d.restore()
	})
	return done
}

func (d Device) restore() error {
	if !d.IsEmulatedCard() {
		return d.addRxe()
	}
	if err := d.bindCard("bind"); err != nil {
		return err
	}
	return d.startCard()
}

func (d Device) remove() <-chan error {
	done := make(chan error, 1)
	go func() {
		defer close(done)
		if d.IsEmulatedCard() {
			done <- d.bindCard("unbind")
		} else {
			done <- netlink.RdmaLinkDel(d.Name)
		}
	}()
	return done
}

func awaitRemoval(done <-chan error) (outcome error) {
	err := poll(patience, func() error {
		select {
		case outcome = <-done:
			return nil
		default:
			return errors.New("a device can't be deleted, because something still holds it open")
		}
	})
	return errors.Join(err, outcome)
}

// AddAddr gives d a further address, in a /24 or a /64, and waits for its GID.
func (d Device) AddAddr(t testing.TB, addr netip.Addr) {
	t.Helper()
	d.changeAddr(t, addr, true)
}

// RemoveAddr takes an address from d, and waits until its GID has gone.
func (d Device) RemoveAddr(t testing.TB, addr netip.Addr) {
	t.Helper()
	d.changeAddr(t, addr, false)
}

func (d Device) changeAddr(t testing.TB, addr netip.Addr, present bool) {
	t.Helper()
	needWire(t)
	set := func(present bool) error {
		change := netlink.AddrDel
		if present {
			change = netlink.AddrAdd
		}
		if err := withLink(d.Netdev, func(link netlink.Link) error { return change(link, linkAddr(addr)) }); err != nil {
			return fmt.Errorf("change address %v: %w", addr, err)
		}
		return d.awaitGID(addr, present)
	}
	must(t, set(present))
	undo(t, func() error { return set(!present) })
}
