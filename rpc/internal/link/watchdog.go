package link

import (
	"sync"
	"sync/atomic"
	"time"
)

const minWatchdogInterval = time.Millisecond

// A watchdog moves a poller to a new goroutine when handlers hold it up, which
// takes at most two intervals. It times whole batches, since many runs that are
// a little slow do the harm of one that blocks.
type watchdog struct {
	interval time.Duration
	batch    atomic.Uint64 // how many have begun
	port     atomic.Pointer[Port]
	running  atomic.Bool

	mu    sync.Mutex
	seen  uint64
	timer *time.Timer
}

// BeginInline says that the sink, being served, is about to run handlers.
func (p *Port) BeginInline() {
	w := &p.poller.watchdog
	if w.port.Load() != p {
		w.port.Store(p)
	}
	w.batch.Add(1)
	if w.running.Load() {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.running.Store(true)
	w.seen = w.batch.Load()
	if w.timer == nil {
		w.timer = time.AfterFunc(w.interval, p.poller.checkInline)
	} else {
		w.timer.Reset(w.interval)
	}
}

// Replace starts a new goroutine for the poller, after the sink has detached
// the handler that the old one is in.
func (p *Port) Replace() { go p.poller.run() }

func (p *Poller) checkInline() {
	w := &p.watchdog
	w.mu.Lock()
	// Stop first and then look, as BeginInline counts first and then looks.
	w.running.Store(false)
	batch := w.batch.Load()
	stuck := batch == w.seen
	if !stuck {
		w.seen = batch
		w.running.Store(true)
		w.timer.Reset(w.interval)
	}
	w.mu.Unlock()
	if port := w.port.Load(); stuck && port.sink.Detach() {
		port.Replace()
	}
}

func (w *watchdog) stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.timer != nil {
		w.timer.Stop()
	}
}
