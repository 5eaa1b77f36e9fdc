package place

import (
	"math"
	"time"
)

const (
	// shortPause is too short to be worth a look.
	shortPause = 100 * time.Microsecond

	// minRateSteps are needed to measure a rate.
	minRateSteps = 16

	// A silence explains a jump of rateMargin times the steps that it should have
	// taken, and jumpMargin more, since senders are not even.
	rateMargin = 4
	jumpMargin = 1024
)

// A pace follows how fast steps pass, to tell how many a silence may hide.
type pace struct {
	first, last time.Duration // arrivals
	steps       int64         // between them
	earlierRate float64       // of the transfer that this one resumes
	longest     float64       // steps that the longest silence should have taken

	// Packets from before a silence may still be queued behind it. So a jump is
	// held against the silence until the stream has reached doubtUntil.
	expected   float64 // steps that the silence should have taken
	doubtUntil int64
}

// rate returns steps a second, or 0 if that is not known.
func (c *pace) rate() float64 {
	if c.steps < minRateSteps || c.last <= c.first {
		return c.earlierRate
	}
	return float64(c.steps) / (c.last - c.first).Seconds()
}

// stepsUntil estimates how many steps pass from the last arrival to another.
func (c *pace) stepsUntil(arrived time.Duration) float64 {
	return c.rate() * (arrived - c.last).Seconds()
}

func (p *Placer) halfRange() float64 { return math.Ldexp(0.5, p.bits) / float64(p.cfg.Step) }

// behindClock reports whether a first packet, so many steps from the beginning
// of time by its number, fits the clock better with one more turn of the counter.
func (p *Placer) behindClock(steps int64, packet *Packet) bool {
	if p.cfg.Due == nil || packet.Arrived == 0 {
		return false
	}
	due := p.cfg.Due()
	return due > 0 && due-float64(steps) >= p.halfRange()
}

// mayHaveWrapped reports whether a packet's number fits the time that has
// passed better with one more turn of the counter than without. A stream that
// goes on with the very next number has only paused.
func (p *Placer) mayHaveWrapped(step int64, packet *Packet) bool {
	if packet.Arrived == 0 || p.bits == 64 {
		return false
	}
	c := &p.pace
	if c.first == 0 {
		c.first = packet.Arrived
	}
	if packet.Arrived-c.last > shortPause {
		expected := c.stepsUntil(packet.Arrived)
		c.longest = max(c.longest, expected)
		if expected >= p.halfRange() {
			c.expected = expected
			c.doubtUntil = p.head + int64(p.cfg.Depth) + 1
		}
	}
	c.last = max(c.last, packet.Arrived)
	c.steps = p.headStep()
	if p.head >= c.doubtUntil {
		return false
	}
	last := c.steps
	if after := p.byPlace[packet.Place].after; after > 0 {
		last = (after - 1) / p.places
	}
	jump := step - last
	return jump != 0 && jump != 1 && c.expected-float64(jump) >= p.halfRange()
}

// mayHaveRestarted reports whether a jump from one number to another is better
// explained by a counter that began again at 0. From the upper half of its range
// that looks like a jump ahead, through the wrap, but takes too little time.
func (p *Placer) mayHaveRestarted(from, to uint64, jump int64, expected float64) bool {
	if jump <= jumpMargin {
		return false
	}
	explained := rateMargin*expected + jumpMargin
	throughWrap := to < p.wrapped(from)
	return throughWrap && float64(jump) > explained && float64(to/p.cfg.Step) <= explained
}

// expectedSince estimates how many steps lie between a transfer's end and a packet.
func (p *Placer) expectedSince(r *Resume, packet *Packet) float64 {
	if r.pace.rate() == 0 && p.cfg.Due != nil {
		return max(p.cfg.Due()-float64(r.Steps), 0)
	}
	return max(r.pace.longest, r.pace.stepsUntil(packet.Arrived))
}
