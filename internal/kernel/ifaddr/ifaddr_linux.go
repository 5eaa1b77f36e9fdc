package ifaddr

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/wait/park"
)

// Owners returns the sorted indexes of the interfaces that have addr. With a
// zone, only that interface counts.
func Owners(addr netip.Addr) ([]int, error) {
	// Package net would dump all addresses once for each interface.
	dump, err := syscall.NetlinkRIB(unix.RTM_GETADDR, unix.AF_UNSPEC)
	if err != nil {
		return nil, fmt.Errorf("list IP addresses: %w", err)
	}
	messages, err := syscall.ParseNetlinkMessage(dump)
	if err != nil {
		return nil, fmt.Errorf("list IP addresses: %w", err)
	}
	var owners []int
	for i := range messages {
		if index, own := parseAddress(&messages[i]); own == addr.WithZone("") {
			owners = append(owners, index)
		}
	}
	if addr.Zone() != "" {
		link, err := Zone(addr.Zone())
		if err != nil {
			return nil, err
		}
		owners = slices.DeleteFunc(owners, func(index int) bool { return index != link.Index })
	}
	slices.Sort(owners)
	return owners, nil
}

// parseAddress returns the zero address for a message that has none.
func parseAddress(message *syscall.NetlinkMessage) (index int, addr netip.Addr) {
	if message.Header.Type != unix.RTM_NEWADDR || len(message.Data) < unix.SizeofIfAddrmsg {
		return 0, addr
	}
	attrs, _ := syscall.ParseNetlinkRouteAttr(message)
	for _, attr := range attrs {
		// Where there are both, IFA_ADDRESS is the far end of a point-to-point link.
		if attr.Attr.Type == unix.IFA_LOCAL || attr.Attr.Type == unix.IFA_ADDRESS && !addr.IsValid() {
			addr, _ = netip.AddrFromSlice(attr.Value)
		}
	}
	const indexAt = 4 // in struct ifaddrmsg
	return int(binary.NativeEndian.Uint32(message.Data[indexAt:])), addr
}

// Watcher hears of every change to an interface or an address.
type Watcher struct{ file *park.File }

// Watch returns a Watcher, which must be closed.
func Watch() (*Watcher, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("watch IP addresses: %w", err)
	}
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		return nil, errors.Join(fmt.Errorf("watch IP addresses: %w", err), unix.Close(fd))
	}
	file, err := park.New(fd, "rtnetlink")
	if err != nil {
		return nil, err
	}
	return &Watcher{file}, nil
}

// Wait returns nil once anything has changed since Watch or the last Wait.
func (w *Watcher) Wait(ctx context.Context) error {
	return w.file.Until(ctx, func(fd uintptr) (changed bool) {
		// The contents don't matter, and a short read discards the rest of a
		// message. ENOBUFS says that messages were lost, which is a change too.
		var first [1]byte
		for {
			_, err := unix.Read(int(fd), first[:])
			if err != nil && !errors.Is(err, unix.ENOBUFS) {
				return changed
			}
			changed = true
		}
	})
}

// Close ends the watch.
func (w *Watcher) Close() error { return w.file.Close() }
