package transfer

// A position is a byte of a batch.
type position struct {
	item, offset int
}

// A chain is the run of a batch's bytes that a path posts at once, and that
// succeeds or fails as one. What it has of each item is a slice.
type chain struct {
	batch    *Batch
	from, to position // to is the first byte that it doesn't have
	bytes    int
}

// chainLimits say how much a path takes.
type chainLimits struct {
	slices, bytes int // in a chain
	chains        int // in flight
}

// items returns the items that the chain has slices of.
func (c *chain) items() []Item {
	end := c.to.item
	if c.to.offset > 0 {
		end++
	}
	return c.batch.Items[c.from.item:end]
}

// slice returns which bytes the chain has of item i of its items.
func (c *chain) slice(i int, item *Item) (offset, length int) {
	end := item.Length
	if i == 0 {
		offset = c.from.offset
	}
	if c.from.item+i == c.to.item {
		end = c.to.offset
	}
	return offset, end - offset
}

// batchWork is the state of a batch's data. From enqueue until ended is
// signalled, Remote.mu guards it.
type batchWork struct {
	regions []*Region // the local ones; a region may be listed more than once
	badItem bool
	ended   chan struct{}

	active   bool
	next     position // the first byte that was never posted
	retries  []chain  // of paths that failed
	inFlight int      // chains
	cause    error    // why it was aborted

	troubled bool // a chain has failed since one last succeeded
	stalls   int  // ticks of expireBatches without a working path

	queued         bool
	earlier, later *Batch // in Remote.queue

	unfinished []bool // by item; nil if all succeeded
}

func (w *batchWork) reset() {
	clear(w.regions)
	*w = batchWork{regions: w.regions[:0], retries: w.retries[:0], ended: w.ended}
	if w.ended == nil {
		w.ended = make(chan struct{}, 1)
	}
}

func (b *Batch) hasUnposted() bool {
	return len(b.work.retries) > 0 || b.work.next.item < len(b.Items)
}

// skipEmpty moves on to an item that has bytes, so that no chain is empty.
func (b *Batch) skipEmpty() {
	next := &b.work.next
	for next.item < len(b.Items) && b.Items[next.item].Length == 0 {
		next.item++
	}
}

// nextNode returns the NUMA node of the memory that cut would start with.
func (b *Batch) nextNode() int {
	next := b.work.next
	if last := len(b.work.retries) - 1; last >= 0 {
		next = b.work.retries[last].from
	}
	return b.Items[next.item].Local.local.node
}

// cut takes the next chain from a batch that has unposted bytes.
func (b *Batch) cut(limits chainLimits) chain {
	w := &b.work
	if last := len(w.retries) - 1; last >= 0 {
		c := w.retries[last]
		w.retries = w.retries[:last]
		return c
	}
	next, room := w.next, limits.bytes
	items := b.Items[next.item:min(len(b.Items), next.item+limits.slices)]
	for i := range items {
		left := items[i].Length - next.offset
		if left > room {
			next.offset += room
			room = 0
			break
		}
		room -= left
		next = position{item: next.item + 1}
	}
	c := chain{batch: b, from: w.next, to: next, bytes: limits.bytes - room}
	w.next = next
	b.skipEmpty()
	return c
}

// markUnfinished records which items of an ended batch lack bytes.
func (b *Batch) markUnfinished() {
	w := &b.work
	w.unfinished = make([]bool, len(b.Items))
	for i := w.next.item; i < len(b.Items); i++ {
		w.unfinished[i] = true
	}
	for _, c := range w.retries {
		for i := range c.items() {
			w.unfinished[c.from.item+i] = true
		}
	}
}

// A batchQueue is a list that allocates nothing.
type batchQueue struct {
	first, last *Batch
}

func (q *batchQueue) push(b *Batch) {
	if b.work.queued {
		return
	}
	b.work.queued = true
	b.work.earlier = q.last
	b.work.later = nil
	if q.last == nil {
		q.first = b
	} else {
		q.last.work.later = b
	}
	q.last = b
}

func (q *batchQueue) remove(b *Batch) {
	w := &b.work
	if !w.queued {
		return
	}
	w.queued = false
	if w.earlier == nil {
		q.first = w.later
	} else {
		w.earlier.work.later = w.later
	}
	if w.later == nil {
		q.last = w.earlier
	} else {
		w.later.work.earlier = w.earlier
	}
}
