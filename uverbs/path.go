package uverbs

import (
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/grh"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Path is the way from a local port to a peer.
type Path struct {
	Port int
	// LID is the peer's, on InfiniBand.
	LID uint16
	// SL is the service level on InfiniBand, and the VLAN priority on RoCE.
	SL             uint8
	SourcePathBits uint8
	StaticRate     uint8

	// Global adds a routing header, with the fields below. RoCE always needs one.
	Global         bool
	GID            GID // the peer's
	SourceGIDIndex uint8
	// FlowLabel has 20 bits. Under RoCE v2 a card derives the UDP source port
	// from it, by which bonds and ECMP spread traffic.
	FlowLabel uint32
	HopLimit  uint8
	// TrafficClass is the IP header's type-of-service byte under RoCE v2: the
	// DSCP times four. A RoCE network is lossless only for the class that its
	// operator chose.
	TrafficClass uint8
}

const defaultHopLimit = 64

// PathTo returns the path between two endpoints. It looks up where the local
// GID is now. On InfiniBand the path is by LID alone, unless the port needs a
// routing header or the peer is in another subnet. Set its TrafficClass and SL
// before [PD.CreateAH] if the network needs them.
func (c *Context) PathTo(local, peer Endpoint) (Path, error) {
	if err := c.checkPort(local.Port); err != nil {
		return Path{}, c.failure("find a path", err)
	}
	port, path := c.ports[local.Port-1], Path{Port: local.Port, LID: peer.LID}
	otherSubnet := peer.GID != GID{} && [8]byte(peer.GID[:]) != [8]byte(local.GID[:])
	if !port.Ethernet && !port.GRHRequired && !otherSubnet {
		return path, nil
	}
	if peer.GID == (GID{}) {
		return Path{}, c.failure("find a path", invalid("the peer gave no GID, which this port needs; a C tool takes one with -g"))
	}
	index, err := c.gidIndex(local.Port, local.GID, local.GIDType, local.Interface)
	if err != nil {
		return Path{}, err
	}
	path.Global = true
	path.GID = peer.GID
	path.SourceGIDIndex = index
	path.HopLimit = defaultHopLimit
	return path, nil
}

// ReplyPath returns the path back to the sender of a datagram, given the port
// and completion of its receive, and the buffer, which starts with its header.
func (c *Context) ReplyPath(port int, received work.Completion, buffer []byte) (Path, error) {
	path := Path{Port: port, LID: received.SourceLID, SL: received.SL, SourcePathBits: received.PathBits}
	if received.Flags&work.HasGRH == 0 {
		return path, c.failure("find the way back", c.checkPort(port))
	}
	header, err := grh.Parse(buffer)
	if err = cmp.Or(err, c.checkPort(port)); err != nil {
		return Path{}, c.failure("find the way back", err)
	}
	path.Global = true
	path.GID = header.Source
	path.HopLimit = defaultHopLimit
	path.FlowLabel, path.TrafficClass = header.FlowLabel, header.TrafficClass

	local, kind := GID(header.Destination), InfiniBand
	if header.OverUDP {
		kind = RoCEv2
	} else if c.ports[port-1].Ethernet {
		kind = RoCEv1
	}
	if local.Addr().IsMulticast() {
		address, err := c.Choose(Selector{Port: port, Peer: path.GID.Addr()})
		if err != nil {
			return Path{}, err
		}
		local = address.GID
	}
	path.SourceGIDIndex, err = c.gidIndex(port, local, kind, 0)
	return path, err
}

func (p *Path) check(c *Context) error {
	if err := c.checkPort(p.Port); err != nil {
		return err
	}
	if c.ports[p.Port-1].Ethernet && !p.Global {
		return invalid("a path over RoCE must be Global")
	}
	if c.ports[p.Port-1].GRHRequired && !p.Global {
		return invalid("a path from this port must be Global")
	}
	return cmp.Or(inRange("FlowLabel", int(p.FlowLabel), 0, 1<<20-1), inRange("SL", int(p.SL), 0, 15))
}

// isRoutingFailure reports whether the kernel's error may come from resolving
// the path.
func (p *Path) isRoutingFailure(err error) bool {
	var refused invalid
	if !p.Global || errors.As(err, &refused) {
		return false
	}
	var errno unix.Errno
	errors.As(err, &errno)
	switch errno {
	case unix.ETIMEDOUT, unix.ENETUNREACH, unix.EHOSTUNREACH, unix.ENODEV, unix.ENODATA, unix.EADDRNOTAVAIL, unix.EINVAL:
		return true
	default:
		return false
	}
}

// explain adds the path's two ends to an error that may come from resolving it.
func (p *Path) explain(c *Context, err error) error {
	if !p.isRoutingFailure(err) {
		return err
	}
	return fmt.Errorf("%s: %w", noRoute(p.source(c), p.GID), err)
}

// source returns the local GID of the path, or zero if its slot is empty.
func (p *Path) source(c *Context) GID {
	entry, _ := c.kernel.QueryGID(uint32(p.Port), uint32(p.SourceGIDIndex))
	return entry.GID
}

func noRoute(source, destination GID) string {
	advice := "check that the peer is up, and that its address answers a ping from that one"
	switch {
	case source == GID{}:
		return fmt.Sprintf("no route to GID %s, since the source GID index names an empty slot", destination)
	case source.Addr().Is4() != destination.Addr().Is4():
		advice = "one is IPv4 and the other IPv6, so choose another GID at one end"
	}
	return fmt.Sprintf("no route from GID %s to GID %s (%s)", source, destination, advice)
}

func (p *Path) qpDest() abi.QPDest {
	return abi.QPDest{
		PortNum: uint8(p.Port), DLID: p.LID, SL: p.SL, SrcPathBits: p.SourcePathBits, StaticRate: p.StaticRate,
		IsGlobal: byteOf(p.Global), DGID: p.GID, SGIDIndex: p.SourceGIDIndex,
		FlowLabel: p.FlowLabel, HopLimit: p.HopLimit, TrafficClass: p.TrafficClass,
	}
}

func pathOfQPDest(raw abi.QPDest) Path {
	return Path{
		Port: int(raw.PortNum), LID: raw.DLID, SL: raw.SL, SourcePathBits: raw.SrcPathBits, StaticRate: raw.StaticRate,
		Global: raw.IsGlobal != 0, GID: raw.DGID, SourceGIDIndex: raw.SGIDIndex,
		FlowLabel: raw.FlowLabel, HopLimit: raw.HopLimit, TrafficClass: raw.TrafficClass,
	}
}

func (p *Path) ahAttr() abi.AHAttr {
	return abi.AHAttr{
		PortNum: uint8(p.Port), DLID: p.LID, SL: p.SL, SrcPathBits: p.SourcePathBits, StaticRate: p.StaticRate,
		IsGlobal: byteOf(p.Global),
		GRH: abi.GlobalRoute{
			DGID: p.GID, SGIDIndex: p.SourceGIDIndex, FlowLabel: p.FlowLabel, HopLimit: p.HopLimit, TrafficClass: p.TrafficClass,
		},
	}
}
