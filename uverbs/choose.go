package uverbs

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
)

// Selector constrains the choice of a local address. Each zero field leaves
// the choice open.
type Selector struct {
	Device   string
	Port     int
	GIDIndex *int
	// Source is the local IP address to use. A loopback or unspecified address
	// means any.
	Source netip.Addr
	// Peer is where traffic will go. The address that the kernel routes it
	// from is preferred, but not required, since programs often meet over
	// another network than RDMA's.
	Peer netip.Addr
}

// Address is one way onto the fabric: a port, and a GID of it.
type Address struct {
	Device  string
	Port    int
	GID     GID
	GIDType GIDType
	// GIDIndex is where the GID was when it was chosen.
	GIDIndex int
	LID      uint16
	// MTU is the largest that both the port and the GID's interface carry.
	MTU MTU
	// Interface is the index of the GID's network interface, or 0.
	Interface int
}

// Choose returns the best address that fits. It passes over devices that can't
// be opened, ports that are down, and GIDs of other network namespaces, unless
// GIDIndex names one. Of the rest it prefers, in this order, the route to the
// peer, an address that is not link-local, the peer's family (without a peer,
// IPv4), RoCE v2, and the first listed. If nothing fits, the error matches
// [ErrNoDevice] and gives each device's reason.
func Choose(selector Selector) (Address, error) {
	devices, err := devicesNamed(selector.Device)
	if err != nil {
		return Address{}, err
	}
	choice := newChoice(selector)
	for _, device := range devices {
		c, err := openForQueries(device)
		if err == nil {
			choice.consider(c)
			err = c.Close()
		}
		choice.reasons = append(choice.reasons, err)
	}
	return choice.result()
}

// Choose is like the function [Choose], for this device alone.
func (c *Context) Choose(selector Selector) (Address, error) {
	if selector.Device != "" && selector.Device != c.device.Name {
		return Address{}, c.failure("choose an address", invalidf("the selector names %q", selector.Device))
	}
	choice := newChoice(selector)
	choice.consider(c)
	return choice.result()
}

type choice struct {
	selector            Selector
	required, preferred GID // zero for none
	wantIPv4            bool

	best    Address
	score   int // 0 until something fits
	reasons []error
}

func isSpecific(addr netip.Addr) bool {
	addr = addr.Unmap()
	return addr.IsValid() && !addr.IsLoopback() && !addr.IsUnspecified()
}

func newChoice(selector Selector) *choice {
	choice := &choice{selector: selector, wantIPv4: true}
	if isSpecific(selector.Source) {
		choice.required = gidOfLocal(selector.Source)
	}
	if isSpecific(selector.Peer) {
		choice.wantIPv4 = selector.Peer.Unmap().Is4()
		if source, ok := routeSource(selector.Peer); ok {
			choice.preferred = gidOfLocal(source)
		}
	}
	return choice
}

// routeSource asks the kernel which address it would reach peer from.
// Connecting a UDP socket sends nothing.
func routeSource(peer netip.Addr) (netip.Addr, bool) {
	const rocePort = 4791
	peer, err := ifaddr.NumberZone(peer)
	if err != nil {
		return netip.Addr{}, false
	}
	conn, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer, rocePort)))
	if err != nil {
		return netip.Addr{}, false
	}
	defer func() { _ = conn.Close() }()
	local, ok := conn.LocalAddr().(*net.UDPAddr)
	return local.AddrPort().Addr(), ok
}

// gidOfLocal returns the GID behind a local IP address. That is the address
// itself, except on IPoIB, whose link-layer address ends in the port's GID.
func gidOfLocal(addr netip.Addr) GID {
	const ipoibAddressSize = 20
	links, _ := net.Interfaces() // without them, RoCE still works
	for _, link := range links {
		if len(link.HardwareAddr) != ipoibAddressSize {
			continue
		}
		addrs, _ := link.Addrs()
		for _, a := range addrs {
			if prefix, ok := a.(*net.IPNet); ok && prefix.IP.Equal(addr.AsSlice()) {
				return GID(link.HardwareAddr[4:])
			}
		}
	}
	return GIDOf(addr)
}

func (ch *choice) consider(c *Context) {
	first, last := 1, c.device.Ports
	if ch.selector.Port != 0 {
		first, last = ch.selector.Port, ch.selector.Port
	}
	for number := first; number <= last; number++ {
		ch.reasons = append(ch.reasons, ch.considerPort(c, number))
	}
}

// considerPort returns why the port doesn't fit, if it doesn't.
func (ch *choice) considerPort(c *Context, number int) error {
	port, err := c.Port(number)
	if err != nil {
		return err
	}
	name := fmt.Sprintf("port %d of %s", number, c.device.Name)
	if port.State != PortActive {
		return fmt.Errorf("%s is %s: bring its link up", name, port.State)
	}
	entries, err := c.GIDs(number)
	if err != nil {
		return err
	}
	var own, foreign []string
	for _, entry := range entries {
		if score := ch.rate(entry); score > ch.score {
			ch.score = score
			ch.best = Address{
				Device: c.device.Name, Port: number, LID: port.LID,
				GID: entry.GID, GIDType: entry.Type, GIDIndex: entry.Index, MTU: entry.MTU, Interface: entry.Interface,
			}
		}
		label := fmt.Sprintf("%d=%s", entry.Index, entry.GID)
		if entry.Foreign {
			foreign = append(foreign, label)
		} else {
			own = append(own, label)
		}
	}
	switch {
	case len(entries) == 0:
		return fmt.Errorf("%s has no GID: give its network interface an IP address", name)
	case len(own) == 0:
		return fmt.Errorf("%s has only GIDs of another network namespace, %v: "+
			"use the host's network, or give this one an interface on the card, such as a macvlan", name, foreign)
	case len(foreign) > 0:
		return fmt.Errorf("%s has the GIDs %v, and in another network namespace %v", name, own, foreign)
	}
	return fmt.Errorf("%s has the GIDs %v", name, own)
}

// rate returns 0 for an entry that doesn't fit, and more for a better one.
func (ch *choice) rate(entry GIDEntry) int {
	if index := ch.selector.GIDIndex; index != nil && *index != entry.Index {
		return 0
	}
	if entry.Foreign && ch.selector.GIDIndex == nil {
		return 0
	}
	if ch.required != (GID{}) && ch.required != entry.GID {
		return 0
	}
	addr, native := entry.GID.Addr(), entry.Type == InfiniBand
	score := 1
	for _, good := range []bool{
		entry.GID == ch.preferred,
		native || !addr.IsLinkLocalUnicast() && !addr.IsLoopback(),
		native || addr.Is4() == ch.wantIPv4,
		entry.Type != RoCEv1,
	} {
		score <<= 1
		if good {
			score++
		}
	}
	return score
}

func (ch *choice) result() (Address, error) {
	if ch.score > 0 {
		return ch.best, nil
	}
	wanted := ""
	if ch.required != (GID{}) {
		wanted = " with the address " + ch.selector.Source.String()
	}
	if index := ch.selector.GIDIndex; index != nil {
		wanted += fmt.Sprintf(" with a GID at index %d", *index)
	}
	return Address{}, fmt.Errorf("uverbs: %w%s:\n%w", ErrNoDevice, wanted, errors.Join(ch.reasons...))
}
