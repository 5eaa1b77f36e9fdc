// Package park waits for an event file in the runtime's poller, so that a
// waiter costs a goroutine rather than a thread.
package park

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// File is a descriptor that becomes readable when it has an event. Waiters
// take turns, and Close wakes them all.
type File struct {
	file *os.File
	conn syscall.RawConn
	read func(fd uintptr, p []byte) (int, error)

	turn      chan struct{} // holds a token while a waiter owns the fields below
	buffer    []byte
	count     int
	readErr   error
	tryRead   func(fd uintptr) bool
	closed    chan struct{}
	closeOnce sync.Once

	mu      sync.Mutex
	watched <-chan struct{} // the Done channel that already interrupts a wait
	unwatch func() bool
}

// New takes over fd, and closes it if it fails.
func New(fd int, name string) (*File, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	f := &File{file: os.NewFile(uintptr(fd), name), read: readPlain, turn: make(chan struct{}, 1), closed: make(chan struct{})}
	f.tryRead = func(fd uintptr) bool {
		f.count, f.readErr = f.read(fd, f.buffer)
		return !errors.Is(f.readErr, unix.EAGAIN)
	}
	var err error
	if f.conn, err = f.file.SyscallConn(); err != nil {
		return nil, errors.Join(err, f.file.Close())
	}
	return f, nil
}

// Read waits for one read to succeed.
func (f *File) Read(ctx context.Context, p []byte) (int, error) {
	if err := f.takeTurn(ctx); err != nil {
		return 0, err
	}
	defer f.endTurn()
	f.buffer = p
	if err := f.wait(ctx, f.tryRead); err != nil {
		return 0, err
	}
	return max(f.count, 0), f.readErr
}

// Until calls try now and whenever the file becomes readable, until it returns
// true. It fails with the context's error or net.ErrClosed.
func (f *File) Until(ctx context.Context, try func(fd uintptr) bool) error {
	if err := f.takeTurn(ctx); err != nil {
		return err
	}
	defer f.endTurn()
	return f.wait(ctx, try)
}

// Control calls use with the descriptor, which stays open meanwhile.
func (f *File) Control(use func(fd uintptr)) error {
	if f.conn.Control(use) != nil {
		return net.ErrClosed
	}
	return nil
}

func (f *File) takeTurn(ctx context.Context) error {
	select {
	case f.turn <- struct{}{}:
		return nil
	default:
	}
	select {
	case f.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (f *File) endTurn() { <-f.turn }

func (f *File) wait(ctx context.Context, try func(fd uintptr) bool) error {
	f.watch(ctx)
	for {
		if err := ctx.Err(); err != nil {
			return err
		}
		err := f.conn.Read(try)
		if err == nil {
			return nil
		}
		if f.isClosed() {
			return net.ErrClosed
		}
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			// The poller refuses a file that has reported an error, as that of a
			// removed card does. Only the file can say which.
			done := false
			if closed := f.Control(func(fd uintptr) { done = try(fd) }); closed != nil || done {
				return closed
			}
			return err
		}
		// This context or an earlier one has ended. Clearing the deadline
		// before looking at ctx again can't lose a cancellation.
		_ = f.file.SetReadDeadline(time.Time{}) // fails only after Close
	}
}

// watch makes the end of ctx interrupt a wait. The watch outlives the wait, so
// that a loop under one context allocates only once.
func (f *File) watch(ctx context.Context) {
	done := ctx.Done()
	if done == nil {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if done == f.watched || f.isClosed() {
		return
	}
	if f.unwatch != nil {
		f.unwatch()
	}
	f.watched = done
	f.unwatch = context.AfterFunc(ctx, func() { _ = f.file.SetReadDeadline(time.Unix(1, 0)) })
}

func (f *File) isClosed() bool {
	select {
	case <-f.closed:
		return true
	default:
		return false
	}
}

// Close wakes the waiters, and returns once the descriptor is closed.
func (f *File) Close() error {
	var err error
	f.closeOnce.Do(func() {
		close(f.closed)
		f.mu.Lock()
		if f.unwatch != nil {
			f.unwatch()
		}
		f.mu.Unlock()
		err = f.file.Close()
	})
	return err
}
