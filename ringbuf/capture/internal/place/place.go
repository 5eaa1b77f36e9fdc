// Package place decides where in a ring's blocks each packet of a stream
// belongs, whatever carries the packets.
//
// A position counts packets from the start of the transfer. Each receive is
// posted at the position that its packet will have if none is lost or out of
// order, so that nothing is copied. A packet that lands elsewhere is moved. Its
// own place may be lent to a later receive, which the device may fill at any
// moment; then it waits in a copy until that receive has completed. New
// receives are always aimed afresh, so a fault costs moves only for those that
// were already posted.
package place

// A Block is an open block of the ring.
type Block struct {
	Data []byte
	Slot int
}

// A Ring lends blocks, and publishes them in the same order.
type Ring interface {
	// Open returns the next block, or false if it would have to wait.
	Open() (Block, bool, error)
	Commit() error
}

// Config describes the ring and the stream.
type Config struct {
	Blocks, BlockSize int // at least two blocks, of a whole number of packets
	PacketSize        int // as stored
	Depth             int // the most receives posted at once
	Numbering         Numbering

	// Scratch holds at least one packet, for receives with no place in a block.
	Scratch []byte

	// Drop keeps receives posted while the ring is full.
	Drop bool
}

// Counts says what became of packets. Each that arrives ends up in one of the
// first five.
type Counts struct {
	Placed, Late, Duplicates, Stray, Dropped int64

	Moved   int64 // placed by copying
	Missing int64 // positions filled with zeros
}

// InScratch is the Slot of a Target that lies in Config.Scratch.
const InScratch = -1

// A Target is where a receive puts its packet.
type Target struct {
	Data         []byte
	Slot, Offset int

	position int64
}

type state uint8

const (
	empty state = iota
	posted
	filled
)

type openBlock struct {
	Block
	states         []state
	posted, filled int64
}

// A Placer places the packets of one transfer. Receives must complete in the
// order in which they were posted.
type Placer struct {
	Counts

	cfg      Config
	ring     Ring
	perBlock int64

	blocks     []openBlock // by block number, modulo their count
	base, edge int64       // the open blocks hold the positions from base up to edge
	head       int64       // one past the furthest packet so far

	targets                   []Target // a circular queue of the posted receives
	oldest, pending           int
	nextScratch, scratchInUse int

	waiting map[int64][]byte // copies of packets whose places are lent or not open
	spare   [][]byte

	started bool
	origin  uint64 // the number of position 0
	skipped int64
	suspect suspect
	strays  int // in a row
}

// New returns a Placer for a transfer that starts at the ring's next block.
func New(ring Ring, cfg Config) *Placer {
	return &Placer{
		cfg: cfg, ring: ring, perBlock: int64(cfg.BlockSize / cfg.PacketSize),
		blocks: make([]openBlock, cfg.Blocks), targets: make([]Target, cfg.Depth), waiting: map[int64][]byte{},
	}
}

func (p *Placer) capacity() int64 { return p.perBlock * int64(p.cfg.Blocks) }

func (p *Placer) at(position int64) (b *openBlock, index int64) {
	return &p.blocks[position/p.perBlock%int64(len(p.blocks))], position % p.perBlock
}

func (p *Placer) packet(b *openBlock, index int64) []byte {
	return b.Data[int(index)*p.cfg.PacketSize:][:p.cfg.PacketSize]
}

// Pending returns the number of posted receives.
func (p *Placer) Pending() int { return p.pending }

// Oldest returns the target of the receive that will complete next.
func (p *Placer) Oldest() Target { return p.targets[p.oldest] }

// Post returns the target for one more receive, or false if none should be
// posted now.
func (p *Placer) Post() (Target, bool, error) {
	if p.pending == len(p.targets) {
		return Target{}, false, nil
	}
	t := Target{position: p.head + int64(p.pending)}
	open, err := p.reach(t.position)
	if err != nil {
		return t, false, err
	}
	size := p.cfg.PacketSize
	scratchSlots := len(p.cfg.Scratch) / size
	switch b, index := p.at(t.position); {
	case open && b.states[index] == empty:
		b.states[index] = posted
		b.posted++
		t.Data = p.packet(b, index)
		t.Slot = b.Slot
		t.Offset = int(index) * size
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

// reach opens blocks up to a position, as far as the ring allows.
func (p *Placer) reach(position int64) (bool, error) {
	for position >= p.edge {
		if p.edge-p.base == p.capacity() {
			return false, nil
		}
		block, ok, err := p.ring.Open()
		if !ok {
			return false, err
		}
		b, _ := p.at(p.edge)
		*b = openBlock{Block: block, states: append(b.states[:0], make([]state, p.perBlock)...)}
		p.edge += p.perBlock
		for i := p.edge - p.perBlock; i < min(p.edge, p.head) && len(p.waiting) > 0; i++ {
			p.settle(i)
		}
	}
	return true, nil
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

// Arrive reports that the oldest receive holds the packet with this number.
func (p *Placer) Arrive(number uint64) error {
	t := p.Oldest()
	position, ok, err := p.locate(number, t.Data)
	inPlace := ok && t.Slot != InScratch && position == t.position && (position >= p.head || p.waiting[position] == nil)
	if ok && !inPlace && err == nil {
		err = p.put(position, t.Data)
	}
	if inPlace {
		p.complete()
		p.fill(position)
		p.head = max(p.head, position+1)
	} else {
		p.Discard()
	}
	return err
}

// Discard reports that the oldest receive holds nothing of value.
func (p *Placer) Discard() {
	if t := p.complete(); t.Slot != InScratch {
		p.settle(t.position)
	}
}

// Cancel reports that none of the posted receives will be filled any more.
func (p *Placer) Cancel() {
	for p.pending > 0 {
		p.Discard()
	}
}

// put copies a packet to its place, or keeps it until that is possible.
func (p *Placer) put(position int64, data []byte) error {
	if position < p.base {
		p.Late++
		return nil
	}
	open, err := p.reach(position)
	if !open && p.cfg.Numbering.Bits == 0 { // unnumbered packets leave no gap
		p.Dropped++
		return err
	}
	p.head = max(p.head, position+1)
	switch b, index := p.at(position); {
	case p.waiting[position] != nil || open && b.states[index] == filled:
		p.Duplicates++
	case open && b.states[index] == empty:
		p.move(position, data)
	case !open && len(p.waiting) > 2*len(p.targets):
		p.Dropped++
	default:
		p.waiting[position] = p.keep(data)
	}
	return err
}

// settle gives a place that has become free to the packet waiting for it.
func (p *Placer) settle(position int64) {
	if data := p.waiting[position]; data != nil {
		delete(p.waiting, position)
		p.move(position, data)
		p.recycle(data)
	}
}

func (p *Placer) move(position int64, data []byte) {
	copy(p.packet(p.at(position)), data)
	p.Moved++
	p.fill(position)
}

func (p *Placer) fill(position int64) {
	b, index := p.at(position)
	b.states[index] = filled
	b.filled++
	p.Placed++
}

func (p *Placer) keep(data []byte) []byte {
	var buffer []byte
	if last := len(p.spare) - 1; last >= 0 {
		buffer, p.spare = p.spare[last], p.spare[:last]
	}
	return append(buffer[:0], data...)
}

func (p *Placer) recycle(buffer []byte) { p.spare = append(p.spare, buffer) }
