package uverbs

import (
	"net"
	"slices"
)

// netdevs are the network interfaces of this process's network namespace. A GID
// table also has the GIDs of other namespaces, whose interface indexes mean
// something else here, so a GID is matched by its address too.
type netdevs map[int]*netdev

type netdev struct {
	net.Interface
	gids []GID // nil until needed
}

func listNetdevs() (netdevs, error) {
	links, err := net.Interfaces()
	byIndex := make(netdevs, len(links))
	for _, link := range links {
		byIndex[link.Index] = &netdev{Interface: link}
	}
	return byIndex, err
}

// ownerOf returns the interface of a GID, or nil if it is in another namespace.
func (n netdevs) ownerOf(entry GIDEntry) (*netdev, error) {
	link := n[entry.Interface]
	if link == nil {
		return nil, nil
	}
	if link.gids == nil {
		addrs, err := link.Addrs()
		if err != nil {
			return nil, err
		}
		link.gids = []GID{defaultGID(link.HardwareAddr)}
		for _, addr := range addrs {
			if prefix, ok := addr.(*net.IPNet); ok {
				link.gids = append(link.gids, GID(prefix.IP.To16()))
			}
		}
	}
	if !slices.Contains(link.gids, entry.GID) {
		return nil, nil
	}
	return link, nil
}

// defaultGID returns the link-local GID that a RoCE port has even without an IP
// address: its MAC address in the modified EUI-64 form.
func defaultGID(mac net.HardwareAddr) GID {
	if len(mac) != 6 {
		return GID{}
	}
	return GID{0xfe, 0x80, 8: mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}
}

// roceHeaders is what the kernel allows for the headers of a RoCE packet.
const roceHeaders = 96

// roceMTU returns the largest MTU, up to the port's, whose packets the
// interface carries.
func (n *netdev) roceMTU(port MTU) MTU {
	mtu := port
	for mtu > 256 && int(mtu)+roceHeaders > n.MTU {
		mtu /= 2
	}
	return mtu
}
