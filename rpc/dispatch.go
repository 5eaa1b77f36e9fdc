package rpc

// Running handlers. A method that has been quick lately runs on the driver,
// which saves two goroutine switches and lets replies share packets. Any other
// gets a goroutine. If a handler on the driver turns out slow after all, the
// watchdog starts a new driver, and the old one ends with that handler.

import "time"

// watchdogInterval bounds that delay: it is at most two of these.
const watchdogInterval = 4 * time.Millisecond

type dispatcher struct {
	ready   queue[*serverCall]
	running int

	handlerShare share
	handlerClaim claim
	claiming     bool // handlerClaim is queued at the gate

	inline   *serverCall // what the driver is running
	batches  uint64      // of inline runs, begun so far
	watched  uint64      // batches when the watchdog last looked
	watchdog *time.Timer
	watching bool
}

// drive is the connection's goroutine.
func (c *serverConn) drive() {
	c.mu.Lock()
	c.flushDue = true
	for c.err == nil {
		if !c.dispatch(true) {
			return
		}
		c.flush(true)
		if !c.spin() {
			c.park()
		}
	}
	c.close()
}

// dispatch starts the calls that are ready, as far as the server's limit on
// handlers allows. It returns false, without the lock, to a driver that has
// been replaced.
func (c *serverConn) dispatch(driver bool) bool {
	for c.ready.len() > 0 && !c.claiming && !c.clogged() {
		if c.claiming = !c.server.handlers.acquire(&c.handlerClaim); c.claiming {
			break
		}
		if driver && (*c.ready.at(0)).method.quick() {
			if !c.runQuick() {
				return false
			}
		} else if call := c.next(); call != nil {
			go call.runAlone()
		} else {
			c.server.handlers.release(&c.handlerShare, 1)
		}
	}
	return true
}

// dispatchLater is for callers that can't drop the lock or start calls.
func (c *serverConn) dispatchLater() {
	go func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.clock = 0
		c.dispatch(false)
		c.send()
	}()
}

// handlerGranted continues dispatch after a wait at the gate. It takes the lock.
func (c *serverConn) handlerGranted() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.claiming, c.clock = false, 0
	if call := c.next(); call != nil {
		go call.runAlone()
	} else {
		c.server.handlers.release(&c.handlerShare, 1)
	}
	c.dispatch(false)
	c.send()
}

// next takes the first ready call and marks it as running. It returns nil if
// there is none, if none may start, or if that one's deadline has passed.
func (c *serverConn) next() *serverCall {
	if c.ready.len() == 0 || c.clogged() {
		return nil
	}
	call, at := c.ready.pop(), c.now()
	if call.deadline <= at {
		c.refuse(call, DeadlineExceeded, "the deadline passed before a handler was free")
		return nil
	}
	call.begin(c.server.handlerDeadline(at, call.deadline, call.defaultTimeout))
	call.state = callRunning
	c.running++
	return call
}

// runQuick runs the calls at the head of the queue that have one quick method,
// under one permit of the gate and between two readings of the clock.
func (c *serverConn) runQuick() (stillDriver bool) {
	const maxRuns = 64
	m, runs, start := (*c.ready.at(0)).method, 0, now()
	c.clock = start
	c.batches++
	defer c.server.handlers.release(&c.handlerShare, 1)
	for runs < maxRuns && c.ready.len() > 0 && (*c.ready.at(0)).method == m && !c.clogged() {
		if call := c.next(); call != nil && !c.runInline(call) {
			return false
		}
		runs++
	}
	c.clock = now()
	m.observe(c.clock.sub(start) / time.Duration(runs))
	return true
}

func (c *serverConn) runInline(call *serverCall) (stillDriver bool) {
	c.watch()
	c.inline = call
	c.mu.Unlock()
	returned := false
	defer func() {
		c.mu.Lock()
		if c.inline == call && !returned {
			c.replaceDriver()
		}
		if stillDriver = c.inline == call; stillDriver {
			c.inline = nil
			c.running--
			c.answer(call)
			return
		}
		c.returned(call)
		c.mu.Unlock()
	}()
	call.run(c.server, c.maxMessage)
	returned = true
	return
}

// runAlone is the goroutine of one call.
func (c *serverConn) runAlone(call *serverCall) {
	start := now()
	defer func() {
		call.method.observe(now().sub(start))
		c.mu.Lock()
		defer c.mu.Unlock()
		// Under the lock, so that the next handler's start sees this reply.
		c.server.handlers.release(&c.handlerShare, 1)
		c.returned(call)
	}()
	call.run(c.server, c.maxMessage)
}

// returned sends the answer of a handler that did not run on the driver.
func (c *serverConn) returned(call *serverCall) {
	c.running--
	c.answer(call)
	c.leaveIfDone()
	c.send()
}

func (c *serverConn) watch() {
	if c.watching {
		return
	}
	c.watching, c.watched = true, c.batches
	if c.watchdog == nil {
		c.watchdog = time.AfterFunc(watchdogInterval, c.checkDriver)
	} else {
		c.watchdog.Reset(watchdogInterval)
	}
}

// checkDriver is the watchdog. It times whole batches, since many runs that are
// a little slow do the harm of one that blocks. It stops when none is begun.
func (c *serverConn) checkDriver() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.watching = false
	if c.batches != c.watched {
		c.watch()
	} else if c.inline != nil {
		c.replaceDriver()
	}
}

func (c *serverConn) replaceDriver() {
	c.inline.method.demote(longProbation)
	c.inline, c.clock = nil, 0
	go c.drive()
}
