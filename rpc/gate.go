package rpc

import (
	"slices"
	"sync"
)

// A gate shares a server's handlers or its request memory among connections,
// in order of arrival. Its last part is for connections that hold nothing, so
// that a greedy one can't keep the others waiting.
type gate struct {
	limit, reserve int

	mu      sync.Mutex
	used    int
	waiting []*claim
}

// A share is what one connection holds of a gate. The gate's lock guards it.
type share struct{ held int }

type claim struct {
	share  *share
	amount int
	// granted is started as a goroutine once a claim that had to wait is met.
	granted func()
}

// acquire meets a claim at once, or returns false and queues it.
func (g *gate) acquire(c *claim) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.fits(c) && !g.greedy(c) && !slices.ContainsFunc(g.waiting, func(w *claim) bool { return !g.greedy(w) }) {
		g.grant(c)
		return true
	}
	g.waiting = append(g.waiting, c)
	return false
}

// fits lets a claim beyond the limit through alone.
func (g *gate) fits(c *claim) bool { return g.used == 0 || g.used+c.amount <= g.limit }

func (g *gate) greedy(c *claim) bool {
	return c.share.held > 0 && g.used+c.amount > g.limit-g.reserve
}

func (g *gate) grant(c *claim) {
	g.used += c.amount
	c.share.held += c.amount
}

func (g *gate) release(s *share, amount int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.used -= amount
	s.held -= amount
	g.admit()
}

// withdraw takes a claim out of the queue. False means that it was granted.
func (g *gate) withdraw(c *claim) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.Index(g.waiting, c)
	if i >= 0 {
		g.waiting = slices.Delete(g.waiting, i, i+1)
		g.admit()
	}
	return i >= 0
}

func (g *gate) admit() {
	for i := 0; i < len(g.waiting); {
		switch c := g.waiting[i]; {
		case g.greedy(c):
			i++
		case g.fits(c):
			g.grant(c)
			g.waiting = slices.Delete(g.waiting, i, i+1)
			go c.granted()
		default:
			return
		}
	}
}
