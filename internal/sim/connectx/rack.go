package connectx

import (
	"context"
	"sync"
	"time"
)

// A Rack holds cards whose ports share a network, and does their work.
type Rack struct {
	mu      sync.Mutex
	cards   []*Card
	tasks   []func()
	watched map[watcher]bool
	wake    chan struct{}
}

// A watcher has work that no doorbell announces: a timeout, or the flushing of
// receives that are posted after an error.
type watcher interface {
	// tick reports whether it needs further ticks.
	tick(now time.Time) bool
}

const (
	tickInterval = 2 * time.Millisecond
	// tasksPerTurn bounds how long the guest's CPU waits for a doorbell. A short
	// message is delivered by then; a long one goes on beside the guest.
	tasksPerTurn = 256
)

// NewRack returns a Rack without cards. The caller must Run it.
func NewRack() *Rack {
	return &Rack{watched: map[watcher]bool{}, wake: make(chan struct{}, 1)}
}

// Run does the work that the guest doesn't wait for, until ctx ends.
func (r *Rack) Run(ctx context.Context) {
	timer := time.NewTimer(tickInterval)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.wake:
		case <-timer.C:
		}
		if r.advance(time.Now()) {
			timer.Reset(tickInterval)
		}
	}
}

// advance takes a turn, and reports whether anything waits for a tick.
func (r *Rack) advance(now time.Time) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	// While tasks wait, one of them may be the answer that a timeout is about.
	if len(r.tasks) == 0 {
		for w := range r.watched {
			if !w.tick(now) {
				delete(r.watched, w)
			}
		}
	}
	r.runTasksLocked()
	return len(r.watched) > 0
}

// do runs f under the lock, and then the first of the tasks that it caused.
func (r *Rack) do(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	wasIdle := len(r.watched) == 0
	f()
	r.runTasksLocked()
	if wasIdle && len(r.watched) > 0 {
		r.wakeUp()
	}
}

func (r *Rack) runTasksLocked() {
	for range tasksPerTurn {
		if len(r.tasks) == 0 {
			return
		}
		task := r.tasks[0]
		r.tasks[0] = nil
		r.tasks = r.tasks[1:]
		task()
	}
	r.wakeUp()
}

func (r *Rack) wakeUp() {
	select {
	case r.wake <- struct{}{}:
	default:
	}
}

// later queues a task. Like all that follows from do, it needs the lock.
func (r *Rack) later(task func()) { r.tasks = append(r.tasks, task) }
