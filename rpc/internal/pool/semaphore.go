package pool

import (
	"container/list"
	"sync"
	"time"
)

// A Semaphore shares a server's handlers, or its memory, among connections in
// order of arrival. Modest ones, which hold at most 1/64 of the reserve, go first,
// and only they may use it. So a greedy connection can't keep the others waiting.
type Semaphore struct {
	Limit, Reserve int

	mu      sync.Mutex
	used    int
	changes uint64 // releases and overdrafts
	seen    uint64 // changes, when Overdraw last saw it differ
	seenAt  time.Time
	first   list.List // of the waiting Holders that are modest
	further list.List // of the other waiting ones
}

// A Holder is one connection's account with a Semaphore. It waits for at most
// one amount at a time.
type Holder struct {
	// Granted is started as a goroutine when an amount that had to wait is held.
	Granted func()

	held, wanted int
	queue        *list.List // nil unless it waits
	place        *list.Element
}

// Acquire takes amount at once, or returns false and lets h wait for it.
func (s *Semaphore) Acquire(h *Holder, amount int) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	h.wanted = amount
	nobodyBefore := s.first.Len() == 0 && (s.modestLocked(h) || s.further.Len() == 0)
	if nobodyBefore && s.fitsLocked(h) {
		s.grantLocked(h)
		return true
	}
	s.enqueueLocked(h)
	return false
}

func (s *Semaphore) modestLocked(h *Holder) bool { return h.held <= s.Reserve/64 }

// fitsLocked lets an amount beyond the limit through alone.
func (s *Semaphore) fitsLocked(h *Holder) bool {
	if !s.modestLocked(h) {
		return s.used+h.wanted <= s.Limit-s.Reserve
	}
	return s.used == 0 || s.used+h.wanted <= s.Limit
}

func (s *Semaphore) grantLocked(h *Holder) {
	s.used += h.wanted
	h.held += h.wanted
}

func (s *Semaphore) enqueueLocked(h *Holder) {
	h.queue = &s.further
	if s.modestLocked(h) {
		h.queue = &s.first
	}
	h.place = h.queue.PushBack(h)
}

func (s *Semaphore) dequeueLocked(h *Holder) {
	h.queue.Remove(h.place)
	h.queue, h.place = nil, nil
}

// Release gives back amount.
func (s *Semaphore) Release(h *Holder, amount int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.used -= amount
	h.held -= amount
	s.changes++
	if s.modestLocked(h) && h.queue == &s.further {
		s.dequeueLocked(h)
		s.enqueueLocked(h)
	}
	s.admitLocked()
}

// Withdraw ends h's wait. False means that it was granted first.
func (s *Semaphore) Withdraw(h *Holder) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if h.queue == nil {
		return false
	}
	s.dequeueLocked(h)
	s.admitLocked()
	return true
}

func (s *Semaphore) admitLocked() {
	for s.first.Len()+s.further.Len() > 0 {
		next := s.first.Front()
		if next == nil {
			next = s.further.Front()
		}
		h, _ := next.Value.(*Holder)
		if !s.fitsLocked(h) {
			return
		}
		s.dequeueLocked(h)
		s.grantLocked(h)
		go h.Granted()
	}
}

// Overdraw breaks the deadlock of holders that each wait for a later request.
// If nothing has been released for so long, the newest modest one that waits
// gets its amount, for as long as the limit is exceeded by less than half.
func (s *Semaphore) Overdraw(after time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.seen != s.changes || s.seenAt.IsZero() {
		s.seen, s.seenAt = s.changes, time.Now()
		return
	}
	if s.first.Len() == 0 || time.Since(s.seenAt) < after || s.used >= s.Limit+s.Limit/2 {
		return
	}
	h, _ := s.first.Back().Value.(*Holder)
	s.changes++
	s.dequeueLocked(h)
	s.grantLocked(h)
	go h.Granted()
}

// Contended tells whether any Holder waits.
func (s *Semaphore) Contended() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.first.Len()+s.further.Len() > 0
}

// Used returns what is held in all.
func (s *Semaphore) Used() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.used
}
