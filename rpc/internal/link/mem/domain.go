package mem

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/pool"
)

var lastKey atomic.Uint32

type domain struct {
	exposed bool
	limit   int
	budget  pool.Budget
	data    pool.Slabs
	keys    sync.Map // the memory that a peer may reach
}

func newDomain(settings link.Sharing, exposed bool) *domain {
	return &domain{exposed: exposed, limit: settings.DataBlocks * settings.DataBlockSize, data: pool.Slabs{BlockSize: settings.DataBlockSize}}
}

func (d *domain) Take(size int) pool.Span {
	if rand.Int32N(100) < Starved.Load() {
		return pool.Span{}
	}
	span := d.data.Take(size)
	slabSize := max(1, min(d.limit/d.data.BlockSize/8, pool.MaxSlabBlocks)) * d.data.BlockSize
	if span.Length > 0 || !d.budget.Take(slabSize, d.limit) {
		return span
	}
	d.data.Add(d.register(make([]byte, slabSize), slabSize))
	return d.data.Take(size)
}

func (d *domain) Register(memory []byte) (*pool.Region, error) { return d.register(memory, 0), nil }

func (*domain) Lasting() bool { return true }

func (d *domain) register(memory []byte, charged int) *pool.Region {
	key := lastKey.Add(1)
	if d.exposed {
		d.keys.Store(key, memory)
	}
	return &pool.Region{Bytes: memory, Key: key, Free: func() error {
		d.keys.Delete(key)
		d.budget.Give(charged)
		return nil
	}}
}

// reach returns what a peer's Read or Write names, or nil.
func (d *domain) reach(address uint64, size int, key uint32) []byte {
	found, _ := d.keys.Load(key)
	memory, _ := found.([]byte)
	if address > uint64(len(memory)) || len(memory)-int(address) < size {
		return nil
	}
	return memory[address:][:size]
}

// close leaves the slabs whose blocks were not given back in the budget, where
// tests see them.
func (d *domain) close() error { return d.data.FreeIdle() }
