//go:build linux

package shmipc

import (
	"context"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"time"
)

// A batch is the private state of one caller. Batches are pooled, and each
// remembers where it last found room: those cache lines are likely still its own.
type batch struct {
	segment *Segment
	flights []flight
	blocks  int

	reserved  bool
	slot      int // leased only for several calls
	blockHint int

	answered chan struct{}
	sleeper  int // index in client.sleepers
	timeout  *time.Timer
	timing   bool
}

func newBatch(s *Segment) *batch {
	return &batch{segment: s, slot: rand.N(s.size.Slots), answered: make(chan struct{}, 1)}
}

// add appends a flight, which keeps the node index that it last had.
func (b *batch) add() *flight {
	n := len(b.flights)
	if n == cap(b.flights) {
		b.flights = append(b.flights, flight{})
		grown := b.flights[n:cap(b.flights)]
		for i := range grown {
			grown[i].index = rand.N(b.segment.size.Nodes)
		}
	}
	b.flights = b.flights[:n+1]
	return &b.flights[n]
}

// reserve takes a slot, nodes and blocks for the whole batch, or waits holding
// nothing. Servers take none of them, so whoever has some can always finish.
func (b *batch) reserve(ctx context.Context) error {
	c := &b.segment.client
	for !b.reserved {
		if server := b.firstBacklogged(); server != 0 {
			drained := func() bool { return !b.backlogged(server) }
			if err := c.backlogs[server.index()].wait(ctx, b, drained); err != nil {
				return fmt.Errorf("waiting for the server to take earlier calls: %w", err)
			}
		} else if !b.tryReserve() {
			// A backlog may build up during the wait, and is then waited out above.
			try := func() bool { return b.firstBacklogged() != 0 || b.tryReserve() }
			if err := c.room.wait(ctx, b, try); err != nil {
				return fmt.Errorf("waiting for room in the segment: %w", err)
			}
		}
	}
	return nil
}

// firstBacklogged returns a server of the batch that has a backlog, or 0.
func (b *batch) firstBacklogged() memberID {
	var checked memberID
	for i := range b.flights {
		server := b.flights[i].server
		if server != checked && b.backlogged(server) {
			return server
		}
		checked = server
	}
	return 0
}

// backlogged reports whether calls that server has yet to take fill a quarter
// of the segment. Holding further ones back leaves room for the other servers
// when this one is stopped.
func (b *batch) backlogged(server memberID) bool {
	s := b.segment
	calls := 0
	pending := s.pending(server.index())
	for w := range pending {
		calls += bits.OnesCount64(pending[w].Load())
	}
	if calls == 0 {
		return false
	}
	full := 4*calls > min(2*s.size.Slots, s.size.Nodes) || b.blocks > 0 && 4*s.pendingBlocks(server) > s.size.Blocks
	return full && s.alive(server)
}

// pendingBlocks is about how many blocks the calls that server has yet to take
// keep from other members. Each of their clients also holds the rest of a word
// of the bitmap.
func (v *view) pendingBlocks(server memberID) (blocks int) {
	var counted [1 << memberIndexBits / 64]uint64 // a bit for each client
	pending := v.pending(server.index())
	for w := range pending {
		for word := pending[w].Load(); word != 0; word &= word - 1 {
			i := w*64 + bits.TrailingZeros64(word)
			if i >= len(v.nodes) {
				break
			}
			state, held := v.nodes[i].load(), int(v.nodes[i].request.blocks)
			if held == 0 || !state.requestedOf(server) {
				continue
			}
			blocks += held
			client := state.client().index()
			if bit := uint64(1) << (client % 64); counted[client/64]&bit == 0 {
				counted[client/64] |= bit
				blocks += 1<<v.dataMap.shift - 1
			}
		}
	}
	return blocks
}

func (b *batch) tryReserve() bool {
	s := b.segment
	var slot uint16
	if len(b.flights) > 1 {
		if !b.leaseSlot() {
			return false
		}
		step(stepSlotLeased)
		slot = uint16(b.slot + 1)
	}
	taken := 0
	for ; taken < len(b.flights); taken++ {
		f := &b.flights[taken]
		index, ok := s.nodeMap.takeOne(s.id, f.index)
		if !ok {
			break
		}
		f.index, f.node = index, &s.nodes[index]
		f.request.slot = slot
		f.open = false
	}
	if taken == len(b.flights) && (b.blocks == 0 || b.takeBlocks()) {
		b.reserved = true
		return true
	}
	for i := range taken {
		s.nodeMap.releaseOne(s.id, b.flights[i].index)
	}
	b.releaseSlot()
	return false
}

func (b *batch) leaseSlot() bool {
	s := b.segment
	for range s.size.Slots {
		if owner := &s.slot(b.slot).owner; owner.Load() == 0 && owner.CompareAndSwap(0, uint32(s.id)) {
			return true
		}
		b.slot = (b.slot + 1) % s.size.Slots
	}
	return false
}

func (b *batch) releaseSlot() {
	if len(b.flights) > 1 {
		b.segment.slot(b.slot).owner.CompareAndSwap(uint32(b.segment.id), 0)
	}
}

// takeBlocks takes one run for all the calls, so a batch that passed plan fits
// an empty segment. It looks from the start, to keep the far end whole.
func (b *batch) takeBlocks() bool {
	s := b.segment
	next, ok := s.dataMap.take(s.id, b.blocks, b.blockHint, 0)
	if !ok {
		return false
	}
	b.blockHint = next
	for i := range b.flights {
		r := &b.flights[i].request
		r.firstBlock = uint32(next)
		next += int(r.blocks)
	}
	return true
}

// finish gives back all that the batch holds, apart from calls that a server
// is still working on.
func (b *batch) finish() {
	s := b.segment
	if b.reserved {
		for i := range b.flights {
			f := &b.flights[i]
			if f.open && s.abandon(f.index, s.id) {
				step(stepAbandoned)
				s.client.keepAbandoned(*f)
			} else {
				s.acknowledge(f)
			}
		}
		b.releaseSlot()
		s.client.room.notify()
	}
	if b.timing {
		b.timeout.Stop()
	}
	b.flights = b.flights[:0]
	b.blocks = 0
	b.reserved, b.timing = false, false
}
