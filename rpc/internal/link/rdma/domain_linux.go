package rdma

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/fabric/budget"
	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	maxSpareSize = 1024 // of each of a connection's two spare blocks
	sendSlabSize = 64 << 10
	dataSlabSize = 512 << 10

	trimInterval = 2 * time.Second
	// After a pool has failed to grow, it doesn't try again for this long.
	growPause = 100 * time.Millisecond
)

// A domain is a PD and the memory that its connections share.
type domain struct {
	hub    *hub
	key    domainKey
	pd     *uverbs.PD
	device io.Closer
	stop   func() // ends the calls for spare memory

	spares pool.Slabs // a block for each connection
	sends  elasticPool
	data   elasticPool

	mu      sync.Mutex // for growing and trimming
	trimmer *time.Timer
	closed  bool
}

// An elasticPool is spare memory: it grows while it can, and shrinks when idle.
type elasticPool struct {
	pool.Slabs
	budget   *pool.Budget
	limit    int
	slabSize int
	access   uverbs.Access
	refused  time.Time
}

func (h *hub) holdDomain(cm Connection) (*domain, error) {
	key := domainKey{device: cm.Context()}
	if h.client {
		key.server = cm.RemoteAddr()
	}
	return h.domains.Get(key, func() (*domain, error) {
		pd, err := key.device.AllocPD()
		if err != nil {
			return nil, err
		}
		d := &domain{hub: h, key: key, pd: pd, device: cm.Hold()}
		d.spares.BlockSize = 2 * min(h.receiveSize(), maxSpareSize)
		// The other half of the metadata pool is kept for new connections.
		d.sends = elasticPool{budget: &h.metadata, limit: h.metadataLimit() / 2, slabSize: sendSlabSize, access: uverbs.LocalWrite}
		d.sends.BlockSize = h.receiveSize()
		d.data = elasticPool{budget: &h.data, limit: h.DataBlocks * h.DataBlockSize, slabSize: dataSlabSize, access: d.access()}
		d.data.BlockSize = h.DataBlockSize
		d.stop = budget.OnShortage(func() { _ = errors.Join(d.sends.FreeIdle(), d.data.FreeIdle()) })
		return d, nil
	})
}

// access is that of memory for payloads. A server's is for its own device alone.
func (d *domain) access() uverbs.Access {
	if d.hub.client {
		return uverbs.LocalWrite | uverbs.RemoteRead | uverbs.RemoteWrite
	}
	return uverbs.LocalWrite
}

func (d *domain) release() error {
	if !d.hub.domains.Put(d.key) {
		return nil
	}
	d.stop()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	if d.trimmer != nil {
		d.trimmer.Stop()
	}
	return errors.Join(d.spares.Close(), d.sends.Close(), d.data.Close(), d.pd.Close(), d.device.Close())
}

func regionOf(mr *uverbs.MR, free func() error) *pool.Region {
	local, remote := mr.Local(0, 0), mr.Remote(0, 0)
	return &pool.Region{Bytes: mr.Bytes(), Address: local.Addr, Key: remote.Key, LocalKey: local.Key, Free: free}
}

// alloc takes size bytes of a pool's budget, and registers them.
func (d *domain) alloc(from *pool.Budget, limit, size int, access uverbs.Access) (*pool.Region, error) {
	if !from.Take(size, limit) {
		return nil, errPoolSpent
	}
	mr, err := d.pd.Alloc(size, access)
	if err != nil {
		from.Give(size)
		return nil, err
	}
	return regionOf(mr, func() error {
		from.Give(size)
		return mr.Close()
	}), nil
}

// allocEssential is alloc for what a connection needs in order to exist.
func (d *domain) allocEssential(size int) (region *pool.Region, err error) {
	err = budget.Essential(func() error {
		region, err = d.alloc(&d.hub.metadata, d.hub.essentialLimit(), size, uverbs.LocalWrite)
		return err
	})
	return region, err
}

// takeSpares returns the two spare blocks of a new connection, as one span.
func (d *domain) takeSpares() (pool.Span, error) {
	size := d.spares.BlockSize
	for {
		if span := d.spares.Take(size); span.Length > 0 {
			return span, nil
		}
		// Slabs start at a page, so that a domain with one connection is cheap.
		blocks := min(max(os.Getpagesize()/size, 1)<<min(d.spares.Len(), 6), pool.MaxSlabBlocks)
		region, err := d.allocEssential(blocks * size)
		for err != nil && blocks > 1 {
			blocks /= 2
			region, err = d.allocEssential(blocks * size)
		}
		if err != nil {
			return pool.Span{}, err
		}
		d.spares.Add(region)
		d.trimLater()
	}
}

// Take implements [link.Domain].
func (d *domain) Take(size int) pool.Span { return d.take(&d.data, size) }

func (d *domain) take(p *elasticPool, size int) pool.Span {
	span := p.Take(size)
	// Whoever finds another growing a pool makes do without.
	if span.Length > 0 || !d.mu.TryLock() {
		return span
	}
	grown := d.growLocked(p)
	d.mu.Unlock()
	if !grown {
		return span
	}
	d.trimLater()
	return p.Take(size)
}

func (d *domain) growLocked(p *elasticPool) bool {
	if time.Since(p.refused) < growPause {
		return false
	}
	for blocks := max(1, min(p.slabSize/p.BlockSize, pool.MaxSlabBlocks, p.limit/p.BlockSize/8)); blocks > 0; blocks /= 2 {
		size := blocks * p.BlockSize
		err := budget.Spare(size, func() error {
			region, err := d.alloc(p.budget, p.limit, size, p.access)
			if err == nil {
				p.Add(region)
			}
			return err
		})
		if err == nil {
			return true
		}
	}
	p.refused = time.Now()
	return false
}

func (d *domain) trimLater() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.trimmer == nil {
		d.trimmer = time.AfterFunc(trimInterval, d.trim)
	}
}

func (d *domain) trim() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return
	}
	// Freeing fails only on a device that is gone, which its connections report.
	_ = errors.Join(d.spares.Trim(), d.sends.Trim(), d.data.Trim())
	if d.spares.Len() > 1 || d.sends.Len()+d.data.Len() > 0 {
		d.trimmer.Reset(trimInterval)
	} else {
		d.trimmer = nil
	}
}

// Register implements [link.Domain].
func (d *domain) Register(memory []byte) (*pool.Region, error) {
	var mr *uverbs.MR
	register := func(access uverbs.Access) error {
		return budget.Essential(func() (err error) {
			mr, err = d.pd.Register(memory, access)
			return err
		})
	}
	err := register(d.access())
	// A server can still send from memory that its device may not write.
	readOnly := err != nil && !d.hub.client
	if readOnly {
		err = register(0)
	}
	if err != nil {
		return nil, err
	}
	d.hub.domains.Hold(d.key)
	region := regionOf(mr, func() error { return errors.Join(mr.Close(), d.release()) })
	region.ReadOnly = readOnly
	return region, nil
}

// Lasting implements [link.Domain]. A client's server may move to another address.
func (d *domain) Lasting() bool {
	_, err := d.key.device.Port(1)
	return !d.hub.client && !errors.Is(err, uverbs.ErrDeviceRemoved)
}
