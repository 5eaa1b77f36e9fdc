package capture

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/uverbs"
)

// monitorPeriod bounds how often loss is logged. Tests shorten it.
var monitorPeriod = time.Second

// An address may be gone for so many periods, while it is being moved.
const unreachablePeriods = 10

// A reachCheck says why packets can no longer reach a receiver, if they can't.
type reachCheck func() error

// monitor logs loss while it happens. It returns once ctx ends, or with an
// error once the receiver can't be reached.
func (r *Receiver) monitor(ctx context.Context) error {
	ticker := time.NewTicker(monitorPeriod)
	defer ticker.Stop()
	last := r.Stats()
	for failures := 0; ; {
		select {
		case <-ctx.Done():
		case <-ticker.C:
		}
		now := r.Stats()
		logLoss(last, now)
		last = now
		if ctx.Err() != nil {
			return nil
		}
		var err error
		for _, reachable := range r.reachChecks {
			err = errors.Join(err, reachable())
		}
		failures++
		if err == nil {
			failures = 0
		} else if failures >= unreachablePeriods {
			return fmt.Errorf("senders can no longer reach this receiver: %w", err)
		}
	}
}

func logLoss(before, now Stats) {
	var attrs []slog.Attr
	add := func(name string, count int64) {
		if count > 0 {
			attrs = append(attrs, slog.Int64(name, count))
		}
	}
	add("missing", now.Missing-before.Missing)
	add("lost", now.Lost-before.Lost)
	add("dropped", now.Dropped-before.Dropped)
	add("late", now.Late-before.Late)
	add("wrong_length", now.WrongLength-before.WrongLength)
	add("stray", now.Stray-before.Stray)
	add("kernel_drops", now.KernelDrops-before.KernelDrops)
	add("device_drops", now.DeviceDrops-before.DeviceDrops)
	if len(attrs) > 0 {
		slog.LogAttrs(context.Background(), slog.LevelWarn, "losing packets", attrs...)
	}
}

// watchSocket follows a socket's address or, for a group, its interface.
func (r *Receiver) watchSocket(s *socket) error {
	if s.link == nil {
		return nil
	}
	if r.routes == nil { // a handle stays in this network namespace
		var err error
		if r.routes, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
			return err
		}
	}
	ip := s.addr.Addr()
	// A socket follows its address to another interface, and a card does not.
	anywhere := r.cfg.Mode == ModeUDP && ip.Zone() == ""
	r.reachChecks = append(r.reachChecks, func() error {
		if ip.IsMulticast() {
			if _, err := r.routes.LinkByIndex(s.link.Index); err != nil {
				return fmt.Errorf("%s, on which %v was joined: %w", s.link.Name, ip, err)
			}
			return nil
		}
		addrs, err := r.routes.AddrList(nil, netlink.FAMILY_ALL)
		ours := func(a netlink.Addr) bool {
			return a.IP.Equal(ip.AsSlice()) && (anywhere || a.LinkIndex == s.link.Index)
		}
		if err == nil && !slices.ContainsFunc(addrs, ours) {
			return fmt.Errorf("the address %v has left %s", ip, s.link.Name)
		}
		return nil // a failed look proves nothing
	})
	return nil
}

// watchGID follows the GID that a static queue pair was set up with.
func (r *Receiver) watchGID(local uverbs.Address) {
	device := r.fabric.static.memory.pd.Context()
	r.reachChecks = append(r.reachChecks, func() error {
		now, err := device.Choose(uverbs.Selector{Port: local.Port, GIDIndex: &local.GIDIndex})
		if err != nil || now.GID != local.GID {
			return errors.Join(fmt.Errorf("the address %v has left %s", local.GID, local.Device), err)
		}
		return nil
	})
}
