package rdmacm

import (
	"math/bits"
	"net/netip"
	"sync"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

func mtuOfCode(code uint8) uverbs.MTU { return 128 << code }
func codeOfMTU(mtu uverbs.MTU) uint8  { return uint8(bits.Len(uint(mtu)) - 8) }

// mtuLifetime lets a burst of requests share one look at the host's interfaces.
const mtuLifetime = 100 * time.Millisecond

// mtuCache has the MTUs of a listener's local addresses.
type mtuCache struct {
	mu      sync.Mutex
	mtus    map[netip.Addr]uverbs.MTU
	expires time.Time
}

// of returns the largest MTU that a request's own interface carries.
func (m *mtuCache) of(c *Conn) (uverbs.MTU, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if time.Now().After(m.expires) {
		m.mtus = nil
	}
	if mtu, ok := m.mtus[c.local.Addr()]; ok {
		return mtu, nil
	}
	mtu, err := c.interfaceMTU()
	if err != nil {
		return 0, err
	}
	if m.mtus == nil {
		m.mtus = map[netip.Addr]uverbs.MTU{}
		m.expires = time.Now().Add(mtuLifetime)
	}
	m.mtus[c.local.Addr()] = mtu
	return mtu, nil
}

// interfaceMTU returns the port's MTU, or less on a VLAN that carries less.
func (c *Conn) interfaceMTU() (uverbs.MTU, error) {
	attr, _, err := c.id.QPAttr(uverbs.StateRTR)
	if err != nil {
		return 0, blamePeer(err)
	}
	entries, err := c.Context().GIDs(c.port)
	if err != nil {
		return 0, err
	}
	for _, entry := range entries {
		if entry.Index == int(attr.Path.SourceGIDIndex) {
			return entry.MTU, nil
		}
	}
	port, err := c.Context().Port(c.port)
	return port.MTU, err
}
