package rpc

import (
	"errors"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/pool"
)

// A registry has the user's memory that a device may use in place: a client's
// Buffers or a server's Regions.
type registry struct {
	// These spare the data path the lock while they are zero.
	entries, abandoned atomic.Int32

	// Registering is slow, so it has a lock that the data path doesn't take.
	registering sync.Mutex
	domains     map[link.Domain]int // with how many connections each has
	closed      bool

	mu  sync.Mutex
	all []*registration // in order of address
}

// A registration is one range of memory. The registry's mu guards it.
type registration struct {
	registry  *registry
	bytes     []byte
	regions   map[link.Domain]*pool.Region
	pins      int
	abandoned [][]byte      // the pinned ranges whose calls have ended
	changed   chan struct{} // closed, if not nil, when a pin is released
	closed    bool
}

var errOverlap = errors.New("it overlaps memory that is registered already")

// address is used only to tell which registration a slice lies in. Registered
// memory does not move.
func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

func overlap(a, b []byte) bool {
	return address(a) < address(b)+uintptr(len(b)) && address(b) < address(a)+uintptr(len(a))
}

// searchLocked finds a registration that data overlaps, or where it would go.
func (r *registry) searchLocked(data []byte) (int, bool) {
	return slices.BinarySearchFunc(r.all, data, func(entry *registration, data []byte) int {
		switch {
		case overlap(entry.bytes, data):
			return 0
		case address(entry.bytes) < address(data):
			return -1
		}
		return 1
	})
}

// add registers memory with the domain of every connection.
func (r *registry) add(memory []byte) (*registration, error) {
	r.registering.Lock()
	defer r.registering.Unlock()
	if r.closed {
		return nil, net.ErrClosed
	}
	entry := &registration{registry: r, bytes: memory, regions: map[link.Domain]*pool.Region{}}
	for domain := range r.domains {
		region, err := domain.Register(memory)
		if err != nil {
			return nil, errors.Join(err, freeRegions(entry.regions))
		}
		entry.regions[domain] = region
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	i, found := r.searchLocked(memory)
	if found {
		return nil, errors.Join(errOverlap, freeRegions(entry.regions))
	}
	r.all = slices.Insert(r.all, i, entry)
	r.entries.Add(1)
	return entry, nil
}

func freeRegions(regions map[link.Domain]*pool.Region) (err error) {
	for _, region := range regions {
		err = errors.Join(err, region.Free())
	}
	return err
}

// attach registers all memory with a new connection's domain.
func (r *registry) attach(domain link.Domain, log *slog.Logger) {
	r.registering.Lock()
	defer r.registering.Unlock()
	if r.domains == nil {
		r.domains = map[link.Domain]int{}
	}
	r.domains[domain]++
	if r.domains[domain] > 1 {
		return
	}
	for _, entry := range r.snapshot() {
		r.forgetUnused(entry)
		if entry.regions[domain] != nil {
			continue
		}
		region, err := domain.Register(entry.bytes)
		if err != nil {
			log.Warn("rpc: memory can't be registered with a device, and will be copied", "bytes", len(entry.bytes), "error", err)
			continue
		}
		r.mu.Lock()
		entry.regions[domain] = region
		r.mu.Unlock()
	}
}

// forgetUnused deregisters memory from the domains that no connection is likely
// to have again, such as that of a failed card. The caller holds r.registering.
func (r *registry) forgetUnused(entry *registration) {
	for domain, region := range entry.regions {
		if r.domains[domain] > 0 || domain.Lasting() {
			continue
		}
		r.mu.Lock()
		delete(entry.regions, domain)
		r.mu.Unlock()
		_ = region.Free() // it fails only on a device that is gone
	}
}

// detach comes before a connection lets go of its domain. The memory stays
// registered there, because the next connection would wait for that again.
func (r *registry) detach(domain link.Domain) {
	r.registering.Lock()
	defer r.registering.Unlock()
	r.domains[domain]--
	if r.domains[domain] == 0 {
		delete(r.domains, domain)
	}
}

func (r *registry) snapshot() []*registration {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.all)
}

// close frees all registrations, once the connections have ended.
func (r *registry) close() (err error) {
	r.registering.Lock()
	r.closed = true
	r.registering.Unlock()
	for _, entry := range r.snapshot() {
		entry.close()
		err = errors.Join(err, entry.free())
	}
	return err
}

// close allows no further pins, and tells whether any is left.
func (e *registration) close() (pinned bool) {
	e.registry.mu.Lock()
	defer e.registry.mu.Unlock()
	e.closed = true
	return e.pins > 0
}

// free waits for the pins of a closed registration, and deregisters it.
func (e *registration) free() error {
	for changed := e.changeWhile(e.pinnedLocked); changed != nil; changed = e.changeWhile(e.pinnedLocked) {
		<-changed
	}
	r := e.registry
	r.registering.Lock()
	defer r.registering.Unlock()
	r.mu.Lock()
	if i, found := r.searchLocked(e.bytes); found && r.all[i] == e {
		r.all = slices.Delete(r.all, i, i+1)
		r.entries.Add(-1)
	}
	regions := e.regions
	e.regions = nil
	r.mu.Unlock()
	return freeRegions(regions)
}

func (e *registration) pinnedLocked() bool { return e.pins > 0 }

// changeWhile returns a channel to wait on if a condition holds, and else nil.
func (e *registration) changeWhile(holdsLocked func() bool) <-chan struct{} {
	e.registry.mu.Lock()
	defer e.registry.mu.Unlock()
	if !holdsLocked() {
		return nil
	}
	if e.changed == nil {
		e.changed = make(chan struct{})
	}
	return e.changed
}

// busy tells whether a device may still use part of data for a call that has ended.
func (r *registry) busy(data []byte) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	i, found := r.searchLocked(data)
	return found && len(data) > 0 && slices.ContainsFunc(r.all[i].abandoned, func(used []byte) bool { return overlap(used, data) })
}

// A pin keeps a part of a registration for one Read or Write. The zero value
// pins nothing.
type pin struct {
	entry     *registration
	bytes     []byte
	abandoned bool
}

// pin returns data as a span of registered memory. That is empty if there is none.
func (r *registry) pin(domain link.Domain, data []byte, writable bool) (pool.Span, pin) {
	if r.entries.Load() == 0 {
		return pool.Span{}, pin{}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	i, found := r.searchLocked(data)
	if !found {
		return pool.Span{}, pin{}
	}
	entry := r.all[i]
	region, offset := entry.regions[domain], int(address(data)-address(entry.bytes))
	if region == nil || entry.closed || writable && region.ReadOnly || offset < 0 || offset+len(data) > len(entry.bytes) {
		return pool.Span{}, pin{}
	}
	entry.pins++
	return pool.Span{Region: region, Offset: offset, Length: len(data)}, pin{entry: entry, bytes: data}
}

// abandon notes that the pin has outlived its call.
func (p *pin) abandon() {
	if p.entry == nil || p.abandoned {
		return
	}
	r := p.entry.registry
	r.mu.Lock()
	defer r.mu.Unlock()
	p.abandoned = true
	p.entry.abandoned = append(p.entry.abandoned, p.bytes)
	r.abandoned.Add(1)
}

func (p pin) release() {
	e := p.entry
	if e == nil {
		return
	}
	e.registry.mu.Lock()
	defer e.registry.mu.Unlock()
	e.pins--
	if p.abandoned {
		i := slices.IndexFunc(e.abandoned, func(used []byte) bool { return address(used) == address(p.bytes) && len(used) == len(p.bytes) })
		e.abandoned = slices.Delete(e.abandoned, i, i+1)
		e.registry.abandoned.Add(-1)
	}
	if e.changed != nil {
		close(e.changed)
		e.changed = nil
	}
}
