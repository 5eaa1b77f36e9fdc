package pool

import (
	"container/list"
	"sync"
)

// A Semaphore shares a server's handlers, or its memory, among connections in
// order of arrival. Those that hold nothing go first, and only they may use
// the reserve, so a greedy connection can't keep the others waiting.
type Semaphore struct {
	Limit, Reserve int

	mu      sync.Mutex
	used    int
	first   list.List // of the waiting Holders that hold nothing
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
	nobodyBefore := s.first.Len() == 0 && (h.held == 0 || s.further.Len() == 0)
	if nobodyBefore && s.fitsLocked(h) {
		s.grantLocked(h)
		return true
	}
	s.enqueueLocked(h)
	return false
}

// fitsLocked lets an amount beyond the limit through alone.
func (s *Semaphore) fitsLocked(h *Holder) bool {
	if h.held > 0 {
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
	if h.held == 0 {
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
	if h.held == 0 && h.queue == &s.further {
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
