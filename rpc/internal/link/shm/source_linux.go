package shm

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/rpc/internal/link"
)

const (
	// defaultSpin outlasts a peer's wake-up, which passes two goroutines.
	defaultSpin = 250 * time.Microsecond
	// A link that was polled in vain so often is left to its socket.
	maxIdlePolls = 1 << 14
)

// A group is the pollers of one server, or of the clients of the process.
type group struct {
	pollers link.Group[*source]
	spin    time.Duration
	client  bool
}

func (g *group) join() *source {
	s, _ := g.pollers.Join(nil, func() (*source, error) {
		s := &source{wake: make(chan struct{}, 1), stopped: make(chan struct{})}
		s.poller = link.NewPoller(s, link.PollerConfig{Spin: cmp.Or(g.spin, defaultSpin), Client: g.client, CallersPoll: g.client})
		s.poller.Start()
		return s, nil
	})
	return s
}

func (g *group) leave(s *source) {
	if g.pollers.Leave(s) {
		s.poller.Close()
	}
}

// A source polls the rings of the links that have been busy lately.
type source struct {
	poller        *link.Poller
	wake, stopped chan struct{}

	mu     sync.Mutex // also keeps the rings mapped
	active []*conn

	hasArrivals atomic.Bool
	arrivals    struct {
		sync.Mutex
		conns []*conn
	}
}

// activate has c's rings polled. Any goroutine may call it.
func (s *source) activate(c *conn) {
	if c.active.Load() || c.active.Swap(true) {
		return
	}
	s.arrivals.Lock()
	s.arrivals.conns = append(s.arrivals.conns, c)
	s.hasArrivals.Store(true)
	s.arrivals.Unlock()
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func (s *source) Poll() (found bool) {
	s.mu.Lock()
	if s.hasArrivals.Load() {
		s.admitLocked()
	}
	stale := false
	for _, c := range s.active {
		if !c.closed && c.pendingLocked() {
			c.deliverLocked()
			c.idlePolls = 0
			found = true
			continue
		}
		c.idlePolls++
		stale = stale || c.idlePolls > maxIdlePolls && len(s.active) > 1
	}
	if stale {
		s.dropLocked(maxIdlePolls)
	}
	s.mu.Unlock()
	return found
}

func (s *source) admitLocked() {
	s.arrivals.Lock()
	defer s.arrivals.Unlock()
	for _, c := range s.arrivals.conns {
		if !c.closed {
			c.in.flags.readerAsleep.Store(0)
			c.idlePolls = 0
			s.active = append(s.active, c)
		}
	}
	clear(s.arrivals.conns)
	s.arrivals.conns = s.arrivals.conns[:0]
	s.hasArrivals.Store(false)
}

// dropLocked stops polling the links that were polled in vain at least so often.
func (s *source) dropLocked(idlePolls int) {
	s.active = slices.DeleteFunc(s.active, func(c *conn) bool {
		if c.closed || c.idlePolls < idlePolls {
			return c.closed
		}
		// Say so first and then look, as the peer writes first and then looks here.
		c.active.Store(false)
		c.in.flags.readerAsleep.Store(1)
		if c.pendingLocked() {
			s.activate(c)
		}
		return true
	})
}

func (s *source) Arm() {
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-s.wake:
	default:
	}
	s.dropLocked(0)
}

func (s *source) Sleep() {
	select {
	case <-s.wake:
	case <-s.stopped:
	}
}

func (s *source) Interrupt() { close(s.stopped) }
