// Package place decides where in a ring's blocks each packet of a stream
// belongs, whatever carries the packets.
//
// Time passes in steps, and each step has a fixed number of places of one size.
// A position counts places from the start of the transfer. A packet fills one
// place, or a piece of one. Places that stay empty become gaps.
//
// Packets come in one of two ways. [Placer.Put] copies one from the caller's
// memory. With [Placer.Post] and [Placer.Arrive], a device receives straight
// into the blocks.
package place

import (
	"slices"
	"time"
)

// A Block is an open block of the ring.
type Block struct {
	Data []byte
	Slot int
}

// A Ring lends blocks, and publishes them in the same order.
type Ring interface {
	// Open returns the next block, or false if it would have to wait.
	Open() (Block, bool, error)

	// MarkGap records that a part of the oldest open block is filler.
	MarkGap(offset, length int) error

	Commit() error
}

// Config describes the ring and the stream.
type Config struct {
	Blocks, BlockSize int // at least two blocks, of a whole number of places
	PlaceSize         int
	Places            int    // in each step
	Step              uint64 // from one step's number to the next
	Depth             int    // the most receives posted at once

	// First, if not nil, is the number at which time begins. Otherwise it is
	// that of the first packet to arrive.
	First *uint64

	// Resume, if not nil, continues the time of an earlier transfer instead.
	Resume *Resume

	// Due, if not nil, estimates by a clock how many steps have passed since
	// the beginning of time. It shows wraps from before anybody listened.
	Due func() float64

	// Fill, if not nil, completes a missing place that has been zeroed.
	Fill func(data []byte, number uint64, place int)

	// Scratch holds at least one packet, for receives with no place in a block.
	Scratch []byte

	// Drop discards packets while the ring is full.
	Drop bool
}

// A Packet is data, and where it claims to belong.
type Packet struct {
	Number uint64
	Bits   int // the width at which Number wraps, 1 to 64
	Place  int
	Offset int // of Data in its place
	Data   []byte

	// Arrived is a reading of a steady clock, or 0 if the sender waits for the
	// receiver, so that a pause says nothing of how far it has gone.
	Arrived time.Duration
}

// Counts says what became of packets. Each that arrives ends up in one of the
// first five.
type Counts struct {
	Placed, Late, Duplicates, Stray, Dropped int64

	Moved   int64 // received in one place, and copied to another
	Missing int64 // places with filler
}

type state uint8

const (
	empty state = iota // or holding only some pieces
	posted
	filled
)

type openBlock struct {
	Block
	states         []state
	pieces         []pieces // by place; nil until a packet is only a piece
	posted, filled int64
}

// A located packet has a position.
type located struct {
	position int64
	Packet
}

// A Placer places the packets of one transfer.
type Placer struct {
	Counts

	cfg              Config
	ring             Ring
	perBlock, places int64

	blocks     []openBlock // by block number, modulo their count
	base, edge int64       // the open blocks hold the positions from base up to edge
	head       int64       // one past the furthest packet so far

	backlog []located // copies of packets whose blocks are not open yet
	spare   [][]byte  // memory for copies

	receives
	timeline
	restarts
}

// New returns a Placer for a transfer that starts at the ring's next block.
func New(ring Ring, cfg Config) *Placer {
	return &Placer{
		cfg: cfg, ring: ring, perBlock: int64(cfg.BlockSize / cfg.PlaceSize), places: int64(cfg.Places),
		blocks:   make([]openBlock, cfg.Blocks),
		receives: receives{targets: make([]Target, cfg.Depth), waiting: map[int64][]byte{}},
		restarts: restarts{byPlace: make([]placeHistory, cfg.Places)},
	}
}

func (p *Placer) capacity() int64 { return p.perBlock * int64(p.cfg.Blocks) }

func (p *Placer) at(position int64) (b *openBlock, index int64) {
	return &p.blocks[position/p.perBlock%int64(len(p.blocks))], position % p.perBlock
}

func (p *Placer) memory(b *openBlock, index int64) []byte {
	return b.Data[int(index)*p.cfg.PlaceSize:][:p.cfg.PlaceSize]
}

// Put copies a packet to its place, or keeps a copy until that is possible.
func (p *Placer) Put(packet *Packet) error {
	position, ok, err := p.locate(packet)
	if !ok || err != nil {
		return err
	}
	return p.put(position, packet)
}

// Backlogged reports whether packets wait for room in the ring, so that no more
// should be taken for now.
func (p *Placer) Backlogged() bool { return len(p.backlog) > 0 && !p.cfg.Drop }

func (p *Placer) put(position int64, packet *Packet) error {
	if position < p.base {
		p.late(position, packet)
		return nil
	}
	open, err := p.reach(position)
	p.head = max(p.head, position+1)
	if open {
		p.store(position, packet)
		return err
	}
	p.inStep(position, packet)
	if p.cfg.Drop && len(p.backlog) > 2*p.cfg.Depth {
		p.Dropped++
	} else {
		p.backlog = append(p.backlog, p.keepPacket(position, packet))
	}
	return err
}

// store copies a packet whose block is open.
func (p *Placer) store(position int64, packet *Packet) {
	b, index := p.at(position)
	target := p.memory(b, index)[packet.Offset:][:len(packet.Data)]
	switch whole := len(packet.Data) == p.cfg.PlaceSize; {
	case b.states[index] == posted:
		p.wait(position, packet)
		return
	case b.states[index] == filled || b.pieces != nil && b.pieces[index].overlap(packet.Offset, len(packet.Data)):
		p.duplicate(packet, target)
		return
	case whole || p.addPiece(b, index, packet):
		b.states[index] = filled
		b.filled++
	}
	copyToRing(target, packet.Data)
	p.Placed++
	if p.receiving {
		p.Moved++
	}
	p.inStep(position, packet)
}

// addPiece notes a piece of a place, and reports whether that is now complete.
func (p *Placer) addPiece(b *openBlock, index int64, packet *Packet) bool {
	if b.pieces == nil {
		b.pieces = make([]pieces, p.perBlock)
	}
	have := &b.pieces[index]
	have.add(packet.Offset, len(packet.Data))
	return (*have)[0] == span{0, p.cfg.PlaceSize}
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
		b.reset(block, p.perBlock)
		p.edge += p.perBlock
		p.backlog = slices.DeleteFunc(p.backlog, p.storeIfOpen)
	}
	return true, nil
}

func (b *openBlock) reset(block Block, places int64) {
	b.Block = block
	b.filled = 0
	if b.states == nil {
		b.states = make([]state, places)
	}
	clear(b.states)
	for i := range b.pieces {
		b.pieces[i] = b.pieces[i][:0]
	}
}

func (p *Placer) storeIfOpen(l located) bool {
	if l.position >= p.edge {
		return false
	}
	p.store(l.position, &l.Packet)
	p.recycle(l.Data)
	return true
}

func (p *Placer) keepPacket(position int64, packet *Packet) located {
	kept := located{position, *packet}
	kept.Data = p.keep(packet.Data)
	return kept
}

func (p *Placer) keep(data []byte) []byte {
	var buffer []byte
	if last := len(p.spare) - 1; last >= 0 {
		buffer, p.spare = p.spare[last], p.spare[:last]
	}
	return append(buffer[:0], data...)
}

func (p *Placer) recycle(buffer []byte) { p.spare = append(p.spare, buffer) }
