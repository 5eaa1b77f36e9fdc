package transfer

// Which TCP addresses go into a ticket, and how a holder reads them.

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
	"github.com/goverbs/goverbs/transfer/internal/wire"
)

// listenAddress gives the default, and spells a zone as sockets want it.
func listenAddress(address string) (string, error) {
	literal, err := netip.ParseAddrPort(address)
	if err != nil { // a name, or no host
		return cmp.Or(address, ":0"), nil
	}
	ip, err := ifaddr.NameZone(literal.Addr())
	return netip.AddrPortFrom(ip, literal.Port()).String(), err
}

// withPort gives a port to each address that has none.
func withPort(addresses []string, port uint16) []string {
	complete := slices.Clone(addresses)
	for i, address := range addresses {
		if _, _, err := net.SplitHostPort(address); err != nil {
			complete[i] = net.JoinHostPort(strings.Trim(address, "[]"), strconv.Itoa(int(port)))
		}
	}
	return complete
}

// ticketAddresses returns where holders can reach a listener.
func ticketAddresses(bound netip.AddrPort, advertise []string) ([]string, error) {
	if len(advertise) > 0 {
		return withPort(advertise, bound.Port()), nil
	}
	ips := []netip.Addr{bound.Addr()}
	if bound.Addr().IsUnspecified() {
		var err error
		if ips, err = hostAddresses(); err != nil {
			return nil, err
		}
	}
	var addresses []string
	for _, ip := range ips[:min(len(ips), wire.MaxAddresses)] {
		// A zone means nothing on another host.
		addresses = append(addresses, netip.AddrPortFrom(ip.WithZone(""), bound.Port()).String())
	}
	return addresses, nil
}

// hostAddresses returns this host's addresses of the widest reach, IPv4 first.
func hostAddresses() ([]netip.Addr, error) {
	all, err := interfaceAddresses()
	if err != nil {
		return nil, err
	}
	slices.SortStableFunc(all, func(a, b netip.Addr) int { return cmp.Compare(a.BitLen(), b.BitLen()) })
	for _, reaches := range []func(netip.Addr) bool{netip.Addr.IsGlobalUnicast, netip.Addr.IsLinkLocalUnicast} {
		found := slices.DeleteFunc(slices.Clone(all), func(ip netip.Addr) bool { return !reaches(ip) })
		if len(found) > 0 {
			return found, nil
		}
	}
	return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1})}, nil
}

// interfaceAddresses returns the addresses of the interfaces that are up. Each
// IPv6 one has its interface as its zone.
func interfaceAddresses() ([]netip.Addr, error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	var ips []netip.Addr
	for _, link := range links {
		if link.Flags&net.FlagUp == 0 {
			continue
		}
		for _, prefix := range prefixesOf(link) {
			ips = append(ips, prefix.Addr().WithZone(link.Name))
		}
	}
	return ips, nil
}

func prefixesOf(link net.Interface) (prefixes []netip.Prefix) {
	addrs, _ := link.Addrs() // one that has just gone has none
	for _, addr := range addrs {
		if prefix, err := netip.ParsePrefix(addr.String()); err == nil {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}

// dialAddresses returns where a holder looks for a ticket's owner. It leaves out
// what its source can't reach, and tries a link-local address on each link.
func dialAddresses(addresses []string, source netip.Addr) ([]string, error) {
	var found []string
	for _, address := range addresses {
		literal, err := netip.ParseAddrPort(address)
		ip := literal.Addr()
		switch {
		case err != nil: // a name; rpc tries each of its addresses
			found = append(found, address)
		case source.IsValid() && source.Unmap().Is4() != ip.Is4():
		case !ip.Is6() || !ip.IsLinkLocalUnicast():
			found = append(found, address)
		default:
			for _, zone := range linkZones(source) {
				found = append(found, netip.AddrPortFrom(ip.WithZone(zone), literal.Port()).String())
			}
		}
	}
	switch {
	case len(found) > 0:
		return found, nil
	case source.IsValid():
		return nil, invalidf("the source %v can reach none of the owner's addresses, %v", source, addresses)
	}
	return nil, invalidf("the owner has only the link-local addresses %v, and this host has none", addresses)
}

func linkZones(source netip.Addr) []string {
	if source.Zone() != "" {
		return []string{source.Zone()}
	}
	var zones []string
	ips, _ := interfaceAddresses() // without them there is no link to try
	for _, ip := range ips {
		if ip.Is6() && ip.IsLinkLocalUnicast() {
			zones = append(zones, ip.Zone())
		}
	}
	return slices.Compact(zones)
}
