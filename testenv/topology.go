//go:build linux

package testenv

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"sync"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/sim/guest"
)

// The topology. The devices stay in the initial namespace, because rxe works in
// no other:
//
//	rxe0 on h0 ── w0 ┐
//	rxe1 on h1 ── w1 ┼ br0, in the namespace "wire"
//	   eth0 ───── w2 ┘ (a Namespace, or a further device)
//
// Slot N of the bridge has the addresses 192.0.2.N+1 and 2001:db8::N+1.
const (
	bridgeName = "br0"
	wireMTU    = 4200 // carries RoCE's largest MTU, 4096
	maxSlots   = 64
	hostPrefix = "goverbs-"
)

func slotDevice(slot int) Device {
	n := strconv.Itoa(slot)
	return Device{
		Name:   env.Prefix + "rxe" + n,
		Netdev: env.Prefix + "h" + n,
		IPv4:   netip.AddrFrom4([4]byte{192, 0, 2, byte(slot + 1)}),
		IPv6:   netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 15: byte(slot + 1)}),
	}
}

func (d Device) slot() int { return int(d.IPv4.As4()[3]) - 1 }

func wirePort(slot int) string { return "w" + strconv.Itoa(slot) }

// slots tells which of the bridge's slots are taken.
var slots = struct {
	sync.Mutex
	taken [maxSlots]bool
}{taken: [maxSlots]bool{true, true}}

func takeSlot() (slot int, release func(), err error) {
	slots.Lock()
	defer slots.Unlock()
	slot = slices.Index(slots.taken[:], false)
	if slot < 0 {
		return 0, nil, fmt.Errorf("the wire's %d slots are all taken", maxSlots)
	}
	slots.taken[slot] = true
	return slot, func() {
		slots.Lock()
		defer slots.Unlock()
		slots.taken[slot] = false
	}, nil
}

func wireNamespace() string { return env.Prefix + "wire" }

func onWire(f func() error) error { return inNamespace(wireNamespace(), f) }

func buildWire(plugInDevice func(slot int) (Device, error)) error {
	if err := createNamespace(wireNamespace()); err != nil {
		return err
	}
	err := onWire(func() error {
		// The wire itself stays silent, and floods multicast.
		if err := sysctl("ipv6/conf/default/disable_ipv6", "1"); err != nil {
			return err
		}
		return netlink.LinkAdd(&netlink.Bridge{
			LinkAttrs:         linkAttrs(bridgeName, net.FlagUp),
			MulticastSnooping: new(false),
		})
	})
	if err != nil {
		return fmt.Errorf("make the wire's bridge: %w", err)
	}
	env.Wired = true
	for slot := range env.Devices {
		if env.Devices[slot], err = plugInDevice(slot); err != nil {
			return err
		}
	}
	return nil
}

func plugInRxe(slot int) (Device, error) {
	d := slotDevice(slot)
	return d, d.create()
}

func linkAttrs(name string, flags net.Flags) netlink.LinkAttrs {
	attrs := netlink.NewLinkAttrs()
	attrs.Name = name
	attrs.MTU = wireMTU
	attrs.Flags = flags
	return attrs
}

// plugIn makes the interface name in the current namespace, and joins it to a
// slot of the bridge.
func plugIn(name string, slot int) error {
	wire, err := netns.GetFromName(wireNamespace())
	if err != nil {
		return err
	}
	defer wire.Close()
	veth := netlink.NewVeth(linkAttrs(name, 0))
	veth.PeerName, veth.PeerNamespace = wirePort(slot), netlink.NsFd(wire)
	// A fixed address keeps neighbour caches true when a slot is used again.
	veth.HardwareAddr = slotMAC(slot)
	if err := netlink.LinkAdd(veth); err != nil {
		return fmt.Errorf("make interface %s: %w", name, err)
	}
	return joinBridge(veth.PeerName)
}

func joinBridge(name string) error {
	return onWire(func() error {
		return withLink(bridgeName, func(bridge netlink.Link) error {
			return withLink(name, func(port netlink.Link) error {
				return errors.Join(netlink.LinkSetMaster(port, bridge), netlink.LinkSetUp(port))
			})
		})
	})
}

func slotMAC(slot int) net.HardwareAddr { return guest.CardMAC(slot) }

func (d Device) create() error {
	if err := plugIn(d.Netdev, d.slot()); err != nil {
		return err
	}
	if err := d.bringUp(); err != nil {
		return err
	}
	return d.addRxe()
}

// bringUp makes an interface on the wire pass packets.
func (d Device) bringUp() error {
	if err := d.configure(); err != nil {
		return err
	}
	return errors.Join(d.routeIPv6(firstInterfaceTable+d.slot()), d.awaitCarrier())
}

// configure gives d's interface its addresses and brings it up.
func (d Device) configure() error {
	// The other devices' addresses are local to this kernel too, so it must
	// accept its own packets from outside, and answer ARP on one link only.
	for setting, value := range map[string]string{
		"ipv4/conf/%s/accept_local":        "1",
		"ipv4/conf/%s/rp_filter":           "0",
		"ipv4/conf/%s/arp_ignore":          "1",
		"ipv4/conf/%s/promote_secondaries": "1",
		"ipv6/conf/%s/accept_dad":          "0",
		"ipv6/conf/%s/keep_addr_on_down":   "1",
	} {
		if err := sysctl(fmt.Sprintf(setting, d.Netdev), value); err != nil {
			return err
		}
	}
	return withLink(d.Netdev, func(link netlink.Link) error {
		return errors.Join(netlink.LinkSetUp(link), netlink.AddrAdd(link, linkAddr(d.IPv4)), netlink.AddrAdd(link, linkAddr(d.IPv6)))
	})
}

// addRxe makes d's RDMA device and waits until it can be used.
func (d Device) addRxe() error {
	if err := netlink.RdmaLinkAdd(d.Name, "rxe", d.Netdev); err != nil {
		return fmt.Errorf("add rxe device %s: %w", d.Name, err)
	}
	return d.awaitUsable()
}

func (d Device) awaitUsable() error { return errors.Join(d.awaitPort(true), d.awaitGIDs(true)) }

// linkAddr puts addr in a /24 or a /64.
func linkAddr(addr netip.Addr) *netlink.Addr {
	if addr.Is4() {
		return &netlink.Addr{IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(24, 32)}}
	}
	return &netlink.Addr{IPNet: &net.IPNet{IP: addr.AsSlice(), Mask: net.CIDRMask(64, 128)}, Flags: unix.IFA_F_NODAD}
}

func withLink(name string, f func(netlink.Link) error) error {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = f(link)
	}
	if err != nil {
		return fmt.Errorf("interface %s: %w", name, err)
	}
	return nil
}

func linkUp(name string) error { return withLink(name, netlink.LinkSetUp) }

func setMTU(name string, mtu int) error {
	return withLink(name, func(link netlink.Link) error { return netlink.LinkSetMTU(link, mtu) })
}

func sysctl(name, value string) error { return os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) }
