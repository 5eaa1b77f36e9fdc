package uverbs_test

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// chooseIn is Choose inside a namespace.
func chooseIn(namespace *testenv.Namespace, selector uverbs.Selector) (address uverbs.Address, err error) {
	err = namespace.Do(func() error {
		address, err = uverbs.Choose(selector)
		return err
	})
	return address, err
}

func TestOnlyGIDsOfThisNamespaceAreChosen(t *testing.T) {
	device, _ := testenv.Devices()
	pod := device.NewPod(t)
	if got := check.Must(chooseIn(pod, uverbs.Selector{Device: device.Name})); got.GID.Addr() != pod.IPv4 {
		t.Errorf("the pod chose %+v, and has %s", got, pod.IPv4)
	}
	_, err := chooseIn(pod, uverbs.Selector{Source: device.IPv4})
	check.Is(t, err, uverbs.ErrNoDevice, "another network namespace")
	_, err = chooseIn(testenv.NewNamespace(t), uverbs.Selector{Device: device.Name})
	check.Is(t, err, uverbs.ErrNoDevice, "only GIDs of another network namespace", "macvlan")

	// Without its own IPv4 address, the host doesn't take the pod's.
	device.RemoveAddr(t, device.IPv4)
	if got := check.Must(uverbs.Choose(uverbs.Selector{Device: device.Name})); got.GID.Addr() != device.IPv6 {
		t.Errorf("the host chose %+v", got)
	}
	index := device.GIDIndex(t, pod.IPv4)
	if got := check.Must(uverbs.Choose(uverbs.Selector{Device: device.Name, GIDIndex: &index})); got.GID.Addr() != pod.IPv4 {
		t.Errorf("index %d gave %+v", index, got)
	}
}

func TestVLANHasItsOwnMTU(t *testing.T) {
	first, second := testenv.Devices()
	near, far := first.AddVLAN(t, 10, 1500), second.AddVLAN(t, 10, 1500)
	a, b := newEnds(t)
	a.address = check.Must(uverbs.Choose(uverbs.Selector{Source: near.IPv4}))
	b.address = check.Must(uverbs.Choose(uverbs.Selector{Source: far.IPv4}))
	if port := check.Must(a.context.Port(1)); a.address.MTU != 1024 || port.MTU != 4096 {
		t.Fatalf("the address has an MTU of %d, and its port %d", a.address.MTU, port.MTU)
	}
	if gids := check.Must(a.context.GIDs(1)); !slices.ContainsFunc(gids, func(e uverbs.GIDEntry) bool {
		return e.GID.Addr() == near.IPv6 && e.InterfaceName == near.Netdev && e.MTU == 1024 && !e.Foreign
	}) {
		t.Errorf("the GIDs are %+v", gids)
	}
	check.OK(t, connect(a.makeQP(uverbs.QPConfig{}), b.makeQP(uverbs.QPConfig{})))
	check.OK(t, deliver(a, b, string(bytes.Repeat([]byte("four"), 1000))))
}

func TestDatagramsFitTheirOwnInterface(t *testing.T) {
	first, second := testenv.Devices()
	near, far := first.AddVLAN(t, 10, 1500), second.AddVLAN(t, 10, 1500)
	a, b := newPair(t, uverbs.QPConfig{Type: uverbs.UD})
	destBetween := func(from, to netip.Addr) *work.Dest {
		a.address = check.Must(uverbs.Choose(uverbs.Selector{Source: from}))
		b.address = check.Must(uverbs.Choose(uverbs.Selector{Source: to}))
		path := check.Must(a.context.PathTo(a.endpoint(), b.endpoint()))
		return check.Must(a.pd.CreateAH(path)).Dest(b.qp.Number(), testQKey)
	}
	send := func(dest *work.Dest, size int) error {
		_, err := a.qp.PostSend([]work.Send{{Dest: dest, Local: []work.Local{a.mr.Local(0, size)}}})
		return err
	}
	wantArrival := func(dest *work.Dest, size int) {
		t.Helper()
		b.recv(1)
		check.OK(t, send(dest, size))
		if got := b.next(); got.Status != work.Success || int(got.Length) != work.GRHSize+size {
			t.Errorf("a datagram of %d bytes arrived as %+v", size, got)
		}
	}

	for _, overVLAN := range []*work.Dest{destBetween(near.IPv4, far.IPv4), destBetween(near.IPv6, far.IPv6)} {
		wantArrival(overVLAN, 1024)
		check.Is(t, send(overVLAN, 1025), work.ErrInvalid, "1025 bytes", "interface allows 1024")
	}
	wantArrival(destBetween(first.IPv4, second.IPv4), 4000)
	check.Is(t, send(&work.Dest{QPN: b.qp.Number(), QKey: testQKey}, 1), work.ErrInvalid, "address handle")
}

func TestTrafficClassIsOnTheWire(t *testing.T) {
	const class = 104
	first, second := testenv.Devices()
	for _, sources := range [][2]netip.Addr{{first.IPv4, second.IPv4}, {first.IPv6, second.IPv6}} {
		a, b := newEnds(t)
		a.address = check.Must(uverbs.Choose(uverbs.Selector{Source: sources[0]}))
		b.address = check.Must(uverbs.Choose(uverbs.Selector{Source: sources[1]}))
		capture := testenv.CapturePackets(t)

		config := uverbs.ConnectConfig{TrafficClass: class}
		near, far := a.makeQP(uverbs.QPConfig{}).endpoint(), b.makeQP(uverbs.QPConfig{}).endpoint()
		check.OK(t, a.qp.Connect(near, far, config))
		check.OK(t, b.qp.Connect(far, near, config))
		check.OK(t, deliver(a, b, "connected"))

		check.OK(t, connect(a.makeQP(uverbs.QPConfig{Type: uverbs.UD}), b.makeQP(uverbs.QPConfig{Type: uverbs.UD})))
		path := check.Must(a.context.PathTo(a.endpoint(), b.endpoint()))
		path.TrafficClass = class
		b.recv(1)
		check.Must(a.qp.PostSend([]work.Send{{Dest: check.Must(a.pd.CreateAH(path)).Dest(b.qp.Number(), testQKey)}}))
		if back := check.Must(b.context.ReplyPath(1, b.next(), b.mr.Bytes())); back.TrafficClass&^3 != class {
			t.Errorf("the way back is %+v", back)
		}

		packets := capture.Packets()
		// The low two bits are for congestion notices.
		if len(packets) < 3 || slices.ContainsFunc(packets, func(p testenv.Packet) bool { return p.TOS&^3 != class }) {
			t.Errorf("the wire had %+v", packets)
		}
	}
}
