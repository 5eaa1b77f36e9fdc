package rdmacm

// The kernel ties a listener to the interface, the device and the port that had
// its address at the bind. If the address goes elsewhere, every request is
// refused and the listener gets no event. So a goroutine watches the address.

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	// The GID tables follow a change of addresses a moment later, unannounced.
	gidDelay    = time.Second
	rebindPause = 50 * time.Millisecond
)

// location is where an address is.
type location struct {
	interfaces []int
	device     uint32
	port       int
}

func (a location) equal(b location) bool {
	return a.device == b.device && a.port == b.port && slices.Equal(a.interfaces, b.interfaces)
}

// follower keeps a listener bound to wherever its address is.
type follower struct {
	listener *Listener
	addr     netip.AddrPort
	changes  *ifaddr.Watcher
	id       *ID
	at       location // zero if id may be deaf
}

// bindAndFollow listens on one address until the listener ends.
func (l *Listener) bindAndFollow(addr netip.AddrPort) (netip.AddrPort, error) {
	changes, err := ifaddr.Watch() // first, so that no change is missed
	if err != nil {
		return addr, err
	}
	f := &follower{listener: l, addr: addr, changes: changes}
	local, err := f.bind()
	if err != nil {
		return addr, errors.Join(err, changes.Close())
	}
	f.addr = netip.AddrPortFrom(addr.Addr(), local.Port())
	l.running.Go(func() {
		defer changes.Close()
		_ = l.fail(f.run(l.ended)) // Request and Accept report it
	})
	return local, nil
}

func (f *follower) bind() (local netip.AddrPort, err error) {
	interfaces, err := ifaddr.Owners(f.addr.Addr())
	if err != nil {
		return local, err
	}
	id, local, err := f.listener.bind(f.addr)
	if err != nil {
		return local, err
	}
	f.id = id
	binding, err := id.kernel.Binding()
	if err != nil {
		return local, explain(stepQuery, err)
	}
	f.at = location{interfaces, binding.Device, binding.Port}
	return local, nil
}

// run returns why the listener has to end.
func (f *follower) run(ctx context.Context) error {
	for {
		if err := f.changes.Wait(ctx); err != nil {
			return lostAddrError{err}
		}
		for changed := true; changed; {
			if err := f.keepRebinding(ctx); err != nil {
				return lostAddrError{err}
			}
			changed = f.changesWithin(ctx, gidDelay)
		}
		if err := f.keepRebinding(ctx); err != nil {
			return lostAddrError{err}
		}
	}
}

func (f *follower) changesWithin(ctx context.Context, limit time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return f.changes.Wait(ctx) == nil
}

// keepRebinding calls rebind until it succeeds or the RebindTimeout has passed.
func (f *follower) keepRebinding(ctx context.Context) error {
	limit := f.listener.config.RebindTimeout
	start := time.Now()
	for pause := rebindPause; ctx.Err() == nil; pause = min(2*pause, gidDelay) {
		err := f.rebind()
		if err == nil {
			return nil
		}
		f.at = location{}
		if limit > 0 && time.Since(start) >= limit {
			return fmt.Errorf("for %v, %w", limit, err)
		}
		if f.changesWithin(ctx, pause) {
			pause = rebindPause
		}
	}
	return ctx.Err()
}

// rebind listens anew if the address has moved. While the address is away, the
// old id stays and keeps the port number from others.
func (f *follower) rebind() error {
	now, err := f.locate()
	if err != nil || now.equal(f.at) {
		return err
	}
	if err := f.id.Close(); err != nil {
		return err
	}
	_, err = f.bind()
	return err
}

// locate asks the kernel where it would bind the address now.
func (f *follower) locate() (location, error) {
	ip, config := f.addr.Addr(), &f.listener.config
	interfaces, err := ifaddr.Owners(ip)
	if err != nil {
		return location{}, err
	}
	if len(interfaces) == 0 {
		return location{}, fmt.Errorf("no interface of this host has had %s", ip)
	}
	probe, err := NewChannel().NewID(config.PortSpace)
	if err != nil {
		return location{}, err
	}
	defer probe.Close()
	if err := probe.Bind(netip.AddrPortFrom(ip, 0)); err != nil {
		return location{}, err
	}
	binding, err := probe.kernel.Binding()
	if err != nil {
		return location{}, explain(stepQuery, err)
	}
	now := location{interfaces, binding.Device, binding.Port}
	if named := config.Device; !now.equal(f.at) && (named.Device != "" || named.Port != 0) {
		_, err = uverbs.Choose(uverbs.Selector{Device: named.Device, Port: named.Port, Source: ip})
	}
	return now, err
}

// lostAddrError matches ErrAddrChanged, whose own text is for connections.
type lostAddrError struct{ cause error }

func (e lostAddrError) Error() string {
	return "the listener has lost its address: " + e.cause.Error()
}

func (lostAddrError) Is(target error) bool { return target == ErrAddrChanged }
