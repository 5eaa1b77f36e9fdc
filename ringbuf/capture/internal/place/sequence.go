package place

// Numbering says how packets count themselves.
type Numbering struct {
	Bits int    // the width at which numbers wrap; 0 if there are none
	Step uint64 // from one packet to the next

	// First, if not nil, is the number at which time begins. Otherwise it is
	// that of the first packet to arrive.
	First *uint64
}

// distance returns how many packets lie from one number to another by the
// shorter way round, and whether that is a whole number.
func (n Numbering) distance(from, to uint64) (int64, bool) {
	spare := 64 - n.Bits
	d := int64((to-from)<<spare) >> spare
	if n.Step == 1 {
		return d, true
	}
	return d / int64(n.Step), d%int64(n.Step) == 0
}

const (
	// MaxGap is the longest run of missing packets that is filled with zeros.
	MaxGap = 1 << 20

	// restartAfter strays in a row mean that the sender has begun anew.
	restartAfter = 16

	// lateSpan is how far beyond the ring a packet may be behind and still
	// count as late rather than stray.
	lateSpan = 4096
)

// A suspect is a packet so far ahead that it is believed only if the next one
// agrees. One corrupt number would otherwise make all that follow it late.
type suspect struct {
	position int64
	data     []byte
}

// locate turns a packet's number into its position, or disposes of the packet.
func (p *Placer) locate(number uint64, data []byte) (position int64, ok bool, err error) {
	if p.cfg.Numbering.Bits == 0 {
		p.started = true
		return p.head, true, nil
	}
	if !p.started && !p.start(number) {
		return 0, false, nil
	}
	position, whole := p.position(number)
	held := p.suspect
	p.suspect = suspect{}
	reach := p.capacity()
	switch ahead := position - p.head; {
	case !whole || ahead > MaxGap || ahead < -reach-lateSpan:
		p.Stray++
		p.strays++
	case ahead <= reach:
		p.strays, ok = 0, true
	case held.data != nil && position != held.position && max(position-held.position, held.position-position) <= reach:
		p.strays, ok = 0, true
		err = p.put(held.position, held.data)
		p.recycle(held.data)
		return position, ok, err
	default:
		p.suspect = suspect{position, p.keep(data)}
	}
	p.reject(held)
	return position, ok, nil
}

func (p *Placer) reject(s suspect) {
	if s.data != nil {
		p.Stray++
		p.recycle(s.data)
	}
}

func (p *Placer) position(number uint64) (int64, bool) {
	n := p.cfg.Numbering
	ahead, whole := n.distance(p.origin+uint64(p.head)*n.Step, number)
	return p.head + max(min(ahead, 1<<60), -1<<60), whole
}

// start fixes the number of position 0 by the first packet. Where First is
// given, whole blocks before that packet are skipped rather than zeroed.
func (p *Placer) start(number uint64) bool {
	n := p.cfg.Numbering
	p.origin = number
	if n.First != nil {
		since, whole := n.distance(*n.First, number)
		if !whole {
			p.Stray++
			return false
		}
		if since < 0 {
			p.Late++
			return false
		}
		p.skipped = since - since%p.perBlock
		p.origin = *n.First + uint64(p.skipped)*n.Step
		p.head = since - p.skipped
	}
	p.started = true
	return true
}

// Started reports whether a packet has been accepted, and how many packets
// from Numbering.First on precede the first block.
func (p *Placer) Started() (skipped int64, started bool) { return p.skipped, p.started }

// Covered returns how many of the sender's packets are accounted for so far:
// skipped, given a position, or dropped without one.
func (p *Placer) Covered() int64 {
	if p.cfg.Numbering.Bits == 0 {
		return p.head + p.Dropped
	}
	return p.skipped + p.head
}

// Restarted reports whether the sender's numbers have left this stream for good.
func (p *Placer) Restarted() bool { return p.strays >= restartAfter }

// EndBefore says that the sender stopped before the given number, so packets
// lost at the very end are missing too.
func (p *Placer) EndBefore(number uint64) {
	if !p.started || p.cfg.Numbering.Bits == 0 {
		return
	}
	if position, whole := p.position(number); whole && position-p.head <= MaxGap {
		p.head = max(p.head, position)
	}
}
