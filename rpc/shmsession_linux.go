package rpc

import (
	"sync"
	"time"
)

// A shmSession is the server's half of an shm:// connection.
type shmSession struct {
	acceptor   *shmAcceptor
	server     *Server
	id         uint32
	info       ConnectionInfo
	unattended *time.Timer   // ends the session of a client that died after its hello
	over       chan struct{} // closed when the connection has ended

	handlerShare, memoryShare share

	mu                             sync.Mutex
	slots                          []shmSlot
	spare                          []*shmCall
	active                         int // calls begun and not yet freed
	tally                          tally
	draining, aborted, ended, left bool
}

type shmSlot struct {
	call     *shmCall
	canceled uint32 // the seq of the last call given up, whose first step may be yet to come
}

// A shmCall is a call from its first step to its last.
type shmCall struct {
	invocation
	session *shmSession

	// Guarded by the session's lock.
	slot    uint16
	seq     uint32
	busy    bool // a step has it, and with it the fields below
	dropped Code
	stall   *time.Timer

	deadline       instant
	defaultTimeout bool
	methodSize     int
	head           []byte
	storage        recycled
	missing        shmMessage // of the request; once replied, of the reply
	replied        bool
	permit, memory claim
	granted        chan struct{}
}

// find gives a step its call, which it must pass on with advance. It returns
// nil if there is nothing to do.
func (c *shmSession) find(step *shmStep) (*shmCall, error) {
	if int(step.slot) >= c.info.MaxCalls {
		return nil, violation("slot %d of %d", step.slot, c.info.MaxCalls)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for int(step.slot) >= len(c.slots) {
		c.slots = append(c.slots, shmSlot{})
	}
	slot := &c.slots[step.slot]
	call := slot.call
	switch {
	case step.kind == shmCancel:
		slot.canceled = step.seq
		if call != nil && call.seq == step.seq {
			c.drop(call, Code(step.short))
		}
		return nil, nil
	case step.flags&shmFirst == 0:
		if call == nil || call.seq != step.seq || call.busy {
			return nil, nil
		}
		call.busy = true
		return call, nil
	case c.draining || c.ended || slot.canceled == step.seq && step.seq != 0:
		return nil, nil
	case call != nil && int32(step.seq-call.seq) < 0:
		return nil, nil // overtaken by the slot's next call, so given up
	case int(step.size) > c.info.MaxMessageSize || step.head > maxMethodSize+maxMetadataSize:
		return nil, violation("a request of %d bytes with a head of %d", step.size, step.head)
	case call != nil:
		c.drop(call, Canceled)
	}
	slot.call = c.begin(step)
	return slot.call, nil
}

func (c *shmSession) newCall() *shmCall {
	call := &shmCall{session: c, granted: make(chan struct{}, 1)}
	granted := func() { call.granted <- struct{}{} }
	call.permit = claim{share: &c.handlerShare, amount: 1, granted: granted}
	call.memory = claim{share: &c.memoryShare, granted: granted}
	return call
}

func (c *shmSession) begin(step *shmStep) (call *shmCall) {
	if last := len(c.spare) - 1; last >= 0 {
		call, c.spare = c.spare[last], c.spare[:last]
	} else {
		call = c.newCall()
	}
	at := now()
	call.slot, call.seq, call.busy, call.dropped, call.replied = step.slot, step.seq, true, OK, false
	call.deadline, call.defaultTimeout = at.add(time.Duration(max(step.timeout, 0))), step.flags&shmDefaultTimeout != 0
	call.methodSize, call.Peer = int(step.short), c.info.Remote
	call.begin(c.server.handlerDeadline(at, call.deadline, call.defaultTimeout))
	c.active++
	c.tally.begun++
	return call
}

// drop cancels a call. The step that has it, if any, frees it.
func (c *shmSession) drop(call *shmCall, code Code) {
	if code != DeadlineExceeded {
		code = Canceled
	}
	call.dropped = code
	call.ctx.cancel(code)
	if !call.busy {
		c.free(call)
	}
}

func (c *shmSession) free(call *shmCall) {
	if slot := &c.slots[call.slot]; slot.call == call {
		slot.call = nil
	}
	code := call.code
	if call.dropped != OK {
		code = call.dropped
	} else if !call.replied {
		code = Internal
	}
	if c.tally.finish(code); code == OK {
		c.tally.bytesSent += uint64(len(call.reply))
	}
	if call.stall != nil {
		call.stall.Stop()
		call.stall = nil
	}
	if call.memory.amount > 0 {
		c.server.memory.release(&c.memoryShare, call.memory.amount)
	}
	call.ctx.cancel(Canceled)
	call.memory.amount, call.missing = 0, shmMessage{}
	call.storage.recycle()
	call.recycle()
	c.spare = append(c.spare, call)
	c.active--
	c.settle()
}

// advance does one step of a call, and writes its answer to out.
func (call *shmCall) advance(step *shmStep, part, out []byte) (n int, err error) {
	c, more := call.session, false
	defer func() { // also after runtime.Goexit in the handler
		c.mu.Lock()
		defer c.mu.Unlock()
		if call.busy = false; call.dropped != OK {
			n, err = shmAnswer{flags: shmGone}.encode(out), nil
		} else if more {
			call.awaitStep()
			return
		}
		c.free(call)
	}()
	var a shmAnswer
	if call.replied != (step.kind == shmGet) {
		return 0, violation("a step of kind %d out of turn", step.kind)
	}
	if !call.replied {
		if a, err = call.take(step, part); err != nil {
			return 0, err
		}
	}
	n = a.encode(out)
	if call.replied {
		n += call.missing.copyTo(out[n:])
	}
	more = !call.replied || call.missing.left() > 0
	return n, nil
}

// awaitStep bounds how long a client may leave a transfer without progress.
func (call *shmCall) awaitStep() {
	c := call.session
	if call.stall != nil {
		call.stall.Stop()
	}
	var stall *time.Timer
	stall = time.AfterFunc(c.server.endpoint.stallTimeout, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if call.stall == stall && !call.busy {
			c.drop(call, DeadlineExceeded)
		}
	})
	call.stall = stall
}

// take adds part to the request, and runs the handler after the last.
func (call *shmCall) take(step *shmStep, part []byte) (shmAnswer, error) {
	s := call.session.server
	if step.flags&shmFirst != 0 {
		if size := int(step.size); size > shmDirect {
			if call.memory.amount = size; !call.pass(&s.memory, &call.memory) {
				call.memory.amount = 0
				return call.refuse("the deadline passed before the server had memory for the request"), nil
			}
		}
		call.head = append(call.head[:0], make([]byte, step.head)...)
		call.Payload = call.storage.resize(int(step.size))
		call.missing = shmMessage{call.head, call.Payload}
	}
	if err := call.missing.copyFrom(part); err != nil || step.kind == shmPut {
		return shmAnswer{}, err
	}
	if call.missing.left() > 0 {
		return shmAnswer{}, violation("a request lacks %d bytes", call.missing.left())
	}
	if err := s.resolve(&call.invocation, call.head, call.methodSize); err != nil {
		return shmAnswer{}, err
	}
	s.endpoint.counters.bytesReceived.Add(uint64(len(call.Payload)))
	if !call.pass(&s.handlers, &call.permit) {
		return call.refuse("the deadline passed before a handler was free"), nil
	}
	defer s.handlers.release(call.permit.share, 1)
	call.run(s, call.session.info.MaxMessageSize)
	return call.answer(0), nil
}

// pass waits at a gate for as long as the call's context lasts.
func (call *shmCall) pass(g *gate, c *claim) bool {
	if g.acquire(c) {
		return true
	}
	select {
	case <-call.granted:
		return true
	case <-call.ctx.Done():
		if !g.withdraw(c) {
			<-call.granted
			g.release(c.share, c.amount)
		}
		return false
	}
}

func (call *shmCall) refuse(why string) shmAnswer {
	call.fail(DeadlineExceeded, why)
	return call.answer(shmNotRun)
}

func (call *shmCall) answer(flags uint16) shmAnswer {
	call.replied, call.missing = true, shmMessage{call.replyHead, call.reply}
	return shmAnswer{call.code, flags | shmReplied, uint32(len(call.replyHead)), uint32(len(call.reply))}
}

func (c *shmSession) drain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.draining = true
	c.settle()
}

func (c *shmSession) abort() {
	c.mu.Lock()
	c.aborted = true
	c.mu.Unlock()
	c.disconnect(false)
}

func (c *shmSession) disconnect(failed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.end(failed)
	for _, slot := range c.slots {
		if slot.call != nil {
			c.drop(slot.call, Canceled)
		}
	}
	c.settle()
}

func (c *shmSession) end(failed bool) {
	if !c.ended {
		c.ended = true
		c.unattended.Stop()
		c.server.endpoint.counters.closed(failed)
		close(c.over)
	}
}

// settle ends a session that has drained, and leaves the server once an ended
// one has no calls, or was aborted.
func (c *shmSession) settle() {
	if c.draining && c.active == 0 {
		c.end(false)
	}
	if !c.ended {
		return
	}
	c.server.endpoint.counters.add(&c.tally)
	if c.left || c.active > 0 && !c.aborted {
		return
	}
	c.left = true
	a, lingers := c.acceptor, c.active > 0
	go func() {
		defer c.server.leave(c)
		if err := a.change(func() {
			delete(a.sessions, c.id)
			a.lingers = a.lingers || lingers
		}); err != nil {
			c.server.endpoint.log.Warn("rpc: closing a segment", "address", a.name, "error", err)
		}
	}()
}

func (c *shmSession) report() []ConnectionInfo {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.server.endpoint.counters.add(&c.tally)
	if c.ended {
		return nil
	}
	return []ConnectionInfo{c.info}
}
