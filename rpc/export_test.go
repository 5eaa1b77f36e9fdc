package rpc

import (
	"testing"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/link/mem"
)

func init() { networks["mem"] = mem.Network{} }

// AddNetwork adds a URL scheme until the test ends.
func AddNetwork(tb testing.TB, scheme string, network link.Network) {
	networks[scheme] = network
	tb.Cleanup(func() { delete(networks, scheme) })
}

// ExposedChunks counts the Offers and Rooms that a client has outstanding.
func ExposedChunks(c *Client) (n int) {
	for _, s := range c.subchannels {
		s.mu.Lock()
		for _, conn := range s.conns {
			n += conn.offers.Len() + conn.rooms
		}
		s.mu.Unlock()
	}
	return n
}

// Held sums all that a server has taken of its budgets.
func Held(s *Server) int {
	return s.requestMemory.Used() + s.handlers.Used() + int(s.replyMemory.Load())
}

// MakeQuick lets a method run on the poller.
func MakeQuick(s *Server, name string) {
	for m := s.calls.find([]byte(name)); !m.record.Quick(); {
		m.record.Observe(0)
	}
}
