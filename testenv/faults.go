//go:build linux

package testenv

import (
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/goverbs/goverbs/internal/sim/connectx"
)

// Faults are what the wire does to packets. Shares are in percent.
type Faults struct {
	LossPercent      float32
	DuplicatePercent float32
	ReorderPercent   float32       // the share of packets that overtake the delayed ones; needs Delay
	Delay            time.Duration // at most a minute
}

func (f Faults) check() error {
	for _, share := range []float32{f.LossPercent, f.DuplicatePercent, f.ReorderPercent} {
		if within := share >= 0 && share <= 100; !within {
			return fmt.Errorf("a share of %v%% is outside 0 to 100", share)
		}
	}
	switch {
	case f.Delay < 0 || f.Delay > time.Minute:
		return fmt.Errorf("a Delay of %v is outside 0 to 1m", f.Delay)
	case f.ReorderPercent > 0 && f.Delay < time.Microsecond:
		return errors.New("packets can be reordered only with a Delay")
	}
	return nil
}

// An Impairment is a set of Faults in force.
type Impairment struct {
	t           testing.TB
	releaseWire func()

	mu    sync.Mutex
	ports []string // empty once cleared
	drops uint64   // on ports that have been cleared
}

// Impair applies faults to the packets that the wire delivers to the given
// devices, until Clear or the end of the test. With no device given, it applies
// them in every direction, also towards the namespaces that exist by then.
// A direction takes one Impairment at a time.
func Impair(t testing.TB, f Faults, towards ...Device) *Impairment {
	t.Helper()
	needWire(t)
	must(t, f.check())
	var ports []string
	for _, d := range towards {
		ports = append(ports, wirePort(d.slot()))
	}
	if len(towards) == 0 {
		slots.Lock()
		for slot, taken := range slots.taken {
			if taken {
				ports = append(ports, wirePort(slot))
			}
		}
		slots.Unlock()
	}
	imp := &Impairment{t: t, releaseWire: useWire(t)}
	t.Cleanup(imp.Clear)
	for _, port := range ports {
		err := onWirePort(port, func(link netlink.Link) error {
			return netlink.QdiscAdd(netlink.NewNetem(rootQdisc(link), netlink.NetemQdiscAttrs{
				Limit:       1 << 20, // so that delay alone drops nothing
				Loss:        f.LossPercent,
				Duplicate:   f.DuplicatePercent,
				ReorderProb: f.ReorderPercent,
				Latency:     uint32(f.Delay.Microseconds()),
			}))
		})
		if errors.Is(err, fs.ErrExist) {
			err = errors.New("that direction has an Impairment already: Clear it first")
		}
		must(t, err)
		imp.ports = append(imp.ports, port)
	}
	return imp
}

func rootQdisc(link netlink.Link) netlink.QdiscAttrs {
	return netlink.QdiscAttrs{LinkIndex: link.Attrs().Index, Handle: netlink.MakeHandle(1, 0), Parent: netlink.HANDLE_ROOT}
}

func onWirePort(port string, f func(netlink.Link) error) error {
	return onWire(func() error { return withLink(port, f) })
}

// Dropped returns how many packets the Impairment has dropped. A test of loss
// should assert that it is not zero.
func (imp *Impairment) Dropped() uint64 {
	imp.t.Helper()
	imp.mu.Lock()
	defer imp.mu.Unlock()
	return imp.dropped()
}

func (imp *Impairment) dropped() uint64 {
	total := imp.drops
	imp.eachPort(func(link netlink.Link) error {
		qdiscs, err := netlink.QdiscList(link)
		for _, q := range qdiscs {
			if stats := q.Attrs().Statistics; stats != nil && stats.Queue != nil {
				total += uint64(stats.Queue.Drops)
			}
		}
		return err
	})
	return total
}

// Clear ends the faults. It is repeatable, and Dropped keeps its count.
func (imp *Impairment) Clear() {
	imp.t.Helper()
	imp.mu.Lock()
	defer imp.mu.Unlock()
	imp.drops = imp.dropped()
	imp.eachPort(func(link netlink.Link) error {
		return netlink.QdiscDel(&netlink.Netem{QdiscAttrs: rootQdisc(link)})
	})
	imp.ports = nil
	imp.releaseWire()
}

func (imp *Impairment) eachPort(f func(netlink.Link) error) {
	for _, port := range imp.ports {
		if err := onWirePort(port, f); err != nil {
			imp.t.Error("testenv:", err)
		}
	}
}

// Unplug pulls d's cable and waits until its port is down; its addresses stay.
// The function that it returns plugs the cable in again and waits until the port
// is active, as the end of the test does. That one may run on any goroutine.
func (d Device) Unplug(t testing.TB) (plug func()) {
	t.Helper()
	needWire(t)
	plug = sync.OnceFunc(func() {
		err := errors.Join(d.setPlugged(true), d.awaitPort(true), d.awaitCarrier(), joinBridge(wirePort(d.slot())))
		if err != nil {
			t.Error("testenv:", err)
		}
	})
	t.Cleanup(plug)
	must(t, d.isolate())
	must(t, d.setPlugged(false))
	must(t, d.awaitPort(false))
	return plug
}

// isolate takes d off the bridge and has it forget its neighbours, so that its
// packets wait for an address while the link changes. The interface would refuse
// them, and on Linux 6.12 rxe then stops its management queue pair for good.
func (d Device) isolate() error {
	if err := onWirePort(wirePort(d.slot()), netlink.LinkSetNoMaster); err != nil {
		return err
	}
	return withLink(d.Netdev, func(link netlink.Link) error {
		neighbours, err := netlink.NeighList(link.Attrs().Index, netlink.FAMILY_ALL)
		for _, neighbour := range neighbours {
			if neighbour.State&netlink.NUD_PERMANENT == 0 {
				_ = netlink.NeighDel(&neighbour) // it may have just expired
			}
		}
		return err
	})
}

func (d Device) setPlugged(plugged bool) error {
	change := netlink.LinkSetDown
	if plugged {
		change = netlink.LinkSetUp
	}
	return errors.Join(onWirePort(wirePort(d.slot()), change), d.setSwitches(func(s *connectx.Switches) { s.Unplugged = !plugged }))
}

// SetMTU sets the MTU of d's interface, which starts at 4200. The RDMA MTU
// follows: 4200 gives 4096, and 1500 gives 1024. Below 1280 Linux would turn
// IPv6 off, so that is refused.
func (d Device) SetMTU(t testing.TB, mtu int) {
	t.Helper()
	needWire(t)
	must(t, checkMTU(mtu))
	changeMTU(t, mtu, func(f func(netlink.Link) error) error { return withLink(d.Netdev, f) })
}

func checkMTU(mtu int) error {
	if mtu < 1280 || mtu > wireMTU {
		return fmt.Errorf("MTU %d is outside 1280 to %d", mtu, wireMTU)
	}
	return nil
}

// changeMTU sets the MTU of the link that with passes on, until the test ends.
func changeMTU(t testing.TB, mtu int, with func(func(netlink.Link) error) error) {
	t.Helper()
	var was int
	must(t, with(func(link netlink.Link) error {
		was = link.Attrs().MTU
		return netlink.LinkSetMTU(link, mtu)
	}))
	undo(t, func() error {
		return with(func(link netlink.Link) error { return netlink.LinkSetMTU(link, was) })
	})
}

// SetWireMTU makes the wire silently drop larger packets to and from d, which
// does not learn of it: an MTU black hole.
func (d Device) SetWireMTU(t testing.TB, mtu int) {
	t.Helper()
	needWire(t)
	if !d.IsEmulatedCard() {
		d.hideDrops(t)
	}
	changeMTU(t, mtu, func(f func(netlink.Link) error) error { return onWirePort(wirePort(d.slot()), f) })
	var was uint16
	must(t, d.setSwitches(func(s *connectx.Switches) { was, s.CableMTU = s.CableMTU, uint16(mtu) }))
	undo(t, func() error { return d.setSwitches(func(s *connectx.Switches) { s.CableMTU = was }) })
}

// hideDrops puts a queue before d's veth, which would otherwise tell the sender
// of a packet that is too large for the wire. On Linux 6.1, rxe then sends it
// again at once, in a loop that can hang the kernel.
func (d Device) hideDrops(t testing.TB) {
	t.Helper()
	change := func(f func(netlink.Qdisc) error) error {
		return withLink(d.Netdev, func(link netlink.Link) error {
			return f(&netlink.GenericQdisc{QdiscAttrs: rootQdisc(link), QdiscType: "pfifo"})
		})
	}
	err := change(netlink.QdiscAdd)
	if errors.Is(err, fs.ErrExist) {
		return
	}
	must(t, err)
	undo(t, func() error { return change(netlink.QdiscDel) })
}
