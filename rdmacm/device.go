package rdmacm

import (
	"slices"
	"sync"

	"github.com/goverbs/goverbs/uverbs"
)

// devices holds the contexts in use, by the kernel's index. That is never
// reused, so a device that comes back under its old name is opened afresh.
var devices = struct {
	sync.Mutex
	open map[uint32]*sharedDevice
}{open: map[uint32]*sharedDevice{}}

type sharedDevice struct {
	context *uverbs.Context
	index   uint32
	holds   int
}

// hold keeps a shared context open.
type hold struct {
	*sharedDevice
	released bool
}

func holdDevice(index uint32) (*hold, error) {
	devices.Lock()
	defer devices.Unlock()
	device := devices.open[index]
	if device == nil {
		listed, err := uverbs.Devices()
		if err != nil {
			return nil, err
		}
		at := slices.IndexFunc(listed, func(d uverbs.Device) bool { return d.Index == int(index) })
		if at < 0 {
			return nil, uverbs.ErrDeviceRemoved
		}
		context, err := uverbs.Open(listed[at].Name)
		if err != nil {
			return nil, err
		}
		device = &sharedDevice{context: context, index: index}
		devices.open[index] = device
	}
	device.holds++
	return &hold{sharedDevice: device}, nil
}

// again returns a further hold, which holds nothing if the context is closed.
func (h *hold) again() *hold {
	devices.Lock()
	defer devices.Unlock()
	if h.holds == 0 {
		return &hold{released: true}
	}
	h.holds++
	return &hold{sharedDevice: h.sharedDevice}
}

func (h *hold) Close() error {
	devices.Lock()
	defer devices.Unlock()
	if h.released {
		return nil
	}
	h.released = true
	h.holds--
	if h.holds > 0 {
		return nil
	}
	delete(devices.open, h.index)
	return h.context.Close()
}
