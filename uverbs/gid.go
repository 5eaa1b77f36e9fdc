package uverbs

import (
	"fmt"
	"net/netip"
	"slices"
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
	// InterfaceName is empty on InfiniBand, and for a foreign GID.
	InterfaceName string
	// Foreign is set if the interface is in another network namespace, as the
	// host's are for a pod.
	Foreign bool
	// MTU is the port's, or less if the GID's interface carries less, as a VLAN may.
	MTU MTU
}

// GIDs returns the used slots of a port's GID table.
func (c *Context) GIDs(port int) ([]GIDEntry, error) {
	state, err := c.Port(port)
	if err != nil {
		return nil, err
	}
	entries, err := c.gidTable(port)
	if err != nil {
		return nil, err
	}
	if err := describeInterfaces(entries, state.MTU); err != nil {
		return nil, c.failure("find the interfaces of the GIDs", err)
	}
	return entries, nil
}

func describeInterfaces(entries []GIDEntry, portMTU MTU) error {
	links, err := listNetdevs()
	if err != nil {
		return err
	}
	for i := range entries {
		entry := &entries[i]
		entry.MTU = portMTU
		if entry.Interface == 0 {
			continue
		}
		link, err := links.ownerOf(*entry)
		switch {
		case err != nil:
			return err
		case link == nil:
			entry.Foreign = true
		default:
			entry.InterfaceName, entry.MTU = link.Name, link.roceMTU(portMTU)
		}
	}
	return nil
}

// gidTable returns what the kernel says of a port's GIDs, and no more.
func (c *Context) gidTable(port int) ([]GIDEntry, error) {
	var entries []GIDEntry
	err := use(func() error {
		if err := c.checkPort(port); err != nil {
			return err
		}
		table, err := c.kernel.QueryGIDs()
		for _, raw := range table {
			if int(raw.PortNum) == port {
				entries = append(entries, GIDEntry{Index: int(raw.GIDIndex), GID: raw.GID, Type: GIDType(raw.GIDType), Interface: int(raw.NetdevIfindex)})
			}
		}
		return err
	}, &c.life)
	return entries, c.failure("query the GID table", err)
}

// gidIndex finds where a GID is now. Several interfaces may have the same one:
// then it takes that of this namespace, and of the preferred interface.
func (c *Context) gidIndex(port int, gid GID, kind GIDType, preferredInterface int) (uint8, error) {
	entries, err := c.gidTable(port)
	if err != nil {
		return 0, err
	}
	entries = slices.DeleteFunc(entries, func(entry GIDEntry) bool { return entry.GID != gid || entry.Type != kind })
	if len(entries) == 0 {
		return 0, fmt.Errorf("uverbs: %w: port %d of %s has no %s GID %s; was the address removed?", ErrNoDevice, port, c.device.Name, kind, gid)
	}
	if len(entries) > 1 {
		if err := describeInterfaces(entries, 0); err != nil {
			return 0, c.failure("find the interfaces of the GIDs", err)
		}
	}
	best := entries[0]
	for _, entry := range entries[1:] {
		if !entry.Foreign && (best.Foreign || entry.Interface == preferredInterface) {
			best = entry
		}
	}
	return uint8(best.Index), nil
}
