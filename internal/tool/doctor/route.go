package doctor

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
	"github.com/goverbs/goverbs/internal/tool/inventory"
	"github.com/goverbs/goverbs/uverbs"
)

// ParsePeer returns the scheme of a server's URL and, unless that is shm, its
// "host:port". Unlike package url, it takes a zone that is not escaped.
func ParsePeer(peer string) (scheme, address string, err error) {
	scheme, address, _ = strings.Cut(peer, "://")
	scheme = strings.ToLower(scheme)
	if scheme == "shm" {
		return scheme, "", nil
	}
	address = strings.TrimSuffix(address, "/")
	if _, port, _ := net.SplitHostPort(address); port == "" || scheme != "rdma" && scheme != "tcp" {
		return "", "", errors.New("it must be a URL such as rdma://192.0.2.2:7471")
	}
	return scheme, address, nil
}

// findAddresses returns a host's addresses in the order in which a dial tries
// them, or records why there are none.
func (e *exam) findAddresses(ctx context.Context, host string) []netip.Addr {
	ctx, cancel := context.WithTimeout(ctx, e.Timeout)
	defer cancel()
	found, err := net.DefaultResolver.LookupIPAddr(ctx, host)
	if err != nil {
		e.add(Finding{
			ID: "peer-name", Level: Failure, Seen: err.Error(), Why: "RDMA finds its peer by IP address.",
			Fix: "getent hosts HOST   # or give the address of the peer's RDMA interface",
		})
		return nil
	}
	var addrs []netip.Addr
	for _, one := range found {
		addr, _ := netip.AddrFromSlice(one.IP)
		addr, err = ifaddr.NameZone(addr.Unmap().WithZone(one.Zone))
		if err == nil && len(found) == 1 && e.needsZone(addr) {
			err = fmt.Errorf("the link-local address %s has no zone", addr)
		}
		if err != nil {
			e.add(Finding{
				ID: "peer-zone", Level: Failure, Seen: err.Error(),
				Why: "Every link has the same link-local addresses, so the zone must name this host's interface towards the peer.",
				Fix: "rpctool devices   # lists the interfaces; then write rdma://[fe80::1%eth0]:7471",
			})
			return nil
		}
		addrs = append(addrs, addr)
	}
	slices.SortStableFunc(addrs, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	return addrs
}

// needsZone is false where the settings may give the interface.
func (e *exam) needsZone(addr netip.Addr) bool {
	return addr.Is6() && addr.IsLinkLocalUnicast() && addr.Zone() == "" && e.RPC.Client.Source == "" && e.RPC.RDMA.Device == ""
}

// checkRoutes reports whether packets to any of the addresses leave through an RDMA device.
func (e *exam) checkRoutes(addrs []netip.Addr) bool {
	var failures []Finding
	for _, addr := range addrs {
		finding := e.examineRoute(addr)
		if finding.Level == OK {
			e.add(finding)
			return true
		}
		failures = append(failures, finding)
	}
	e.findings = append(e.findings, failures...)
	return false
}

// checkSkipped warns of a name's addresses that a dial has to pass over.
func (e *exam) checkSkipped(host string, addrs []netip.Addr, remote string) {
	answered, _ := netip.ParseAddrPort(remote)
	at := slices.IndexFunc(addrs, func(addr netip.Addr) bool { return addr.WithZone("") == answered.Addr().WithZone("") })
	if at > 0 {
		e.add(Finding{
			ID: "name-addresses", Level: Warning,
			Seen: fmt.Sprintf("%s answers at %s, but not at %v, which a dial tries first", host, addrs[at], addrs[:at]),
			Why:  "Each dial goes through a name's addresses in turn, and a silent one costs it seconds.",
			Fix:  fmt.Sprintf("getent ahosts %s   # use a name that has only the RDMA address, or listen on all of them", host),
		})
	}
}

func (e *exam) examineRoute(peer netip.Addr) Finding {
	options := &netlink.RouteGetOptions{Oif: peer.Zone()}
	if source, err := netip.ParseAddr(e.RPC.Client.Source); err == nil {
		netdev, ok := e.findGID(func(g inventory.GID) bool { return g.GID == uverbs.GIDOf(source) })
		if _, err := uverbs.Choose(uverbs.Selector{Source: source}); err != nil && !ok {
			return Finding{
				ID: "route-not-rdma", Level: Failure, Seen: fmt.Sprintf("no RDMA device has the source address %v", source),
				Why: "RDMA can leave only through an interface that has an RDMA device.",
				Fix: "rpctool devices   # lists the addresses that can be a source",
			}
		}
		options.SrcAddr, options.Oif = source.AsSlice(), netdev
	}
	routes, err := netlink.RouteGetWithOptions(peer.AsSlice(), options)
	var link netlink.Link
	if err == nil {
		link, err = netlink.LinkByIndex(routes[0].LinkIndex)
	}
	if err != nil {
		return Finding{
			ID: "no-route", Level: Failure, Seen: fmt.Sprintf("there is no route to %v: %v", peer, err),
			Why: "RDMA follows the IP routing table.",
			Fix: fmt.Sprintf("sudo ip route add %v via GATEWAY dev NETDEV", peer.WithZone("")),
		}
	}
	name := link.Attrs().Name
	_, hasGID := e.findGID(func(g inventory.GID) bool { return g.Netdev == name })
	switch {
	case routes[0].Type == unix.RTN_LOCAL:
		return Finding{ID: "route", Level: OK, Seen: fmt.Sprintf("%v is this host", peer)}
	case hasGID || link.Type() == "ipoib":
		return Finding{ID: "route", Level: OK, Seen: fmt.Sprintf("the route to %v leaves by %s, which has RDMA", peer, name)}
	}
	return Finding{
		ID: "route-not-rdma", Level: Failure, Seen: fmt.Sprintf("the route to %v leaves by %s, which has no RDMA device", peer, name),
		Why: "TCP works that way and RDMA doesn't. Often a name stands for the peer's management address.",
		Fix: "rpctool devices   # on the peer, lists the address to use; or here: sudo rpctool rxe add NAME " + name,
	}
}

func (e *exam) findGID(match func(inventory.GID) bool) (netdev string, ok bool) {
	for _, d := range e.devices {
		for _, p := range d.Ports {
			if i := slices.IndexFunc(p.GIDs, func(g inventory.GID) bool { return !g.Foreign && match(g) }); i >= 0 {
				return p.GIDs[i].Netdev, true
			}
		}
	}
	return "", false
}
