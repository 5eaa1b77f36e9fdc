package uverbs

// The kernel may take milliseconds to destroy a queue pair, and a CQ may serve
// thousands. So closing goes in steps, and only the short one stops polling:
//
//  1. Posts are refused.
//  2. The kernel destroys the queue pair, and may give its number to another.
//  3. Under the CQs' locks, its unpolled completions are removed.
//  4. Its rings are unmapped.

import (
	"errors"
	"sync"

	"github.com/goverbs/goverbs/internal/provider"
)

// Close destroys the queue pair. Its outstanding requests and its unpolled
// completions are dropped, and their memory is the caller's again. Other queue
// pairs of its CQs go on meanwhile.
func (qp *QP) Close() error { return qp.life.close() }

// DroppedReceives returns the IDs of the SRQ's receives whose completions were
// dropped, because the queue pair was closed or reset before they were polled.
// They are no longer posted. It covers the last Close or reset.
func (qp *QP) DroppedReceives() []uint64 {
	qp.recv.mu.Lock()
	defer qp.recv.mu.Unlock()
	return qp.droppedReceives
}

func (qp *QP) release(cause error) error {
	c := qp.context
	var errs []error
	for group := range qp.groups { // the kernel won't destroy an attached queue pair
		errs = append(errs, c.kernel.DetachMcast(qp.multicastRequest(group)))
	}
	unlock := qp.lockQueues(false)
	qp.send.refusal, qp.recv.refusal = cause, cause
	unlock()

	if qp.config.Type != XRCTarget { // which has no completions, and may be open twice
		defer c.closingQPs.add(qp.Number())()
	}
	errs = append(errs, qp.driver.Destroy())

	unlock = qp.lockQueues(true)
	qp.noteDroppedLocked(qp.driver.Clear())
	unlock()

	errs = append(errs, qp.driver.Free())
	if srq := qp.config.SRQ; srq != nil {
		srq.detach(qp.recv.cq)
	}
	c.events.forget(qp.id)
	return qp.failure("destroy", errors.Join(errs...))
}

// noteDroppedLocked needs the locks of both queues.
func (qp *QP) noteDroppedLocked(dropped provider.Dropped) {
	qp.droppedReceives = dropped.Shared
	if dropped.Sends > 0 {
		qp.send.cq.room.Add(int64(dropped.Sends))
	}
	if dropped.Recvs > 0 {
		qp.recv.cq.room.Add(int64(dropped.Recvs))
	}
}

// closingQPs has the numbers of the queue pairs that are being closed. A new one
// that got such a number waits, or the old one's completions would pass for its own.
type closingQPs struct {
	mu   sync.Mutex
	done map[uint32]chan struct{}
}

func (c *closingQPs) add(number uint32) (remove func()) {
	done := make(chan struct{})
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.done == nil {
		c.done = map[uint32]chan struct{}{}
	}
	c.done[number] = done
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.done, number)
		close(done)
	}
}

func (c *closingQPs) waitFor(number uint32) {
	c.mu.Lock()
	done := c.done[number]
	c.mu.Unlock()
	if done != nil {
		<-done
	}
}
