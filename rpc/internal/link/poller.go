package link

// A poller's round has two steps: its Source delivers what has arrived, and
// then each sink that got something is served.
//
// One goroutine at a time does that, and is said to have the turn. It is the
// poller's own goroutine, or a lone caller that polls for its own reply and so
// saves two goroutine switches. While callers keep doing so, the poller's
// goroutine stands by.

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/wait/spin"
)

// A Source is what a poller polls: a completion queue, some rings or a socket.
type Source interface {
	// Poll delivers what has arrived, and tells whether there was anything.
	Poll() bool
	// Arm makes the next arrival end a Sleep.
	Arm()
	// Sleep blocks until there may be something to poll. Alone of these methods
	// it runs without the turn.
	Sleep()
	// Interrupt ends Sleep, now and for good. Any goroutine may call it.
	Interrupt()
}

// An Activity is what a sink found to do when it was served.
type Activity uint8

// The activities, of which the highest of a round counts.
const (
	Quiet    Activity = iota // nothing but keepalives
	Waiting                  // more will come, but polling for it would do harm
	Lone                     // a client's only call was answered
	Busy                     // more is likely to come soon
	Detached                 // see Sink.Detach
)

// PollerConfig says how a [Poller] waits.
type PollerConfig struct {
	// Spin is how long it polls before it sleeps; negative for not at all.
	Spin, YieldEvery time.Duration
	// Client is set if its sinks wake callers, and run no handlers.
	Client bool
	// CallersPoll allows [Port.PollUntil].
	CallersPoll bool
}

// standByTime is how long the goroutine trusts that callers will go on polling.
// A ping may wait for twice that.
const standByTime = 20 * time.Millisecond

// A Poller serves many links from one goroutine.
type Poller struct {
	source Source
	config PollerConfig

	mu       sync.Mutex
	taken    bool    // somebody has the turn
	deferred []*Port // to be served in the next round
	helped   bool    // a caller has had the turn since the goroutine last looked
	closed   bool

	hasDeferred atomic.Bool
	standingBy  atomic.Bool
	expecting   atomic.Int32 // ports that wait for an answer
	resume      chan struct{}
	done        chan struct{}
	standBy     *time.Timer // the goroutine's

	// These go with the turn.
	spinner  spin.Waiter
	look     func() bool
	due      []*Port
	served   int      // of due
	activity Activity // of the last round that had any
	yields   bool

	watchdog watchdog
}

// NewPoller returns a poller that is not yet running.
func NewPoller(source Source, config PollerConfig) *Poller {
	p := &Poller{source: source, config: config, taken: true, resume: make(chan struct{}, 1), done: make(chan struct{})}
	p.spinner.Budget, p.spinner.Hold = config.Spin, config.YieldEvery
	p.look = func() bool { return p.source.Poll() || p.hasDeferred.Load() }
	p.yields = config.Spin < 0 || runtime.GOMAXPROCS(0) == 1
	p.spinner.Yields = p.yields
	p.watchdog.interval = max(minWatchdogInterval, 2*config.Spin)
	return p
}

// Start starts the poller's goroutine.
func (p *Poller) Start() { go p.run() }

// run is the poller's goroutine. It starts with the turn.
func (p *Poller) run() {
	for {
		if !p.serve() {
			return // another goroutine has taken over
		}
		if p.config.CallersPoll && p.activity == Lone && p.expecting.Load() == 0 && p.giveTurn(true) {
			p.takeTurn()
			p.activity = Busy
		}
		if p.spin() {
			continue
		}
		p.activity = Quiet
		p.source.Arm()
		if p.look() || !p.giveTurn(false) {
			continue
		}
		p.source.Sleep()
		if closed := p.takeTurn(); closed {
			p.watchdog.stop()
			close(p.done)
			return
		}
		p.look()
	}
}

// spin polls for as long as that is likely to pay, and tells whether there is
// something to serve.
func (p *Poller) spin() bool {
	if p.activity < Lone {
		return p.look()
	}
	if p.yields || p.config.Client {
		// Those who were just woken run first, so what they send goes together.
		runtime.Gosched()
	}
	return p.spinner.Until(p.look)
}

// serve serves the ports that are due. False means that the turn was taken away.
func (p *Poller) serve() bool {
	if p.hasDeferred.Load() {
		p.mu.Lock()
		for _, port := range p.deferred {
			port.MarkDue()
		}
		clear(p.deferred)
		p.deferred = p.deferred[:0]
		p.hasDeferred.Store(false)
		p.mu.Unlock()
	}
	most := Quiet
	for p.served < len(p.due) {
		port := p.due[p.served]
		activity := port.sink.Serve()
		if activity == Detached {
			return false
		}
		most = max(most, activity)
		port.due = false
		p.due[p.served] = nil
		p.served++
	}
	p.due, p.served = p.due[:0], 0
	if most != Quiet {
		p.activity = most
	}
	return true
}

// giveTurn gives up the turn, unless a port has just been deferred.
func (p *Poller) giveTurn(toCallers bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.deferred) > 0 {
		return false
	}
	p.taken = false
	p.helped = p.helped || toCallers
	return true
}

// takeTurn gets the turn for the poller's goroutine, which stands by for as
// long as callers see to everything.
func (p *Poller) takeTurn() (closed bool) {
	for {
		p.mu.Lock()
		p.standingBy.Store(true)
		if !p.taken && (!p.helped || p.neededLocked()) {
			p.taken = true
			p.standingBy.Store(false)
			closed = p.closed
			p.mu.Unlock()
			return closed
		}
		p.helped = false
		p.mu.Unlock()
		if p.standBy == nil {
			p.standBy = time.NewTimer(standByTime)
		}
		p.standBy.Reset(standByTime)
		select {
		case <-p.resume:
		case <-p.standBy.C:
		}
	}
}

func (p *Poller) neededLocked() bool {
	return p.closed || len(p.deferred) > 0 || p.expecting.Load() > 0
}

func (p *Poller) wake() {
	select {
	case p.resume <- struct{}{}:
	default:
	}
}

// Close ends the goroutine. All links must have been closed.
func (p *Poller) Close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.source.Interrupt()
	p.wake()
	<-p.done
}
