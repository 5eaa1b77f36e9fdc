package uverbs

import (
	"fmt"
	"net/netip"
)

// GID is the 128-bit address of a port. Under RoCE it is an IP address.
type GID [16]byte

// GIDOf returns the GID of an IP address.
func GIDOf(addr netip.Addr) GID { return addr.As16() }

// Addr returns the GID as an IP address.
func (g GID) Addr() netip.Addr { return netip.AddrFrom16(g).Unmap() }

func (g GID) String() string { return g.Addr().String() }

// MarshalText returns what String does.
func (g GID) MarshalText() ([]byte, error) { return g.Addr().MarshalText() }

// UnmarshalText reads an IPv4 or IPv6 address.
func (g *GID) UnmarshalText(text []byte) error {
	addr, err := netip.ParseAddr(string(text))
	if err == nil {
		*g = GIDOf(addr)
	}
	return err
}

// GIDType is the encapsulation that packets from a GID use.
type GIDType uint8

// The GID types.
const (
	InfiniBand GIDType = iota
	RoCEv1
	RoCEv2
)

func (t GIDType) String() string {
	return nameOf([]string{"InfiniBand", "RoCE v1", "RoCE v2"}, "GID type", int(t))
}

// GIDEntry is a used slot of a port's GID table. Tables have holes, differ
// between hosts and change, so an index is good only for immediate use.
type GIDEntry struct {
	Index     int
	GID       GID
	Type      GIDType
	Interface int // the index of its network interface, or 0
}

// GIDs returns the used slots of a port's GID table.
func (c *Context) GIDs(port int) ([]GIDEntry, error) {
	var entries []GIDEntry
	err := use(func() error {
		if err := c.checkPort(port); err != nil {
			return err
		}
		table, err := c.kernel.QueryGIDs()
		for _, raw := range table {
			if int(raw.PortNum) == port {
				entries = append(entries, GIDEntry{int(raw.GIDIndex), raw.GID, GIDType(raw.GIDType), int(raw.NetdevIfindex)})
			}
		}
		return err
	}, &c.life)
	return entries, c.failure("query the GID table", err)
}

// gidIndex finds where a GID is now.
func (c *Context) gidIndex(port int, gid GID, kind GIDType) (uint8, error) {
	entries, err := c.GIDs(port)
	if err != nil {
		return 0, err
	}
	for _, entry := range entries {
		if entry.GID == gid && entry.Type == kind {
			return uint8(entry.Index), nil
		}
	}
	return 0, fmt.Errorf("uverbs: %w: port %d of %s has no %s GID %s; was the address removed?", ErrNoDevice, port, c.device.Name, kind, gid)
}
