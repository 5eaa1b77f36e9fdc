package uverbs_test

import (
	"encoding/json"
	"errors"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const errInvalid = syscall.EINVAL

func moveTo(qp *uverbs.QP, state uverbs.QPState) error {
	return qp.Modify(uverbs.QPAttr{State: state}, uverbs.AttrState)
}

func TestConnectAgreesOnTheSmallerSettings(t *testing.T) {
	a, b := newEnds(t)
	local, remote := a.makeQP(uverbs.QPConfig{}).endpoint(), b.makeQP(uverbs.QPConfig{}).endpoint()
	remote.MTU, remote.ReadDepth = 512, 2
	var told uverbs.Endpoint
	check.OK(t, json.Unmarshal(check.Must(json.Marshal(remote)), &told))
	check.OK(t, a.qp.Connect(local, told, uverbs.ConnectConfig{Timeout: time.Second, RNRRetries: -1, FlowLabel: 0x54321}))
	check.OK(t, b.qp.Connect(remote, local, uverbs.ConnectConfig{}))

	got := check.Must(a.qp.Query())
	if got.State != uverbs.StateRTS || got.MTU != 512 || got.InitiatorDepth != 2 || got.ResponderResources != 2 ||
		got.DestQPN != b.qp.Number() || got.Timeout != 18 || got.Retries != 6 || got.RNRRetries != 0 ||
		got.Path.GID != b.address.GID || got.Path.FlowLabel != 0x54321 {
		t.Errorf("got %+v", got)
	}
	check.OK(t, deliver(a, b, "agreed"))
	check.Is(t, a.qp.Connect(local, remote, uverbs.ConnectConfig{}), errInvalid, "from RTS")
}

func TestRefusedTransitions(t *testing.T) {
	a, b := newEnds(t)
	qp := a.makeQP(uverbs.QPConfig{}).qp
	check.Is(t, moveTo(qp, uverbs.StateRTS), errInvalid, "from RESET to RTS")

	err := qp.Modify(uverbs.QPAttr{State: uverbs.StateInit, Port: 1}, uverbs.AttrState|uverbs.AttrPort|uverbs.AttrQKey)
	check.Is(t, err, errInvalid, "from RESET to INIT without Access, PKeyIndex with QKey")
	refusal, ok := errors.AsType[*uverbs.TransitionError](err)
	if !ok || refusal.Missing != uverbs.AttrAccess|uverbs.AttrPKeyIndex || refusal.Surplus != uverbs.AttrQKey {
		t.Errorf("got %+v", refusal)
	}

	peer := b.makeQP(uverbs.QPConfig{}).endpoint()
	for text, spoil := range map[string]func(*uverbs.Endpoint){
		"MTU is 1000":                    func(e *uverbs.Endpoint) { e.MTU = 1000 },
		"DestQPN is 16777216":            func(e *uverbs.Endpoint) { e.QPN = 1 << 24 },
		"gave no GID":                    func(e *uverbs.Endpoint) { e.GID = uverbs.GID{} },
		"one is IPv4 and the other IPv6": func(e *uverbs.Endpoint) { e.GID = uverbs.GIDOf(netip.MustParseAddr("2001:db8::2")) },
	} {
		spoilt := peer
		spoil(&spoilt)
		check.Is(t, qp.Connect(a.endpoint(), spoilt, uverbs.ConnectConfig{}), errInvalid, text)
	}
	check.OK(t, connect(a, b)) // each failure left it in RESET
}

func TestUnroutablePeerNamesBothGIDs(t *testing.T) {
	device, _ := testenv.Devices()
	device.SetMTU(t, 4200) // skips on a device of the user's, whose network is not ours to probe
	a := newEnd(t, device).makeQP(uverbs.QPConfig{})
	peer := a.endpoint()
	peer.GID = uverbs.GIDOf(netip.MustParseAddr("192.0.2.99"))
	err := a.qp.Connect(a.endpoint(), peer, uverbs.ConnectConfig{})
	check.Is(t, err, syscall.ETIMEDOUT, "from INIT to RTR", "no route from GID "+device.IPv4.String()+" to GID 192.0.2.99")
}

func TestModifySeesThatTheDeviceFailedTheQP(t *testing.T) {
	a, b := newPair(t, uverbs.QPConfig{})
	stale := b.mr.Remote(0, 8)
	stale.Key++
	check.Must(a.qp.PostSend([]work.Send{{ID: 1, Op: work.OpWrite, Local: []work.Local{a.mr.Local(0, 8)}, Remote: stale}}))
	failed := a.next()
	check.Is(t, failed.Err(), work.RemoteAccess, "write 1", "remote key")
	check.Eventually(t, "the error state", func() bool { return check.Must(a.qp.Query()).State == uverbs.StateError })
	check.Is(t, moveTo(a.qp, uverbs.StateRTS), errInvalid, "from ERR to RTS")
}

func TestDrainedSendQueueHoldsRequests(t *testing.T) {
	a, b := newPair(t, uverbs.QPConfig{})
	err := a.qp.Modify(uverbs.QPAttr{State: uverbs.StateSQD, NotifyDrained: true}, uverbs.AttrState|uverbs.AttrNotifyDrained)
	if !a.context.Attr().Drain {
		check.Is(t, err, errors.ErrUnsupported, "drain")
		check.OK(t, deliver(a, b, "unharmed"))
		return
	}
	check.OK(t, err)
	if event := a.nextEvent(uverbs.EventSQDrained); event.QP != a.qp {
		t.Errorf("got %+v", event)
	}
	b.recv(1)
	a.send(2, "held")
	wantEmpty(t, a.cq)
	check.OK(t, moveTo(a.qp, uverbs.StateRTS))
	wantCompletion(t, a.next(), 2, work.OpSend, work.Success)
}

func TestErrorStateFlushesLateRequestsToo(t *testing.T) {
	a, _ := newPair(t, uverbs.QPConfig{})
	a.recv(1)
	check.OK(t, moveTo(a.qp, uverbs.StateError))
	wantCompletion(t, a.next(), 1, work.OpRecv, work.Flushed)
	a.recv(2)
	wantCompletion(t, a.next(), 2, work.OpRecv, work.Flushed)
	check.Must(a.qp.PostSend([]work.Send{{ID: 3}, {ID: 4}, {ID: 5}}))
	for id := uint64(3); id <= 5; id++ {
		wantCompletion(t, a.next(), id, work.OpSend, work.Flushed)
	}
}

func TestReceivePostedBeforeAFailureIsPolledIsFlushed(t *testing.T) {
	a, b := newPair(t, uverbs.QPConfig{})
	check.Must(a.qp.PostSend([]work.Send{{ID: 1, Op: work.OpRead, Local: []work.Local{a.mr.Local(0, 8)}, Remote: work.Remote{Length: 8, Key: b.mr.Remote(0, 8).Key}}}))
	check.Eventually(t, "the error state", func() bool { return check.Must(a.qp.Query()).State == uverbs.StateError })
	a.recv(2)
	wantCompletion(t, a.next(), 1, work.OpRead, work.RemoteAccess)
	wantCompletion(t, a.next(), 2, work.OpRecv, work.Flushed)
}

func TestResetDropsRequestsAndAllowsANewConnection(t *testing.T) {
	a, b := newPair(t, uverbs.QPConfig{SendDepth: 3, RecvDepth: 3})
	for round := range 5 {
		check.OK(t, deliver(a, b, "before"))
		for id := range uint64(3) {
			a.recv(id)
		}
		a.send(9, "never received")
		if round%2 == 0 {
			check.OK(t, moveTo(a.qp, uverbs.StateError))
		}
		check.OK(t, moveTo(a.qp, uverbs.StateReset))
		check.OK(t, moveTo(b.qp, uverbs.StateReset))
		wantEmpty(t, a.cq)
		// New PSNs, so that a packet still on the wire counts as old.
		first, second := a.endpoint(), b.endpoint()
		first.PSN, second.PSN = (first.PSN+uint32(round+1)*100)%(1<<24), (second.PSN+uint32(round+1)*100)%(1<<24)
		check.OK(t, a.qp.Connect(first, second, uverbs.ConnectConfig{}))
		check.OK(t, b.qp.Connect(second, first, uverbs.ConnectConfig{}))
		check.OK(t, deliver(b, a, "after"))
	}
	check.OK(t, a.cq.Resize(1)) // refused if any room had been lost
}

func TestReceivePostedAfterAFailureThatLeftNoCompletionIsFlushedWithASend(t *testing.T) {
	a, b := newPair(t, uverbs.QPConfig{})
	if status := a.write("denied", work.Remote{Length: 8, Key: b.mr.Remote(0, 8).Key}); status != work.RemoteAccess {
		t.Fatalf("the write gave %s", status.String())
	}
	check.Eventually(t, "the error state", func() bool { return check.Must(b.qp.Query()).State == uverbs.StateError })
	b.recv(1)
	b.send(2, "too late")
	if first, second := b.next(), b.next(); first.Status != work.Flushed || second.Status != work.Flushed || first.ID+second.ID != 3 {
		t.Errorf("got %+v and %+v", first, second)
	}
}
