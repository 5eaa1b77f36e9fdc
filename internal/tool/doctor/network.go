package doctor

// What this host's interfaces and namespaces do to RDMA.

import (
	"fmt"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/kernel/nldev"
	"github.com/goverbs/goverbs/internal/kernel/ucma"
	"github.com/goverbs/goverbs/internal/tool/inventory"
	"github.com/goverbs/goverbs/uverbs"
)

// inPod reports whether the port's own interface, which has its first GID, is
// in another network namespace.
func inPod(p inventory.Port) bool { return len(p.GIDs) > 0 && p.GIDs[0].Foreign }

// examinePod is for a port that is inPod, and on which this namespace has the given addresses.
func examinePod(d inventory.Device, name string, addresses []string) (_ Finding, troubled bool) {
	switch {
	case len(addresses) == 0:
		return Finding{
			ID: "gid-foreign", Seen: name + " has only the addresses of other network namespaces",
			Why: "A pod sees the host's devices, but can use only an address that one of its own interfaces has on the card.",
			Fix: "docker run --network host ...   # or give the pod a macvlan or a virtual function of the card",
		}, true
	case d.PCIAddress == "":
		return Finding{
			ID:   "pod-without-card",
			Seen: fmt.Sprintf("%s has this namespace's %s, but is a software device of another", name, strings.Join(addresses, ", ")),
			Why:  "A program can listen there, but Soft-RoCE moves packets only in the host's network namespace.",
			Fix:  "docker run --network host ...   # in Kubernetes, hostNetwork: true",
		}, true
	}
	return Finding{}, false
}

// checkInterfaceMTUs names the interfaces that carry less than their port.
func (e *exam) checkInterfaceMTUs() {
	for _, d := range e.devices {
		for _, p := range d.Ports {
			var seen []string
			for _, g := range p.GIDs {
				if !g.Foreign && g.MTU < p.MTU && !slices.Contains(seen, g.Netdev) {
					seen = append(seen, g.Netdev)
					e.add(Finding{
						ID: "vlan-mtu", Level: Warning,
						Seen: fmt.Sprintf("%s carries an RDMA MTU of %d, and port %d of %s has %d", g.Netdev, g.MTU, p.Number, d.Name, p.MTU),
						Why:  "goverbs uses the smaller on that interface. A program that takes the port's, as most C tools do, hangs on its first large message.",
						Fix:  fmt.Sprintf("sudo ip link set %s mtu %d   # if the network carries that; or give those programs the MTU %d", g.Netdev, p.MTU+linkOverhead, g.MTU),
					})
				}
			}
		}
	}
}

// linkOverhead is more than RoCE's headers take on any kernel.
const linkOverhead = 104

// eachListedDevice runs a check that asks the kernel about each device. Where
// the kernel won't list them, nothing is checked.
func eachListedDevice(check func(*nldev.Conn, nldev.Device)) {
	conn, err := nldev.Dial()
	if err != nil {
		return
	}
	defer conn.Close()
	listed, _ := conn.Devices()
	for _, device := range listed {
		check(conn, device)
	}
}

// checkListeners looks for listeners on a device that no longer has their address.
func (e *exam) checkListeners() {
	eachListedDevice(func(conn *nldev.Conn, device nldev.Device) {
		at := slices.IndexFunc(e.devices, func(d inventory.Device) bool { return d.Name == device.Name })
		if at < 0 {
			return
		}
		listeners, _ := conn.Listeners(device.Index)
		for _, l := range listeners {
			addr := ucma.Sockaddr(&l.Addr)
			if addr.IsValid() && !addr.Addr().IsUnspecified() && lacksGID(e.devices[at], uverbs.GIDOf(addr.Addr())) {
				e.add(Finding{
					ID: "listener-deaf", Level: Warning,
					Seen: fmt.Sprintf("process %d listens on %s at %s, which no longer has that address", l.PID, addr, device.Name),
					Why:  "The kernel ties a listener to its device, and refuses its clients once the address has moved. goverbs follows the address; other programs don't.",
					Fix:  fmt.Sprintf("ps -p %d   # restart that program, or have it listen on 0.0.0.0", l.PID),
				})
			}
		}
	})
}

// checkManagementQPs finds a device whose port is up, but can't make connections.
func (e *exam) checkManagementQPs() {
	eachListedDevice(func(conn *nldev.Conn, device nldev.Device) {
		failed, _ := conn.ManagementQPFailed(device.Index)
		if failed {
			e.add(Finding{
				ID: "cm-stopped", Level: Failure,
				Seen: fmt.Sprintf("the kernel's management queue pair on %s is in the error state", device.Name),
				Why:  "No connection can be made to or from it. On Linux 6.12, Soft-RoCE stops that queue pair for good if the interface refuses one of its packets, as when the link goes down.",
				Fix:  fmt.Sprintf("sudo rdma link delete %s   # then add it again; for a card, reload its driver", device.Name),
			})
		}
	})
}

// lacksGID is false on InfiniBand, whose GIDs are no IP addresses.
func lacksGID(d inventory.Device, gid uverbs.GID) bool {
	for _, p := range d.Ports {
		if !p.Ethernet || slices.ContainsFunc(p.GIDs, func(g inventory.GID) bool { return g.GID == gid }) {
			return false
		}
	}
	return len(d.Ports) > 0
}

func describeTOS(tos uint8) string { return fmt.Sprintf("type of service %d (DSCP %d)", tos, tos>>2) }

// checkClass shows the class of the settings. A connection shows the one in effect.
func (e *exam) checkClass() {
	if asked := e.RPC.RDMA; asked.TOS != 0 || asked.ServiceLevel != 0 {
		e.pass("class", "the settings ask for %s and service level %d", describeTOS(asked.TOS), asked.ServiceLevel)
		return
	}
	e.pass("class", "traffic has the port's default class; if your network is lossless only for another, set --tos, or tos in the msg block")
}
