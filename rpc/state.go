package rpc

import (
	"context"
	"strconv"
	"sync"
)

// A State says whether a [Client] can reach its server. One with several
// connections has the first of these that any of them has.
type State uint8

// The states.
const (
	Ready      State = iota // it has a connection
	Connecting              // it is making one, and no attempt has failed yet
	Idle                    // it connects when it is next used
	Down                    // the last attempt failed; it tries again every few seconds, and when it is used
	Closed
)

func (s State) String() string {
	if names := [...]string{"ready", "connecting", "idle", "down", "closed"}; int(s) < len(names) {
		return names[s]
	}
	return "state " + strconv.Itoa(int(s))
}

// states counts a client's subchannels by state.
type states struct {
	mu      sync.Mutex
	count   [Closed + 1]int
	changed chan struct{} // closed, if not nil, at the next change
}

func (s *states) move(from, to State) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.count[from]--
	s.count[to]++
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}

func (s *states) current() (State, <-chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	state := Ready
	for s.count[state] == 0 {
		state++
	}
	return state, s.changed
}

// State returns the client's state.
func (c *Client) State() State {
	state, _ := c.states.current()
	return state
}

// WaitForChange blocks until the client's state is other than from, and returns
// that. If ctx ends first, it returns from and the context's error.
func (c *Client) WaitForChange(ctx context.Context, from State) (State, error) {
	for {
		state, changed := c.states.current()
		if state != from {
			return state, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return from, ctx.Err()
		}
	}
}

type failFastKey struct{}

// FailFast returns a context whose calls and streams don't wait for a server
// that is [Down]. They fail at once with Unavailable, not sent, and the client
// goes on trying to connect.
func FailFast(ctx context.Context) context.Context {
	return context.WithValue(ctx, failFastKey{}, true)
}

func failsFast(ctx context.Context) bool { return ctx.Value(failFastKey{}) != nil }
