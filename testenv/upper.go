//go:build linux

package testenv

import (
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
)

// AddVLAN puts a VLAN on d's interface until the test ends, and returns d as it
// is seen through the VLAN: the same Name, another Netdev and other addresses.
// The id is 1 to 255, and the MTU 1280 to that of d. On the first device, VLAN
// 10 has 198.18.10.1 and 2001:db8:a::1. Two devices with the same VLAN reach
// each other on it.
func (d Device) AddVLAN(t testing.TB, id, mtu int) Device {
	t.Helper()
	needWire(t)
	if id < 1 || id > 255 {
		must(t, fmt.Errorf("VLAN %d is outside 1 to 255", id))
	}
	must(t, checkMTU(mtu))
	host := byte(d.slot() + 1)
	vlan := Device{
		Name:   d.Name,
		Netdev: fmt.Sprintf("%s.%d", d.Netdev, id),
		IPv4:   netip.AddrFrom4([4]byte{198, 18, byte(id), host}),
		IPv6:   netip.AddrFrom16([16]byte{0x20, 0x01, 0x0d, 0xb8, 0, byte(id), 15: host}),
	}
	must(t, withLink(d.Netdev, func(parent netlink.Link) error {
		return netlink.LinkAdd(&netlink.Vlan{LinkAttrs: upperAttrs(vlan.Netdev, parent, mtu), VlanId: id})
	}))
	undo(t, func() error { return errors.Join(withLink(vlan.Netdev, netlink.LinkDel), vlan.awaitGIDs(false)) })
	must(t, vlan.configure())
	must(t, vlan.routeIPv6(firstInterfaceTable+id*maxSlots+d.slot()))
	must(t, vlan.awaitGIDs(true))
	return vlan
}

var podsMade atomic.Uint32

// NewPod makes a network namespace whose only interface, net1, is a macvlan on
// d's, as a Kubernetes pod has. It lasts until the test ends. The pod's addresses,
// from 192.0.2.101 and 2001:db8::65 on, have GIDs on d beside the host's own.
//
// Soft-RoCE carries no RDMA traffic for a pod; the emulated card does.
func (d Device) NewPod(t testing.TB) *Namespace {
	t.Helper()
	needWire(t)
	const firstPod, maxPods = 100, 150
	number := firstPod + int((podsMade.Add(1)-1)%maxPods)
	pod := slotDevice(number)
	pod.Name = d.Name
	pod.Netdev = "net1"
	ns := newNamespace(t, fmt.Sprint(env.Prefix, "pod", number), pod)
	handle, err := netns.GetFromName(ns.name)
	must(t, err)
	defer handle.Close()
	must(t, withLink(d.Netdev, func(parent netlink.Link) error {
		attrs := upperAttrs(pod.Netdev, parent, parent.Attrs().MTU)
		attrs.Namespace = netlink.NsFd(handle)
		attrs.HardwareAddr = slotMAC(number)
		return netlink.LinkAdd(&netlink.Macvlan{LinkAttrs: attrs, Mode: netlink.MACVLAN_MODE_BRIDGE})
	}))
	undo(t, func() error { return errors.Join(ns.deleteLink(), pod.awaitGIDs(false)) })
	must(t, ns.Do(func() error { return errors.Join(linkUp("lo"), pod.configure()) }))
	must(t, pod.awaitGIDs(true))
	return ns
}

func upperAttrs(name string, parent netlink.Link, mtu int) netlink.LinkAttrs {
	attrs := linkAttrs(name, 0)
	attrs.ParentIndex = parent.Attrs().Index
	attrs.MTU = mtu
	return attrs
}
