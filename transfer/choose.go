package transfer

// Which ports Config.Devices stands for.

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/goverbs/goverbs/internal/kernel/ifaddr"
	"github.com/goverbs/goverbs/uverbs"
)

type chosenAddress struct {
	uverbs.Address
	selector uverbs.Selector // finds the port again
}

// choosePorts returns the ports that are usable now, and those that may become
// so. Each name must have one of the first kind.
func choosePorts(names []string) (usable []chosenAddress, dormant []uverbs.Selector, err error) {
	if slices.Contains(names, "") {
		return nil, nil, invalidf("Devices has an empty name")
	}
	if len(names) == 0 {
		names = []string{""}
	}
	for _, name := range names {
		found, waiting, err := portsOf(name)
		if err != nil {
			return nil, nil, err
		}
		for _, address := range found {
			if !slices.ContainsFunc(usable, func(c chosenAddress) bool { return c.Address == address.Address }) {
				usable = append(usable, address)
			}
		}
		for _, selector := range waiting {
			if !slices.Contains(dormant, selector) {
				dormant = append(dormant, selector)
			}
		}
	}
	return usable, dormant, nil
}

// portsOf returns the port that has an IP address, those of a named device or,
// for "", all of them.
func portsOf(name string) (usable []chosenAddress, dormant []uverbs.Selector, err error) {
	selector := uverbs.Selector{Device: name}
	if ip, err := netip.ParseAddr(name); err == nil {
		if ip, err = ifaddr.NameZone(ip); err != nil {
			return nil, nil, err
		}
		selector = uverbs.Selector{Source: ip}
	}
	best, err := uverbs.Choose(selector)
	if err != nil {
		return nil, nil, fmt.Errorf("%w\nWithout RDMA, both ends can ask for TCP", err)
	}
	if selector.Source.IsValid() {
		selector.Port = best.Port
		return []chosenAddress{{best, selector}}, nil, nil
	}

	devices, err := uverbs.Devices()
	if err != nil {
		return nil, nil, err
	}
	for _, device := range devices {
		if name != "" && device.Name != name {
			continue
		}
		for number := 1; number <= device.Ports; number++ {
			selector := uverbs.Selector{Device: device.Name, Port: number}
			if address, err := uverbs.Choose(selector); err == nil {
				usable = append(usable, chosenAddress{address, selector})
			} else if device.Supported {
				dormant = append(dormant, selector)
			}
		}
	}
	if len(usable) == 0 {
		return nil, nil, fmt.Errorf("%w: port %d of %s has just gone down", uverbs.ErrNoDevice, best.Port, best.Device)
	}
	return usable, dormant, nil
}
