package link

import (
	"runtime"
	"slices"
	"sync"
)

// A Group spreads links over pollers of type P. Their number is the square
// root of the number of links, up to the cores, and one without links ends.
type Group[P comparable] struct {
	mu      sync.Mutex
	members []*member[P]
	links   int
}

type member[P comparable] struct {
	poller P
	links  int
}

// Join returns the poller for a new link. It calls start if there should be
// another, and makes do without if that fails. One that is full gets none; full may be nil.
func (g *Group[P]) Join(full func(P) bool, start func() (P, error)) (P, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	var least *member[P]
	for _, m := range g.members {
		if (full == nil || !full(m.poller)) && (least == nil || m.links < least.links) {
			least = m
		}
	}
	next := len(g.members) + 1
	if least == nil || next*next <= g.links+1 && next <= runtime.GOMAXPROCS(0) {
		poller, err := start()
		if err == nil {
			least = &member[P]{poller: poller}
			g.members = append(g.members, least)
		} else if least == nil {
			return poller, err
		}
	}
	least.links++
	g.links++
	return least.poller, nil
}

// Leave undoes Join, and tells whether the caller must now close the poller.
func (g *Group[P]) Leave(poller P) (last bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	i := slices.IndexFunc(g.members, func(m *member[P]) bool { return m.poller == poller })
	g.links--
	g.members[i].links--
	if g.members[i].links > 0 {
		return false
	}
	g.members = slices.Delete(g.members, i, i+1)
	return true
}

// Shared holds one value for each key, for as long as anybody uses it.
type Shared[K comparable, V any] struct {
	mu     sync.Mutex
	values map[K]*sharedValue[V]
}

type sharedValue[V any] struct {
	value V
	users int
}

// Get returns the key's value, which create makes if there is none.
func (s *Shared[K, V]) Get(key K, create func() (V, error)) (V, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	shared := s.values[key]
	if shared == nil {
		value, err := create()
		if err != nil {
			return value, err
		}
		if s.values == nil {
			s.values = map[K]*sharedValue[V]{}
		}
		shared = &sharedValue[V]{value: value}
		s.values[key] = shared
	}
	shared.users++
	return shared.value, nil
}

// Hold counts a further user of a value that has one.
func (s *Shared[K, V]) Hold(key K) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values[key].users++
}

// Put undoes Get or Hold, and tells whether the caller must now free the value.
func (s *Shared[K, V]) Put(key K) (last bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	shared := s.values[key]
	shared.users--
	if shared.users > 0 {
		return false
	}
	delete(s.values, key)
	return true
}
