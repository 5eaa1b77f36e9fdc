package transfer

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// A port is one of an engine's ways onto the fabric. It outlives the removal of
// its device.
type port struct {
	index    int // in Engine.ports
	selector uverbs.Selector
	device   atomic.Pointer[device] // nil while there is none

	// A dormant port has never been usable. Its address and node are set before
	// it gets a device, and are fixed once dormant is cleared.
	dormant atomic.Bool
	address uverbs.Address // the best at that time
	node    int            // its NUMA node
}

// openPorts opens the named devices or, if none is named, all usable ones.
func (e *Engine) openPorts() error {
	usable, dormant, err := choosePorts(e.config.Devices)
	if err != nil {
		return err
	}
	if len(usable) > wire.MaxPorts {
		return limitf("an engine uses at most %d ports, not %d; choose some with Config.Devices", wire.MaxPorts, len(usable))
	}
	for _, chosen := range usable {
		p := e.addPort(chosen.selector)
		if err := e.takeUp(p, chosen.Address); err != nil {
			return err
		}
		e.watchers.Go(func() { e.watchDevice(p) })
	}
	for _, selector := range dormant[:min(len(dormant), wire.MaxPorts-len(usable))] {
		p := e.addPort(selector)
		e.watchers.Go(func() {
			if e.awaitPort(p) {
				e.watchDevice(p)
			}
		})
	}
	return nil
}

func (e *Engine) addPort(selector uverbs.Selector) *port {
	p := &port{index: len(e.ports), selector: selector}
	p.dormant.Store(true)
	e.ports = append(e.ports, p)
	return p
}

// takeUp puts a dormant port to use.
func (e *Engine) takeUp(p *port, address uverbs.Address) error {
	d, err := openDevice(address.Device)
	if err != nil {
		return err
	}
	p.address, p.node = address, d.Device().NUMANode
	if err := e.attach(p, d); err != nil {
		return err
	}
	p.dormant.Store(false)
	return nil
}

// awaitPort takes up a dormant port once it is usable, and reports whether it did.
// Until then the port costs no locked memory: many are never cabled.
func (e *Engine) awaitPort(p *port) bool {
	log := e.config.Logger.With("device", p.selector.Device, "port", p.selector.Port)
	for sleep(e.watching, e.config.Timeout) {
		address, err := uverbs.Choose(p.selector)
		if err != nil {
			continue
		}
		// Trying again would take locked memory from the working ports each time.
		if err := e.takeUp(p, address); err != nil {
			log.Warn("transfer: a port has come up, but can't be used", "err", err)
			return false
		}
		log.Info("transfer: a port has come up")
		return true
	}
	return false
}

func (e *Engine) closePorts() (err error) {
	e.stopWatching()
	e.watchers.Wait()
	for _, p := range e.ports {
		err = errors.Join(err, p.closeDevice())
	}
	return err
}

func (p *port) describe() wire.Port {
	if p.dormant.Load() {
		return wire.Port{Dormant: true}
	}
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
