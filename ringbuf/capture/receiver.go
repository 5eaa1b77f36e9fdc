package capture

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/capture/internal/place"
)

// A Receiver captures streams into a ring, one at a time.
type Receiver struct {
	cfg      Config
	format   *Format
	layout   layout
	addrs    []netip.AddrPort
	endpoint Endpoint
	cpus     unix.CPUSet

	sink     *sink
	timebase *timebase
	fabric   *fabric   // nil in ModeUDP
	sockets  []*socket // in ModeRaw they only hold the ports and the groups
	readers  []*socketReader
	ready    stream         // has its receives posted before Run
	strays   []place.Packet // ended the last observation, and begin the next

	drops          dropCounters
	routes         *netlink.Handle
	reachChecks    []reachCheck
	warnedOfLength bool

	closing context.Context
	close   context.CancelFunc
	running sync.Mutex
	closed  bool

	total Stats // of the streams that have ended
	mu    sync.Mutex
	stats Stats
}

// Listen waits to become the ring's writer, and gets ready for a sender at
// "host:port". In the UDP modes the host may be a multicast group. The context
// covers only this call. It fails with [ErrTimeUnknown] if the ring has had data
// under the header's UTC_START, and nothing says how much later the next is.
func Listen(ctx context.Context, address string, ring *ringbuf.Ring, cfg Config) (_ *Receiver, err error) {
	cfg.setDefaults()
	if err := cfg.check(ring); err != nil {
		return nil, err
	}
	r := &Receiver{cfg: cfg, format: cfg.format()}
	if r.layout, err = cfg.layout(ring, r.format); err != nil {
		return nil, err
	}
	if err := r.chooseCPU(); err != nil {
		return nil, err
	}
	if r.sink, err = lockSink(ctx, ring, cfg.OnGap); err != nil {
		return nil, err
	}
	r.closing, r.close = context.WithCancel(context.WithoutCancel(ctx))
	if err := r.open(ctx, address); err != nil {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

func (r *Receiver) chooseCPU() error {
	if r.cfg.CPU == nil {
		return nil
	}
	var allowed unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return fmt.Errorf("sched_getaffinity: %w", err)
	}
	if cpu := *r.cfg.CPU; cpu < 0 || !allowed.IsSet(cpu) {
		return invalid("CPU %d is not among the %d that this process may use", cpu, allowed.Count())
	}
	r.cpus.Set(*r.cfg.CPU)
	return nil
}

func (r *Receiver) open(ctx context.Context, address string) error {
	past, err := r.sink.writer.Past()
	if err != nil {
		return err
	}
	if r.timebase, err = newTimebase(&r.cfg, r.format, r.layout.placeSize, past); err != nil {
		return err
	}
	if r.cfg.Mode.isUDP() {
		if err := r.openSockets(ctx, append([]string{address}, r.cfg.MoreAddresses...)); err != nil {
			return err
		}
	}
	if r.cfg.Mode != ModeUDP {
		return r.openFabric(ctx, address)
	}
	// Only a hint: without it the first lap of the ring takes the page faults.
	_ = unix.Madvise(r.sink.memory, unix.MADV_POPULATE_WRITE)
	r.drops.watchSockets(r.sockets)
	for i := range r.sockets {
		r.readers = append(r.readers, newSocketReader(r, i))
	}
	return nil
}

func (r *Receiver) openSockets(ctx context.Context, addresses []string) error {
	for _, address := range addresses {
		s, err := listenUDP(ctx, address, &r.cfg)
		if err != nil {
			return err
		}
		r.sockets = append(r.sockets, s)
		if slices.Contains(r.addrs, s.addr) {
			return invalid("%v is given twice", s.addr)
		}
		r.addrs = append(r.addrs, s.addr)
		if err := r.watchSocket(s); err != nil {
			return err
		}
	}
	return nil
}

func (r *Receiver) openFabric(ctx context.Context, address string) error {
	r.fabric = newFabric(&r.cfg, r.sink.ring, r.layout)
	if r.cfg.Static == nil && r.cfg.Mode != ModeRaw {
		local, err := r.fabric.listen(ctx, address)
		if err == nil {
			r.drops.watchPort(local)
			r.addrs = append(r.addrs, r.fabric.listener.Addr())
		}
		return err
	}
	if r.cfg.Static != nil {
		addr, err := firstThatWorks(ctx, address, func(addr netip.AddrPort, _ bool) (netip.AddrPort, error) {
			_, err := r.fabric.choose(addr.Addr())
			return addr, err
		})
		if err != nil {
			return err
		}
		r.addrs = append(r.addrs, addr)
	}
	local, err := r.fabric.openStatic(r.addrs)
	if err != nil {
		return err
	}
	r.drops.watchPort(local)
	r.watchGID(local)
	if r.cfg.Static != nil {
		r.endpoint = r.fabric.endpoint()
	}
	r.ready, err = r.newStream(r.fabric.static.link)
	return err
}

// Addr returns the first address that is listened on.
func (r *Receiver) Addr() netip.AddrPort { return r.addrs[0] }

// Addrs returns all addresses that are listened on.
func (r *Receiver) Addrs() []netip.AddrPort { return slices.Clone(r.addrs) }

// Endpoint returns what the sender must be told, if Config.Static was set.
func (r *Receiver) Endpoint() Endpoint { return r.endpoint }

// Close stops Run, waits for it, and gives up the ring's writer lock.
func (r *Receiver) Close() (err error) {
	r.close()
	r.running.Lock()
	defer r.running.Unlock()
	if r.closed {
		return nil
	}
	r.closed = true
	r.drops.freeze()
	if r.fabric != nil {
		err = r.fabric.Close()
	}
	for _, s := range r.sockets {
		err = errors.Join(err, s.close())
	}
	if r.routes != nil {
		r.routes.Close()
	}
	return errors.Join(err, r.sink.writer.Close())
}
