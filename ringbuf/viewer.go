package ringbuf

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// viewInterval is how often a viewer looks for a new block. Nothing wakes it,
// since it leaves no trace in the ring.
const viewInterval = 10 * time.Millisecond

// A Viewer watches a ring without holding anyone back, as a monitor does. It
// misses the blocks that are overwritten before it gets to them.
type Viewer struct {
	member

	mu    sync.Mutex
	next  uint64
	copy  []byte
	fence atomic.Uint32
}

// View starts watching at the newest filled block.
func (r *Ring) View() (*Viewer, error) {
	v := new(Viewer)
	if err := v.join(r); err != nil {
		return nil, err
	}
	v.next = max(v.m.filled.Load(), 1) - 1
	v.copy = make([]byte, v.m.blockSize)
	return v, nil
}

// Next waits for a block and returns a copy, which is valid until the next
// call. A jump in Number shows how many blocks were missed.
func (v *Viewer) Next(ctx context.Context) (Block, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for m := v.m; ; {
		if err := v.mayWait(ctx); err != nil {
			return Block{}, err
		}
		filled := m.filled.Load()
		if v.next > filled || v.next+uint64(m.blocks) < filled { // reset, or lapped
			v.next = max(filled, 1) - 1
		}
		if v.next == filled {
			if _, err := m.locks.values(); err != nil {
				return Block{}, err
			}
			time.Sleep(viewInterval)
			continue
		}
		b := m.block(v.next)
		v.next++
		b.Data = v.copy[:copy(v.copy, b.Data)]
		// The copy is good if the slot was not reclaimed by its end. A
		// read-modify-write keeps the check from being made before the copy.
		v.fence.Add(1)
		p := m.progress()
		// A reclaimed slot may have been written to and given up again. Blocks
		// of a pause are never published, so of those only the newest is sure.
		newestOfPause := b.Number+1 == p.filled && !p.writing() && p.filled > p.afterLastEnd()
		if p.opened <= b.Number+uint64(m.blocks) && (m.published[b.Slot] > 0 || newestOfPause) {
			return v.describe(b, &p)
		}
	}
}

func (v *Viewer) describe(b Block, p *progress) (Block, error) {
	for t := p.started(); t > 0 && p.knowsStart(t-1); t-- {
		x := (t - 1) % maxTransfers
		if first := p.firstBlock[x]; first <= b.Number {
			if t-1 < p.ended && b.Number > p.lastBlock[x] {
				break // filled during a pause
			}
			return v.m.trim(b, t-1, origin{first, v.m.firstByte[x].Load(), true})
		}
	}
	b.Offset = -1
	return b, nil
}

// Close stops watching.
func (v *Viewer) Close() error {
	if v.closed.Swap(true) {
		return nil
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.ring.leave()
}
