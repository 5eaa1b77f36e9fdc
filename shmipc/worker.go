//go:build linux

package shmipc

import (
	"errors"
	"fmt"
	"math"
	"time"
)

// A worker is a goroutine that runs handlers, and takes turns at polling.
type worker struct {
	server         *server
	unusedContexts []callContext

	// The call in hand.
	node      *node
	request   request
	inlineSeq uint64 // the server's, if the handler runs inline; otherwise 0

	// The last look-up, which is mostly the next one too.
	table     *services
	serviceID uint32
	service   *service
}

var errGoexit = errors.New("the handler ended its goroutine")

func (w *worker) work() {
	select {
	case <-w.server.pollerWanted:
		w.poll()
	case <-w.server.segment.Done():
	}
}

// poll is for a worker that has become the poller. It returns when the segment ends.
func (w *worker) poll() {
	v := w.server
	for {
		w.node = v.next()
		if w.node == nil {
			return
		}
		w.serve()
		if !w.resumePolling() {
			return
		}
	}
}

func (w *worker) resumePolling() bool {
	v := w.server
	if w.inlineSeq != 0 {
		if v.inlineSeq.CompareAndSwap(w.inlineSeq, w.inlineSeq+1) {
			return true
		}
		if w.service != nil {
			w.service.history.Blocked()
		}
	}
	v.workerIdle()
	select {
	case <-v.pollerWanted:
		return true
	case <-v.segment.Done():
		return false
	}
}

func (w *worker) serve() {
	v := w.server
	w.request = w.node.request
	if table := v.services.Load(); table != w.table || w.request.id != w.serviceID {
		w.table, w.serviceID = table, w.request.id
		w.service = (*table)[w.request.id]
	}
	in, out, sound := v.segment.payload(w.node, &w.request)
	if w.service != nil && !w.service.history.Quick() {
		w.inlineSeq = 0
		v.handOffPolling()
	} else {
		w.inlineSeq = v.inlineSeq.Add(1)
		v.wakeWatchdog()
	}
	switch {
	case !sound:
		w.answer(reply{outcome: outcomeBadRequest})
	case w.service == nil:
		w.answer(reply{outcome: outcomeUnknownID})
	case w.inlineSeq != 0 && w.inlineSeq/2%sampleEvery != 0:
		w.answer(w.handle(in, out))
	default:
		start := time.Now()
		r := w.handle(in, out)
		w.service.history.Observe(time.Since(start))
		w.answer(r)
	}
}

func (w *worker) handle(in, out []byte) (r reply) {
	s := w.server.segment
	ctx := w.newContext()
	finished := false
	defer func() {
		ctx.end()
		if finished {
			return
		}
		switch recovered := recover(); {
		case recovered == nil:
			w.answer(w.failure(errGoexit))
			s.start(func() {
				if w.resumePolling() {
					w.poll()
				}
			})
		case s.isFault(recovered):
			panic(recovered)
		default:
			r = w.failure(fmt.Errorf("panic: %v", recovered))
		}
	}()
	if w.request.flags&skipZeroing == 0 {
		clear(out)
	}
	n, err := w.service.handler(ctx, in, out)
	switch {
	case err != nil:
		r = w.failure(err)
	case n < 0:
		r = w.failure(fmt.Errorf("it returned a size of %d", n))
	case n > len(out):
		r = reply{outcomeShortOutput, uint32(min(n, math.MaxUint32))}
	default:
		r = reply{outcomeOK, uint32(n)}
	}
	finished = true
	return r
}

func (w *worker) failure(err error) reply {
	return reply{outcomeOf(err), uint32(copy(w.node.inline[:], err.Error()))}
}

// answer hands the node back. From then on it may belong to anyone.
func (w *worker) answer(r reply) {
	s, n := w.server.segment, w.node
	step(stepHandled)
	n.reply = r
	for range maxRetries {
		state := n.load()
		if state.phase() != phaseInService || state.server() != s.id {
			return
		}
		if !n.move(state, state.in(phaseDone)) {
			continue
		}
		step(stepDone)
		client := state.client()
		if state&flagMask != 0 && s.alive(client) && (state&flagAbandoned != 0 || s.batchEnded(int(w.request.slot)-1, client)) {
			s.members[client.index()].replies.notify()
		}
		return
	}
}

// batchEnded spares a sleeping client all wake-ups but the last. Each server
// marks its own node done before it looks at the others, so one sees them all.
func (v *view) batchEnded(slot int, client memberID) bool {
	if slot < 0 || slot >= v.size.Slots {
		return true
	}
	nodes := v.slotNodes(slot)
	for i := range min(int(v.slot(slot).calls.Load()), len(nodes)) {
		if n := int(nodes[i].Load()); n < len(v.nodes) {
			if state := v.nodes[n].load(); state.open(client) && v.alive(state.server()) {
				return false
			}
		}
	}
	return true
}
