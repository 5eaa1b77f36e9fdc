package capture

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/uverbs"
)

// A Receiver captures streams into a ring, one at a time.
type Receiver struct {
	cfg      Config
	layout   layout
	addr     netip.AddrPort
	endpoint Endpoint
	cpus     unix.CPUSet

	sink   *sink
	fabric *fabric      // nil in ModeUDP
	socket *net.UDPConn // in ModeRaw it only holds the port and the group
	ready  stream       // has its receives posted before Run
	drops  dropCounters

	closing context.Context
	close   context.CancelFunc
	running sync.Mutex
	closed  bool

	total Stats // of the streams that have ended
	mu    sync.Mutex
	stats Stats
}

// A stream is one observation on its way in.
type stream interface {
	// step offers the sender room, and takes what has arrived, waiting for a
	// tick at most. It reports whether there was anything.
	step(ctx context.Context, wait bool) (bool, error)

	// state says whether the sender has ended the stream, and whether it now
	// has room to send.
	state() (ended, hasRoom bool)

	// finish delivers what is complete, once the device has let go.
	finish(ctx context.Context) error

	count(*Stats)
}

// Listen waits to become the ring's writer, and gets ready for a sender at
// "host:port". In the UDP modes the host may be a multicast group. The context
// covers only this call.
func Listen(ctx context.Context, address string, ring *ringbuf.Ring, cfg Config) (_ *Receiver, err error) {
	cfg.PacketSize = cmp.Or(cfg.PacketSize, DefaultPacketSize)
	if cfg.IdleTimeout == 0 && (cfg.Static != nil || cfg.Mode.isUDP()) {
		cfg.IdleTimeout = defaultIdle
	}
	r := &Receiver{cfg: cfg}
	if r.layout, err = cfg.layout(ring); err != nil {
		return nil, err
	}
	if err := r.chooseCPU(); err != nil {
		return nil, err
	}
	if r.sink, err = lockSink(ctx, ring, cfg.Header); err != nil {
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

func (r *Receiver) open(ctx context.Context, address string) (err error) {
	switch {
	case r.cfg.Mode.isUDP():
		r.socket, r.addr, err = listenUDP(ctx, address, &r.cfg)
	case r.cfg.Static != nil:
		r.addr, err = resolve(ctx, address)
	}
	if err != nil {
		return err
	}
	if r.cfg.Mode == ModeUDP {
		r.drops.watchSocket(r.socket, r.addr.Addr(), r.cfg.Device.Source)
		return nil
	}
	r.fabric = &fabric{cfg: &r.cfg, ring: r.sink.ring, layout: r.layout}
	var local uverbs.Address
	if r.addr.IsValid() {
		local, err = r.fabric.openStatic(r.addr)
	} else {
		local, err = r.fabric.listen(ctx, address)
	}
	if err != nil {
		return err
	}
	r.drops.watchPort(local)
	if r.fabric.static == nil {
		r.addr = r.fabric.listener.Addr()
		return nil
	}
	if r.cfg.Static != nil {
		r.endpoint = r.fabric.endpoint()
	}
	r.ready, err = r.newStream(r.fabric.static.link)
	return err
}

// Addr returns the address that is listened on.
func (r *Receiver) Addr() netip.AddrPort { return r.addr }

// Endpoint returns what the sender must be told, if Config.Static was set.
func (r *Receiver) Endpoint() Endpoint { return r.endpoint }

// Run captures observations until ctx ends, or just one with Config.Single,
// and then returns nil. A stop, like a sender's death, delivers what is known
// to be complete and ends the transfer. After an error, Close the Receiver.
func (r *Receiver) Run(ctx context.Context) error {
	r.running.Lock()
	defer r.running.Unlock()
	if r.closing.Err() != nil {
		return fmt.Errorf("capture: %w", net.ErrClosed)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(r.closing, cancel)()
	result := make(chan error)
	go func() { result <- r.run(ctx) }()
	return <-result
}

func (r *Receiver) run(ctx context.Context) error {
	if r.cfg.CPU != nil {
		runtime.LockOSThread() // for good: the pinned thread ends with this goroutine
		if err := unix.SchedSetaffinity(0, &r.cpus); err != nil {
			return fmt.Errorf("pin to CPU %d: %w", *r.cfg.CPU, err)
		}
	}
	grace, cancel := withGrace(ctx)
	defer cancel()
	for before, first := r.sink.observations, true; first || ctx.Err() == nil; first = false {
		var l *link
		if r.fabric != nil {
			var err error
			if l, err = r.fabric.next(ctx); ctx.Err() != nil && isTimeout(err) {
				break
			} else if err != nil {
				return err
			}
		}
		if err := r.observe(ctx, grace, l); err != nil || r.cfg.Single && r.sink.observations > before {
			return err
		}
	}
	return nil
}

func (r *Receiver) newStream(l *link) (stream, error) {
	if s := r.ready; s != nil {
		r.ready = nil
		return s, nil
	}
	switch r.cfg.Mode {
	case ModeWrite:
		return newBlockStream(r, l)
	case ModeUDP:
		source, err := newSocketSource(r)
		if err != nil {
			return nil, err
		}
		return newPacketStream(r, source)
	default:
		source, err := newQueueSource(r, l)
		if err != nil {
			return nil, err
		}
		return newPacketStream(r, source)
	}
}

// observe captures one stream. The link is nil in ModeUDP.
func (r *Receiver) observe(ctx, grace context.Context, l *link) error {
	since := time.Now()
	s, err := r.newStream(l)
	if err != nil {
		if l != nil {
			err = errors.Join(err, r.fabric.done(l))
		}
		return err
	}
	err = r.receive(ctx, grace, s)
	ended, _ := s.state()
	if errors.Is(err, errPeerLost) || errors.Is(err, errSilent) || errors.Is(err, errRestarted) {
		slog.Warn("ending the observation with what is complete", "reason", err)
		err = nil
	}
	if !ended && (r.sink.begun || l != nil && l.conn != nil) {
		r.total.Interrupted++
	}
	if l != nil {
		if ended {
			l.linger(ctx)
		}
		if stopErr := r.fabric.done(l); stopErr != nil { // the device may still write to the open blocks
			return errors.Join(err, stopErr, r.sink.end(grace, 0))
		}
		if l.conn != nil && err == nil { // a sender that came and sent nothing
			err = r.sink.begin(grace, since, 0)
		}
	}
	err = errors.Join(err, s.finish(grace))
	s.count(&r.total)
	r.publish(nil)
	return err
}

var (
	errSilent    = errors.New("the sender has fallen silent")
	errRestarted = errors.New("the sender's sequence numbers have jumped, as after a restart")
)

// receive steps a stream until it ends. After a stop it takes what has already
// arrived.
func (r *Receiver) receive(ctx, grace context.Context, s stream) error {
	heard := time.Now()
	for {
		stopping := ctx.Err() != nil
		busy, err := s.step(grace, !stopping)
		r.publish(s)
		ended, hasRoom := s.state()
		switch {
		case err != nil || ended || stopping && !busy || grace.Err() != nil:
			return err
		case r.cfg.IdleTimeout <= 0:
		case busy || !hasRoom || !r.sink.begun:
			heard = time.Now()
		case time.Since(heard) > r.cfg.IdleTimeout:
			return errSilent
		}
	}
}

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
	if r.socket != nil {
		err = errors.Join(err, r.socket.Close())
	}
	return errors.Join(err, r.sink.writer.Close())
}
