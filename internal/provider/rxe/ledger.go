package rxe

// rxe frees a slot before its completion is read, and says nothing reliable
// about a failed request but its id. So the id that the kernel sees is a token,
// which leads to a ledger of outstanding requests kept here.

import (
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/uverbs/work"
)

// token is a queue's index in the queueTable, and a request's place in it.
type token uint64

func makeToken(queue, place uint32) token { return token(queue)<<32 | token(place) }
func (t token) queue() uint32             { return uint32(t >> 32) }
func (t token) place() uint32             { return uint32(t) }

type entry struct {
	id   uint64
	op   work.Op
	slot uint32 // of a send, in its ring
}

// ledger tracks a queue whose requests complete in order. The poster writes
// entries and then head; the poller reads them and then writes tail.
type ledger struct {
	index      uint32 // in the queueTable
	depth      uint32
	entries    []entry
	head, tail atomic.Uint32
}

func (l *ledger) init(index, depth uint32) {
	l.index = index
	l.depth = depth
	l.entries = make([]entry, 1<<bits.Len32(max(depth, 1)-1))
}

func (l *ledger) outstanding() int { return int(l.head.Load() - l.tail.Load()) }

func (l *ledger) room() int { return int(l.depth) - l.outstanding() }

// note records the request with that sequence number.
func (l *ledger) note(sequence uint32, e entry) token {
	l.entries[sequence&uint32(len(l.entries)-1)] = e
	return makeToken(l.index, sequence)
}

// find returns the request with that sequence number, if it is outstanding.
func (l *ledger) find(sequence uint32) (entry, bool) {
	tail := l.tail.Load()
	if sequence-tail >= l.head.Load()-tail {
		return entry{}, false
	}
	return l.entries[sequence&uint32(len(l.entries)-1)], true
}

// retire frees an outstanding request and all before it, and counts them.
func (l *ledger) retire(sequence uint32) int {
	return int(sequence + 1 - l.tail.Swap(sequence+1))
}

// drop retires everything, and counts it.
func (l *ledger) drop() int {
	head := l.head.Load()
	return int(head - l.tail.Swap(head))
}

// queue is what a token leads to: a ledger of a queue pair, or an SRQ.
type queue struct {
	qp     *queuePair
	ledger *ledger
	srq    *sharedQueue
}

// queueTable finds a queue by index, without a lock.
type queueTable struct {
	slots atomic.Pointer[[]atomic.Pointer[queue]]

	mu   sync.Mutex
	used uint32
	free []uint32
}

func (t *queueTable) get(index uint32) *queue {
	if slots := t.slots.Load(); slots != nil && int(index) < len(*slots) {
		return (*slots)[index].Load()
	}
	return nil
}

func (t *queueTable) add(q *queue) uint32 {
	t.mu.Lock()
	defer t.mu.Unlock()
	index := t.used
	if last := len(t.free) - 1; last >= 0 {
		index, t.free = t.free[last], t.free[:last]
	} else {
		t.used++
	}
	if slots := t.slots.Load(); slots == nil || int(index) == len(*slots) {
		grown := make([]atomic.Pointer[queue], 2*index+8)
		for i := range index {
			grown[i].Store(t.get(i))
		}
		t.slots.Store(&grown)
	}
	(*t.slots.Load())[index].Store(q)
	return index
}

func (t *queueTable) remove(index uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	(*t.slots.Load())[index].Store(nil)
	t.free = append(t.free, index)
}
