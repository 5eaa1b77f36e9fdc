package place

import (
	"bytes"
	"errors"
	"slices"
)

// The ways in which a stream leaves a transfer.
var (
	ErrRestarted = errors.New("the sender's numbers have jumped, as after a restart")
	ErrWrapped   = errors.New("the sender's numbers are so narrow that they may have wrapped during a silence")

	ErrBehindClock = errors.New("by this host's clock and BYTES_PER_SECOND, the sender's numbers have wrapped since UTC_START")
)

const (
	// So many packets in a row that are out of step, for each place of a step
	// up to maxRestartPlaces, mean that the sender has begun anew.
	restartAfter     = 16
	maxRestartPlaces = 16

	// A repeated number with other data is better evidence than a mere repeat.
	conflictWeight = restartAfter / 2

	// rememberedGaps lets packets that are truly late be told from repeats.
	rememberedGaps = 1024
)

// restarts tells a sender that has begun anew from the faults of a network.
type restarts struct {
	broken  error
	run     []strayPacket // all since the last packet that was in step
	byPlace []placeHistory

	gaps     [rememberedGaps]struct{ from, to int64 }
	gapCount int
}

// A strayPacket may turn out to be the start of the next transfer.
type strayPacket struct {
	Packet
	counted *int64
}

type placeHistory struct {
	after   int64 // one past its furthest position; 0 if it has had no packet
	repeats int   // in a row, by weight
}

// Broken says why the stream has left this transfer, if it has.
func (p *Placer) Broken() error { return p.broken }

// OutOfStep reports whether the last packet did not belong to this transfer.
func (p *Placer) OutOfStep() bool { return len(p.run) > 0 }

// HeardAll reports whether every place of a step has had a packet.
func (p *Placer) HeardAll() bool {
	return !slices.ContainsFunc(p.byPlace, func(h placeHistory) bool { return h.after == 0 })
}

// TakeStrays returns the packets that broke the transfer, for the next one to
// begin with. They are no longer counted here.
func (p *Placer) TakeStrays() (packets []Packet) {
	for _, s := range p.run {
		*s.counted--
		packets = append(packets, s.Packet)
	}
	p.run = nil
	return packets
}

// inStep notes a packet that belongs to this transfer.
func (p *Placer) inStep(position int64, packet *Packet) {
	history := &p.byPlace[packet.Place]
	history.after = max(history.after, position+1)
	history.repeats = 0
	if len(p.run) == 0 || p.broken != nil {
		return
	}
	for _, s := range p.run {
		p.recycle(s.Data)
	}
	p.run = p.run[:0]
}

// outOfStep counts a packet that may belong to another stream.
func (p *Placer) outOfStep(packet *Packet, counter *int64) {
	*counter++
	p.run = append(p.run, strayPacket{p.keepPacket(0, packet).Packet, counter})
	if p.broken == nil && len(p.run) >= restartAfter*min(p.cfg.Places, maxRestartPlaces) {
		p.broken = ErrRestarted
	}
}

// repeat counts a packet whose number has been seen. One source may restart
// while the others go on, so these are also counted for each place.
func (p *Placer) repeat(packet *Packet, counter *int64, weight int) {
	p.outOfStep(packet, counter)
	history := &p.byPlace[packet.Place]
	history.repeats += weight
	if history.repeats >= restartAfter {
		p.broken = ErrRestarted
	}
}

func (p *Placer) duplicate(packet *Packet, first []byte) {
	weight := 1
	if !bytes.Equal(packet.Data, first) {
		weight = conflictWeight
	}
	p.repeat(packet, &p.Duplicates, weight)
}

// late counts a packet whose block has been published.
func (p *Placer) late(position int64, packet *Packet) {
	p.earliest = min(p.earliest, position)
	after := p.byPlace[packet.Place].after
	lagging := after == 0 || position >= after
	beforeFirst := position < 0 && p.cfg.First != nil && p.skipped == 0
	if lagging || beforeFirst || p.wasMissing(position) {
		p.Late++
		return
	}
	p.repeat(packet, &p.Late, 1)
}

func (p *Placer) noteMissing(position int64) {
	if p.gapCount == 0 || p.gaps[(p.gapCount-1)%rememberedGaps].to != position {
		p.gaps[p.gapCount%rememberedGaps].from = position
		p.gapCount++
	}
	p.gaps[(p.gapCount-1)%rememberedGaps].to = position + 1
}

func (p *Placer) wasMissing(position int64) bool {
	for _, gap := range p.gaps[:min(p.gapCount, rememberedGaps)] {
		if gap.from <= position && position < gap.to {
			return true
		}
	}
	return false
}
