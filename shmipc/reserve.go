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
	for i := 0; i < len(b.flights) && b.mayMeetBacklog(); i++ {
		server := b.flights[i].server
		if b.backlogged(server) {
			if err := c.backlogs[server.index()].wait(ctx, b, func() bool { return !b.backlogged(server) }); err != nil {
				return fmt.Errorf("waiting for the server to take earlier calls: %w", err)
			}
		}
	}
	if b.tryReserve() {
		return nil
	}
	if err := c.room.wait(ctx, b, b.tryReserve); err != nil {
		return fmt.Errorf("waiting for room in the segment: %w", err)
	}
	return nil
}

// mayMeetBacklog spares most calls a look at the server's list. A backlog of lone
// small calls has callers that sleep or, in a burst, very many that still spin.
func (b *batch) mayMeetBacklog() bool {
	s := b.segment
	return len(b.flights) > 1 || b.blocks > 0 || s.client.asleep.Load() > 0 || 8*s.users.Load() > int64(s.size.Nodes)
}

// backlogged reports whether calls that server has yet to take fill a quarter
// of the segment. Holding further ones back leaves room for the other servers
// when this one is stopped.
func (b *batch) backlogged(server memberID) bool {
	s := b.segment
	var calls, blocks int
	pending := s.pending(server.index())
	for w := range pending {
		word := pending[w].Load()
		if word == 0 {
			continue
		}
		calls += bits.OnesCount64(word)
		for ; word != 0 && b.blocks > 0; word &= word - 1 {
			if i := w*64 + bits.TrailingZeros64(word); i < len(s.nodes) && s.nodes[i].load().requestedOf(server) {
				blocks += int(s.nodes[i].request.blocks)
			}
		}
	}
	return (4*calls > min(2*s.size.Slots, s.size.Nodes) || 4*blocks > s.size.Blocks) && s.alive(server)
}

func (b *batch) tryReserve() bool {
	s := b.segment
	var slot uint32
	if len(b.flights) > 1 {
		if !b.leaseSlot() {
			return false
		}
		step(stepSlotLeased)
		slot = uint32(b.slot + 1)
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
