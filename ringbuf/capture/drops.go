package capture

import (
	"sync"

	"github.com/vishvananda/netlink"

	"github.com/goverbs/goverbs/internal/kernel/nldev"
	"github.com/goverbs/goverbs/uverbs"
)

// A gauge follows a counter that someone else keeps. While that can't be read,
// it stays as it was.
type gauge struct {
	read        func() (int64, bool)
	zero, count int64
}

func newGauge(read func() (int64, bool)) gauge {
	zero, ok := read()
	if !ok {
		return gauge{}
	}
	return gauge{read: read, zero: zero}
}

func (g *gauge) update() int64 {
	if g.read != nil {
		if n, ok := g.read(); ok {
			g.count = max(n-g.zero, g.count)
		}
	}
	return g.count
}

// dropCounters follows the losses that happen before a packet reaches us.
type dropCounters struct {
	mu             sync.Mutex
	kernel, device []gauge
}

func (d *dropCounters) read() (kernel, device int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for i := range d.kernel {
		kernel += d.kernel[i].update()
	}
	for i := range d.device {
		device += d.device[i].update()
	}
	return kernel, device
}

// freeze keeps the counts as they are, so that the sockets may be closed.
func (d *dropCounters) freeze() {
	kernel, device := d.read()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.kernel, d.device = []gauge{{count: kernel}}, []gauge{{count: device}}
}

func (d *dropCounters) watchSockets(sockets []*socket) {
	watched := map[int]bool{}
	for _, s := range sockets {
		d.kernel = append(d.kernel, newGauge(s.drops))
		if s.link != nil && !watched[s.link.Index] {
			watched[s.link.Index] = true
			d.device = append(d.device, newGauge(func() (int64, bool) { return interfaceDrops(s.link.Index) }))
		}
	}
}

func (d *dropCounters) watchPort(port uverbs.Address) {
	devices, _ := uverbs.Devices() // without them, there is nothing to follow
	for _, device := range devices {
		if device.Name == port.Device {
			d.device = append(d.device, newGauge(func() (int64, bool) { return portDrops(uint32(device.Index), port.Port) }))
		}
	}
}

func interfaceDrops(index int) (int64, bool) {
	link, err := netlink.LinkByIndex(index)
	if err != nil || link.Attrs().Statistics == nil {
		return 0, false
	}
	s := link.Attrs().Statistics
	return int64(s.RxMissedErrors + s.RxFifoErrors), true
}

func portDrops(device uint32, port int) (int64, bool) {
	conn, err := nldev.Dial()
	if err != nil {
		return 0, false
	}
	defer conn.Close()
	counters, err := conn.Counters(device, port)
	n, ok := counters["out_of_buffer"]
	return int64(n), ok && err == nil
}
