package transfer

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// A port is one of an engine's ways onto the fabric. It outlives the removal of
// its device.
type port struct {
	index    int // in Engine.ports
	selector uverbs.Selector
	address  uverbs.Address         // the best at the time of opening
	node     int                    // its NUMA node
	device   atomic.Pointer[device] // nil while there is none
}

// openPorts opens the named devices or, if none is named, all usable ones.
func (e *Engine) openPorts() error {
	addresses, err := chooseAddresses(e.config.Devices)
	if err != nil {
		return err
	}
	if len(addresses) > wire.MaxPorts {
		return limitf("an engine uses at most %d ports, not %d; choose some with Config.Devices", wire.MaxPorts, len(addresses))
	}
	for i, chosen := range addresses {
		d, err := openDevice(chosen.Device)
		if err != nil {
			return err
		}
		d.complete.Store(true)
		p := &port{index: i, selector: chosen.selector, address: chosen.Address, node: d.Device().NUMANode}
		p.device.Store(d)
		e.ports = append(e.ports, p)
		e.watchers.Go(func() { e.watchDevice(p) })
	}
	return nil
}

func (e *Engine) closePorts() (err error) {
	e.stopWatching()
	e.watchers.Wait()
	for _, p := range e.ports {
		err = errors.Join(err, p.closeDevice())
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

func (p *port) describe() wire.Port {
	return wire.Port{Device: p.address.Device, GID: p.address.GID, Ethernet: p.address.GIDType != uverbs.InfiniBand}
}

// addressFor returns the port's best address for reaching a peer. It looks
// again each time, since addresses and MTUs change.
func (p *port) addressFor(d *device, peer uverbs.GID) (uverbs.Address, error) {
	selector := p.selector
	if selector.Source.IsValid() || p.address.GIDType == uverbs.InfiniBand {
		return d.Choose(selector)
	}
	// An address on the peer's own subnet comes before the kernel's route, which
	// may well leave by another of the host's cards.
	entries, err := d.GIDs(selector.Port)
	if err != nil {
		return uverbs.Address{}, err
	}
	selector.Peer = peer.Addr()
	if i := slices.IndexFunc(entries, func(entry uverbs.GIDEntry) bool { return sameSubnet(entry, peer.Addr()) }); i >= 0 {
		selector.Source = entries[i].GID.Addr()
	}
	return d.Choose(selector)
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
