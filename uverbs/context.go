package uverbs

import (
	"encoding/binary"
	"errors"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/kernel/nodewatch"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Context is an open device.
type Context struct {
	life    lifetime
	device  Device
	kernel  *ioctl.Device
	driver  provider.Context
	attr    DeviceAttr
	ports   []Port // as they were at opening, for what doesn't change
	events  *eventPump
	unwatch func()

	closingQPs closingQPs
	sourceMTUs sourceMTUs
}

// DeviceAttr holds a device's identity and limits.
type DeviceAttr struct {
	VendorID, PartID, HardwareVersion uint32
	SystemImageGUID                   uint64
	// CapFlags are the low 32 bits of libibverbs' device_cap_flags.
	CapFlags uint32

	MaxMRSize             uint64
	MaxPD, MaxMR, MaxAH   int
	MaxMW                 int // 0 where goverbs can't use memory windows
	MaxCQ, MaxCQEntries   int
	MaxQP, MaxQPDepth     int
	MaxSGE, MaxReadSGE    int
	MaxSRQ, MaxSRQDepth   int
	MaxSRQSGE             int
	MaxMulticastGroups    int
	MaxInitiatorDepth     int // reads and atomics that a QP may have in flight
	MaxResponderResources int // reads and atomics that a QP may be serving
	CompletionVectors     int
	Atomics               bool
	XRC                   bool
	// Drain is set if queue pairs have the SQD state.
	Drain bool
	// WindowBounds is set if a memory window's key opens only the window's
	// range. Without it, the key opens the whole region.
	WindowBounds bool
	// ExactStatuses is set if each failure has the status that the InfiniBand
	// specification gives it.
	ExactStatuses bool
}

// Open opens the named device or, for "", the one that [Choose] finds with no
// constraints.
func Open(name string) (*Context, error) {
	if name == "" {
		address, err := Choose(Selector{})
		if err != nil {
			return nil, err
		}
		name = address.Device
	}
	devices, err := devicesNamed(name)
	if err != nil {
		return nil, err
	}
	c, err := openForQueries(devices[0])
	if err != nil {
		return nil, err
	}
	if err := use(c.listen, &c.life); err != nil {
		return nil, errors.Join(c.failure("open the event file", err), c.Close())
	}
	return c, nil
}

// openForQueries returns a Context that has no events, and so can make no queues.
func openForQueries(device Device) (*Context, error) {
	c := &Context{device: device}
	node, err := device.openNode()
	if err != nil {
		return nil, c.failure("open", err)
	}
	c.kernel = &ioctl.Device{Kernel: node, Driver: device.driverID}
	if c.driver, err = drivers[device.driverID].open(c.kernel); err != nil {
		return nil, errors.Join(c.failure("create a context", err), node.Close())
	}
	c.life.release = c.release
	if err := c.describe(); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *Context) describe() error {
	raw, err := c.kernel.QueryDevice()
	if err != nil {
		return c.failure("query the device", err)
	}
	c.attr = newDeviceAttr(&raw)
	c.attr.CompletionVectors = c.kernel.CompVectors
	features := c.driver.Features()
	c.attr.XRC = features.XRC && raw.DeviceCapFlags&abi.DeviceXRC != 0
	c.attr.Drain = features.Drain
	c.attr.WindowBounds = features.WindowBounds
	c.attr.ExactStatuses = features.ExactStatuses
	if !features.Windows {
		c.attr.MaxMW = 0
	}
	c.device.Ports = int(raw.PhysPortCnt)
	c.ports = make([]Port, c.device.Ports)
	for i := range c.ports {
		if c.ports[i], err = c.Port(i + 1); err != nil {
			return err
		}
	}
	return nil
}

func newDeviceAttr(raw *abi.QueryDeviceResp) DeviceAttr {
	return DeviceAttr{
		VendorID: raw.VendorID, PartID: raw.VendorPartID, HardwareVersion: raw.HWVer,
		SystemImageGUID: binary.BigEndian.Uint64(raw.SysImageGUID[:]), CapFlags: raw.DeviceCapFlags,
		MaxMRSize: raw.MaxMRSize, MaxPD: int(raw.MaxPD), MaxMR: int(raw.MaxMR), MaxAH: int(raw.MaxAH), MaxMW: int(raw.MaxMW),
		MaxCQ: int(raw.MaxCQ), MaxCQEntries: int(raw.MaxCQE), MaxQP: int(raw.MaxQP), MaxQPDepth: int(raw.MaxQPWR),
		MaxSGE: int(raw.MaxSGE), MaxReadSGE: int(raw.MaxSGERd),
		MaxSRQ: int(raw.MaxSRQ), MaxSRQDepth: int(raw.MaxSRQWR), MaxSRQSGE: int(raw.MaxSRQSGE),
		MaxMulticastGroups: int(raw.MaxMcastGrp),
		MaxInitiatorDepth:  int(raw.MaxQPInitRdAtom), MaxResponderResources: int(raw.MaxQPRdAtom),
		Atomics: raw.AtomicCap != 0,
	}
}

// listen starts to follow async events and the removal of the device.
func (c *Context) listen() (err error) {
	if err := c.kernel.AllocEventFile(); err != nil {
		return err
	}
	if c.events, err = startEventPump(c.kernel.EventFD, c.driver.Features().FatalEvent, c.removed); err != nil {
		return err
	}
	if c.device.standIn == nil {
		// Without inotify the device works all the same, and only its removal
		// has to wait for Close.
		c.unwatch, _ = nodewatch.Watch(c.device.Node, c.events.finish)
	}
	return nil
}

// removed lets go of the kernel's objects, which the removal is waiting for.
func (c *Context) removed() {
	_ = c.life.end(errDeviceFatal) // there is nobody to tell, and nothing to do about it
}

func (c *Context) release(cause error) error {
	if c.unwatch != nil {
		c.unwatch()
	}
	errs := []error{c.driver.Close()}
	if c.events != nil {
		errs = append(errs, c.events.stop(cause))
	}
	return c.failure("close", errors.Join(append(errs, c.kernel.Close())...))
}

// Device returns the device that is open.
func (c *Context) Device() Device { return c.device }

// Attr returns the device's identity and limits.
func (c *Context) Attr() DeviceAttr { return c.attr }

// Close closes the device and every object made from it.
func (c *Context) Close() error { return c.life.close() }

// maxMessage is the longest message that all ports carry.
func (c *Context) maxMessage() uint64 {
	longest := work.MaxLength
	for _, port := range c.ports {
		longest = min(longest, port.MaxMessage)
	}
	return uint64(longest)
}

func (c *Context) checkPort(port int) error {
	return inRange("the port", port, 1, c.device.Ports)
}

// destroyer returns the release function of an object that is only a handle.
func (c *Context) destroyer(kind string, object uint16, handle uint32) func(error) error {
	if handle == provider.NoHandle {
		return func(error) error { return nil }
	}
	return func(error) error { return c.failure("destroy "+kind, c.kernel.Destroy(object, handle)) }
}

// owns refuses an object that was made from another Context.
func (c *Context) owns(what string, other *Context) error {
	if other != c {
		return invalidf("the %s belongs to another Context", what)
	}
	return nil
}
