package ringbuf

// progress is a copy of the counters in the sync segment. From them alone
// follows what every semaphore should hold.
type progress struct {
	opened, filled, ended uint64
	writerState           int32
	newestPublished       bool // the block before filled awaits reclaiming
	published             int  // publications not yet reclaimed

	position, finished    [MaxReaders]uint64
	readerState           [MaxReaders]int32
	firstBlock, lastBlock [maxTransfers]uint64
}

// progress copies the counters. They agree with each other only if a second
// copy is equal.
func (s *syncSegment) progress() progress {
	p := progress{opened: s.opened.Load(), filled: s.filled.Load(), ended: s.ended.Load(), writerState: s.writerState.Load()}
	p.newestPublished = p.filled > 0 && s.published[s.slot(p.filled-1)] > 0
	for _, n := range s.published {
		p.published += int(n)
	}
	for r := range s.readers {
		p.position[r] = s.position[r].Load()
		p.finished[r] = s.finished[r].Load()
		p.readerState[r] = s.readerState[r].Load()
	}
	for x := range maxTransfers {
		p.firstBlock[x], p.lastBlock[x] = s.firstBlock[x].Load(), s.lastBlock[x].Load()
	}
	return p
}

// afterLastEnd is the first block that no ended transfer has used.
func (p *progress) afterLastEnd() uint64 {
	if p.ended == 0 {
		return 0
	}
	return p.lastBlock[(p.ended-1)%maxTransfers] + 1
}

// writing reports whether a transfer is open. PSRDADA 1.1 hides that behind
// other states when it is asked to end one and when it unlocks; then a block
// published since the last end gives it away.
func (p *progress) writing() bool {
	return p.writerState == stateWriting || p.newestPublished && p.filled > p.afterLastEnd()
}

func (p *progress) started() uint64 {
	if p.writing() {
		return p.ended + 1
	}
	return p.ended
}

// knowsStart reports whether the table still holds a transfer's first block.
func (p *progress) knowsStart(transfer uint64) bool {
	return transfer < p.started() && p.started()-transfer <= maxTransfers
}

// reading reports whether reader r has opened its transfer's first block.
// PSRDADA 1.1 forgets the state when it unlocks, but not the position.
func (p *progress) reading(r int) bool {
	t := p.finished[r]
	if p.readerState[r] == stateReading {
		return true
	}
	return t < p.started() && (!p.knowsStart(t) || p.position[r] > p.firstBlock[t%maxTransfers])
}

// next is the first block that reader r has not released, if one is published.
func (p *progress) next(r int) uint64 {
	switch t := p.finished[r]; {
	case p.reading(r):
		return p.position[r]
	case t < p.started():
		return p.firstBlock[t%maxTransfers]
	}
	return p.filled
}

// unread counts the published blocks that reader r has not released.
func (p *progress) unread(r int) int {
	n, from := uint64(0), p.next(r)
	for t := p.finished[r]; t < p.started() && t-p.finished[r] <= maxTransfers; t++ {
		x, to := t%maxTransfers, p.filled
		if t > p.finished[r] {
			from = p.firstBlock[x]
		}
		if t < p.ended {
			to = min(to, p.lastBlock[x]+1)
		}
		n += min(to-min(from, to), MaxBlocks+1)
	}
	return int(n)
}

// acks gives the values due to reader r's two acknowledgement semaphores.
func (p *progress) acks(r int) (start, end int) {
	begun := p.finished[r]
	if p.reading(r) {
		begun++
	}
	return maxTransfers - int(p.started()-begun), maxTransfers - int(p.ended-p.finished[r])
}
