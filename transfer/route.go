package transfer

import (
	"cmp"
	"fmt"
	"math/bits"
	"slices"
	"strconv"

	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// A route is a local port and one of the owner's. Over TCP it is the zero value.
type route struct {
	local      *port
	owner      wire.Port
	ownerIndex int
	// A standby route is connected only while none of the others works.
	standby bool
}

// planRoutes pairs the ports of two hosts. Ports with the most alike addresses
// are paired first, since they are likeliest to share a switch. Every port gets
// a partner, with that many queue pairs. The other pairs stand by.
func planRoutes(local []*port, owner []wire.Port, queuePairs int) []route {
	var pairs []route
	for _, p := range local {
		own := p.describe()
		for i, other := range owner {
			if !own.Dormant && !other.Dormant && own.Ethernet == other.Ethernet {
				pairs = append(pairs, route{local: p, owner: other, ownerIndex: i, standby: true})
			}
		}
	}
	slices.SortStableFunc(pairs, func(a, b route) int { return cmp.Compare(b.likeness(), a.likeness()) })

	localUses, ownerUses := make([]int, len(local)), make([]int, len(owner))
	var routes []route
	// The port that has no partner yet takes the one that has the fewest.
	for uses := range wire.MaxPorts {
		for i := range pairs {
			pair := &pairs[i]
			here, there := &localUses[pair.local.index], &ownerUses[pair.ownerIndex]
			if min(*here, *there) == 0 && max(*here, *there) <= uses {
				*here++
				*there++
				pair.standby = false
				routes = append(routes, *pair)
			}
		}
	}
	routes = slices.Repeat(routes, queuePairs)
	return append(routes, slices.DeleteFunc(pairs, func(pair route) bool { return !pair.standby })...)
}

// likeness is the length of the prefix that the two addresses share. InfiniBand
// addresses say nothing of the cabling, so those ports pair in their order.
func (r route) likeness() int {
	if !r.owner.Ethernet {
		return 0
	}
	return commonPrefix(r.local.address.GID, r.owner.GID)
}

func commonPrefix(a, b uverbs.GID) int {
	for i := range a {
		if a[i] != b[i] {
			return 8*i + bits.LeadingZeros8(a[i]^b[i])
		}
	}
	return 8 * len(a)
}

func (r route) isOn(node int) bool { return r.local != nil && r.local.node == node }

// nameWith describes the route, given the addresses in use at its ends.
func (r route) nameWith(local, owner uverbs.GID) string {
	quoted := strconv.Quote(r.owner.Device) // the owner chose it
	return fmt.Sprintf("%s (%v) to %s (%v)", r.local.address.Device, local, quoted[1:len(quoted)-1], owner)
}
