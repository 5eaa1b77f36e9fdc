package ringbuf

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"sync"
	"sync/atomic"
)

var (
	// ErrDestroyed means that the ring was removed while in use.
	ErrDestroyed = errors.New("the ring has been destroyed")

	// ErrDamaged means that the ring's shared state contradicts itself beyond
	// repair. The remedy is to destroy the ring and create it again.
	ErrDamaged = errors.New("the ring is damaged, and must be destroyed and created again")

	// ErrFull is returned by [Writer.TryNext] when it would have to wait.
	ErrFull = errors.New("the ring is full")

	errClosed = fmt.Errorf("ring: %w", closedError{})
)

// closedError matches net.ErrClosed, without its talk of networks.
type closedError struct{}

func (closedError) Error() string        { return "use after Close" }
func (closedError) Is(target error) bool { return target == net.ErrClosed }

// A Block is a part of the ring, lent to its writer or to a reader.
type Block struct {
	// Data is the shared memory itself. It is the borrower's until Commit,
	// End, Release or Close, and a reader must not change it.
	Data []byte

	Number uint64 // counts blocks since the ring was made
	Slot   int    // Number modulo the number of blocks

	// Offset is the place of Data in its transfer, for readers and viewers.
	// It is -1 where the ring no longer records where the transfer began.
	Offset int64

	// Last tells a reader or viewer that the transfer ends with this block,
	// which may be empty.
	Last bool
}

// A Ring is an attachment to a ring. It takes no part in the flow of data
// until it is locked for writing or reading. It is safe for concurrent use, as
// are its Writers, Readers and Viewers.
type Ring struct {
	key     Key
	m       *mapping
	headers *Ring
	closed  atomic.Bool

	mu    sync.Mutex
	users int // the Ring itself until Close, and all that still use m
}

// Attach connects to the ring at key, and to its header ring if it has one.
// If there is no ring the error matches fs.ErrNotExist; for the layouts of
// PSRDADA before 2020, and for rings on a GPU, errors.ErrUnsupported.
func Attach(key Key) (*Ring, error) {
	r, err := attachOne(key)
	if err != nil {
		return nil, err
	}
	if r.headers, err = attachOne(key + 1); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, errors.Join(err, r.Close())
	}
	return r, nil
}

func attachOne(key Key) (*Ring, error) {
	m, err := mapRing(key)
	if err != nil {
		return nil, fmt.Errorf("attach ring %v: %w", key, err)
	}
	return &Ring{key: key, m: m, users: 1}, nil
}

// Key returns the ring's key.
func (r *Ring) Key() Key { return r.key }

// BlockSize returns the number of bytes in a block.
func (r *Ring) BlockSize() int { return r.m.blockSize }

// Blocks returns the number of blocks.
func (r *Ring) Blocks() int { return r.m.blocks }

// Headers returns the header ring, or nil if there is none. It is closed
// together with r.
func (r *Ring) Headers() *Ring { return r.headers }

// Memory returns all blocks as one range, for registering with a device. The
// block in slot i starts at i times [Ring.Stride]. The range is valid until the
// Ring and all its Writers, Readers and Viewers are closed.
func (r *Ring) Memory() []byte {
	if r.closed.Load() {
		return nil
	}
	return r.m.memory
}

// Stride returns the distance between blocks in [Ring.Memory]: the block size
// rounded up to whole pages.
func (r *Ring) Stride() int { return r.m.stride }

// Close detaches from the ring, which lives on. Calls on its Writers, Readers
// and Viewers fail from now on, waiting ones too, but each keeps its lock and
// its blocks until it is closed itself.
func (r *Ring) Close() error {
	if r.closed.Swap(true) {
		return nil
	}
	err := r.leave()
	if r.headers != nil {
		err = errors.Join(err, r.headers.Close())
	}
	return err
}

// enter keeps the mapping in place until the matching leave.
func (r *Ring) enter() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed.Load() {
		return errClosed
	}
	r.users++
	return nil
}

func (r *Ring) leave() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.users--
	if r.users > 0 {
		return nil
	}
	return r.m.unmap()
}

// A member is what Writers, Readers and Viewers share: a hold on the mapping,
// and waits that end on Close.
type member struct {
	ring   *Ring
	m      *mapping
	gaps   gapTable
	closed atomic.Bool
}

func (p *member) join(r *Ring) error {
	p.ring, p.m = r, r.m
	return r.enter()
}

func (p *member) usable() error {
	if p.closed.Load() || p.ring.closed.Load() {
		return errClosed
	}
	return nil
}

// mayWait says why a wait must end, if it must.
func (p *member) mayWait(ctx context.Context) error {
	if err := p.usable(); err != nil {
		return err
	}
	return ctx.Err()
}

// take applies op, waiting for as long as it has to.
func (p *member) take(ctx context.Context, set semSet, op semOp) error {
	if done, err := set.try(op); done || err != nil {
		return err
	}
	return p.sleep(ctx, set, op)
}

func (p *member) sleep(ctx context.Context, set semSet, ops ...semOp) error {
	for {
		if err := p.mayWait(ctx); err != nil {
			return err
		}
		if done, err := set.sleep(ctx, ops...); done || err != nil {
			return err
		}
	}
}
