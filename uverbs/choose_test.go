package uverbs_test

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func TestQueries(t *testing.T) {
	testenv.CheckLeaks(t)
	a, _ := testenv.Devices()
	c := newEnd(t, a).context
	device := c.Device()
	if !slices.Contains(check.Must(uverbs.Devices()), device) || device.Name != a.Name || !device.Supported || device.NodeGUID == 0 {
		t.Errorf("the device is %+v", device)
	}
	if onPCI := device.Driver != "rxe"; (device.PCIAddress != "") != onPCI || !onPCI && device.NUMANode != -1 {
		t.Errorf("the device is at %q, on node %d", device.PCIAddress, device.NUMANode)
	}
	check.OK(t, uverbs.Probe(a.Name))
	if attr := c.Attr(); attr.MaxSGE < 1 || attr.MaxQPDepth < 1024 || attr.CompletionVectors < 1 {
		t.Errorf("the limits are %+v", attr)
	}
	if port := check.Must(c.Port(1)); port.State != uverbs.PortActive || !port.MTU.Valid() || port.MaxMessage < 1<<20 {
		t.Errorf("the port is %+v", port)
	}
	index := a.GIDIndex(t, a.IPv4)
	if gids := check.Must(c.GIDs(1)); !slices.ContainsFunc(gids, func(e uverbs.GIDEntry) bool {
		return e.Index == index && e.GID.Addr() == a.IPv4 && e.Type == uverbs.RoCEv2
	}) {
		t.Errorf("%s is not at %d in %v", a.IPv4, index, gids)
	}
	if keys := check.Must(c.PKeys(1)); keys[0] != 0xffff {
		t.Errorf("the P_Keys are %x", keys)
	}
	_, err := c.Port(257)
	check.Is(t, err, errInvalid, "257")
}

func TestChoose(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	listed := check.Must(uverbs.Devices())
	if listed[0].Name == b.Name { // another test has removed a, and it came back
		a, b = b, a
	}
	for name, test := range map[string]struct {
		selector uverbs.Selector
		want     netip.Addr
	}{
		"nothing":           {uverbs.Selector{}, a.IPv4},
		"device":            {uverbs.Selector{Device: b.Name}, b.IPv4},
		"source":            {uverbs.Selector{Source: b.IPv6}, b.IPv6},
		"mapped source":     {uverbs.Selector{Source: netip.AddrFrom16(b.IPv4.As16())}, b.IPv4},
		"loopback peer":     {uverbs.Selector{Peer: netip.IPv6Loopback()}, a.IPv4},
		"loopback source":   {uverbs.Selector{Source: netip.MustParseAddr("127.0.0.1")}, a.IPv4},
		"route":             {uverbs.Selector{Peer: b.IPv4}, b.IPv4},
		"family of a peer":  {uverbs.Selector{Device: a.Name, Peer: b.IPv6}, a.IPv6},
		"index over scores": {uverbs.Selector{Device: a.Name, GIDIndex: new(a.GIDIndex(t, a.IPv6))}, a.IPv6},
	} {
		if got, err := uverbs.Choose(test.selector); err != nil || got.GID.Addr() != test.want {
			t.Errorf("%s: got %+v, %v; want %s", name, got, err, test.want)
		}
	}

	_, err := uverbs.Choose(uverbs.Selector{Device: "mlx9"})
	check.Is(t, err, uverbs.ErrNoDevice, `"mlx9"`, a.Name, b.Name)
	_, err = uverbs.Choose(uverbs.Selector{Source: netip.MustParseAddr("192.0.2.77")})
	check.Is(t, err, uverbs.ErrNoDevice, "192.0.2.77", a.IPv4.String(), b.IPv4.String())
	_, err = uverbs.Choose(uverbs.Selector{GIDIndex: new(200)})
	check.Is(t, err, uverbs.ErrNoDevice, "index 200")
}

func TestChoosePassesOverAPortThatIsDown(t *testing.T) {
	a, b := testenv.Devices()
	watcher := newEnd(t, a)
	plug := a.Unplug(t)
	if got := check.Must(uverbs.Choose(uverbs.Selector{})); got.Device != b.Name {
		t.Errorf("chose %+v", got)
	}
	_, err := uverbs.Choose(uverbs.Selector{Device: a.Name})
	check.Is(t, err, uverbs.ErrNoDevice, "is down")
	if event := watcher.nextEvent(uverbs.EventPortDown); event.Port != 1 {
		t.Errorf("got %+v", event)
	}
	plug()
	watcher.nextEvent(uverbs.EventPortActive)
}

var openDefault = testenv.NewRole("open-default", func(args []string) error {
	if _, err := uverbs.Open(args[0]); !errors.Is(err, fs.ErrPermission) {
		return errors.Join(errors.New("the closed device didn't refuse"), err)
	}
	if name := check.Must(uverbs.Open("")).Device().Name; name != args[1] {
		return errors.New("opened " + name)
	}
	return nil
})

func TestOpenPassesOverADeviceThatRefuses(t *testing.T) {
	a, b := testenv.Devices()
	a.SetMTU(t, 4200) // skips on a device of the user's, whose node must stay as it is
	node := newEnd(t, a).context.Device().Node
	mode := check.Must(os.Stat(node)).Mode().Perm()
	check.OK(t, os.Chmod(node, 0o600))
	defer func() { check.OK(t, os.Chmod(node, mode)) }()
	testenv.Run(t, testenv.Command{Role: openDefault, Args: []string{a.Name, b.Name}, NonRoot: true})
}

func TestUnknownDriverIsListedButNotOpened(t *testing.T) {
	const efa = 17
	defer ioctl.Attach(ioctl.StandIn{Name: "efa_0", Driver: efa})()
	devices := check.Must(uverbs.Devices())
	if last := devices[len(devices)-1]; last.Driver != "efa" || last.Supported {
		t.Errorf("listed %+v", last)
	}
	_, err := uverbs.Open("efa_0")
	check.Is(t, err, errors.ErrUnsupported, "efa driver")
}

func TestConnectFindsAGIDThatMoved(t *testing.T) {
	device, other := testenv.Devices()
	filler, mover := netip.MustParseAddr("192.0.2.101"), netip.MustParseAddr("192.0.2.102")
	watcher := newEnd(t, device)
	device.AddAddr(t, filler)
	device.AddAddr(t, mover)
	watcher.nextEvent(uverbs.EventGIDChange)
	device.RemoveAddr(t, filler) // leaves a hole before mover

	a, b := watcher.makeQP(uverbs.QPConfig{}), newEnd(t, other).makeQP(uverbs.QPConfig{})
	a.address = check.Must(uverbs.Choose(uverbs.Selector{Source: mover}))
	device.RemoveAddr(t, mover)
	check.Is(t, a.qp.Connect(a.endpoint(), b.endpoint(), uverbs.ConnectConfig{}), uverbs.ErrNoDevice, mover.String())

	device.AddAddr(t, mover)
	if now := device.GIDIndex(t, mover); now == a.address.GIDIndex || now == b.address.GIDIndex {
		t.Fatalf("the GID is at %d, was at %d, and the peer's is at %d", now, a.address.GIDIndex, b.address.GIDIndex)
	}
	check.OK(t, connect(a, b))
	check.OK(t, deliver(a, b, "moved"))
}

func TestIPv6OnlyHosts(t *testing.T) {
	first, second := testenv.Devices()
	first.RemoveAddr(t, first.IPv4)
	second.RemoveAddr(t, second.IPv4)
	a, b := newPair(t, uverbs.QPConfig{})
	if a.address.GID.Addr() != first.IPv6 || b.address.GID.Addr() != second.IPv6 {
		t.Errorf("chose %s and %s", a.address.GID, b.address.GID)
	}
	check.OK(t, deliver(a, b, "six"))
}
