package place

// A block with gaps waits for late packets until the stream is a block past
// its end, though for no fewer and no more places than these.
const (
	minPatience = 64
	maxPatience = 1024
)

func (p *Placer) patience() int64 {
	patience := min(max(p.perBlock, minPatience), maxPatience)
	if p.places > 1 { // one source may lag behind the others
		return max(patience, p.capacity()/2)
	}
	return patience
}

// Publish commits the blocks that are complete, and those whose gaps have had
// their chance. When the stream is quiet, that is every block before its step.
//
// One block always stays open, so that the transfer can be ended even while
// the ring is full.
func (p *Placer) Publish(quiet bool) error {
	for range p.blocks { // at most a ring's worth, so that a long gap can be interrupted
		end := p.base + p.perBlock
		if p.head < end {
			break
		}
		if open, err := p.reach(end); !open {
			return err
		}
		b, _ := p.at(p.base)
		if b.posted > 0 || b.filled < p.perBlock && !p.givesUpBefore(end, quiet) {
			break
		}
		if err := p.commit(); err != nil {
			return err
		}
	}
	_, err := p.reach(p.head - 1)
	return err
}

func (p *Placer) givesUpBefore(end int64, quiet bool) bool {
	cramped := p.head+int64(p.cfg.Depth/2) >= p.base+p.capacity() && p.head > end
	return cramped || p.head >= end+p.patience() || quiet && p.headStep()*p.places >= end
}

func (p *Placer) commit() error {
	if err := p.fillGaps(p.perBlock); err != nil {
		return err
	}
	p.base += p.perBlock
	return p.ring.Commit()
}

// fillGaps readies the oldest block's first places for readers, with filler
// wherever they lack data.
func (p *Placer) fillGaps(places int64) error {
	finishCopies()
	b, _ := p.at(p.base)
	if b.filled == places {
		return nil
	}
	for index := range places {
		if b.states[index] == filled {
			continue
		}
		if err := p.fillPlace(b, index); err != nil {
			return err
		}
		p.Missing++
		p.noteMissing(p.base + index)
	}
	return nil
}

func (p *Placer) fillPlace(b *openBlock, index int64) error {
	memory := p.memory(b, index)
	var have pieces
	if b.pieces != nil {
		have = b.pieces[index]
	}
	zero := func(from, to int) error {
		if from == to {
			return nil
		}
		clear(memory[from:to])
		return p.ring.MarkGap(int(index)*len(memory)+from, to-from)
	}
	from := 0
	for _, piece := range have {
		if err := zero(from, piece.from); err != nil {
			return err
		}
		from = piece.to
	}
	err := zero(from, len(memory))
	if position := p.base + index; p.cfg.Fill != nil && len(have) == 0 {
		p.cfg.Fill(memory, p.numberOf(position/p.places), int(position%p.places))
	}
	return err
}

// Stop says that no more packets will come, nor any receive be filled. The
// transfer is to end with a whole step.
func (p *Placer) Stop() {
	for p.pending > 0 {
		p.Discard()
	}
	p.rejectSuspect()
	p.head = (p.head + p.places - 1) / p.places * p.places
}

// CatchUp moves on towards the furthest packet, after Stop. It reports whether
// that is in an open block, and otherwise needs more room in the ring.
func (p *Placer) CatchUp() (bool, error) {
	err := p.Publish(true)
	return p.head <= p.edge, err
}

// Abandon drops the packets that have found no open block.
func (p *Placer) Abandon() {
	p.Dropped += int64(len(p.backlog))
	p.backlog = nil
}

// Finish commits all blocks but the last, after Stop, and returns the number
// of bytes in that.
func (p *Placer) Finish() (int, error) {
	p.Abandon()
	end := min(p.head, p.edge)
	for p.base+p.perBlock < end {
		if err := p.commit(); err != nil {
			return 0, err
		}
	}
	return int(end-p.base) * p.cfg.PlaceSize, p.fillGaps(end - p.base)
}
