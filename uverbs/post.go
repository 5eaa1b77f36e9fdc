package uverbs

import (
	"errors"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

// PostSend posts the requests in order, with one doorbell, and counts those
// that were posted. If that is not all, the error says why the next was not. It
// matches [work.ErrQueueFull], which costs no allocation, [work.ErrInvalid],
// errors.ErrUnsupported, [ErrState], [ErrDeviceRemoved] or net.ErrClosed.
//
// A queue pair in the error state takes requests and flushes them.
func (qp *QP) PostSend(requests []work.Send) (int, error) {
	q := &qp.send
	q.mu.Lock()
	if err := q.refusal; err != nil {
		q.mu.Unlock()
		return 0, qp.failure("post to", err)
	}
	valid, invalidErr := qp.rules.check(requests)
	room := q.cq.reserve(valid)
	posted, err := qp.driver.PostSend(abi.NoEscape(requests[:room]))
	q.mu.Unlock()
	if posted == len(requests) && err == nil {
		return posted, nil
	}
	return posted, qp.shortPost(q, room-posted, err, room < valid, invalidErr)
}

// PostRecv is like PostSend, for the receive queue.
func (qp *QP) PostRecv(requests []work.Recv) (int, error) {
	q := &qp.recv
	q.mu.Lock()
	if err := q.refusal; err != nil {
		q.mu.Unlock()
		return 0, qp.failure("post to", err)
	}
	valid, invalidErr := checkRecvs(requests, qp.config.RecvSGE)
	room := q.cq.reserve(valid)
	posted, err := qp.driver.PostRecv(abi.NoEscape(requests[:room]))
	q.mu.Unlock()
	if posted == len(requests) && err == nil {
		return posted, nil
	}
	return posted, qp.shortPost(q, room-posted, err, room < valid, invalidErr)
}

// shortPost gives back unused CQ room, and returns the first thing that stopped
// a post.
func (qp *QP) shortPost(q *workQueue, unused int, driverErr error, cqFull bool, invalidErr error) error {
	q.cq.room.Add(int64(unused))
	switch {
	case errors.Is(driverErr, work.ErrQueueFull):
		return driverErr
	case driverErr != nil:
		return qp.failure("post to", driverErr)
	case cqFull:
		return work.ErrCQFull
	}
	return qp.failure("post to", invalidErr)
}
