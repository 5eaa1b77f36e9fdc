package uverbs

import (
	"cmp"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// closeRank orders the dependants of an object for closing: a window pins its
// queue pair and its region, and a queue pair may still be using a region.
type closeRank uint8

const (
	rankWindow closeRank = iota
	rankQP
	rankOther
)

// lifetime makes closing safe. Commands on an object run between enter and
// leave, and Close waits for them, since the kernel reuses handles at once.
// The data path is shut out by the queues' own locks instead.
type lifetime struct {
	rank closeRank
	// release destroys the kernel's object. Cause is what later calls return.
	release func(cause error) error
	// free, if set, gives up memory that the user may still hold. Removal of
	// the device releases objects, but only Close frees them.
	free func() error

	mu       sync.Mutex
	refusal  error
	parents  []*lifetime
	children map[*lifetime]struct{}
	users    sync.WaitGroup

	ending          sync.Mutex
	released, ended bool
}

// errStillInUse is wrapped by a release that left the object as it was.
var errStillInUse = errors.New("still in use")

// enter holds all the objects open until leave, or none of them.
func enter(objects ...*lifetime) error {
	for i, l := range objects {
		l.mu.Lock()
		refusal := l.refusal
		if refusal == nil {
			l.users.Add(1)
		}
		l.mu.Unlock()
		if refusal != nil {
			leave(objects[:i]...)
			return refusal
		}
	}
	return nil
}

func leave(objects ...*lifetime) {
	for _, l := range objects {
		l.users.Done()
	}
}

// use runs a command while the objects are held open.
func use(command func() error, objects ...*lifetime) error {
	if err := enter(objects...); err != nil {
		return err
	}
	defer leave(objects...)
	return command()
}

// dependOn replaces the objects whose closing closes l. They must be entered.
func (l *lifetime) dependOn(parents ...*lifetime) {
	l.mu.Lock()
	old := l.parents
	l.parents = parents
	l.mu.Unlock()
	for _, parent := range parents {
		parent.mu.Lock()
		if parent.children == nil {
			parent.children = map[*lifetime]struct{}{}
		}
		parent.children[l] = struct{}{}
		parent.mu.Unlock()
	}
	for _, parent := range old {
		if !slices.Contains(parents, parent) {
			parent.mu.Lock()
			delete(parent.children, l)
			parent.mu.Unlock()
		}
	}
}

func (l *lifetime) close() error { return l.end(net.ErrClosed) }

// end releases l and its dependants. If the cause is net.ErrClosed, it also
// frees them.
func (l *lifetime) end(cause error) error {
	l.ending.Lock()
	defer l.ending.Unlock()
	if l.ended {
		return nil
	}
	l.refuse(cause)
	l.users.Wait()

	var errs []error
	for _, child := range l.dependants() {
		errs = append(errs, child.end(cause))
	}
	if !l.released {
		err := l.release(cause)
		if errors.Is(err, errStillInUse) && errors.Is(cause, net.ErrClosed) {
			l.refuse(nil)
			return err
		}
		l.released = true
		if !errors.Is(err, unix.EIO) { // a removed card has destroyed it already
			errs = append(errs, err)
		}
	}
	if errors.Is(cause, net.ErrClosed) {
		l.ended = true
		if l.free != nil {
			errs = append(errs, l.free())
		}
		l.dependOn()
	}
	return errors.Join(errs...)
}

func (l *lifetime) refuse(cause error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.refusal = cause
}

func (l *lifetime) dependants() []*lifetime {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.SortedFunc(maps.Keys(l.children), func(a, b *lifetime) int { return cmp.Compare(a.rank, b.rank) })
}
