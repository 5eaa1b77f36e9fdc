package uverbs

// Each outstanding request holds an entry of its CQ, so that none can overrun.
// Posts take entries from CQ.room. A poll only counts what it frees, in CQ.freed,
// which spares it an atomic operation. Those entries move to room in batches, or
// when a post finds too few there.

const freedBatch = 16

// reserve takes room for up to n requests, and returns for how many.
func (cq *CQ) reserve(n int) int {
	if cq.take(n, n) == n {
		return n
	}
	cq.collect()
	return cq.take(0, n)
}

// reserveAll takes room for n requests, or for none.
func (cq *CQ) reserveAll(n int) bool {
	if cq.take(n, n) == n {
		return true
	}
	cq.collect()
	return cq.take(n, n) == n
}

// take takes up to most entries from room, or none if it has fewer than least.
func (cq *CQ) take(least, most int) int {
	for {
		room := cq.room.Load()
		if room < int64(least) {
			return 0
		}
		taken := min(int64(most), room)
		if cq.room.CompareAndSwap(room, room-taken) {
			return int(taken)
		}
	}
}

func (cq *CQ) collect() {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.collectLocked()
}

func (cq *CQ) collectLocked() {
	cq.room.Add(int64(cq.freed))
	cq.freed = 0
}
