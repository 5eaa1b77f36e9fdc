package inventory

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/uverbs"
)

const maxDeviceName = 63

// AddRxe makes a Soft-RoCE device on a network interface.
func AddRxe(name, netdev string) error {
	if _, err := net.InterfaceByName(netdev); err != nil {
		return fmt.Errorf("there is no network interface %q; `ip link` lists them", netdev)
	}
	if name == "" || len(name) > maxDeviceName {
		return fmt.Errorf("a device's name has 1 to %d bytes", maxDeviceName)
	}
	devices, err := uverbs.Devices()
	if err != nil {
		return err
	}
	if slices.ContainsFunc(devices, func(d uverbs.Device) bool { return d.Name == name }) {
		return fmt.Errorf("there is a device named %s already", name)
	}
	return explain("add "+name, netlink.RdmaLinkAdd(name, "rxe", netdev), map[unix.Errno]string{
		unix.EPERM:  "it takes root, and an interface that is no VLAN",
		unix.EEXIST: netdev + " has an rxe device already",
		unix.EINVAL: "run `modprobe rdma_rxe` as root; if that is loaded, the kernel refuses the name",
	})
}

// DeleteRxe removes a Soft-RoCE device. It returns only when every process has
// let go of the device.
func DeleteRxe(name string) error {
	devices, err := uverbs.Devices()
	if err != nil {
		return err
	}
	i := slices.IndexFunc(devices, func(d uverbs.Device) bool { return d.Name == name })
	if i < 0 {
		return fmt.Errorf("there is no device named %q; `rpctool devices` lists them", name)
	}
	// Without ib_uverbs the driver is unknown, and the kernel has to judge.
	if d := devices[i]; d.Node != "" && d.Driver != "rxe" {
		return fmt.Errorf("%s is no Soft-RoCE device: its driver is %s", name, d.Driver)
	}
	return explain("delete "+name, netlink.RdmaLinkDel(name), map[unix.Errno]string{unix.EPERM: "it takes root"})
}

func explain(what string, err error, hints map[unix.Errno]string) error {
	if err == nil {
		return nil
	}
	if errno, _ := errors.AsType[unix.Errno](err); hints[errno] != "" {
		return fmt.Errorf("%s: %w (%s)", what, err, hints[errno])
	}
	return fmt.Errorf("%s: %w", what, err)
}
