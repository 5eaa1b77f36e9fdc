package place

// InScratch is the Slot of a Target that lies in Config.Scratch.
const InScratch = -1

// A Target is where a receive puts its packet.
type Target struct {
	Data         []byte
	Slot, Offset int

	position int64
}

// receives are what a device may write to at any moment. They complete in the
// order in which they were posted.
//
// Each is posted at the position that its packet will have if none is lost or
// out of order, so that nothing is copied. A packet that lands elsewhere is
// moved. Its own place may be lent to a later receive; then it waits in a copy
// until that has completed. New receives always start from the furthest packet,
// so a fault costs moves only for those that were already posted.
type receives struct {
	receiving                 bool     // Post has been called
	targets                   []Target // a circular queue
	oldest, pending           int
	nextScratch, scratchInUse int
	waiting                   map[int64][]byte // copies of packets whose places are lent
}

// Pending returns the number of posted receives.
func (p *Placer) Pending() int { return p.pending }

// Oldest returns the target of the receive that will complete next.
func (p *Placer) Oldest() Target { return p.targets[p.oldest] }

// Post returns the target for one more receive, or false if none should be
// posted now.
func (p *Placer) Post() (Target, bool, error) {
	p.receiving = true
	if p.pending == len(p.targets) {
		return Target{}, false, nil
	}
	t := Target{position: p.head + int64(p.pending)}
	open, err := p.reach(t.position)
	if err != nil {
		return t, false, err
	}
	size := p.cfg.PlaceSize
	scratchSlots := len(p.cfg.Scratch) / size
	switch b, index := p.at(t.position); {
	case open && b.states[index] == empty:
		b.states[index] = posted
		b.posted++
		t.Data = p.memory(b, index)
		t.Slot, t.Offset = b.Slot, int(index)*size
	case p.scratchInUse == scratchSlots:
		return t, false, nil
	case !open && (!p.cfg.Drop || p.pending > len(p.targets)/4): // there is time yet for a block to come free
		return t, false, nil
	default: // the ring is full, or an extra packet has used up a receive
		t.Slot, t.Offset = InScratch, p.nextScratch*size
		t.Data = p.cfg.Scratch[t.Offset:][:size]
		p.nextScratch = (p.nextScratch + 1) % scratchSlots
		p.scratchInUse++
	}
	p.targets[(p.oldest+p.pending)%len(p.targets)] = t
	p.pending++
	return t, true, nil
}

// complete takes the oldest receive off the queue.
func (p *Placer) complete() Target {
	t := p.targets[p.oldest]
	p.oldest = (p.oldest + 1) % len(p.targets)
	p.pending--
	if t.Slot == InScratch {
		p.scratchInUse--
		return t
	}
	b, index := p.at(t.position)
	b.states[index] = empty
	b.posted--
	return t
}

// Arrive reports that the oldest receive holds this packet, a whole place long.
func (p *Placer) Arrive(packet *Packet) error {
	t := p.Oldest()
	position, ok, err := p.locate(packet)
	if ok && t.Slot != InScratch && position == t.position && (position >= p.head || p.waiting[position] == nil) {
		p.complete()
		p.fill(position)
		p.head = max(p.head, position+1)
		p.inStep(position, packet)
		return err
	}
	if ok && err == nil {
		err = p.put(position, packet)
	}
	p.Discard()
	return err
}

// wait keeps a packet whose place is lent to a receive.
func (p *Placer) wait(position int64, packet *Packet) {
	if first := p.waiting[position]; first != nil {
		p.duplicate(packet, first)
		return
	}
	p.waiting[position] = p.keep(packet.Data)
	p.inStep(position, packet)
}

// Discard reports that the oldest receive holds nothing of value.
func (p *Placer) Discard() {
	t := p.complete()
	data := p.waiting[t.position]
	if t.Slot == InScratch || data == nil {
		return
	}
	delete(p.waiting, t.position)
	copy(t.Data, data)
	p.recycle(data)
	p.Moved++
	p.fill(t.position)
}

func (p *Placer) fill(position int64) {
	b, index := p.at(position)
	b.states[index] = filled
	b.filled++
	p.Placed++
}
