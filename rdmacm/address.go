package rdmacm

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
	"github.com/goverbs/goverbs/uverbs"
)

// lookup returns the addresses of "host:port", IPv4 first. If there is a
// source, those of the other family are left out.
func lookup(ctx context.Context, address string, source netip.Addr) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return nil, err
	}
	// Unlike LookupNetIP, this keeps the zone of a literal.
	found, err := net.DefaultResolver.LookupIPAddr(ctx, cmp.Or(host, "::"))
	if err != nil {
		return nil, err
	}
	var addrs []netip.AddrPort
	for _, one := range found {
		ip, _ := netip.AddrFromSlice(one.IP)
		if ip, err = ifaddr.NameZone(ip.Unmap().WithZone(one.Zone)); err != nil {
			return nil, err
		}
		if !isSpecific(source) || !isSpecific(ip) || ip.Is4() == source.Is4() {
			addrs = append(addrs, netip.AddrPortFrom(ip, uint16(port)))
		}
	}
	if len(addrs) == 0 {
		return nil, &net.AddrError{Err: "it has no address in the family of the source " + source.String(), Addr: host}
	}
	slices.SortStableFunc(addrs, func(a, b netip.AddrPort) int { return a.Addr().BitLen() - b.Addr().BitLen() })
	return slices.CompactFunc(addrs, func(a, b netip.AddrPort) bool { return a.Addr().IsLoopback() && b.Addr().IsLoopback() }), nil
}

// isSpecific is false for the addresses that stand for this host as a whole.
func isSpecific(addr netip.Addr) bool {
	return addr.IsValid() && !addr.IsLoopback() && !addr.IsUnspecified()
}

// endpoints returns the addresses to give the kernel, which refuses loopback
// ones. The source is zero if the routing table is to choose it.
func endpoints(target netip.AddrPort, config *Config) (source, destination netip.AddrPort, err error) {
	from, to := config.Source, target.Addr()
	if config.Device != (uverbs.Selector{}) || !isSpecific(to) && !isSpecific(from) {
		if from, err = chooseAddr(config.Device, from, to); err != nil {
			return source, destination, err
		}
	}
	switch {
	case !isSpecific(to):
		to = from
	case isSpecific(from):
	case config.SourcePort == 0:
		return source, target, nil
	case to.Is4():
		from = netip.IPv4Unspecified()
	default:
		from = netip.IPv6Unspecified()
	}
	if from.Is4() != to.Is4() {
		return source, destination, fmt.Errorf("%w: the chosen GID's address %s is of another family", uverbs.ErrNoDevice, from)
	}
	if to.Zone() == "" && to.IsLinkLocalUnicast() {
		to = to.WithZone(from.Zone())
	}
	return netip.AddrPortFrom(from, config.SourcePort), netip.AddrPortFrom(to, target.Port()), nil
}

// listenAddr returns the address to bind for the one that was asked for.
func listenAddr(asked netip.Addr, config *Config) (netip.Addr, error) {
	if config.Device != (uverbs.Selector{}) {
		return chooseAddr(config.Device, asked, netip.Addr{})
	}
	// The kernel would listen all the same, and nothing would ever come.
	if listed, err := uverbs.Devices(); err != nil || len(listed) == 0 {
		_, err = uverbs.Choose(uverbs.Selector{})
		return asked, err
	}
	if asked.IsLoopback() {
		return netip.IPv6Unspecified(), nil
	}
	return asked, nil
}

// chooseAddr returns the IP address of the GID that fits best.
func chooseAddr(selector uverbs.Selector, source, peer netip.Addr) (netip.Addr, error) {
	if isSpecific(source) {
		selector.Source = source
	}
	selector.Peer = cmp.Or(selector.Peer, peer)
	chosen, err := uverbs.Choose(selector)
	switch {
	case err != nil:
		return netip.Addr{}, err
	case isSpecific(source):
		return source, nil
	case chosen.GIDType != uverbs.InfiniBand && !chosen.GID.Addr().IsLinkLocalUnicast():
		return chosen.GID.Addr(), nil
	}
	// A link-local address needs its interface as a zone. An InfiniBand GID is
	// no IP address, but ends the link-layer address of its IPoIB interface.
	links, err := net.Interfaces()
	if err != nil {
		return netip.Addr{}, err
	}
	for _, link := range links {
		addrs, err := link.Addrs()
		if err != nil {
			return netip.Addr{}, err
		}
		for _, addr := range ipsOf(addrs) {
			if addr == chosen.GID.Addr() || bytes.HasSuffix(link.HardwareAddr, chosen.GID[:]) {
				if addr.IsLinkLocalUnicast() {
					addr = addr.WithZone(link.Name)
				}
				return addr, nil
			}
		}
	}
	return netip.Addr{}, fmt.Errorf("%w: port %d of %s has no IP address, which the connection manager needs", uverbs.ErrNoDevice, chosen.Port, chosen.Device)
}

func ipsOf(addrs []net.Addr) []netip.Addr {
	var ips []netip.Addr
	for _, addr := range addrs {
		if prefix, ok := addr.(*net.IPNet); ok {
			ip, _ := netip.AddrFromSlice(prefix.IP)
			ips = append(ips, ip.Unmap())
		}
	}
	return ips
}

// isOwn reports whether addr is one of this host's.
func isOwn(addr netip.Addr) (bool, error) {
	addrs, err := net.InterfaceAddrs()
	return slices.Contains(ipsOf(addrs), addr.WithZone("")), err
}
