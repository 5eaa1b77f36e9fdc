package transfer

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/goverbs/goverbs/internal/fabric/budget"
	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// A port is one of an engine's ways onto the fabric.
type port struct {
	index    int // in Engine.ports
	device   *uverbs.Context
	selector uverbs.Selector
	address  uverbs.Address // the best at the time of opening
	node     int            // its NUMA node

	// pd has the memory and the queue pairs of this engine's own batches. It
	// allows no remote access. Each ticket has another.
	pd *uverbs.PD
	// probe is the source of probes, and then their target. The two are apart
	// so that one owner's bytes never go to another.
	probe *uverbs.MR
	// idleCQ serves the queue pairs of tickets, which post nothing.
	idleCQ *uverbs.CQ
}

// openPorts opens the named devices or, if none is named, all usable ones.
func openPorts(names []string) ([]*port, error) {
	addresses, err := chooseAddresses(names)
	if err != nil {
		return nil, err
	}
	if len(addresses) > wire.MaxPorts {
		return nil, limitf("an engine uses at most %d ports, not %d; choose some with Config.Devices", wire.MaxPorts, len(addresses))
	}
	var ports []*port
	for i, chosen := range addresses {
		p := &port{index: i, selector: chosen.selector, address: chosen.Address}
		if p.device, err = uverbs.Open(chosen.Device); err == nil {
			ports = append(ports, p)
			err = p.setUp()
		}
		if err != nil {
			return nil, errors.Join(err, closePorts(ports))
		}
	}
	return ports, nil
}

func closePorts(ports []*port) (err error) {
	for _, p := range ports {
		err = errors.Join(err, p.device.Close())
	}
	return err
}

type chosenAddress struct {
	uverbs.Address
	selector uverbs.Selector // finds the port again
}

func chooseAddresses(names []string) ([]chosenAddress, error) {
	wanted := len(names) > 0
	if !wanted {
		names = []string{""}
	}
	var chosen []chosenAddress
	for _, name := range names {
		if wanted && name == "" {
			return nil, invalidf("Devices has an empty name")
		}
		found, err := addressesOf(name)
		if err != nil {
			return nil, err
		}
		for _, address := range found {
			if !slices.ContainsFunc(chosen, func(c chosenAddress) bool { return c.Address == address.Address }) {
				chosen = append(chosen, address)
			}
		}
	}
	return chosen, nil
}

// addressesOf returns the usable ports that have an IP address, that belong to
// a named device or, for "", all of them.
func addressesOf(name string) ([]chosenAddress, error) {
	selector := uverbs.Selector{Device: name}
	if ip, err := netip.ParseAddr(name); err == nil {
		if ip, err = ifaddr.NameZone(ip); err != nil {
			return nil, err
		}
		selector = uverbs.Selector{Source: ip}
	}
	best, err := uverbs.Choose(selector)
	if err != nil {
		return nil, fmt.Errorf("%w\nWithout RDMA, both ends can ask for TCP", err)
	}
	if selector.Source.IsValid() {
		selector.Port = best.Port
		return []chosenAddress{{best, selector}}, nil
	}

	devices, err := uverbs.Devices()
	if err != nil {
		return nil, err
	}
	var found []chosenAddress
	for _, device := range devices {
		if name != "" && device.Name != name {
			continue
		}
		for number := 1; number <= device.Ports; number++ {
			selector := uverbs.Selector{Device: device.Name, Port: number}
			if address, err := uverbs.Choose(selector); err == nil {
				found = append(found, chosenAddress{address, selector})
			}
		}
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("%w: port %d of %s has just gone down", uverbs.ErrNoDevice, best.Port, best.Device)
	}
	return found, nil
}

func (p *port) setUp() (err error) {
	p.node = p.device.Device().NUMANode
	if p.pd, err = p.device.AllocPD(); err != nil {
		return err
	}
	if p.probe, err = lock(func() (*uverbs.MR, error) { return p.pd.Alloc(2*wire.ProbeSize, uverbs.LocalWrite) }); err != nil {
		return err
	}
	p.idleCQ, err = lock(func() (*uverbs.CQ, error) { return p.device.CreateCQ(uverbs.CQConfig{Entries: 1}) })
	return err
}

// lock makes something that takes locked memory from the process's budget.
func lock[T any](create func() (T, error)) (made T, err error) {
	err = budget.Essential(func() error {
		made, err = create()
		return err
	})
	return made, err
}

func (p *port) describe() wire.Port {
	return wire.Port{Device: p.address.Device, GID: p.address.GID, Ethernet: p.address.GIDType != uverbs.InfiniBand}
}

// addressFor returns the port's best address for reaching a peer. It looks
// again each time, since addresses and MTUs change.
func (p *port) addressFor(peer uverbs.GID) (uverbs.Address, error) {
	selector := p.selector
	if selector.Source.IsValid() || p.address.GIDType == uverbs.InfiniBand {
		return p.device.Choose(selector)
	}
	// An address on the peer's own subnet comes before the kernel's route, which
	// may well leave by another of the host's cards.
	entries, err := p.device.GIDs(selector.Port)
	if err != nil {
		return uverbs.Address{}, err
	}
	selector.Peer = peer.Addr()
	if i := slices.IndexFunc(entries, func(entry uverbs.GIDEntry) bool { return sameSubnet(entry, peer.Addr()) }); i >= 0 {
		selector.Source = entries[i].GID.Addr()
	}
	return p.device.Choose(selector)
}

func sameSubnet(entry uverbs.GIDEntry, peer netip.Addr) bool {
	own := entry.GID.Addr()
	if entry.Foreign || own.Is4() != peer.Is4() {
		return false
	}
	if peer.IsLinkLocalUnicast() {
		return own.IsLinkLocalUnicast()
	}
	link := net.Interface{Index: entry.Interface}
	return slices.ContainsFunc(prefixesOf(link), func(prefix netip.Prefix) bool { return prefix.Addr() == own && prefix.Contains(peer) })
}

// onEachPort calls use for each port whose device is still there. It fails if
// none is.
func (e *Engine) onEachPort(use func(*port) error) error {
	removed := 0
	for _, p := range e.ports {
		err := use(p)
		if errors.Is(err, uverbs.ErrDeviceRemoved) && removed+1 < len(e.ports) {
			removed++
		} else if err != nil {
			return err
		}
	}
	return nil
}
