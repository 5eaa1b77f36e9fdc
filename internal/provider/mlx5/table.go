package mlx5

import (
	"sync"
	"sync/atomic"
)

const (
	leafBits = 12
	leafSize = 1 << leafBits
)

type qpLeaf [leafSize]atomic.Pointer[qp]

// qpTable finds the queue pair that a CQE names, without a lock. Its keys have
// 24 bits, and are user indexes or else QPNs.
type qpTable struct {
	leaves [(mask24 + 1) / leafSize]atomic.Pointer[qpLeaf]

	mu          sync.Mutex
	nextIndex   uint32 // stays small, since the card has far fewer queue pairs than keys
	freeIndexes []uint32
}

func (t *qpTable) find(key uint32) *qp {
	if leaf := t.leaves[key&mask24>>leafBits].Load(); leaf != nil {
		return leaf[key%leafSize].Load()
	}
	return nil
}

func (t *qpTable) add(q *qp) {
	leaf := &t.leaves[q.key>>leafBits]
	if leaf.Load() == nil {
		leaf.CompareAndSwap(nil, new(qpLeaf))
	}
	leaf.Load()[q.key%leafSize].Store(q)
}

// remove does nothing if q was never added.
func (t *qpTable) remove(q *qp) {
	if leaf := t.leaves[q.key>>leafBits].Load(); leaf != nil {
		leaf[q.key%leafSize].CompareAndSwap(q, nil)
	}
}

func (t *qpTable) getIndex() uint32 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if last := len(t.freeIndexes) - 1; last >= 0 {
		index := t.freeIndexes[last]
		t.freeIndexes = t.freeIndexes[:last]
		return index
	}
	t.nextIndex++
	return t.nextIndex - 1
}

func (t *qpTable) putIndex(index uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.freeIndexes = append(t.freeIndexes, index)
}
