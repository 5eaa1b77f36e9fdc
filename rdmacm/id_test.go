package rdmacm_test

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func wantEvent(t *testing.T, ch *rdmacm.Channel, want rdmacm.EventType) rdmacm.Event {
	t.Helper()
	event := check.Must(ch.Next(limited(t)))
	if event.Type != want {
		t.Fatalf("got %v (%v), want %v", event.Type, event.Err, want)
	}
	return event
}

func createQP(id *rdmacm.ID) *uverbs.QP {
	device, _, err := id.Context()
	check.Must(0, err)
	return check.Must(check.Must(device.AllocPD()).CreateQP(uverbs.QPConfig{SendCQ: check.Must(device.CreateCQ(uverbs.CQConfig{}))}))
}

func bringUp(id *rdmacm.ID, qp *uverbs.QP) {
	for _, state := range []uverbs.QPState{uverbs.StateInit, uverbs.StateRTR, uverbs.StateRTS} {
		attr, mask, err := id.QPAttr(state)
		check.Must(0, errors.Join(err, qp.Modify(attr, mask)))
	}
}

func TestSingleSteps(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	listening := closing(t, rdmacm.NewChannel())
	serving := closing(t, rdmacm.NewChannel())
	calling := closing(t, rdmacm.NewChannel())
	listener, client := check.Must(listening.NewID(rdmacm.TCP)), check.Must(listening.NewID(rdmacm.TCP))
	check.OK(t, errors.Join(listener.Bind(netip.AddrPortFrom(b.IPv4, 0)), listener.Listen(0)))
	address, _, err := listener.Addrs()
	check.OK(t, err)

	_, _, err = client.Context()
	check.Says(t, err, "no device yet")
	check.Is(t, client.ResolveRoute(time.Second), syscall.EINVAL, "resolve the address first")
	check.OK(t, client.ResolveAddr(netip.AddrPortFrom(a.IPv4, 0), address, time.Minute))
	check.OK(t, client.Migrate(calling))
	wantEvent(t, calling, rdmacm.EventAddrResolved)
	check.OK(t, client.ResolveRoute(time.Minute))
	wantEvent(t, calling, rdmacm.EventRouteResolved)
	clientQP := createQP(client)
	check.OK(t, client.Connect(rdmacm.ConnParam{QPN: clientQP.Number(), ResponderResources: 1, InitiatorDepth: 2, Retries: 6, RNRRetries: 7}))

	request := wantEvent(t, listening, rdmacm.EventConnectRequest)
	if p := request.Param; request.Type.String() != "connect request" || request.Listener != listener || p.QPN != clientQP.Number() || p.ResponderResources != 2 || p.InitiatorDepth != 1 {
		t.Errorf("the request is %+v", request)
	}
	server := request.ID
	check.OK(t, errors.Join(server.Migrate(serving), listening.Close()))
	serverQP := createQP(server)
	bringUp(server, serverQP)
	check.OK(t, server.Accept(rdmacm.ConnParam{QPN: serverQP.Number(), ResponderResources: 2, InitiatorDepth: 1, RNRRetries: 7}))

	wantEvent(t, calling, rdmacm.EventConnectResponse)
	bringUp(client, clientQP)
	check.OK(t, server.NotifyEstablished()) // as if the confirmation were lost
	wantEvent(t, serving, rdmacm.EventEstablished)
	check.OK(t, errors.Join(client.Establish(), server.NotifyEstablished()))
	exercise(clientQP, serverQP)

	check.OK(t, client.Disconnect())
	check.Is(t, wantEvent(t, serving, rdmacm.EventDisconnected).Err, rdmacm.ErrDisconnected)
	check.OK(t, server.Disconnect())
	wantEvent(t, calling, rdmacm.EventDisconnected)

	_, err = listening.Next(limited(t))
	check.Is(t, err, net.ErrClosed)
	_, err = listening.NewID(rdmacm.UDP)
	check.Is(t, err, net.ErrClosed)
	check.Is(t, listener.Listen(1), net.ErrClosed)
	check.Is(t, client.Migrate(listening), net.ErrClosed)
}

func TestDataSurvivesALostConfirmation(t *testing.T) {
	testenv.CheckLeaks(t)
	l, config := listenAcross(t, rdmacm.Config{Prepare: func(c *rdmacm.Conn) error { receive(c.QP(), 1); return nil }})
	accepted := background(func() (*rdmacm.Conn, error) { return l.Accept(limited(t)) })
	ch := closing(t, rdmacm.NewChannel())
	client := check.Must(ch.NewID(rdmacm.TCP))
	check.OK(t, client.ResolveAddr(netip.AddrPortFrom(config.Source, 0), l.Addr(), time.Minute))
	wantEvent(t, ch, rdmacm.EventAddrResolved)
	check.OK(t, client.ResolveRoute(time.Minute))
	wantEvent(t, ch, rdmacm.EventRouteResolved)
	qp := createQP(client)
	check.OK(t, client.Connect(rdmacm.ConnParam{QPN: qp.Number(), Retries: 6}))
	wantEvent(t, ch, rdmacm.EventConnectResponse)
	bringUp(client, qp)

	loss := testenv.Impair(t, testenv.Faults{LossPercent: 100})
	check.OK(t, client.Establish())
	check.Eventually(t, "the loss", func() bool { return loss.Dropped() > 0 })
	loss.Clear()
	post(qp, work.Send{Op: work.OpSend})
	check.OK(t, client.Disconnect())

	server := closing(t, check.Must(accepted()))
	succeed(server.CQ())
	wantEnd(t, server, rdmacm.ErrDisconnected)
}
