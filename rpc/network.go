package rpc

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/link/tcp"
)

// networks has the links by URL scheme. Those that need Linux are nil elsewhere.
var networks = map[string]link.Network{"rdma": rdmaNetwork, "shm": shmNetwork, "tcp": tcp.Network{}}

// escapedZone is how a URL spells the % before an IPv6 zone.
var escapedZone = regexp.MustCompile(`%25([^\]]+\])`)

func parseURL(url string) (network link.Network, scheme, address string, err error) {
	scheme, address, _ = strings.Cut(url, "://")
	scheme = strings.ToLower(scheme)
	address = escapedZone.ReplaceAllString(strings.TrimSuffix(address, "/"), "%$1")
	network, known := networks[scheme]
	switch {
	case !known || address == "":
		schemes := strings.Join(slices.Sorted(maps.Keys(networks)), "://, ")
		err = fmt.Errorf("%w %q: want one of %s://, followed by an address", ErrBadURL, url, schemes)
	case network == nil:
		err = fmt.Errorf("rpc: %s:// needs Linux: %w", scheme, errors.ErrUnsupported)
	}
	return network, scheme, address, err
}
