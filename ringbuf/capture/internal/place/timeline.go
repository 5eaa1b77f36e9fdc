package place

import "math"

const (
	// A gap is filled if it has at most so many places and bytes, or fits the
	// ring. After a longer one, the stream has left this transfer.
	maxGapPlaces = 1 << 20
	maxGapBytes  = 1 << 36

	// maxOffset is the most bytes that may precede a transfer.
	maxOffset = 1 << 60

	// lateSpan is how far beyond the ring a packet may be behind and still
	// count as late rather than stray.
	lateSpan = 4096

	// Numbers of wideBits or more are taken not to wrap while nobody listens.
	wideBits = 40

	// The last 1/earlyShare of a wide number's range counts as before First.
	earlyShare = 256
)

// A timeline ties numbers to positions.
type timeline struct {
	started bool
	bits    int
	origin  uint64 // the number of position 0
	skipped int64  // steps from the beginning of time to position 0

	earliest int64 // the lowest position of a late packet, if that is negative

	// suspect is a packet so far ahead that it is believed only if the next one
	// agrees. One corrupt number would otherwise make all that follow it late.
	suspect located

	pace pace
}

// A Resume is where a transfer ended, for the next one to keep its time.
type Resume struct {
	Number uint64 // of the first step after it
	Steps  int64  // from the beginning of time to that step

	// Unwatched means that nobody knows how long ago it ended.
	Unwatched bool

	pace pace
}

// Resume returns where this transfer ends, after Stop.
func (p *Placer) Resume() *Resume {
	// A lone packet may have been a stray, and must not shut the stream out.
	if !p.started || p.cfg.Resume != nil && p.Placed+p.Dropped < 2 {
		return p.cfg.Resume
	}
	steps := p.head / p.places
	return &Resume{Number: p.numberOf(steps), Steps: p.skipped + steps, pace: p.pace}
}

// Started reports whether a packet has been accepted.
func (p *Placer) Started() bool { return p.started }

// Origin returns the number of the transfer's first step, and how many steps
// lie between the beginning of time and that.
func (p *Placer) Origin() (number uint64, skipped int64) { return p.origin, p.skipped }

// BeforeOrigin returns how many places before position 0 a packet has claimed.
func (p *Placer) BeforeOrigin() int64 { return -p.earliest }

// Covered returns the number of places from the beginning of time to the
// furthest packet.
func (p *Placer) Covered() int64 { return p.skipped*p.places + p.head }

// headStep returns the step of the furthest packet.
func (p *Placer) headStep() int64 { return max(p.head-1, 0) / p.places }

func (p *Placer) numberOf(step int64) uint64 {
	return p.wrapped(p.origin + uint64(step)*p.cfg.Step)
}

func (p *Placer) wrapped(number uint64) uint64 { return number & (math.MaxUint64 >> (64 - p.bits)) }

// distance returns how many steps lie from one number to another by the
// shorter way round, and whether that is a whole number.
func (p *Placer) distance(from, to uint64) (int64, bool) {
	spare := 64 - p.bits
	d := int64((to-from)<<spare) >> spare
	if p.cfg.Step == 1 {
		return d, true
	}
	return d / int64(p.cfg.Step), d%int64(p.cfg.Step) == 0
}

// stepOf returns the step that has a number, and whether there is one.
func (p *Placer) stepOf(number uint64) (int64, bool) {
	const farthest = 1 << 40 // keeps positions clear of overflow
	head := p.headStep()
	ahead, whole := p.distance(p.numberOf(head), number)
	return head + max(min(ahead, farthest), -farthest), whole
}

func (p *Placer) maxGap() int64 {
	return max(min(maxGapPlaces, maxGapBytes/int64(p.cfg.PlaceSize)), p.capacity()) + p.places
}

// locate returns a packet's position, or disposes of the packet.
func (p *Placer) locate(packet *Packet) (position int64, ok bool, err error) {
	if p.broken != nil {
		p.outOfStep(packet, &p.Stray)
		return 0, false, nil
	}
	if !p.started && !p.start(packet) {
		return 0, false, nil
	}
	step, whole := p.stepOf(packet.Number)
	position = step*p.places + int64(packet.Place)
	if p.mayHaveWrapped(step, packet) {
		p.broken = ErrWrapped
		p.outOfStep(packet, &p.Stray)
		return 0, false, nil
	}
	reach := p.capacity() + p.places
	head := p.headStep()
	restarted := p.mayHaveRestarted(p.numberOf(head), packet.Number, step-head, p.pace.longest)
	switch ahead := position - p.head; {
	case !whole || restarted || ahead < -reach-lateSpan || ahead > p.maxGap():
		p.rejectSuspect()
		p.outOfStep(packet, &p.Stray)
		return 0, false, nil
	case p.agreesWithSuspect(position, packet):
		suspect := p.suspect
		p.suspect = located{}
		err = p.put(suspect.position, &suspect.Packet)
		p.recycle(suspect.Data)
		return position, true, err
	case ahead <= reach:
		p.rejectSuspect()
		return position, true, nil
	default:
		p.rejectSuspect()
		p.suspect = p.keepPacket(position, packet)
		return 0, false, nil
	}
}

func (p *Placer) agreesWithSuspect(position int64, packet *Packet) bool {
	s := &p.suspect
	same := position == s.position && packet.Offset == s.Offset
	return s.Data != nil && !same && max(position-s.position, s.position-position) <= p.capacity()+p.places
}

func (p *Placer) rejectSuspect() {
	if p.suspect.Data != nil {
		p.Stray++
		p.recycle(p.suspect.Data)
		p.suspect = located{}
	}
}

// start fixes the number of position 0 by the first packet, or disposes of it.
func (p *Placer) start(packet *Packet) bool {
	p.bits = packet.Bits
	p.origin = packet.Number
	switch {
	case p.cfg.Resume != nil:
		p.started = p.startAfter(p.cfg.Resume, packet)
	case p.cfg.First != nil:
		p.started = p.startFrom(*p.cfg.First, packet)
	default:
		p.started = true
	}
	return p.started
}

// stepsSinceFirst is like distance, but lets wide numbers use nearly their whole
// range. The rest of it is for packets from just before the first.
func (p *Placer) stepsSinceFirst(first, number uint64) (steps int64, whole bool) {
	if p.bits < wideBits || p.bits == 64 || number < first {
		return p.distance(first, number)
	}
	size := uint64(1) << p.bits
	ahead := number - first
	if ahead >= size-size/earlyShare {
		return p.distance(first, number)
	}
	return int64(ahead / p.cfg.Step), ahead%p.cfg.Step == 0
}

// fitsOffset reports whether a transfer may begin after so many steps.
func (p *Placer) fitsOffset(steps int64) bool {
	return steps < maxOffset/(p.places*int64(p.cfg.PlaceSize))
}

// startFrom begins at First if the packet is within a block of it, since the
// packets in between may yet come. Otherwise it begins at the packet.
func (p *Placer) startFrom(first uint64, packet *Packet) bool {
	steps, whole := p.stepsSinceFirst(first, packet.Number)
	ok := whole && p.fitsOffset(steps)
	switch {
	case ok && p.behindClock(steps, packet):
		p.broken = ErrBehindClock
		p.outOfStep(packet, &p.Stray)
		return false
	case !ok:
		p.Stray++
		return false
	case steps < 0:
		p.Late++
		return false
	case steps*p.places < p.perBlock:
		p.origin = first
	default:
		p.skipped = steps
	}
	return true
}

func (p *Placer) startAfter(r *Resume, packet *Packet) bool {
	steps, whole := p.distance(r.Number, packet.Number)
	ok := whole && p.fitsOffset(steps)
	switch {
	case r.Unwatched && p.bits < wideBits && steps != 0 || r.pace.stepsUntil(packet.Arrived)-float64(steps) >= p.halfRange():
		p.broken = ErrWrapped
		p.outOfStep(packet, &p.Stray)
	case ok && r.pace.rate() == 0 && p.behindClock(r.Steps+steps, packet):
		p.broken = ErrBehindClock
		p.outOfStep(packet, &p.Stray)
	case !ok || p.mayHaveRestarted(r.Number, packet.Number, steps, p.expectedSince(r, packet)):
		p.outOfStep(packet, &p.Stray)
	case steps < 0:
		p.outOfStep(packet, &p.Late)
	default:
		p.skipped = r.Steps + steps
		p.pace.earlierRate = r.pace.rate()
		return true
	}
	return false
}

// EndBefore says that the sender stopped before the given number, so packets
// lost at the very end are missing too.
func (p *Placer) EndBefore(number uint64) error {
	step, whole := p.stepOf(number)
	end := step * p.places
	if !whole || end-p.head > p.maxGap() {
		return nil
	}
	var err error
	if suspect := p.suspect; suspect.Data != nil && suspect.position < end {
		p.suspect = located{}
		err = p.put(suspect.position, &suspect.Packet)
	}
	p.head = max(p.head, end)
	return err
}
