package doctor

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/nldev"
	"github.com/goverbs/goverbs/internal/tool/inventory"
	"github.com/goverbs/goverbs/uverbs"
)

const loadModules = "sudo modprobe -a ib_uverbs rdma_ucm"

// checkKernel reports whether the kernel lists devices.
func (e *exam) checkKernel() bool {
	var uts unix.Utsname
	_ = unix.Uname(&uts) // It fails only on a bad pointer.
	release := unix.ByteSliceToString(uts.Release[:])

	err := uverbs.ErrNoRDMA
	if mayHaveRDMA() {
		e.devices, err = inventory.List()
	}
	if err == nil {
		e.pass("kernel", "Linux %s has RDMA support loaded", release)
		return true
	}
	if !errors.Is(err, uverbs.ErrNoRDMA) {
		e.add(Finding{
			ID: "netlink-refused", Level: Failure, Seen: err.Error(),
			Why: "Devices are found over a netlink socket, which a sandbox may forbid.",
			Fix: "sudo systemctl edit UNIT   # add AF_NETLINK to RestrictAddressFamilies=; or allow it in the seccomp profile",
		})
		return false
	}
	index := "/lib/modules/" + release + "/modules.dep"
	modules, err := os.ReadFile(index)
	if bytes.Contains(modules, []byte("/ib_core.ko")) {
		e.add(Finding{
			ID: "modules-not-loaded", Level: Failure,
			Seen: fmt.Sprintf("Linux %s has RDMA modules, but ib_core is not loaded", release),
			Why:  "Without them there are no RDMA devices.",
			Fix:  loadModules + "   # and the card's driver, such as mlx5_ib, or rdma_rxe for Soft-RoCE",
		})
		return false
	}
	seen := fmt.Sprintf("Linux %s has no RDMA support loaded, and %s lists none", release, index)
	if err != nil {
		seen = fmt.Sprintf("Linux %s has no RDMA support loaded, and no modules can be seen (%v)", release, err)
	}
	e.add(Finding{
		ID: "no-rdma-kernel", Level: Failure, Seen: seen,
		Why: "RDMA needs a kernel built with CONFIG_INFINIBAND. A container uses its host's kernel: run doctor there.",
		Fix: "sudo apt-get install linux-image-generic   # and reboot; on Ubuntu linux-modules-extra-$(uname -r) may do",
	})
	return false
}

// mayHaveRDMA looks for the kernel's end of RDMA netlink, because opening our
// end would make the kernel load the modules.
func mayHaveRDMA() bool {
	sockets, err := os.ReadFile("/proc/net/netlink")
	if err != nil {
		return true
	}
	for line := range strings.Lines(string(sockets)) {
		if f := strings.Fields(line); len(f) > 1 && f[1] == strconv.Itoa(unix.NETLINK_RDMA) {
			return true
		}
	}
	return false
}

// checkDevices reports whether there are any. What ails one device is a failure
// only if no other can be used.
func (e *exam) checkDevices() bool {
	if len(e.devices) == 0 {
		e.add(Finding{
			ID: "no-device", Level: Failure, Seen: "the kernel lists no RDMA device",
			Why: "There is no card, its driver is not loaded, or it belongs to another network namespace.",
			Fix: "sudo modprobe mlx5_ib   # for a ConnectX card; without one: sudo rpctool rxe add rxe0 NETDEV",
		})
		return false
	}
	var found []Finding
	for _, d := range e.devices {
		if want := e.RPC.RDMA.Device; want != "" && want != d.Name {
			continue
		}
		if d.Err == nil {
			d.Err = lacksFeature(d.Name)
		}
		if d.Err != nil {
			found = append(found, whyClosed(d))
			continue
		}
		for _, p := range d.Ports {
			found = append(found, examinePort(d, p))
		}
	}
	if found == nil {
		found = append(found, Finding{
			ID: "no-device", Seen: fmt.Sprintf("no device is named %q", e.RPC.RDMA.Device),
			Why: "The settings ask for that one.", Fix: "rpctool devices   # lists the names",
		})
	}
	level := Failure
	if slices.ContainsFunc(found, func(f Finding) bool { return f.Level == OK }) {
		level = Warning
	}
	for _, f := range found {
		f.Level = cmp.Or(f.Level, level)
		e.add(f)
	}
	return true
}

// lacksFeature tries the kernel's commands, which tells more than its version.
// Their other failures, such as for want of locked memory, have checks of their own.
func lacksFeature(device string) error {
	if err := uverbs.Probe(device); errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return nil
}

func whyClosed(d inventory.Device) Finding {
	if d.Node == "" {
		return Finding{
			ID: "modules-not-loaded", Seen: d.Name + " has no uverbs node: ib_uverbs is not loaded",
			Why: "Programs reach a device only through that module.", Fix: loadModules,
		}
	}
	if !d.Supported {
		return Finding{
			ID: "driver-unsupported", Seen: fmt.Sprintf("%s has the driver %s", d.Name, d.Driver),
			Why: "Each driver has its own data path, and goverbs has none for this one.",
			Fix: "sudo rpctool rxe add rxe0 NETDEV   # RoCE in software, on any Ethernet interface",
		}
	}
	if errors.Is(d.Err, errors.ErrUnsupported) {
		return Finding{
			ID: "kernel-lacks-feature", Seen: d.Err.Error(),
			Why: "goverbs can't do without that command. Distributions add commands to old kernels, so the version alone doesn't tell.",
			Fix: "sudo apt-get install linux-image-generic   # a newer kernel, or your vendor's newer RDMA modules",
		}
	}
	return whyNodeFails(d.Name, d.Node, d.Err)
}

func whyNodeFails(owner, node string, err error) Finding {
	const why = "Every RDMA program must open it for reading and writing."
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return Finding{
			ID: "node-missing", Seen: fmt.Sprintf("the kernel has %s, but its node %s is missing", owner, node),
			Why: why + " A container sees the host's devices, but gets their nodes only on request.",
			Fix: "docker run --device /dev/infiniband ...   # outside a container: sudo udevadm trigger",
		}
	case errors.Is(err, unix.EACCES):
		return Finding{
			ID: "node-denied", Seen: fmt.Sprintf("user %d may not open %s, the node of %s", os.Geteuid(), node, owner),
			Why: why, Fix: "sudo chmod a+rw " + node,
		}
	case errors.Is(err, unix.EPERM):
		return Finding{
			ID: "node-denied", Seen: fmt.Sprintf("the device rules of this cgroup forbid %s, the node of %s", node, owner),
			Why: why + " Mounting it into a container as a volume grants no access.",
			Fix: "docker run --device /dev/infiniband ...   # in Kubernetes, ask a device plugin for it",
		}
	}
	return Finding{
		ID: "device-error", Seen: err.Error(), Why: "A device that can't be opened can't be used.",
		Fix: "rpctool devices --trace; sudo dmesg   # show the refused command, and the driver's reason",
	}
}

func examinePort(d inventory.Device, p inventory.Port) Finding {
	name := fmt.Sprintf("port %d of %s", p.Number, d.Name)
	netdev := "NETDEV"
	var addresses []string
	for _, g := range p.GIDs {
		if g.Foreign {
			continue
		}
		netdev = cmp.Or(g.Netdev, netdev)
		if !p.Ethernet || g.GID.Addr().IsGlobalUnicast() {
			addresses = append(addresses, g.GID.String())
		}
	}
	if p.Active && inPod(p) {
		if finding, troubled := examinePod(d, name, addresses); troubled {
			return finding
		}
	}
	switch {
	case !p.Active && !p.Ethernet && p.State != uverbs.PortDown.String():
		return Finding{
			ID: "port-down", Seen: name + " is " + p.State,
			Why: "Its link is up, but no subnet manager has made it active.",
			Fix: "sudo systemctl start opensm   # on one host of the fabric",
		}
	case !p.Active:
		return Finding{
			ID: "port-down", Seen: name + " is " + p.State, Why: "Only an active port carries traffic.",
			Fix: "sudo ip link set " + netdev + " up   # if it stays down, check the cable and the switch",
		}
	case len(addresses) == 0:
		return Finding{
			ID: "no-gid", Seen: name + " has no GID with a routable address",
			Why: "RoCE takes its addresses from the interface, and that has only a link-local one, or none.",
			Fix: "sudo ip address add ADDRESS/PREFIX dev " + netdev,
		}
	}
	return Finding{
		ID: "port", Level: OK,
		Seen: fmt.Sprintf("%s (%s) is active, with MTU %d, at %s", name, d.Driver, p.MTU, strings.Join(slices.Compact(addresses), ", ")),
	}
}

// checkNamedGID looks for the port and GID that the settings name, if they do.
func (e *exam) checkNamedGID() {
	named := e.RPC.RDMA
	if e.failed() || named.Port == 0 && named.GIDIndex == nil {
		return
	}
	if _, err := uverbs.Choose(uverbs.Selector{Device: named.Device, Port: named.Port, GIDIndex: named.GIDIndex}); err != nil {
		e.add(Finding{
			ID: "no-gid", Level: Failure, Seen: "the settings name a port or GID that can't be used: " + err.Error(),
			Why: "GID indexes differ between hosts, and move when addresses change.",
			Fix: "rpctool devices   # lists them; or leave out rdma_device_port and rdma_gid_index, and the address chooses",
		})
	}
}

func (e *exam) checkCM() {
	var node nldev.CharDev
	conn, err := nldev.Dial()
	if err == nil {
		defer conn.Close()
		node, err = conn.CM()
	}
	if err != nil {
		e.add(Finding{
			ID: "modules-not-loaded", Level: Failure, Seen: "there is no connection manager: rdma_ucm is not loaded",
			Why: "Connecting by IP address, as rdma:// does, needs it.", Fix: loadModules,
		})
		return
	}
	f, err := os.OpenFile(node.Path, os.O_RDWR, 0)
	if err != nil {
		finding := whyNodeFails("the connection manager", node.Path, err)
		finding.Level = Failure
		e.add(finding)
		return
	}
	f.Close()
	e.pass("cm", "the connection manager %s opens", node.Path)
}
