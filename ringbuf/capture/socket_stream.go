package capture

import (
	"context"
	"errors"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// socketRound is the most packets placed before blocks are published.
	socketRound = 256

	// burstWait is the longest pause within a stream that counts as busy.
	burstWait = time.Millisecond
)

// A socketStream takes packets from UDP sockets. It merges them by time, so
// that a backlog in one socket doesn't make another's packets late.
type socketStream struct {
	*assembler
	polls []unix.PollFd // by reader
}

func newSocketStream(r *Receiver) (stream, error) {
	s := &socketStream{assembler: newAssembler(r, 1, nil), polls: make([]unix.PollFd, len(r.readers))}
	strays := r.strays
	r.strays = nil
	for _, packet := range strays {
		if err := s.take(&receivedPacket{Packet: packet}); err != nil {
			return nil, err
		}
	}
	clear(s.addresses) // strays don't say where they came to
	s.heard = time.Now()
	return s, nil
}

func (s *socketStream) state() (ended, hasRoom bool) { return s.ended, !s.placer.Backlogged() }

func (s *socketStream) step(ctx context.Context, wait bool) (bool, error) {
	if s.placer.Backlogged() {
		if err := s.sink.await(s.ticker.next(ctx)); err != nil {
			return false, err
		}
		return true, s.advance(ctx, true)
	}
	if err := s.receive(wait); err != nil {
		return false, err
	}
	taken := 0
	for taken < socketRound && !s.ended && !s.placer.Backlogged() && s.placer.Broken() == nil {
		reader := s.earliest()
		if reader == nil {
			break
		}
		taken++
		if err := s.take(&reader.next); err != nil {
			return true, err
		}
		reader.advance()
		if !reader.ready { // its socket may have more, from before the others' packets
			break
		}
	}
	return taken > 0, s.advance(ctx, taken > 0)
}

func (s *socketStream) take(p *receivedPacket) error {
	if ok, err := s.admit(p); !ok {
		return err
	}
	err := s.placer.Put(&p.Packet)
	s.noteSending(p.address)
	return err
}

// receive reads each socket whose packets have all been taken. If wait is set
// and there are none at all, it waits for a tick at most.
func (s *socketStream) receive(wait bool) error {
	if only := s.readers[0]; len(s.readers) == 1 && !only.ready && only.backlog { // spare a busy socket the poll
		if err := only.receive(); only.ready || err != nil {
			return err
		}
	}
	for {
		found, err := s.poll(wait && s.earliest() == nil)
		if !found || err != nil {
			return err
		}
		wait = false
	}
}

// poll reads the sockets that are due and have packets, and reports whether
// there were any.
func (s *socketStream) poll(wait bool) (found bool, err error) {
	due := false
	for i, reader := range s.readers {
		s.polls[i] = unix.PollFd{Fd: -1}
		if !reader.ready {
			s.polls[i] = unix.PollFd{Fd: int32(reader.fd), Events: unix.POLLIN}
			due = true
		}
	}
	if !due {
		return false, nil
	}
	if err := pollSockets(s.polls, wait); err != nil {
		return false, err
	}
	for i, reader := range s.readers {
		if s.polls[i].Revents == 0 {
			continue
		}
		if err := reader.receive(); err != nil {
			return false, err
		}
		found = found || reader.ready
	}
	return found, nil
}

// pollSockets waits first without telling the runtime. It would otherwise hand
// this thread's work on between any two bursts, which costs as much as they do.
func pollSockets(polls []unix.PollFd, wait bool) error {
	var timeout unix.Timespec
	if wait {
		timeout = unix.NsecToTimespec(int64(burstWait))
	}
	n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&polls[0])), uintptr(len(polls)), uintptr(unsafe.Pointer(&timeout)), 0, 0, 0)
	var err error
	if errno != 0 {
		err = errno
	} else if n == 0 && wait {
		timeout = unix.NsecToTimespec(int64(tick))
		_, err = unix.Ppoll(polls, &timeout, nil)
	}
	if errors.Is(err, unix.EINTR) {
		return nil
	}
	return os.NewSyscallError("ppoll", err)
}

// earliest returns the reader whose packet is to be taken next, if any has one.
func (s *socketStream) earliest() *socketReader {
	var best *socketReader
	for _, reader := range s.readers {
		switch {
		case !reader.ready:
		case reader.next.err != nil:
			return reader
		case best == nil || int64((reader.next.Number-best.next.Number)<<(64-best.next.Bits)) < 0:
			best = reader
		}
	}
	return best
}

func (s *socketStream) finish(ctx context.Context) error {
	if !s.cfg.Single && errors.Is(s.explainBreak(s.placer.Broken()), errNewStream) {
		s.strays = s.placer.TakeStrays()
	}
	stalled := ctx.Err() != nil && s.placer.Backlogged()
	err := s.assembler.finish(ctx)
	if stalled {
		err = errors.Join(err, s.dropQueued())
	}
	return err
}

// dropQueued counts the packets that a stop on a full ring leaves in the
// sockets. It is bounded, since the sender may go on.
func (s *socketStream) dropQueued() error {
	for start := time.Now(); time.Since(start) < stopGrace; {
		if err := s.receive(false); err != nil {
			return err
		}
		reader := s.earliest()
		if reader == nil {
			break
		}
		for ; reader.ready; reader.advance() {
			if reader.next.err == nil {
				s.placer.Dropped++
			}
		}
	}
	return nil
}
