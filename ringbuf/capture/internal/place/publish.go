package place

// A block with gaps waits for late packets until the stream is a block past
// its end, though for no fewer and no more packets than these.
const (
	minPatience = 64
	maxPatience = 1024
)

// Publish commits the blocks that are complete, and those whose gaps have had
// their chance. When the stream is quiet, that is every block it has passed.
//
// One block always stays open, so that the transfer can be ended even while
// the ring is full.
func (p *Placer) Publish(quiet bool) error {
	patience := min(max(p.perBlock, minPatience), maxPatience)
	for range p.blocks { // at most a ring's worth, so that a long gap can be interrupted
		end := p.base + p.perBlock
		if p.head < end {
			return nil
		}
		if open, err := p.reach(end); !open {
			return err
		}
		b, _ := p.at(p.base)
		cramped := p.head+int64(len(p.targets)/2) >= p.base+p.capacity()
		if b.posted > 0 || b.filled < p.perBlock && p.head < end+patience && !quiet && !cramped {
			return nil
		}
		if err := p.commit(); err != nil {
			return err
		}
	}
	return nil
}

func (p *Placer) commit() error {
	p.zeroGaps(p.perBlock)
	p.base += p.perBlock
	return p.ring.Commit()
}

// zeroGaps clears the empty ones among the oldest block's first places.
func (p *Placer) zeroGaps(places int64) {
	b, _ := p.at(p.base)
	if b.filled == places {
		return
	}
	for index := range places {
		if b.states[index] != filled {
			clear(p.packet(b, index))
			p.Missing++
		}
	}
}

// CatchUp moves on towards the furthest packet, after Cancel. It reports
// whether that is in an open block, and otherwise needs more room in the ring.
func (p *Placer) CatchUp() (bool, error) {
	if err := p.Publish(true); err != nil {
		return false, err
	}
	return p.reach(p.head - 1)
}

// Finish commits all blocks but the last, after Cancel, and returns the number
// of bytes in that. Packets that found no open block are dropped.
func (p *Placer) Finish() (int, error) {
	p.reject(p.suspect)
	p.suspect = suspect{}
	p.Dropped += int64(len(p.waiting))
	clear(p.waiting)
	end := min(p.head, p.edge)
	for p.base+p.perBlock < end {
		if err := p.commit(); err != nil {
			return 0, err
		}
	}
	p.zeroGaps(end - p.base)
	return int(end-p.base) * p.cfg.PacketSize, nil
}
