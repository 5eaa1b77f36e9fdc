//go:build linux

package shmipc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A Segment is a process's membership of a named segment, as a client, a server
// or both. It is safe for concurrent use; one for each process is enough.
type Segment struct {
	view
	name string
	cfg  Config
	file segmentFile
	id   memberID
	self *member

	client client
	server server

	ended      context.Context // by Close, or by corruption
	cancel     context.CancelCauseFunc
	hasEnded   atomic.Bool // the same as ended, and cheaper to ask
	background sync.WaitGroup
	closeOnce  sync.Once

	_ [line]byte
	// users counts those who touch the mapping, under usersClosed. The last
	// to leave after Close unmaps it.
	users atomic.Int64
	_     [line]byte
}

const usersClosed = 1 << 62

// Open joins the segment called name, and creates it if no process has it open.
// The context covers only the opening.
func Open(ctx context.Context, name string, cfg Config) (*Segment, error) {
	s, err := open(ctx, name, cfg)
	if err != nil {
		return nil, fmt.Errorf("shmipc: open %q: %w", name, err)
	}
	return s, nil
}

func open(ctx context.Context, name string, cfg Config) (*Segment, error) {
	path, err := segmentPath(cfg.Dir, name)
	if err = cmp.Or(err, cfg.validate(), ctx.Err()); err != nil {
		return nil, err
	}
	cfg.Timeout = cmp.Or(cfg.Timeout, defaultTimeout)
	cfg.Spin = cmp.Or(cfg.Spin, defaultSpin)
	cfg.MaxHandlers = cmp.Or(cfg.MaxHandlers, defaultHandlers)
	if _, bounded := ctx.Deadline(); !bounded && cfg.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, cfg.Timeout)
		defer cancel()
	}
	file, l, err := attach(ctx, path, cfg)
	if err != nil {
		return nil, err
	}
	mem, err := unix.Mmap(int(file.Fd()), 0, int(l.at.End), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, errors.Join(os.NewSyscallError("mmap", err), file.close())
	}
	s := &Segment{view: newView(l, mem), name: name, cfg: cfg, file: file}
	s.ended, s.cancel = context.WithCancelCause(context.Background())
	if err := s.guarded(s.join); err != nil {
		s.end(err)
		return nil, errors.Join(err, unix.Munmap(mem), file.close())
	}
	s.users.Store(1)
	s.client.init(s)
	s.server.init(s)
	s.start(s.monitor)
	s.start(s.client.wakeSleepers)
	return s, nil
}

// Geometry returns the segment's actual sizes.
func (s *Segment) Geometry() Geometry { return s.size }

// Done is closed when the segment has been closed or found corrupt.
func (s *Segment) Done() <-chan struct{} { return s.ended.Done() }

// Err is nil until Done is closed, and then matches [net.ErrClosed] or [ErrCorrupt].
func (s *Segment) Err() error { return context.Cause(s.ended) }

// Close withdraws this member's ids, fails its calls, cancels its handlers'
// contexts and waits for the handlers to return, so a handler must not call it.
// The last process to close a segment removes it.
func (s *Segment) Close() (err error) {
	s.closeOnce.Do(func() {
		s.end(errClosed)
		s.server.withdrawAll()
		_ = s.guarded(func() error { // in a truncated file, sleepers time out instead
			s.self.requests.wake()
			s.self.replies.wake()
			return nil
		})
		s.background.Wait()
		s.users.Add(usersClosed)
		err = s.exit()
	})
	return err
}

func (s *Segment) end(cause error) {
	s.cancel(cause)
	s.hasEnded.Store(true)
}

// enter keeps the mapping in place until exit, unless it returns an error.
func (s *Segment) enter() error {
	for {
		users := s.users.Load()
		if users >= usersClosed || s.hasEnded.Load() {
			return s.Err()
		}
		if s.users.CompareAndSwap(users, users+1) {
			return nil
		}
	}
}

func (s *Segment) exit() error {
	if s.users.Add(-1) != usersClosed {
		return nil
	}
	return s.leave()
}

func (s *Segment) leave() error {
	_ = s.guarded(func() error { s.retire(s.id); return nil }) // a truncated segment has nothing to give back
	return errors.Join(unix.Munmap(s.mem), s.file.close())
}

// start runs f in a goroutine that Close waits for.
func (s *Segment) start(f func()) {
	s.background.Go(func() {
		_ = s.guarded(func() error { f(); return nil }) // Err reports a fault
	})
}

// guarded runs f, and turns a fault in the mapping into ErrCorrupt.
func (s *Segment) guarded(f func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if r := recover(); r != nil {
			err = s.faulted(r)
		}
	}()
	return f()
}

// faulted ends the segment if a recovered panic is a fault in it, and otherwise
// panics again.
func (s *Segment) faulted(recovered any) error {
	if !s.isFault(recovered) {
		panic(recovered)
	}
	err := corruptf("its file was truncated")
	s.end(err)
	return err
}

func (s *Segment) isFault(recovered any) bool {
	fault, ok := recovered.(interface{ Addr() uintptr })
	return ok && s.contains(fault.Addr())
}
