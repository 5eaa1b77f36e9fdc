package rpc

import (
	"errors"
	"math/bits"
	"slices"
	"sync"
)

const (
	// slabSize is what a connection's share of the data pool grows by, and
	// chunkSize what one Read moves, unless a single block is larger.
	slabSize  = 512 << 10
	chunkSize = 256 << 10

	// windowSize bounds the data blocks of one connection in one direction.
	windowSize = 2 << 20
)

// A budget counts the blocks of a pool, over all connections.
type budget struct {
	capacity int

	mu   sync.Mutex
	used int
}

// take lets choose say how many blocks to take, given how many are in use.
func (b *budget) take(choose func(used int) int) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	n := max(0, min(choose(b.used), b.capacity-b.used))
	b.used += n
	return n
}

func (b *budget) give(n int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= n
}

func (b *budget) inUse() int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used
}

// within returns the capacity, cut down so that the pool takes no more than
// 1/share of what the process may lock.
func (b *budget) within(d domain, blockSize, share int) int {
	return min(b.capacity, d.lockLimit()/share/blockSize)
}

// A slab is up to 64 blocks under one registration. It serves one connection,
// and is then unmapped, so no peer ever sees what was meant for another.
type slab struct {
	region *region
	blocks int
	taken  uint64 // a bit for each block
	fresh  bool   // used since the last trim
}

// A lease is a run of blocks, or with no slab, other registered memory.
type lease struct {
	span
	slab *slab
	mask uint64
}

// A window is the share of the data pool that one connection holds for one
// direction. Its connection's lock guards it.
type window struct {
	pool      *budget
	domain    domain
	use       memoryUse
	blockSize int
	capacity  int // of the pool, as far as it can be locked

	slabs   []*slab
	blocks  int
	refused bool // registration has failed since the last trim
}

func newWindow(e *endpoint, d domain, use memoryUse) window {
	return window{
		pool: &e.dataPool, domain: d, use: use, blockSize: e.DataBlockSize,
		capacity: e.dataPool.within(d, e.DataBlockSize, 2),
	}
}

// take returns room for the first bytes of size, if there is any.
func (w *window) take(size int) (lease, bool) {
	size = min(size, chunkSize)
	want := min(64, (size+w.blockSize-1)/w.blockSize)
	var best *slab
	var bestAt, bestRun int
	for _, s := range w.slabs {
		if at, run := s.freeRun(want); run > bestRun {
			if best, bestAt, bestRun = s, at, run; run == want {
				break
			}
		}
	}
	if bestRun < want {
		if s := w.grow(); s != nil {
			best, bestAt, bestRun = s, 0, min(want, s.blocks)
		}
	}
	if best == nil {
		return lease{}, false
	}
	mask := (^uint64(0) >> (64 - bestRun)) << bestAt
	best.taken |= mask
	best.fresh = true
	return lease{span{best.region, bestAt * w.blockSize, min(size, bestRun*w.blockSize)}, best, mask}, true
}

// freeRun finds want free blocks in a row, or else the longest run.
func (s *slab) freeRun(want int) (bestAt, bestRun int) {
	for at := 0; at < s.blocks && bestRun < want; {
		at += bits.TrailingZeros64(^(s.taken >> at))
		run := min(bits.TrailingZeros64(s.taken>>at), s.blocks-at, want)
		if run > bestRun {
			bestAt, bestRun = at, run
		}
		at += run
	}
	return bestAt, bestRun
}

// grow adds a slab. The second half of the pool is kept for windows that have
// none, so that busy connections can't shut the others out.
func (w *window) grow() *slab {
	if w.refused || w.blocks*w.blockSize >= windowSize {
		return nil
	}
	want := max(1, min(64, slabSize/w.blockSize, w.capacity/8))
	blocks := w.pool.take(func(used int) int {
		if w.blocks > 0 && used+want > w.capacity/2 {
			return 0
		}
		return min(want, w.capacity-used)
	})
	for blocks > 0 {
		region, err := w.domain.alloc(blocks*w.blockSize, w.use)
		if err == nil {
			s := &slab{region: region, blocks: blocks}
			w.slabs = append(w.slabs, s)
			w.blocks += blocks
			return s
		}
		// Others in the process lock memory too: make do with less.
		w.refused = true
		w.pool.give(blocks - blocks/2)
		blocks /= 2
	}
	return nil
}

func (w *window) give(l lease) {
	if l.slab != nil {
		l.slab.taken &^= l.mask
	}
}

// trim frees the slabs that have not been used since it last ran.
func (w *window) trim() error {
	w.refused = false
	return w.freeIf(func(s *slab) bool {
		idle := s.taken == 0 && !s.fresh
		s.fresh = false
		return idle
	})
}

func (w *window) close() error { return w.freeIf(func(*slab) bool { return true }) }

func (w *window) freeIf(unwanted func(*slab) bool) (err error) {
	w.slabs = slices.DeleteFunc(w.slabs, func(s *slab) bool {
		if !unwanted(s) {
			return false
		}
		err = errors.Join(err, s.region.free())
		w.blocks -= s.blocks
		w.pool.give(s.blocks)
		return true
	})
	return err
}

// A queue is a FIFO that stops allocating once it has grown to its use.
type queue[T any] struct {
	items    []T // a power of two of them
	first, n int
}

func (q *queue[T]) len() int { return q.n }

func (q *queue[T]) at(i int) *T { return &q.items[(q.first+i)&(len(q.items)-1)] }

func (q *queue[T]) push(item T) {
	if q.n == len(q.items) {
		grown := make([]T, max(4, 2*q.n))
		copy(grown[copy(grown, q.items[q.first:]):], q.items[:q.first])
		q.items, q.first = grown, 0
	}
	*q.at(q.n) = item
	q.n++
}

func (q *queue[T]) pop() T {
	var zero T
	slot := q.at(0)
	item := *slot
	*slot = zero
	q.first = (q.first + 1) & (len(q.items) - 1)
	q.n--
	return item
}

func (q *queue[T]) deleteFunc(unwanted func(T) bool) {
	for range q.n {
		if item := q.pop(); !unwanted(item) {
			q.push(item)
		}
	}
}
