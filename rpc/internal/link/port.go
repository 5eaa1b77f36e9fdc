package link

import "runtime"

// A Port is one link's place at a [Poller].
type Port struct {
	poller   *Poller
	sink     Sink
	counters *Counters
	due      bool // goes with the turn
}

// Init prepares a port before its link delivers anything.
func (p *Port) Init(poller *Poller, sink Sink, counters *Counters) {
	p.poller = poller
	p.sink = sink
	p.counters = counters
}

// Sink returns the port's sink.
func (p *Port) Sink() Sink { return p.sink }

// MarkDue has the sink served in this round. Only Source.Poll may call it.
func (p *Port) MarkDue() {
	if !p.due {
		p.due = true
		p.poller.due = append(p.poller.due, p)
	}
}

// Found is MarkDue for a link that has had something delivered.
func (p *Port) Found() {
	if !p.due {
		p.counters.Polls.Add(1)
	}
	p.MarkDue()
}

// Defer has the sink served soon, and returns false if the poller is asleep.
func (p *Port) Defer() bool {
	poller := p.poller
	poller.mu.Lock()
	defer poller.mu.Unlock()
	if !poller.taken && !poller.standingBy.Load() {
		return false
	}
	poller.deferred = append(poller.deferred, p)
	poller.hasDeferred.Store(true)
	if !poller.taken {
		poller.wake()
	}
	return true
}

// Expect counts the port in or out of those that wait for an answer. After
// counting it in, call Watch or PollUntil.
func (p *Port) Expect(answer bool) {
	if answer {
		p.poller.expecting.Add(1)
	} else {
		p.poller.expecting.Add(-1)
	}
}

// Watch sees to it that somebody polls.
func (p *Port) Watch() {
	if p.poller.standingBy.Load() {
		p.poller.wake()
	}
}

// A Waiter is a caller that waits for a result.
type Waiter interface{ Ready() bool }

// PollUntil lets the caller poll until it is ready or for a short while, if
// nobody else is polling. The sink's lock must not be held.
func (p *Port) PollUntil(w Waiter) {
	poller := p.poller
	poller.mu.Lock()
	if poller.taken || poller.closed || !poller.config.CallersPoll {
		poller.mu.Unlock()
		return
	}
	poller.taken, poller.helped = true, true
	poller.mu.Unlock()

	const maxRounds = 16 // the caller must get back to watching its context
	for round := 0; round < maxRounds && !w.Ready(); round++ {
		if poller.yields {
			runtime.Gosched()
		}
		if !poller.spinner.Until(poller.look) {
			break
		}
		poller.serve()
		if poller.activity == Waiting {
			break
		}
	}
	for !poller.giveTurn(true) {
		poller.serve()
	}
	if poller.expecting.Load() > 0 {
		p.Watch()
	}
}
