package transfer

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// Access says what may be done to memory.
type Access uint8

// The access flags. Combine them with |.
const (
	// Local memory serves this engine's own batches, and can't be exported.
	Local Access = 0
	// RemoteRead lets the holders of a ticket read.
	RemoteRead Access = 1 << 0
	// RemoteWrite lets them write.
	RemoteWrite Access = 1 << 1
	// ReadOnly marks memory that this process itself can't write, such as a file
	// that is mapped for reading. To let holders only read, RemoteRead is enough.
	ReadOnly Access = 1 << 2

	remoteAccess = RemoteRead | RemoteWrite
)

func (a Access) String() string {
	var names []string
	for bit, name := range []string{"RemoteRead", "RemoteWrite", "ReadOnly"} {
		if a&(1<<bit) != 0 {
			names = append(names, name)
		}
	}
	if len(names) == 0 {
		return "Local"
	}
	return strings.Join(names, "|")
}

// A Region is registered memory.
type Region struct {
	engine *Engine
	size   int
	access Access
	mem    []byte // nil for a dma-buf
	dmaBuf struct {
		fd     int
		offset uint64
	}
	free    func() error         // gives up what the engine itself mapped or opened
	tickets map[*Ticket]struct{} // guarded by engine.mu
	closed  atomic.Bool          // set under engine.mu

	// local is the registration for this engine's own batches. Once ready is
	// set, they read the keys and the node without the lock.
	local struct {
		sync.Mutex
		ready  atomic.Bool
		byPort []registration
		node   int
	}

	closeOnce sync.Once
	closeErr  error
}

// A registration is a region's on one port. It is made again when the port's
// device returns from removal.
type registration struct {
	device *device
	chunks []*uverbs.MR
	addr   atomic.Uint64
	keys   []atomic.Uint32 // by chunk
}

// Register registers the caller's memory: a slice, a mapping or huge pages. It
// must stay mapped until the region is closed.
//
// Local memory is locked at once. Memory with remote access is locked by each
// Export, and by the first batch that uses it locally.
func (e *Engine) Register(mem []byte, access Access) (*Region, error) {
	r := &Region{engine: e, size: len(mem), access: access, mem: mem}
	return e.addRegion(r)
}

// Alloc maps size bytes of zeroed memory outside the Go heap, and registers
// them. Closing the region unmaps them.
func (e *Engine) Alloc(size int, access Access) (*Region, error) {
	r := &Region{engine: e, size: size, access: access}
	if size > 0 {
		mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			return nil, failure(fmt.Sprintf("map %d bytes", size), err)
		}
		r.mem = mem
		r.free = func() error { return unix.Munmap(mem) }
	}
	return e.addRegion(r)
}

// RegisterDMABuf registers size bytes from offset on in a dma-buf, such as a
// GPU's memory. The caller may close fd afterwards.
func (e *Engine) RegisterDMABuf(fd int, offset uint64, size int, access Access) (*Region, error) {
	if e.config.TCP {
		return nil, failure("register a dma-buf", fmt.Errorf("only an RDMA device can reach one, not TCP: %w", errors.ErrUnsupported))
	}
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, failure("register a dma-buf", err)
	}
	r := &Region{engine: e, size: size, access: access}
	r.dmaBuf.fd = own
	r.dmaBuf.offset = offset
	r.free = func() error { return unix.Close(own) }
	return e.addRegion(r)
}

func (e *Engine) addRegion(r *Region) (*Region, error) {
	err := r.check()
	if err == nil {
		err = e.enterRegion(r)
	}
	if err == nil && r.access&remoteAccess == 0 {
		err = r.registerLocally()
	}
	if err != nil {
		return nil, failure(fmt.Sprintf("register %d bytes", r.size), errors.Join(err, r.Close()))
	}
	return r, nil
}

func (r *Region) check() error {
	switch {
	case r.size <= 0:
		return invalidf("a region needs at least one byte")
	case r.access&^(remoteAccess|ReadOnly) != 0:
		return invalidf("unknown access flags %#x", uint8(r.access))
	case r.access&ReadOnly != 0 && r.access&RemoteWrite != 0:
		return invalidf("ReadOnly memory can't have RemoteWrite")
	}
	return nil
}

func (e *Engine) enterRegion(r *Region) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return errEngineClosed
	}
	r.tickets = map[*Ticket]struct{}{}
	e.regions[r] = struct{}{}
	return nil
}

// registerLocally readies the region for this engine's own batches.
func (r *Region) registerLocally() error {
	local := &r.local
	local.Lock()
	defer local.Unlock()
	if r.closed.Load() {
		return errRegionClosed
	}
	if local.ready.Load() {
		return nil
	}
	local.byPort = make([]registration, len(r.engine.ports))
	for i := range local.byPort {
		local.byPort[i].keys = make([]atomic.Uint32, wire.Chunks(r.size))
	}
	if err := r.engine.onEachDevice(r.registerLocked); err != nil {
		return errors.Join(err, r.deregisterLocked())
	}
	local.node = nodeOf(r.mem)
	local.ready.Store(true)
	return nil
}

func (r *Region) registerLocked(p *port, d *device) error {
	chunks, err := r.All().register(d.pd, Local)
	if err != nil {
		return err
	}
	entry := &r.local.byPort[p.index]
	entry.device, entry.chunks = d, chunks
	entry.addr.Store(chunks[0].Local(0, 0).Addr)
	for i, chunk := range chunks {
		entry.keys[i].Store(chunk.Local(0, 0).Key)
	}
	return nil
}

// restore registers the region on a device that has returned.
func (r *Region) restore(p *port, d *device) error {
	r.local.Lock()
	defer r.local.Unlock()
	if r.closed.Load() || !r.local.ready.Load() || r.local.byPort[p.index].device == d {
		return nil
	}
	return r.registerLocked(p, d)
}

func (r *Region) deregisterLocked() (err error) {
	for i := range r.local.byPort {
		err = errors.Join(err, closeChunks(r.local.byPort[i].chunks))
	}
	return err
}

// Bytes returns the region's memory, or nil for a dma-buf. If it came from
// Alloc, it must not be touched after Close.
func (r *Region) Bytes() []byte { return r.mem }

// Len returns the region's size in bytes.
func (r *Region) Len() int { return r.size }

// Close revokes the tickets that have a part of the region, and ends the
// batches that use it. After that no device and no holder reaches the memory.
func (r *Region) Close() error {
	r.closeOnce.Do(func() { r.closeErr = failure("close a region", r.close()) })
	return r.closeErr
}

func (r *Region) close() (err error) {
	e := r.engine
	e.mu.Lock()
	r.closed.Store(true)
	tickets := slices.Collect(maps.Keys(r.tickets))
	remotes := slices.Collect(maps.Keys(e.remotes))
	e.mu.Unlock()

	for _, ticket := range tickets {
		err = errors.Join(err, ticket.Revoke())
	}
	for _, remote := range remotes {
		remote.abortUsersOf(r)
	}
	for _, remote := range remotes {
		remote.awaitUsersOf(r)
	}
	r.local.Lock()
	err = errors.Join(err, r.deregisterLocked())
	r.local.Unlock()
	if r.free != nil {
		err = errors.Join(err, r.free())
	}

	e.mu.Lock()
	defer e.mu.Unlock()
	delete(e.regions, r)
	return err
}

// within reports whether length bytes from offset on lie inside size bytes.
func within(offset, length, size int) bool {
	return uint(offset) <= uint(size) && uint(length) <= uint(size-offset)
}
