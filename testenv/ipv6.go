//go:build linux

package testenv

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Unlike IPv4, IPv6 delivers to a local address by loopback even when the sender
// names another interface, and rxe drops what comes that way. So in a guest, a
// rule for each interface is consulted before the table of local addresses.
const (
	interfaceRulePriority = 10
	localRulePriority     = 20
	firstInterfaceTable   = 100
)

func ipv6Rule(priority, table int) *netlink.Rule {
	rule := netlink.NewRule()
	rule.Family = unix.AF_INET6
	rule.Priority = priority
	rule.Table = table
	return rule
}

func demoteLocalRule() error {
	if err := netlink.RuleAdd(ipv6Rule(localRulePriority, unix.RT_TABLE_LOCAL)); err != nil {
		return fmt.Errorf("add an IPv6 rule: %w", err)
	}
	return netlink.RuleDel(ipv6Rule(0, unix.RT_TABLE_LOCAL))
}

func (d Device) routeIPv6(table int) error {
	if !env.Guest || env.Prefix != "" {
		return nil // The host's own rules are not ours to change.
	}
	rule := ipv6Rule(interfaceRulePriority, table)
	rule.OifName = d.Netdev
	if err := netlink.RuleAdd(rule); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add an IPv6 rule: %w", err)
	}
	return withLink(d.Netdev, func(link netlink.Link) error {
		subnet := linkAddr(netip.PrefixFrom(d.IPv6, 64).Masked().Addr()).IPNet
		own := &net.IPNet{IP: d.IPv6.AsSlice(), Mask: net.CIDRMask(128, 128)}
		return errors.Join(
			netlink.RouteReplace(&netlink.Route{Table: table, Dst: subnet, LinkIndex: link.Attrs().Index}),
			netlink.RouteReplace(&netlink.Route{Table: table, Dst: own, Type: unix.RTN_THROW}))
	})
}
