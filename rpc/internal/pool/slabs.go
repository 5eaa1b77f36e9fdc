package pool

import (
	"errors"
	"math/bits"
	"slices"
	"sync"
)

// A Region is memory that a device may use.
type Region struct {
	Bytes         []byte
	Address       uint64 // of Bytes[0], as requests name it
	Key, LocalKey uint32
	ReadOnly      bool // the device can't write to it
	Free          func() error
}

// A Span is a part of a Region. One from [Slabs.Take] must be given back.
type Span struct {
	Region         *Region
	Offset, Length int

	slab   *slab
	blocks uint64 // a bit for each
}

// Bytes returns the span's memory.
func (s Span) Bytes() []byte { return s.Region.Bytes[s.Offset : s.Offset+s.Length] }

// Address returns the address of the span's first byte, as requests name it.
func (s Span) Address() uint64 { return s.Region.Address + uint64(s.Offset) }

// Give returns the span to its Slabs, if it has any.
func (s Span) Give() {
	if s.slab == nil {
		return
	}
	pool := s.slab.pool
	pool.mu.Lock()
	s.slab.taken &^= s.blocks
	if s.slab.index < pool.firstFree {
		pool.firstFree = s.slab.index
	}
	pool.mu.Unlock()
}

// MaxSlabBlocks is the number of blocks that a slab may have.
const MaxSlabBlocks = 64

// Slabs hands out runs of equal blocks. It is safe for concurrent use, and
// never waits for memory.
type Slabs struct {
	BlockSize int

	mu        sync.Mutex
	slabs     []*slab
	firstFree int // the slabs before it are full
}

// A slab is the blocks of one Region.
type slab struct {
	pool   *Slabs
	index  int
	region *Region
	all    uint64 // a bit for each block
	taken  uint64
	recent bool // used since the last trim
}

// Add makes a slab of a region, which holds up to MaxSlabBlocks blocks.
func (p *Slabs) Add(region *Region) {
	p.mu.Lock()
	defer p.mu.Unlock()
	all := lowBits(len(region.Bytes) / p.BlockSize)
	p.slabs = append(p.slabs, &slab{pool: p, index: len(p.slabs), region: region, all: all, recent: true})
}

func lowBits(n int) uint64 { return 1<<n - 1 }

// Take returns up to size bytes: the first run of free blocks that has them
// all, or else the longest. The span is empty if no block is free.
func (p *Slabs) Take(size int) Span {
	want := min((size+p.BlockSize-1)/p.BlockSize, MaxSlabBlocks)
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.firstFree < len(p.slabs) && p.slabs[p.firstFree].taken == p.slabs[p.firstFree].all {
		p.firstFree++
	}
	var best *slab
	var bestAt, bestRun int
	for _, s := range p.slabs[p.firstFree:] {
		at, run := longestRun(s.all&^s.taken, want)
		if run > bestRun {
			best = s
			bestAt, bestRun = at, run
		}
		if run == want {
			break
		}
	}
	if best == nil {
		return Span{}
	}
	blocks := lowBits(bestRun) << bestAt
	best.taken |= blocks
	best.recent = true
	return Span{Region: best.region, Offset: bestAt * p.BlockSize, Length: min(size, bestRun*p.BlockSize), slab: best, blocks: blocks}
}

// longestRun finds the longest run of set bits, counting no further than want.
func longestRun(free uint64, want int) (bestAt, bestRun int) {
	for free != 0 && bestRun < want {
		at := bits.TrailingZeros64(free)
		run := min(bits.TrailingZeros64(^(free >> at)), want)
		if run > bestRun {
			bestAt, bestRun = at, run
		}
		free &^= lowBits(run) << at
	}
	return bestAt, bestRun
}

// Len returns the number of slabs.
func (p *Slabs) Len() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.slabs)
}

// Trim frees the slabs that have not been used since it last ran.
func (p *Slabs) Trim() error {
	return p.freeIf(func(s *slab) bool {
		recent := s.recent
		s.recent = false
		return s.taken == 0 && !recent
	})
}

// FreeIdle frees the slabs of which no block is taken.
func (p *Slabs) FreeIdle() error { return p.freeIf(func(s *slab) bool { return s.taken == 0 }) }

// Close frees all slabs. Their spans may still be given back, but not used.
func (p *Slabs) Close() error { return p.freeIf(func(*slab) bool { return true }) }

func (p *Slabs) freeIf(unwanted func(*slab) bool) (err error) {
	var regions []*Region
	p.mu.Lock()
	p.slabs = slices.DeleteFunc(p.slabs, func(s *slab) bool {
		if !unwanted(s) {
			return false
		}
		regions = append(regions, s.region)
		return true
	})
	for i, s := range p.slabs {
		s.index = i
	}
	p.firstFree = 0
	p.mu.Unlock()
	for _, region := range regions {
		err = errors.Join(err, region.Free())
	}
	return err
}
