package uverbs

import (
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

const (
	largestMTU MTU = 4096

	// A server may make an address handle for every datagram that it answers.
	// This lets them share one look at the host's interfaces.
	sourceMTULifetime = 100 * time.Millisecond
)

// sourceMTUs has the MTUs of the interfaces of recently used source GIDs.
type sourceMTUs struct {
	mu      sync.Mutex
	mtus    map[abi.GIDEntry]MTU
	expires time.Time
}

// sourceMTU returns the largest MTU that the interface of a path's source GID
// carries. On a VLAN that may be less than the port's.
func (c *Context) sourceMTU(path *Path) (MTU, error) {
	if !c.ports[path.Port-1].Ethernet {
		return largestMTU, nil
	}
	source, err := c.kernel.QueryGID(uint32(path.Port), uint32(path.SourceGIDIndex))
	if err != nil {
		return 0, err
	}
	return c.sourceMTUs.of(source)
}

func (s *sourceMTUs) of(source abi.GIDEntry) (MTU, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if time.Now().After(s.expires) {
		s.mtus = map[abi.GIDEntry]MTU{}
		s.expires = time.Now().Add(sourceMTULifetime)
	}
	if mtu, ok := s.mtus[source]; ok {
		return mtu, nil
	}
	entries := []GIDEntry{{GID: source.GID, Interface: int(source.NetdevIfindex)}}
	if err := describeInterfaces(entries, largestMTU); err != nil {
		return 0, err
	}
	s.mtus[source] = entries[0].MTU
	return entries[0].MTU, nil
}
