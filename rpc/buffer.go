package rpc

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"
)

// A Buffer is memory that is registered with a [Client]'s device. A large
// request that lies in one is read by the server from there, and a large reply
// is read straight into a reply slice that lies in one: the client copies
// neither. Any number of calls may use parts of a Buffer, and it stays valid
// across reconnects. The server is able to read all of it.
//
// After a call succeeds its memory is the caller's again. After a call fails
// the device may go on using it: call [Buffer.Wait] before changing it.
//
// On transports other than rdma:// a Buffer is ordinary memory.
type Buffer struct {
	owner *buffers
	bytes []byte

	// Guarded by owner.mu.
	regions map[domain]*region
	loans   []*loan
	idle    chan struct{} // closed when a loan ends
	closed  bool
}

// NewBuffer registers size bytes, which count against the process's limit on
// locked memory but not against the data pool. Registration is slow, so keep
// Buffers for many calls.
func (c *Client) NewBuffer(size int) (*Buffer, error) {
	if size <= 0 || size > maxBufferSize {
		return nil, fmt.Errorf("rpc: a Buffer of %d bytes: the size must be from 1 to %d", size, maxBufferSize)
	}
	// The Go heap, pinned, so that a use after Close can't fault.
	b := &Buffer{owner: &c.buffers, bytes: make([]byte, size), regions: map[domain]*region{}}
	if err := c.buffers.add(b); err != nil {
		return nil, fmt.Errorf("rpc: a Buffer of %d bytes: %w", size, err)
	}
	return b, nil
}

const maxBufferSize = 64 << 30

// Bytes returns the memory.
func (b *Buffer) Bytes() []byte { return b.bytes }

// Wait blocks until the device and the server are done with the parts of b
// that failed calls were using. A server that makes no progress
// with them for the keepalive timeout loses its connection, which ends the wait.
func (b *Buffer) Wait(ctx context.Context) error {
	for {
		b.owner.mu.Lock()
		if !slices.ContainsFunc(b.loans, func(l *loan) bool { return l.ended }) {
			b.owner.mu.Unlock()
			return nil
		}
		if b.idle == nil {
			b.idle = make(chan struct{})
		}
		idle := b.idle
		b.owner.mu.Unlock()
		select {
		case <-idle:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Close deregisters the memory, as soon as no call is using it. Closing the
// Client closes its Buffers.
func (b *Buffer) Close() error {
	b.owner.mu.Lock()
	defer b.owner.mu.Unlock()
	b.closed = true
	return b.freeIfUnused()
}

func (b *Buffer) freeIfUnused() (err error) {
	if !b.closed || len(b.loans) > 0 {
		return nil
	}
	for d, r := range b.regions {
		if freeErr := r.free(); freeErr != nil {
			err = freeErr
		}
		delete(b.regions, d)
	}
	if i, found := b.owner.search(address(b.bytes)); found && b.owner.all[i] == b {
		b.owner.all = slices.Delete(b.owner.all, i, i+1)
	}
	return err
}

// buffers is the set of a Client's Buffers.
type buffers struct {
	// lingering counts the loans of calls that have ended, so that other calls
	// need not take the lock to learn that there are none.
	lingering atomic.Int32

	mu     sync.Mutex
	all    []*Buffer // in order of address
	domain domain    // that of the newest connection; nil if it has no Reads
	closed bool
}

// address is used only to tell which Buffer a slice lies in. Heap memory does
// not move.
func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// search finds the Buffer that holds an address, or where it would go.
func (s *buffers) search(at uintptr) (int, bool) {
	return slices.BinarySearchFunc(s.all, at, func(b *Buffer, at uintptr) int {
		switch start := address(b.bytes); {
		case at < start:
			return 1
		case at >= start+uintptr(len(b.bytes)):
			return -1
		}
		return 0
	})
}

func (s *buffers) setDomain(d domain) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.domain = d
}

func (s *buffers) add(b *Buffer) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return net.ErrClosed
	}
	if s.domain != nil {
		r, err := s.domain.register(b.bytes)
		if err != nil {
			return err
		}
		b.regions[s.domain] = r
	}
	i, _ := s.search(address(b.bytes))
	s.all = slices.Insert(s.all, i, b)
	return nil
}

func (s *buffers) close() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	for _, b := range slices.Clone(s.all) {
		b.closed = true
		if freeErr := b.freeIfUnused(); freeErr != nil {
			err = freeErr
		}
	}
	return err
}

// A loan is the part of a Buffer that one message uses. Its call holds it, and
// so does each offer or Read. The methods that end a hold accept nil.
type loan struct {
	buffer         *Buffer
	region         *region
	offset, length int

	// Guarded by the mutex of the buffers.
	holds int
	ended bool // the call has let go
}

// borrow returns a loan of data if that lies in a Buffer, and otherwise nil.
func (s *buffers) borrow(d domain, data []byte) *loan {
	s.mu.Lock()
	defer s.mu.Unlock()
	i, found := s.search(address(data))
	if !found || len(data) == 0 || s.all[i].closed {
		return nil
	}
	b := s.all[i]
	r := b.regions[d]
	if r == nil { // a reconnect has led to another device
		var err error
		if r, err = d.register(b.bytes); err != nil {
			return nil
		}
		b.regions[d] = r
	}
	l := &loan{buffer: b, region: r, offset: int(address(data) - address(b.bytes)), length: len(data), holds: 1}
	b.loans = append(b.loans, l)
	return l
}

// busy tells whether the device may still be using part of data for a call
// that has ended.
func (s *buffers) busy(data []byte) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	i, found := s.search(address(data))
	if !found || len(data) == 0 {
		return false
	}
	offset := int(address(data) - address(s.all[i].bytes))
	return slices.ContainsFunc(s.all[i].loans, func(l *loan) bool {
		return l.ended && l.offset < offset+len(data) && offset < l.offset+l.length
	})
}

func (l *loan) span(offset, length int) span { return span{l.region, l.offset + offset, length} }

func (l *loan) hold() {
	l.buffer.owner.mu.Lock()
	defer l.buffer.owner.mu.Unlock()
	l.holds++
}

// end gives up the call's hold.
func (l *loan) end() {
	if l == nil {
		return
	}
	s := l.buffer.owner
	s.mu.Lock()
	defer s.mu.Unlock()
	l.ended = true
	s.lingering.Add(1)
	l.releaseLocked()
}

func (l *loan) release() {
	if l == nil {
		return
	}
	l.buffer.owner.mu.Lock()
	defer l.buffer.owner.mu.Unlock()
	l.releaseLocked()
}

func (l *loan) releaseLocked() {
	if l.holds--; l.holds > 0 {
		return
	}
	b := l.buffer
	b.loans = slices.DeleteFunc(b.loans, func(other *loan) bool { return other == l })
	b.owner.lingering.Add(-1)
	if b.idle != nil {
		close(b.idle)
		b.idle = nil
	}
	_ = b.freeIfUnused() // Close has returned long since, and the domain's end frees it anyway
}
