package capture

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
)

// lookup returns the addresses of "host:port", IPv4 first.
func lookup(ctx context.Context, address string) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, invalid("%v", err)
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "udp", service)
	if err != nil {
		return nil, invalid("%v", err)
	}
	// Unlike LookupNetIP, this keeps the zone of a literal.
	found, err := net.DefaultResolver.LookupIPAddr(ctx, cmp.Or(host, "0.0.0.0"))
	if err != nil {
		return nil, err
	}
	var addrs []netip.AddrPort
	for _, one := range found {
		ip, _ := netip.AddrFromSlice(one.IP)
		if ip, err = ifaddr.NameZone(ip.Unmap().WithZone(one.Zone)); err != nil {
			return nil, err
		}
		addrs = append(addrs, netip.AddrPortFrom(ip, uint16(port)))
	}
	slices.SortStableFunc(addrs, func(a, b netip.AddrPort) int { return a.Addr().BitLen() - b.Addr().BitLen() })
	return addrs, nil
}

// firstThatWorks tries each of a name's addresses, and joins their errors.
func firstThatWorks[T any](ctx context.Context, address string, try func(addr netip.AddrPort, last bool) (T, error)) (result T, err error) {
	addrs, err := lookup(ctx, address)
	for i, addr := range addrs {
		found, failure := try(addr, i == len(addrs)-1)
		if failure == nil {
			return found, nil
		}
		err = errors.Join(err, failure)
	}
	return result, err
}

func interfaceWith(addr netip.Addr) (*net.Interface, error) {
	owners, err := ifaddr.Owners(addr)
	if err != nil {
		return nil, err
	}
	if len(owners) == 0 {
		return nil, fmt.Errorf("no interface of this host has the address %v", addr)
	}
	return net.InterfaceByIndex(owners[0])
}
