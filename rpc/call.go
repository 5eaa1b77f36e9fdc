package rpc

import "sync/atomic"

// A Call is one call, for [Client.Do] and [Client.Go]. Once it has ended it
// may be used again, which saves allocating. It must not be copied.
type Call struct {
	Method   string
	Request  []byte
	Metadata Metadata

	// Reply receives the reply, in its own memory if its capacity suffices.
	// After a failure it is empty.
	Reply []byte
	// ReplyMetadata is what the handler set, whether or not it failed.
	ReplyMetadata Metadata

	// Set by Client.prepare.
	head           []byte // the method, then the encoded metadata
	started        instant
	deadline       instant // zero until it is stamped
	defaultTimeout bool

	result result // of Go
	driver *lane  // where Wait can poll for it

	// The engine's state, guarded by the lock of the call's lane.
	conn       *clientConn // nil while it is queued
	slot       int
	prev, next *Call
	watch      *watch
	sync       result  // of Do, which may be running on behalf of Go
	outcome    *result // one of the two; nil unless the engine has the call
}

// Wait blocks until a call begun by [Client.Go] has ended, and returns its
// error. Only one goroutine may wait at a time.
func (c *Call) Wait() error {
	if !c.result.ready() {
		if c.driver != nil {
			c.driver.pollFor(&c.result)
		}
		c.result.wait(nil)
	}
	return c.result.err
}

// Done returns a channel that is closed when a call begun by [Client.Go] has
// ended. [Call.Wait] then returns at once.
func (c *Call) Done() <-chan struct{} { return c.result.channel() }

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

func (r *result) reset() { r.state.Store(nil) }

func (r *result) ready() bool { return r.state.Load() == &ended }

func (r *result) set(err error) {
	r.err = err
	if w := r.state.Swap(&ended); w != nil {
		wake, done := w.wake, w.done
		if done != nil {
			close(done)
		}
		if wake != nil {
			wake <- struct{}{}
		}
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

// A callList is a queue from whose middle a call can be taken.
type callList struct {
	first, last *Call
}

func (l *callList) pushBack(c *Call) {
	c.prev, c.next = l.last, nil
	if l.last != nil {
		l.last.next = c
	} else {
		l.first = c
	}
	l.last = c
}

func (l *callList) remove(c *Call) {
	if c.prev != nil {
		c.prev.next = c.next
	} else {
		l.first = c.next
	}
	if c.next != nil {
		c.next.prev = c.prev
	} else {
		l.last = c.prev
	}
	c.prev, c.next = nil, nil
}

func (l *callList) pushFront(c *Call) {
	c.prev, c.next = nil, l.first
	if l.first != nil {
		l.first.prev = c
	} else {
		l.last = c
	}
	l.first = c
}
