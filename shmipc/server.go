//go:build linux

package shmipc

import (
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/wait/inline"
	"github.com/goverbs/goverbs/internal/wait/spin"
)

// server runs a member's handlers. One worker at a time is the poller. It runs
// a quick handler inline, since a switch to another goroutine costs more than
// the call. Before any other handler, it hands polling to another worker. If a
// quick handler blocks after all, the watchdog makes that hand-off.
type server struct {
	segment *Segment

	registryMu sync.Mutex
	services   atomic.Pointer[services]
	startOnce  sync.Once

	pollerWanted chan struct{} // the worker that receives from it becomes the poller
	poller
	// inlineSeq is odd while the poller is in a handler. Whoever makes it even
	// again, that worker or the watchdog, decides who polls next.
	inlineSeq atomic.Uint64

	workersMu sync.Mutex
	workers   int
	idle      int // negative while no worker is free to poll

	contextsMu sync.Mutex
	contexts   []*callContext // those that a running handler has looked at

	watchdogIdle   atomic.Bool
	watchdogNeeded chan struct{}
}

// poller is the state that only the polling worker touches.
type poller struct {
	spinner      spin.Waiter
	pending      []atomic.Uint64
	word         int    // of pending, the last one taken
	taken        uint64 // its bits that are still to serve
	watched      *node
	watchedIndex int
	last         *node
}

// sampleEvery is how seldom an inline run is timed. Other runs always are.
const sampleEvery = 64

type service struct {
	handler Handler
	history inline.Record
}

func (v *server) init(s *Segment) {
	v.segment = s
	v.services.Store(&services{})
	v.pollerWanted = make(chan struct{}, 1)
	v.watchdogNeeded = make(chan struct{}, 1)
	v.spinner.Budget = s.cfg.Spin
	v.pending = s.pending(s.id.index())
}

func (v *server) start() {
	v.handOffPolling()
	v.segment.start(v.watchdog)
}

// handOffPolling gives polling to an idle worker or a new one, or failing that to
// the first whose handler returns.
func (v *server) handOffPolling() {
	v.workersMu.Lock()
	defer v.workersMu.Unlock()
	v.idle--
	if v.idle < 0 && v.workers < v.segment.cfg.MaxHandlers {
		v.idle++
		v.workers++
		w := &worker{server: v}
		v.segment.start(w.work)
	}
	v.pollerWanted <- struct{}{}
}

func (v *server) workerIdle() {
	v.workersMu.Lock()
	defer v.workersMu.Unlock()
	v.idle++
}

// next waits for a call and puts it in service. It returns nil once the
// segment has ended.
func (v *server) next() *node {
	s := v.segment
	for !s.hasEnded.Load() {
		if n := v.take(); n != nil {
			return n
		}
		if !v.spinner.Until(v.hasWork) {
			for wanted := func() bool { return v.hasWork() || s.hasEnded.Load() }; !wanted(); {
				s.self.requests.sleep(wanted)
			}
		}
		if v.claimWatched() {
			return v.watched
		}
	}
	return nil
}

func (v *server) hasWork() bool {
	if v.watched != nil && v.watched.load().requestedOf(v.segment.id) {
		return true
	}
	listed := v.taken
	for w := range v.pending {
		listed |= v.pending[w].Load()
	}
	return listed != 0
}

// take goes round the pending list and the watched node, so that no caller
// starves another. The list is only a hint; a node's state is the truth.
func (v *server) take() *node {
	s := v.segment
	for range len(v.pending) + 1 {
		for v.taken != 0 {
			i := v.word*64 + bits.TrailingZeros64(v.taken)
			v.taken &= v.taken - 1
			if i < len(s.nodes) && v.claim(&s.nodes[i]) {
				v.noteListed(i)
				return &s.nodes[i]
			}
		}
		v.word++
		if v.word >= len(v.pending) {
			v.word = -1
			if v.claimWatched() {
				return v.watched
			}
		} else if v.pending[v.word].Load() != 0 {
			v.taken = v.pending[v.word].Swap(0)
			step(stepUnlisted)
		}
	}
	return nil
}

func (v *server) claimWatched() bool {
	if v.watched == nil || !v.claim(v.watched) {
		return false
	}
	v.last = v.watched
	return true
}

func (v *server) claim(n *node) bool {
	for range maxRetries {
		state := n.load()
		if !state.requestedOf(v.segment.id) {
			if state&flagAbandoned != 0 && state.phase() == phaseInService {
				v.wakeWatchdog()
			}
			return false
		}
		if n.move(state, state.in(phaseInService)) {
			step(stepInService)
			return true
		}
	}
	return false
}

// noteListed starts to watch a node that comes twice in a row. Its caller can
// then leave the pending list alone, which saves both sides a cache miss.
func (v *server) noteListed(i int) {
	s := v.segment
	n := &s.nodes[i]
	if n == v.last && n != v.watched {
		s.self.watched.Store(uint32(i + 1))
		if v.watched != nil && v.watched.load().requestedOf(s.id) {
			s.list(s.id, v.watchedIndex)
		}
		v.watched, v.watchedIndex = n, i
	}
	v.last = n
}
