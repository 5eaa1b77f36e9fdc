package uverbs

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/kernel/nldev"
)

// Device is an RDMA device, as the kernel lists it.
type Device struct {
	Name      string
	Index     int    // the kernel's; never reused
	Driver    string // such as "rxe" or "mlx5"
	Supported bool   // whether goverbs can drive it
	Node      string // the path of its device node
	Ports     int    // they are numbered from 1
	Protocol  string // "roce", "ib", "iw" or "opa"
	Firmware  string
	NodeGUID  uint64
	// PCIAddress is such as "0000:3b:00.0", or empty for a software device.
	PCIAddress string
	// NUMANode is the node that the card is attached to, or -1 if none is known.
	NUMANode int
	// Note is what the device's owner should know about its provider, if anything.
	Note string

	driverID   uint32
	nodeNumber uint64
	nodeErr    error
	standIn    *ioctl.StandIn
}

// Devices lists the devices, those that can't be opened too. It fails with
// [ErrNoRDMA] on a kernel without RDMA.
func Devices() ([]Device, error) {
	devices, err := kernelDevices()
	for _, standIn := range ioctl.StandIns() {
		device := Device{Name: standIn.Name, Index: -1, Ports: 1, NUMANode: -1, standIn: standIn}
		device.setDriver(standIn.Driver)
		devices, err = append(devices, device), nil
	}
	if err != nil {
		return nil, fmt.Errorf("uverbs: %w", err)
	}
	return devices, nil
}

func kernelDevices() ([]Device, error) {
	conn, err := nldev.Dial()
	if err != nil {
		return nil, err
	}
	defer func() { _ = conn.Close() }()
	listed, err := conn.Devices()
	if err != nil {
		return nil, err
	}
	devices := make([]Device, len(listed))
	for i, d := range listed {
		node, err := conn.Uverbs(d.Index)
		devices[i] = Device{
			Name: d.Name, Index: int(d.Index), Node: node.Path, Ports: d.Ports, Protocol: d.Protocol,
			Firmware: d.Firmware, NodeGUID: d.NodeGUID, nodeNumber: node.Number, nodeErr: err,
		}
		devices[i].setDriver(node.Driver)
		devices[i].PCIAddress, devices[i].NUMANode = locate(filepath.Join(sysfsDevices, d.Name))
	}
	return devices, nil
}

func (d *Device) setDriver(id uint32) {
	d.driverID, d.Driver = id, driverName(id)
	driver, supported := drivers[id]
	d.Supported, d.Note = supported, driver.note
}

// devicesNamed returns the device of that name or, for "", all. It never
// returns none.
func devicesNamed(name string) ([]Device, error) {
	devices, err := Devices()
	if err != nil {
		return nil, err
	}
	if len(devices) == 0 {
		return nil, fmt.Errorf("uverbs: %w: the kernel lists none; load the card's driver, "+
			"or make a software one with `rpctool rxe add rxe0 NETDEV`", ErrNoDevice)
	}
	if name == "" {
		return devices, nil
	}
	names := make([]string, len(devices))
	for i, device := range devices {
		if device.Name == name {
			return devices[i : i+1], nil
		}
		names[i] = device.Name
	}
	return nil, fmt.Errorf("uverbs: %w is named %q; there are %s", ErrNoDevice, name, strings.Join(names, ", "))
}

func (d *Device) openNode() (ioctl.Kernel, error) {
	switch {
	case d.nodeErr != nil:
		return nil, d.nodeErr
	case !d.Supported:
		return nil, fmt.Errorf("goverbs has no provider for the %s driver: %w", d.Driver, errors.ErrUnsupported)
	case d.standIn != nil:
		return d.standIn.Open()
	}
	var node unix.Stat_t
	if unix.Stat(d.Node, &node) == nil && node.Rdev != d.nodeNumber {
		return nil, fmt.Errorf("%s is not this device's node, which is %d:%d; a container needs it under its name on the host",
			d.Node, unix.Major(d.nodeNumber), unix.Minor(d.nodeNumber))
	}
	kernel, err := ioctl.OpenFile(d.Node)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		err = fmt.Errorf("%w (a container needs `--device /dev/infiniband`)", err)
	case errors.Is(err, fs.ErrPermission):
		err = fmt.Errorf("%w (this user, and a container's device rules, must allow reading and writing it)", err)
	}
	return kernel, err
}
