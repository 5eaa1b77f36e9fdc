package conformance

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func open(t *testing.T, requester, responder netip.Addr) *Suite {
	t.Helper()
	testenv.CheckLeaks(t)
	var addresses [2]uverbs.Address
	for i, source := range []netip.Addr{requester, responder} {
		var err error
		if addresses[i], err = uverbs.Choose(uverbs.Selector{Source: source}); err != nil {
			t.Fatal(err)
		}
	}
	suite, err := Open(addresses[0], addresses[1])
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { suite.Close() })
	return suite
}

func runAll(t *testing.T, suite *Suite) {
	attr := suite.responder.device.Attr()
	for _, c := range Cases() {
		t.Run(c.Name, func(t *testing.T) {
			switch result := suite.Run(t.Context(), c); {
			case result.Outcome == Unsupported && !attr.WindowBounds && strings.HasPrefix(c.Name, "window/") && strings.HasSuffix(c.Name, "-bounds"),
				result.Outcome == NotOffered && !attr.XRC && strings.HasPrefix(c.Name, "xrc/"):
				t.Log(result.Detail)
			case result.Outcome != Passed:
				t.Errorf("%s: %s", result.Outcome, result.Detail)
			}
		})
	}
}

// Loopback is run by the test of rpctool selftest.
func TestAcrossTheWire(t *testing.T) {
	a, b := testenv.Devices()
	runAll(t, open(t, a.IPv4, b.IPv4))
}

func TestIPv6WithUnequalMTUs(t *testing.T) {
	if testing.Short() {
		t.Skip("a second pass of the suite")
	}
	a, b := testenv.Devices()
	b.SetMTU(t, 1500)
	runAll(t, open(t, a.IPv6, b.IPv6))
}

func TestOutcomesOtherThanPassed(t *testing.T) {
	a, _ := testenv.Devices()
	suite := open(t, a.IPv4, a.IPv4)
	for detail, test := range map[string]struct {
		want Outcome
		run  func(*rig)
	}{
		"unsupported": {Unsupported, func(r *rig) { r.pair(uverbs.QPConfig{Type: 200}) }},
		"byte 9000 of the memory": {Failed, func(r *rig) {
			a, b := r.pair(uverbs.QPConfig{})
			b.mr.Bytes()[9000]++
			r.carry(a, b, work.Send{Op: work.OpSend}, nil)
		}},
		"request 2 of QP": {Failed, func(r *rig) {
			a, b := r.pair(uverbs.QPConfig{})
			r.denied(a, b, work.OpWrite, b.mr.Remote(0, 8), work.RemoteAccess)
		}},
	} {
		if got := suite.Run(t.Context(), Case{run: test.run}); got.Outcome != test.want || !strings.Contains(got.Detail, detail) {
			t.Errorf("got %+v, want %s and %q", got, test.want, detail)
		}
	}
}
