package capture

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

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

// Run captures observations until ctx ends, or just one with Config.Single,
// and then returns nil. A stop, like a sender's death, delivers what is known
// to be complete and ends the transfer. Run fails if senders can no longer reach
// it, and with [ErrTimeUnknown] rather than store data at a wrong time. After
// an error, Close the Receiver.
func (r *Receiver) Run(ctx context.Context) error {
	r.running.Lock()
	defer r.running.Unlock()
	if r.closing.Err() != nil {
		return fmt.Errorf("capture: %w", net.ErrClosed)
	}
	watching, stopWatching := context.WithCancel(context.WithoutCancel(ctx))
	defer stopWatching()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	defer context.AfterFunc(r.closing, stop)()
	result := make(chan error)
	go func() {
		err := r.run(ctx)
		stopWatching()
		result <- err
	}()
	unreachable := r.monitor(watching)
	stop()
	return errors.Join(unreachable, <-result)
}

func (r *Receiver) run(ctx context.Context) error {
	nextLink := func() (*link, error) { return nil, nil }
	switch {
	case r.fabric == nil:
	case r.fabric.static != nil:
		nextLink = r.fabric.static.connect
	default:
		acceptor := r.fabric.startAccepting(ctx, r.timebase.checkUnclaimed)
		defer acceptor.stop()
		nextLink = acceptor.next
	}
	if r.cfg.CPU != nil {
		runtime.LockOSThread() // for good: the pinned thread ends with this goroutine
		if err := unix.SchedSetaffinity(0, &r.cpus); err != nil {
			return fmt.Errorf("pin to CPU %d: %w", *r.cfg.CPU, err)
		}
	}
	grace, cancel := withGrace(ctx)
	defer cancel()
	before := r.sink.observations
	for {
		l, err := nextLink()
		if err != nil && ctx.Err() != nil && errors.Is(err, context.Cause(ctx)) {
			return nil
		} else if err != nil {
			return err
		}
		err = r.observe(ctx, grace, l)
		if err != nil || r.cfg.Single && r.sink.observations > before {
			return err
		}
		// After a stop, a socket may still hold further streams.
		if ctx.Err() != nil && (grace.Err() != nil || !r.hasPackets()) {
			return nil
		}
	}
}

// hasPackets reports whether the sockets have any that are not yet placed.
func (r *Receiver) hasPackets() bool {
	return len(r.strays) > 0 || slices.ContainsFunc(r.readers, func(s *socketReader) bool {
		return s.ready || s.receive() == nil && s.ready
	})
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
		return newSocketStream(r)
	default:
		return newQueueStream(r, l)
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
	err = r.receive(ctx, grace, s, l)
	if errors.Is(err, errPeerLost) || errors.Is(err, errSilent) || errors.Is(err, errNewStream) {
		slog.Warn("ending the observation with what is complete", "reason", err)
		err = nil
	}
	ended, _ := s.state()
	if l != nil {
		if ended {
			l.linger(ctx)
		}
		if stopErr := r.fabric.done(l); stopErr != nil { // the device may still write to the open blocks
			return errors.Join(err, stopErr, r.sink.end(grace, 0))
		}
	}
	before := r.sink.observations
	err = errors.Join(err, s.finish(grace))
	connected := l != nil && l.conn != nil
	if connected && err == nil && r.sink.observations == before && ctx.Err() == nil && (r.sink.opened > 0 || !r.cfg.Drop) {
		err = r.recordEmpty(grace, since)
	}
	if !ended && (connected || r.sink.observations > before) {
		r.total.Interrupted++
	}
	s.count(&r.total)
	r.publish(nil)
	return err
}

// recordEmpty makes the observation of a sender that came and sent nothing.
func (r *Receiver) recordEmpty(ctx context.Context, at time.Time) error {
	h, err := r.timebase.headerAt(at, 0)
	if err != nil {
		return err
	}
	if err := r.sink.begin(ctx, h); err != nil {
		return err
	}
	return r.sink.end(ctx, 0)
}

var errSilent = errors.New("the sender has fallen silent")

// receive steps a stream until it ends. After a stop it takes what has already
// arrived.
func (r *Receiver) receive(ctx, grace context.Context, s stream, l *link) error {
	heard := time.Now()
	for ctx.Err() == nil {
		busy, err := s.step(grace, true)
		r.publish(s)
		ended, hasRoom := s.state()
		switch {
		case err != nil || ended:
			return err
		case r.cfg.IdleTimeout <= 0:
		case busy || !hasRoom || !r.sink.begun:
			heard = time.Now()
		case time.Since(heard) > r.cfg.IdleTimeout && l == nil:
			return errSilent
		case time.Since(heard) > r.cfg.IdleTimeout:
			return cmp.Or(drainLink(grace, s, l), errSilent)
		}
	}
	if l != nil {
		return drainLink(grace, s, l)
	}
	for grace.Err() == nil {
		busy, err := s.step(grace, false)
		if ended, _ := s.state(); err != nil || ended || !busy {
			return err
		}
	}
	return nil
}

// drainLink takes all that the device has received, and so all that it has
// acknowledged. On an RC link the flushed receives show where that ends.
func drainLink(ctx context.Context, s stream, l *link) error {
	if err := l.halt(); err != nil {
		return err
	}
	acknowledges := l.data == l.control
	for start := time.Now(); ; {
		overdue := !acknowledges || time.Since(start) > tick
		busy, err := s.step(ctx, !overdue)
		if errors.Is(err, errPeerLost) {
			return nil
		}
		if ended, _ := s.state(); err != nil || ended || !busy && overdue {
			return err
		}
	}
}
