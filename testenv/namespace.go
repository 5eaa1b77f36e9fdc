//go:build linux

package testenv

import (
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"testing"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
)

// A Namespace is a network namespace: a pod, or a host without RDMA across the wire.
// Sockets between the devices' own addresses never cross the wire; those
// between a Namespace and a device's address do.
type Namespace struct {
	Netdev     string // its interface, as seen from inside
	IPv4, IPv6 netip.Addr

	name string
}

// NewNamespace plugs a new namespace into the wire until the test ends.
func NewNamespace(t testing.TB) *Namespace {
	t.Helper()
	d := newSlot(t)
	d.Netdev = "eth0"
	ns := newNamespace(t, fmt.Sprint(env.Prefix, "peer", d.slot()), d)
	must(t, ns.Do(func() error { return plugIn(d.Netdev, d.slot()) }))
	undo(t, ns.deleteLink)
	must(t, ns.Do(func() error { return errors.Join(linkUp("lo"), d.configure(), d.awaitCarrier()) }))
	return ns
}

// newNamespace makes an empty namespace that is to have d's interface.
func newNamespace(t testing.TB, name string, d Device) *Namespace {
	t.Helper()
	must(t, createNamespace(name))
	undo(t, func() error { return netns.DeleteNamed(name) })
	return &Namespace{Netdev: d.Netdev, IPv4: d.IPv4, IPv6: d.IPv6, name: name}
}

func (ns *Namespace) deleteLink() error {
	return ns.Do(func() error { return withLink(ns.Netdev, netlink.LinkDel) })
}

// Do calls f inside the namespace. Sockets that f opens stay there; goroutines
// that it starts run outside. f must not call t.Fatal.
func (ns *Namespace) Do(f func() error) error { return inNamespace(ns.name, f) }

// awaitCarrier waits until both ends of d's cable pass packets.
func (d Device) awaitCarrier() error {
	isUp := func(link netlink.Link) error {
		if link.Attrs().OperState != netlink.OperUp {
			return errors.New("it does not come up")
		}
		return nil
	}
	return poll(patience, func() error {
		return errors.Join(withLink(d.Netdev, isUp), onWirePort(wirePort(d.slot()), isUp))
	})
}

func createNamespace(name string) error {
	return visit(func() (netns.NsHandle, error) { return netns.NewNamed(name) }, func() error { return nil })
}

func inNamespace(name string, f func() error) error {
	return visit(func() (netns.NsHandle, error) {
		ns, err := netns.GetFromName(name)
		if err != nil {
			return ns, err
		}
		return ns, netns.Set(ns)
	}, f)
}

// visit calls f on this thread after enter has moved it to another namespace.
func visit(enter func() (netns.NsHandle, error), f func() error) (err error) {
	runtime.LockOSThread()
	home, err := netns.Get()
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer home.Close()
	defer func() {
		// A thread that can't go home stays locked, and ends with its goroutine.
		if back := netns.Set(home); back != nil {
			err = errors.Join(err, back)
			return
		}
		runtime.UnlockOSThread()
	}()
	away, err := enter()
	if away.IsOpen() {
		defer away.Close()
	}
	if err != nil {
		return fmt.Errorf("enter a network namespace: %w", err)
	}
	return f()
}
