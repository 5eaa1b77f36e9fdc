package capture

import (
	"net"
	"net/netip"
	"sync"
	"unsafe"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/nldev"
	"github.com/goverbs/goverbs/uverbs"
)

// Stats counts a Receiver's work since Listen. In ModeWrite, a block counts as
// a packet.
type Stats struct {
	Observations int64 `json:"observations"` // ended
	Interrupted  int64 `json:"interrupted"`  // streams that their sender did not end
	Bytes        int64 `json:"bytes"`        // published, zeros included

	Packets int64 `json:"packets"` // put in the ring
	Moved   int64 `json:"moved"`   // those of them that had to be copied
	Missing int64 `json:"missing"` // places filled with zeros

	// Lost counts packets that the sender's end mark counted, and that have
	// neither a place nor another counter: any that never came if there are
	// no sequence numbers, and otherwise those before the first to arrive.
	Lost int64 `json:"lost"`

	// Packets that arrived and were left out.
	Dropped     int64 `json:"dropped"` // the ring was full
	Late        int64 `json:"late"`    // their block was already published
	Duplicates  int64 `json:"duplicates"`
	WrongLength int64 `json:"wrong_length"`
	Stray       int64 `json:"stray"` // their number was far from the stream's

	// KernelDrops counts datagrams for which the socket had no room.
	KernelDrops int64 `json:"kernel_drops"`

	// DeviceDrops counts packets, of any program, for which the port had no
	// buffer. Soft-RoCE doesn't count them.
	DeviceDrops int64 `json:"device_drops"`
}

// Stats returns the counters. It may be called at any time, from anywhere.
func (r *Receiver) Stats() Stats {
	r.mu.Lock()
	s := r.stats
	r.mu.Unlock()
	s.KernelDrops, s.DeviceDrops = r.drops.read()
	return s
}

func (r *Receiver) publish(current stream) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stats = r.total
	r.stats.Observations, r.stats.Bytes = r.sink.observations, r.sink.bytes
	if current != nil {
		current.count(&r.stats)
	}
}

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
	kernel, device gauge
}

func (d *dropCounters) read() (kernel, device int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.kernel.update(), d.device.update()
}

func (d *dropCounters) freeze() {
	d.read()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.kernel.read, d.device.read = nil, nil
}

func (d *dropCounters) watchSocket(socket *net.UDPConn, addrs ...netip.Addr) {
	d.kernel = newGauge(func() (int64, bool) { return socketDrops(socket) })
	for _, addr := range addrs {
		if link, err := interfaceWith(addr); err == nil {
			d.device = newGauge(func() (int64, bool) { return interfaceDrops(link.Index) })
		}
	}
}

func (d *dropCounters) watchPort(port uverbs.Address) {
	devices, _ := uverbs.Devices() // without them, there is nothing to follow
	for _, device := range devices {
		if device.Name == port.Device {
			d.device = newGauge(func() (int64, bool) { return portDrops(uint32(device.Index), port.Port) })
		}
	}
}

func socketDrops(socket *net.UDPConn) (int64, bool) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return 0, false
	}
	var info [unix.SK_MEMINFO_VARS]uint32
	var errno unix.Errno
	err = raw.Control(func(fd uintptr) {
		size := uint32(unsafe.Sizeof(info))
		_, _, errno = unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_MEMINFO,
			uintptr(unsafe.Pointer(&info)), uintptr(unsafe.Pointer(&size)), 0)
	})
	return int64(info[unix.SK_MEMINFO_DROPS]), err == nil && errno == 0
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
