package transfer

import (
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

func TestChainsCoverEachByteOnce(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 2000 {
		limits := chainLimits{slices: 1 + random.IntN(4), bytes: 1 + random.IntN(12)}
		b := &Batch{Items: make([]Item, random.IntN(10))}
		for i := range b.Items {
			b.Items[i].Length = random.IntN(3) * random.IntN(12)
		}
		covered := make([]int, len(b.Items))
		for b.skipEmpty(); b.hasUnposted(); {
			c, bytes := b.cut(limits), 0
			for i, item := range c.items() {
				offset, length := c.slice(i, &item)
				if offset != covered[c.from.item+i] {
					t.Fatalf("%+v has a gap in item %d of %+v", c, i, b.Items)
				}
				covered[c.from.item+i] += length
				bytes += length
			}
			if bytes == 0 || bytes != c.bytes || bytes > limits.bytes || len(c.items()) > limits.slices {
				t.Fatalf("%+v has %d bytes, under %+v", c, bytes, limits)
			}
		}
		if !slices.EqualFunc(covered, b.Items, func(n int, item Item) bool { return n == item.Length }) {
			t.Fatalf("the chains cover %v of %+v", covered, b.Items)
		}
	}
}

func TestNearestNodeFirst(t *testing.T) {
	for _, test := range []struct {
		chains int
		want   []int
	}{{1, []int{0, 1, 0}}, {2, []int{0, 1, 1}}, {4, []int{0, 2, 2}}, {5, []int{1, 2, 2}}} {
		r := &Remote{batches: map[*Batch]struct{}{}}
		for _, node := range []int{0, 1, 1} {
			r.up = append(r.up, &path{route: route{local: &port{node: node}}, limits: chainLimits{slices: 1, bytes: 1, chains: 2}})
		}
		region := new(Region)
		region.local.node = 1
		check.OK(t, r.enqueue(&Batch{Items: []Item{{Local: region, Length: test.chains}}}))
		got := make([]int, len(r.up))
		for range 3 {
			for i, p := range r.up { // the far one asks first
				fresh, _ := r.refill(p, 0)
				got[i] += len(fresh)
			}
		}
		if !slices.Equal(got, test.want) {
			t.Errorf("%d chains were spread as %v, want %v", test.chains, got, test.want)
		}
	}
}

func TestNodeOfMemoryExists(t *testing.T) {
	if node := nodeOf([]byte{1}); node != unknownNode {
		_, err := os.Stat(fmt.Sprint("/sys/devices/system/node/node", node))
		if node != 0 && err != nil {
			t.Errorf("the memory is said to be on node %d: %v", node, err)
		}
	}
}

func TestPairingOfPorts(t *testing.T) {
	gid := func(ip string) uverbs.GID { return uverbs.GIDOf(netip.MustParseAddr(ip)) }
	for _, test := range []struct{ local, owner, want string }{
		{"10.0.1.1 10.0.2.1", "10.0.2.9 10.0.1.9", "0-1 1-0 (0-0) (1-1)"}, // rails
		{"10.0.0.1", "10.0.0.8 10.0.0.9", "0-0 0-1"},
		{"10.0.0.1 10.0.0.2 10.0.0.3 10.0.0.4", "10.0.0.64 10.0.0.65", "0-0 1-1 2-0 3-1 (0-1) (1-0) (2-1) (3-0)"},
	} {
		var local []*port
		for i, ip := range strings.Fields(test.local) {
			local = append(local, &port{index: i, address: uverbs.Address{GID: gid(ip), GIDType: uverbs.RoCEv2}})
		}
		var owner []wire.Port
		for ip := range strings.FieldsSeq(test.owner) {
			owner = append(owner, wire.Port{GID: gid(ip), Ethernet: true})
		}
		var got []string
		for _, r := range planRoutes(local, owner, 1) {
			got = append(got, fmt.Sprintf(map[bool]string{false: "%d-%d", true: "(%d-%d)"}[r.standby], r.local.index, r.ownerIndex))
		}
		if strings.Join(got, " ") != test.want {
			t.Errorf("%s to %s gives %v, want %s", test.local, test.owner, got, test.want)
		}
	}
}

func TestAddressesOfTickets(t *testing.T) {
	bound := netip.MustParseAddrPort("[fe80::1%eth1]:7")
	if got := check.Must(ticketAddresses(bound, nil)); !slices.Equal(got, []string{"[fe80::1]:7"}) {
		t.Errorf("a link-local listener gives %q", got)
	}
	got := check.Must(ticketAddresses(bound, []string{"name", "name:8", "fe80::2", "[::1]", "192.0.2.1"}))
	if want := []string{"name:7", "name:8", "[fe80::2]:7", "[::1]:7", "192.0.2.1:7"}; !slices.Equal(got, want) {
		t.Errorf("advertising gives %q, want %q", got, want)
	}
	got = check.Must(dialAddresses(got, netip.MustParseAddr("fe80::3%eth2")))
	if want := []string{"name:7", "name:8", "[fe80::2%eth2]:7", "[::1]:7"}; !slices.Equal(got, want) {
		t.Errorf("a holder dials %q, want %q", got, want)
	}
}

func TestStandbyPathThatWasTakenOutOfUseConnectsAgain(t *testing.T) {
	r := &Remote{engine: &Engine{config: Config{Logger: slog.New(slog.DiscardHandler)}}}
	usual, standby := &path{remote: r}, &path{remote: r, route: route{standby: true}}
	r.paths = []*path{usual, standby}
	limits := chainLimits{slices: 1, bytes: 1, chains: 1}
	usual.markDown(0, os.ErrDeadlineExceeded)
	standby.markUp(limits)

	// The usual path comes and goes while the other waits for a completion.
	usual.markUp(limits)
	usual.markDown(0, os.ErrDeadlineExceeded)
	if _, keep := r.refill(standby, 0); keep {
		t.Error("the standby path keeps a link that will never be given a chain")
	}
	if !standby.awaitWanted() {
		t.Error("the standby path doesn't connect again")
	}
}
