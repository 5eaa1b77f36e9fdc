package stream

// A connection starts with small buffers, which are essential memory. Larger
// ones are spare memory (see package budget): they are taken when a small one
// holds up a writer, and given back when idle or when the process is short.
//
// They are on the Go heap, so a ring can be deregistered while it still holds
// unread bytes, and no connection ever gets another's memory uncleared.

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/fabric/budget"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	defaultLimit = 256 << 10
	firstRing    = 16 << 10
	firstLocal   = 4 << 10

	// Spare buffers go after one to two periods without traffic, and one that
	// was refused is asked for again after a period.
	reviewPeriod = time.Second
	// A grown ring comes back only once its peer has answered.
	reclaimPatience = 3 * time.Second
)

// sizes are those of a link's two regions, and of the largest ring.
type sizes struct{ ring, local, limit int }

// sizesFor applies a BufferSize and the peer's limit.
func sizesFor(bufferSize, peerLimit int) sizes {
	if bufferSize == 0 {
		limit := min(defaultLimit, peerLimit)
		return sizes{ring: min(firstRing, limit), local: firstLocal, limit: limit}
	}
	size := min(bufferSize, peerLimit)
	return sizes{ring: size, local: size, limit: size}
}

// spareHolders counts the connections that budget can ask for memory.
var spareHolders atomic.Int64

// lockEssential is budget.Essential, with time for other streams' peers to answer.
func lockEssential(ctx context.Context, lock func() error) error {
	for start := time.Now(); ; {
		held := spareHolders.Load() > 0
		err := budget.Essential(lock)
		_, short := errors.AsType[*uverbs.MemlockError](err)
		if !short || !held || ctx.Err() != nil || time.Since(start) > reclaimPatience {
			return err
		}
	}
}

// spare is guarded by its Conn's mu. A nil region stands for the link's own.
type spare struct {
	ring, offered, staging *uverbs.MR
	offering               bool

	shrinkRing, shrinkStaging bool
	refused                   bool // until the next review

	review            *time.Timer // runs while anything is held or was refused
	received, written uint64      // at the last review
	leaveBudget       func()      // set while anything is held
}

func deregister(mr **uverbs.MR) {
	if *mr != nil {
		_ = (*mr).Close() // if this fails, closing the PD tries again and reports it
		*mr = nil
	}
}

// takeSpareLocked returns nil if the process can't spare that much.
func (c *Conn) takeSpareLocked(size int, access uverbs.Access) (mr *uverbs.MR) {
	s := &c.spare
	err := budget.Spare(size, func() (err error) {
		mr, err = c.link.cm.PD().Register(make([]byte, size), access)
		return err
	})
	s.refused = err != nil
	if mr != nil && s.leaveBudget == nil {
		s.leaveBudget = budget.OnShortage(c.giveBack)
		spareHolders.Add(1)
	}
	c.scheduleReviewLocked()
	return mr
}

// resizeLocked takes the steps that are due and possible. The caller flushes.
func (c *Conn) resizeLocked() {
	if c.failure != nil {
		return
	}
	c.resizeRingLocked()
	if s := &c.spare; s.shrinkStaging && c.flow.Out.Idle() {
		c.flow.Out.SetStaging(c.link.stageIn(c.link.local, controlArea))
		deregister(&s.staging)
		s.shrinkStaging = false
	}
	c.leaveBudgetLocked()
}

func (c *Conn) resizeRingLocked() {
	s, in := &c.spare, &c.flow.In
	if s.offering && !in.Offering() {
		deregister(&s.ring)
		s.ring, s.offered = s.offered, nil
		s.offering = false
	}
	switch {
	case c.flow.PeerFinished():
		deregister(&s.ring)
		deregister(&s.offered)
	case s.offering:
	case s.shrinkRing:
		s.shrinkRing = false
		if s.ring != nil {
			c.offerLocked(c.link.ring)
		}
	case in.WantedSize() > 0 && !s.refused && !c.closed:
		s.offered = c.takeSpareLocked(in.WantedSize(), ringAccess)
		if s.offered != nil {
			c.offerLocked(s.offered)
		}
	}
}

func (c *Conn) offerLocked(ring *uverbs.MR) {
	remote := ring.Remote(0, 0)
	c.flow.In.Offer(ring.Bytes(), remote.Key, remote.Addr)
	c.spare.offering = true
}

// stagingReadyLocked grows the staging buffer if it would hold up a write of n
// bytes. It reports false while the buffer has to drain before it can change.
func (c *Conn) stagingReadyLocked(n int) bool {
	s, out := &c.spare, &c.flow.Out
	size := c.link.local.Len()
	if s.staging != nil {
		size = s.staging.Len()
	}
	grow := size < out.RingSize() && !s.refused && out.StagingLimits(n)
	switch {
	case !grow && !s.shrinkStaging:
		return true
	case !out.Idle():
		return false
	case s.shrinkStaging:
		c.resizeLocked()
		c.flushLocked()
		return true
	}
	if larger := c.takeSpareLocked(out.RingSize(), 0); larger != nil {
		out.SetStaging(c.link.stageIn(larger, 0))
		deregister(&s.staging)
		s.staging = larger
	}
	return true
}

// giveBack is budget's call when essential memory is short.
func (c *Conn) giveBack() {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := &c.spare
	s.shrinkRing = s.ring != nil || s.offered != nil
	s.shrinkStaging = s.staging != nil
	c.resizeLocked()
	c.flushLocked()
}

func (c *Conn) scheduleReviewLocked() {
	if c.spare.review == nil {
		c.spare.review = time.AfterFunc(reviewPeriod, c.reviewSpare)
	}
}

// reviewSpare gives back what has been idle, and asks again for what was refused.
func (c *Conn) reviewSpare() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.failure != nil {
		return
	}
	s := &c.spare
	s.review = nil
	s.refused = false
	if in := &c.flow.In; in.Unread() == 0 {
		in.ForgetBlocked() // a peer that still needs more will say so again
		if in.Received() == s.received {
			s.shrinkRing = s.ring != nil || s.offered != nil
		}
	}
	if c.flow.Out.Written() == s.written {
		s.shrinkStaging = s.staging != nil
	}
	s.received, s.written = c.flow.In.Received(), c.flow.Out.Written()
	c.resizeLocked()
	c.flushLocked()
	if s.leaveBudget != nil {
		c.scheduleReviewLocked()
	}
}

func (c *Conn) leaveBudgetLocked() {
	if s := &c.spare; s.leaveBudget != nil && s.ring == nil && s.offered == nil && s.staging == nil {
		spareHolders.Add(-1)
		s.leaveBudget()
		s.leaveBudget = nil
	}
}

// releaseSpare is for a connection whose queue pair has stopped.
func (c *Conn) releaseSpare() {
	c.mu.Lock()
	defer c.mu.Unlock()
	s := &c.spare
	if s.review != nil {
		s.review.Stop()
	}
	deregister(&s.ring)
	deregister(&s.offered)
	deregister(&s.staging)
	c.leaveBudgetLocked()
}
