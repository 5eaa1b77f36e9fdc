package rpc

import "sync/atomic"

// A result passes the end of a call to the goroutine that waits for it. That
// goroutine may reuse it at once, so set touches nothing after it is seen.
type result struct {
	err error

	// state is nil while the call runs unwatched, then &ended. Until then it
	// may point to a watcher.
	state  atomic.Pointer[watcher]
	asleep watcher // the one with only wake
}

type watcher struct {
	wake chan struct{} // sent to, if not nil
	done chan struct{} // closed, if not nil
}

var ended = func() watcher {
	w := watcher{done: make(chan struct{})}
	close(w.done)
	return w
}()

// reset needs no atomic store, which is slow: nobody else has the result now.
func (r *result) reset() { r.state = atomic.Pointer[watcher]{} }

func (r *result) Ready() bool { return r.state.Load() == &ended }

func (r *result) set(err error) {
	r.err = err
	w := r.state.Swap(&ended)
	if w == nil {
		return
	}
	wake, done := w.wake, w.done
	if done != nil {
		close(done)
	}
	if wake != nil {
		wake <- struct{}{}
	}
}

func (r *result) channel() <-chan struct{} {
	for {
		w := r.state.Load()
		if w != nil && w.done != nil {
			return w.done
		}
		next := &watcher{done: make(chan struct{})}
		if w != nil {
			next.wake = w.wake
		}
		if r.state.CompareAndSwap(w, next) {
			return next.done
		}
	}
}

// wait sleeps until the result is set, and returns true, or until stop is
// closed. Then the caller must have the result set and call awaken.
func (r *result) wait(stop <-chan struct{}) bool {
	if r.asleep.wake == nil {
		r.asleep.wake = make(chan struct{}, 1)
	}
	if !r.state.CompareAndSwap(nil, &r.asleep) {
		<-r.state.Load().done // it has ended, or Done was called
		return true
	}
	if stop == nil {
		r.awaken()
		return true
	}
	select {
	case <-r.asleep.wake:
		return true
	case <-stop:
		return false
	}
}

func (r *result) awaken() { <-r.asleep.wake }
