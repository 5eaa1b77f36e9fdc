//go:build linux

package shmipc

import (
	"context"
	"fmt"
	"math/bits"
	"math/rand/v2"
	"sync/atomic"
	"time"
)

// A batch is the private state of one caller. Batches are pooled, and each
// remembers where it last found room: those cache lines are likely still its own.
type batch struct {
	segment *Segment
	flights []flight
	results []result
	blocks  int

	reserved  bool
	slot      int
	nodeHints []int
	blockHint int

	answered chan struct{}
	sleeper  int // index in client.sleepers
	timeout  *time.Timer
	timing   bool
}

func newBatch(s *Segment) *batch {
	return &batch{segment: s, slot: rand.N(s.Slots), answered: make(chan struct{}, 1)}
}

// reserve takes a slot, nodes and blocks for the whole batch, or waits holding
// nothing. Servers take none of them, so whoever has some can always finish.
func (b *batch) reserve(ctx context.Context) error {
	c := &b.segment.client
	for i := range b.flights {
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
	return (4*calls > min(s.Slots, s.Nodes) || 4*blocks > s.Blocks) && s.alive(server)
}

func (b *batch) tryReserve() bool {
	s := b.segment
	if !b.leaseSlot() {
		return false
	}
	step(stepSlotLeased)
	nodes := 0
	for nodes < len(b.flights) && b.takeNode(nodes) {
		nodes++
	}
	if nodes == len(b.flights) && b.takeBlocks() {
		b.reserved = true
		return true
	}
	for _, f := range b.flights[:nodes] {
		s.nodeMap.release(s.id, run{f.node, 1})
	}
	b.releaseSlot()
	return false
}

func (b *batch) leaseSlot() bool {
	s := b.segment
	for range s.Slots {
		if owner := &s.slot(b.slot).owner; owner.Load() == 0 && owner.CompareAndSwap(0, uint32(s.id)) {
			return true
		}
		b.slot = (b.slot + 1) % s.Slots
	}
	return false
}

func (b *batch) releaseSlot() {
	b.segment.slot(b.slot).owner.CompareAndSwap(uint32(b.segment.id), 0)
}

func (b *batch) takeNode(i int) bool {
	s := b.segment
	if i == len(b.nodeHints) {
		b.nodeHints = append(b.nodeHints, (b.slot*s.Nodes/s.Slots+i)%s.Nodes)
	}
	node, ok := s.nodeMap.take(s.id, 1, b.nodeHints[i], b.nodeHints[i])
	if ok {
		b.nodeHints[i] = node
		b.flights[i].node = node
		b.flights[i].request.slot = uint32(b.slot)
	}
	return ok
}

// takeBlocks takes one run for all the calls, so a batch that passed plan fits
// an empty segment. It looks from the start, to keep the far end whole.
func (b *batch) takeBlocks() bool {
	if b.blocks == 0 {
		return true
	}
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
			if f.open && s.abandon(&s.nodes[f.node], s.id) {
				step(stepAbandoned)
				s.client.adopt(*f)
			} else {
				s.acknowledge(f)
			}
		}
		b.releaseSlot()
		s.client.room.poke()
	}
	if b.timing {
		b.timeout.Stop()
	}
	b.flights, b.blocks, b.reserved, b.timing = b.flights[:0], 0, false, false
}

func (s *Segment) acknowledge(f *flight) {
	s.dataMap.release(s.id, f.blocks())
	step(stepBlocksFreed)
	s.nodeMap.release(s.id, run{f.node, 1})
	step(stepAcknowledged)
}

// A gate is where a process's callers wait for room. They take turns to look,
// so the cost of waiting doesn't grow with their number. Other processes are
// polled, as a queue in the segment could be blocked by a stopped one.
type gate struct {
	turn    chan struct{}
	freed   chan struct{}
	waiting atomic.Bool
	retry   *time.Timer
}

const gateRetry = time.Millisecond

func (g *gate) init() {
	g.turn = make(chan struct{}, 1)
	g.freed = make(chan struct{}, 1)
	g.turn <- struct{}{}
}

func (g *gate) poke() {
	if g.waiting.Load() {
		signal(g.freed)
	}
}

func (g *gate) wait(ctx context.Context, b *batch, try func() bool) error {
	for {
		if err := b.receive(ctx, g.turn); err != nil {
			return err
		}
		if g.takeTurn(try) {
			return nil
		}
		// A free turn may win the select above over an ended context.
		if err := ctx.Err(); err != nil {
			return err
		}
	}
}

func (g *gate) takeTurn(try func() bool) bool {
	g.waiting.Store(true)
	defer func() {
		g.waiting.Store(false)
		g.turn <- struct{}{}
	}()
	if try() {
		return true
	}
	// The jitter parts two processes that each back off from the other's claim.
	pause := gateRetry/2 + rand.N(gateRetry)
	if g.retry == nil {
		g.retry = time.NewTimer(pause)
	} else {
		g.retry.Reset(pause)
	}
	select {
	case <-g.freed:
	case <-g.retry.C:
	}
	return try()
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
