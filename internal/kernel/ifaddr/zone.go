// Package ifaddr tells which network interfaces have an IP address, and when
// that may have changed.
package ifaddr

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
)

// Zone returns the interface that an address's zone names or numbers. It also
// takes a zone as URLs write it, where "%25eth0" stands for "%eth0".
func Zone(zone string) (*net.Interface, error) {
	links, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	for _, name := range []string{zone, strings.TrimPrefix(zone, "25")} {
		for i, link := range links {
			if link.Name == name || strconv.Itoa(link.Index) == name {
				return &links[i], nil
			}
		}
	}
	return nil, fmt.Errorf("the zone %q is no network interface of this host", zone)
}

// NameZone returns addr with its zone, if it has one, as an interface's name.
func NameZone(addr netip.Addr) (netip.Addr, error) {
	if addr.Zone() == "" {
		return addr, nil
	}
	link, err := Zone(addr.Zone())
	if err != nil {
		return addr, err
	}
	return addr.WithZone(link.Name), nil
}

// NumberZone returns addr with its zone, if it has one, as an interface's index.
// Give package net zones in this form: it remembers a name's index for a minute,
// which is wrong once the interface has been made anew.
func NumberZone(addr netip.Addr) (netip.Addr, error) {
	if addr.Zone() == "" {
		return addr, nil
	}
	link, err := Zone(addr.Zone())
	if err != nil {
		return addr, err
	}
	return addr.WithZone(strconv.Itoa(link.Index)), nil
}

// NumberHostZone is [NumberZone] for "host:port".
func NumberHostZone(address string) (string, error) {
	parsed, err := netip.ParseAddrPort(address)
	if err != nil {
		return address, nil // a name, or an error for package net to word
	}
	ip, err := NumberZone(parsed.Addr())
	return netip.AddrPortFrom(ip, parsed.Port()).String(), err
}
