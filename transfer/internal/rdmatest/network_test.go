package rdmatest

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/names"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/transfer"
	"github.com/goverbs/goverbs/transfer/internal/suite"
)

func TestAnEndWithoutAClassUsesItsPeers(t *testing.T) {
	for name, tos := range map[string][2]uint8{"holder": {104, 0}, "owner": {0, 104}} {
		t.Run(name, func(t *testing.T) {
			ends := acrossTheWire(t)
			ends.Holder.TOS, ends.Owner.TOS = tos[0], tos[1]
			capture := testenv.CapturePackets(t)
			suite.NewRig(t, ends, 20_000).RoundTrip(t)
			senders := map[netip.Addr]bool{}
			for _, packet := range capture.Packets() {
				senders[packet.Source] = true
				if packet.TOS != 104 {
					t.Fatalf("a packet from %v has the type of service %d", packet.Source, packet.TOS)
				}
			}
			if len(senders) != 2 {
				t.Errorf("the wire had packets from %v", senders)
			}
		})
	}
}

func TestVLANWithSmallerMTU(t *testing.T) {
	ends := acrossTheWire(t)
	a, b := testenv.Devices()
	vlan := a.AddVLAN(t, 10, 1500)
	b.AddVLAN(t, 10, 1500)
	// The owner names only its device, and must follow the holder onto the VLAN.
	ends.Holder.Devices = []string{vlan.IPv4.String()}
	r := suite.NewRig(t, ends, 100_000)
	r.RoundTrip(t)
	if _, failures := suite.Totals(r.Remote); failures > 0 {
		t.Errorf("the paths are %+v", r.Remote.Paths())
	}
}

func TestEndsWithDifferentMTUsOverIPv6(t *testing.T) {
	skipIfShort(t)
	ends := acrossTheWire(t)
	a, b := testenv.Devices()
	b.SetMTU(t, 1500)
	ends.Holder.Devices = []string{a.IPv6.String()}
	suite.NewRig(t, ends, 100_000).RoundTrip(t)
}

func TestPathThatDropsLargePacketsIsExplained(t *testing.T) {
	skipIfShort(t)
	ends := acrossTheWire(t)
	ends.Holder.ACKTimeout = 16 * time.Millisecond
	a, b := testenv.Devices()
	b.SetWireMTU(t, 1500)
	owner := suite.Open(t, ends.Owner)
	ticket := suite.Export(t, owner, suite.ReadWrite, suite.Random(t, owner, 1, suite.ReadWrite).All())
	holder := suite.Open(t, ends.Holder)
	check.Eventually(t, "an error that names the MTU", func() bool {
		_, err := holder.Connect(t.Context(), ticket.String())
		check.Is(t, err, transfer.ErrUnreachable, a.IPv4.String(), b.IPv4.String())
		// On a busy host the small probe may time out too.
		return strings.Contains(err.Error(), "smaller MTU")
	})
}

func TestNameWhoseFirstAddressRefuses(t *testing.T) {
	a, b := testenv.Devices()
	ends := acrossTheWire(t)
	ends.Owner.Listen = b.IPv4.String() + ":0"
	ends.Owner.Advertise = []string{names.Serve(t, a.IPv4, b.IPv4)}
	suite.NewRig(t, ends, 1000).RoundTrip(t)
}
