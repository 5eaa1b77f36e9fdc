package capture

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/netip"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/uverbs"
)

// excessSize is the room for what a packet has beyond its due length. Still
// longer ones are dropped by the device, or end an RC connection.
const excessSize = 64 << 10

// A fabric is the receiver's side of RDMA. It yields one link for each stream:
// from a handshake, or the same one again and again.
type fabric struct {
	cfg    *Config
	ring   *ringbuf.Ring
	layout layout

	listener *rdmacm.Listener
	static   *staticLink

	*memory
}

// memory is all that is registered on one device.
type memory struct {
	pd     *uverbs.PD
	hold   io.Closer // keeps the device open
	region *Region
	// scratch takes what has no place in the ring. In ModeWrite that is one
	// block; otherwise packets, then prefixes, then the excess.
	scratch *uverbs.MR
}

func (f *fabric) shape() linkShape { return linkShape{mode: f.cfg.Mode, recvDepth: f.layout.depth} }

// use registers the ring with a device, unless it is the one in use. It takes
// over hold.
func (f *fabric) use(device *uverbs.Context, hold io.Closer) (err error) {
	if f.memory != nil && f.pd.Context() == device {
		return hold.Close()
	}
	if err := f.release(); err != nil {
		return errors.Join(err, hold.Close())
	}
	m := &memory{hold: hold}
	if m.pd, err = device.AllocPD(); err != nil {
		return errors.Join(err, hold.Close())
	}
	f.memory = m
	access, size := uverbs.LocalWrite, f.layout.scratchSlots*f.layout.stored+f.layout.depth*f.layout.prefix+excessSize
	if f.cfg.Mode == ModeWrite {
		access, size = access|uverbs.RemoteWrite, f.ring.BlockSize()
	}
	if m.region, err = Register(m.pd, f.ring, access); err == nil && (f.cfg.Mode != ModeWrite || f.cfg.Drop) {
		m.scratch, err = m.pd.Alloc(size, access)
	}
	if err != nil {
		return errors.Join(err, f.release())
	}
	return nil
}

func (f *fabric) release() error {
	m := f.memory
	if m == nil {
		return nil
	}
	f.memory = nil
	return errors.Join(m.pd.Close(), m.hold.Close())
}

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
	if f.listener, err = rdmacm.Listen(ctx, address, rdmacm.Config{Device: f.cfg.Device}); err != nil {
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
			return local, f.use(device, channel)
		}
	}
	return local, channel.Close()
}

// next waits for a stream's link.
func (f *fabric) next(ctx context.Context) (*link, error) {
	if f.static != nil {
		return f.static.connect()
	}
	for {
		conn, err := f.listener.Request(ctx)
		if err != nil {
			return nil, err
		}
		peer := conn.RemoteAddr()
		if err := f.admit(conn); err != nil {
			slog.Warn("refused a sender", "from", peer, "reason", errors.Join(err, reject(conn, err)))
			continue
		}
		if err := f.use(conn.Context(), conn.Hold()); err != nil {
			return nil, errors.Join(err, reject(conn, err))
		}
		l, err := newLink(f.pd, conn, f.shape())
		if err != nil {
			return nil, errors.Join(err, reject(conn, err))
		}
		if err = f.accept(ctx, l); err == nil {
			return l, nil
		}
		if err := cmp.Or(l.close(), ctx.Err()); err != nil {
			return nil, err
		}
		slog.Warn("a sender's handshake failed", "from", peer, "error", err)
	}
}

func reject(conn *rdmacm.Conn, why error) error {
	text := why.Error()
	return conn.Reject([]byte(text[:min(len(text), rdmacm.MaxRejectData)]))
}

func (f *fabric) admit(conn *rdmacm.Conn) error {
	h, err := parseHello(conn.PeerData())
	switch {
	case err != nil:
		return err
	case h.mode != f.cfg.Mode:
		return fmt.Errorf("the receiver is in %v mode, and the sender in %v mode", f.cfg.Mode, h.mode)
	case h.mode != ModeWrite && h.size != 0 && int(h.size) != f.cfg.PacketSize:
		return fmt.Errorf("the receiver takes packets of %d bytes, and the sender has %d", f.cfg.PacketSize, h.size)
	}
	return nil
}

func (f *fabric) accept(ctx context.Context, l *link) error {
	h := hello{mode: f.cfg.Mode, size: uint32(f.cfg.PacketSize)}
	switch f.cfg.Mode {
	case ModeWrite:
		h.size = uint32(f.ring.BlockSize())
	case ModeUD:
		h.qpn, h.qkey = l.data.Number(), DefaultQKey
		if err := l.startDatagrams(h.qkey); err != nil {
			return err
		}
	case ModeSend, ModeRaw, ModeUDP:
	}
	return l.conn.Accept(ctx, h.encode())
}

// startDatagrams readies a UD queue pair on the connection's port.
func (l *link) startDatagrams(qkey uint32) error {
	local, err := l.conn.Context().Choose(uverbs.Selector{Port: l.conn.Port()})
	if err != nil {
		return err
	}
	return l.data.Connect(l.data.Endpoint(local), uverbs.Endpoint{}, uverbs.ConnectConfig{QKey: qkey})
}

// done takes a link's receives back from the device.
func (f *fabric) done(l *link) error {
	if f.static != nil {
		return f.static.reset()
	}
	return l.close()
}

func (f *fabric) Close() (err error) {
	if f.listener != nil {
		err = f.listener.Close()
	}
	return errors.Join(err, f.release())
}
