package capture

import (
	"context"
	"errors"
	"net/netip"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/uverbs"
)

// A fabric is the receiver's side of RDMA. It yields one link for each stream:
// from a handshake, or the same one again and again.
type fabric struct {
	*registry
	listener *rdmacm.Listener
	static   *staticLink
}

func newFabric(cfg *Config, ring *ringbuf.Ring, l layout) *fabric {
	return &fabric{registry: &registry{cfg: cfg, ring: ring, layout: l, devices: map[*uverbs.Context]*memory{}}}
}

func (f *fabric) shape() linkShape { return linkShape{mode: f.cfg.Mode, recvDepth: f.layout.depth} }

// choose finds the local port for the address that is listened on.
func (f *fabric) choose(local netip.Addr) (uverbs.Address, error) {
	selector := f.cfg.Device
	if !local.IsMulticast() && !local.IsUnspecified() {
		selector.Source = local
	}
	if f.cfg.Static != nil {
		selector.Peer = f.cfg.Static.Addr
	}
	address, err := uverbs.Choose(selector)
	if err == nil && f.cfg.Mode == ModeUD && f.cfg.PacketSize > int(address.MTU) {
		err = errAboveMTU(f.cfg.PacketSize, address.MTU)
	}
	return address, err
}

// listen awaits handshakes. It registers the ring now, with the device that
// senders will most likely reach: that can fail, or take longer than they wait.
func (f *fabric) listen(ctx context.Context, address string) (_ uverbs.Address, err error) {
	config := rdmacm.Config{Device: f.cfg.Device, TOS: f.cfg.TOS, ServiceLevel: f.cfg.ServiceLevel, RebindTimeout: unreachablePeriods * monitorPeriod}
	if f.listener, err = rdmacm.Listen(ctx, address, config); err != nil {
		return uverbs.Address{}, err
	}
	local, err := f.choose(f.listener.Addr().Addr())
	if err != nil {
		return local, err
	}
	channel := rdmacm.NewChannel()
	id, err := channel.NewID(rdmacm.TCP)
	if err != nil {
		return local, errors.Join(err, channel.Close())
	}
	// An id gets the device that connections share by being bound to its
	// address. Where the GID is no such address, the first sender has to wait.
	if id.Bind(netip.AddrPortFrom(local.GID.Addr(), 0)) == nil {
		if device, _, err := id.Context(); err == nil {
			m, err := f.acquire(device, channel)
			if err == nil {
				f.release(m)
			}
			return local, err
		}
	}
	return local, channel.Close()
}

// done takes a link's receives back from the device.
func (f *fabric) done(l *link) error {
	if f.static != nil {
		return f.static.reset()
	}
	defer f.release(l.memory)
	return l.close()
}

func (f *fabric) Close() (err error) {
	if f.listener != nil {
		err = f.listener.Close()
	}
	return errors.Join(err, f.close())
}
