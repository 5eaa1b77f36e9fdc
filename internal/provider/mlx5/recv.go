package mlx5

// A receive slot belongs to the card from when the record counts it until its
// CQE is polled. The card takes them in order, and reads the record when it
// needs one, so there is no doorbell.

import (
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

type recvQueue struct {
	occupancy
	held   bool // the record must not count the receives yet
	stride int  // segments in a slot
	ring   []segment
	ids    []uint64
}

func (q *qp) PostRecv(requests []work.Recv) (int, error) {
	r := &q.recv
	count, err := r.fit(len(requests))
	posted := r.posted.Load()
	for i := range requests[:count] {
		slot := int(posted) & (len(r.ids) - 1)
		setScatterList(r.ring[slot*r.stride:][:r.stride], requests[i].Local)
		r.ids[slot] = requests[i].ID
		posted++
	}
	r.posted.Store(posted)
	q.announceReceives()
	return count, err
}

func (q *qp) announceReceives() {
	if !q.recv.held {
		storeAfterWrites(&q.record[mlx5abi.RecordRecv], be32(q.recv.posted.Load()&0xffff))
	}
}

// retire frees the oldest slot, if there is one.
func (r *recvQueue) retire() (id uint64, ok bool) {
	retired := r.retired.Load()
	if retired == r.posted.Load() {
		return 0, false
	}
	id = r.ids[int(retired)&(len(r.ids)-1)]
	r.retired.Store(retired + 1)
	return id, true
}
