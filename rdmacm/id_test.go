package rdmacm_test

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func wantEvent(t *testing.T, ch *rdmacm.Channel, want rdmacm.EventType) rdmacm.Event {
	t.Helper()
	event := must(ch.Next(limited(t)))
	if event.Type != want {
		t.Fatalf("got %v (%v), want %v", event.Type, event.Err, want)
	}
	return event
}

func createQP(id *rdmacm.ID) *uverbs.QP {
	device, _, err := id.Context()
	check(err)
	return must(must(device.AllocPD()).CreateQP(uverbs.QPConfig{SendCQ: must(device.CreateCQ(uverbs.CQConfig{}))}))
}

func bringUp(id *rdmacm.ID, qp *uverbs.QP) {
	for _, state := range []uverbs.QPState{uverbs.StateInit, uverbs.StateRTR, uverbs.StateRTS} {
		attr, mask, err := id.QPAttr(state)
		check(errors.Join(err, qp.Modify(attr, mask)))
	}
}

func TestSingleSteps(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	listening, serving, calling := closing(t, rdmacm.NewChannel()), closing(t, rdmacm.NewChannel()), closing(t, rdmacm.NewChannel())
	listener, client := must(listening.NewID(rdmacm.TCP)), must(listening.NewID(rdmacm.TCP))
	check(errors.Join(listener.Bind(netip.AddrPortFrom(b.IPv4, 0)), listener.Listen(0)))
	address, _, err := listener.Addrs()
	check(err)

	_, _, err = client.Context()
	wantError(t, err, nil, "no device yet")
	wantError(t, client.ResolveRoute(time.Second), syscall.EINVAL, "resolve the address first")
	check(client.ResolveAddr(netip.AddrPortFrom(a.IPv4, 0), address, time.Minute))
	check(client.Migrate(calling))
	wantEvent(t, calling, rdmacm.EventAddrResolved)
	check(client.ResolveRoute(time.Minute))
	wantEvent(t, calling, rdmacm.EventRouteResolved)
	clientQP := createQP(client)
	check(client.Connect(rdmacm.ConnParam{QPN: clientQP.Number(), ResponderResources: 1, InitiatorDepth: 2, Retries: 6, RNRRetries: 7}))

	request := wantEvent(t, listening, rdmacm.EventConnectRequest)
	if p := request.Param; request.Type.String() != "connect request" || request.Listener != listener || p.QPN != clientQP.Number() || p.ResponderResources != 2 || p.InitiatorDepth != 1 {
		t.Errorf("the request is %+v", request)
	}
	server := request.ID
	check(errors.Join(server.Migrate(serving), listening.Close()))
	serverQP := createQP(server)
	bringUp(server, serverQP)
	check(server.Accept(rdmacm.ConnParam{QPN: serverQP.Number(), ResponderResources: 2, InitiatorDepth: 1, RNRRetries: 7}))

	wantEvent(t, calling, rdmacm.EventConnectResponse)
	bringUp(client, clientQP)
	check(server.NotifyEstablished()) // as if the confirmation were lost
	wantEvent(t, serving, rdmacm.EventEstablished)
	check(errors.Join(client.Establish(), server.NotifyEstablished()))
	exercise(clientQP, serverQP)

	check(client.Disconnect())
	wantError(t, wantEvent(t, serving, rdmacm.EventDisconnected).Err, rdmacm.ErrDisconnected, "")
	check(server.Disconnect())
	wantEvent(t, calling, rdmacm.EventDisconnected)

	_, err = listening.Next(limited(t))
	wantError(t, err, net.ErrClosed, "")
	_, err = listening.NewID(rdmacm.UDP)
	wantError(t, err, net.ErrClosed, "")
	wantError(t, listener.Listen(1), net.ErrClosed, "")
	wantError(t, client.Migrate(listening), net.ErrClosed, "")
}

func TestDataSurvivesALostConfirmation(t *testing.T) {
	testenv.CheckLeaks(t)
	l, config := listenAcross(t, rdmacm.Config{Prepare: func(c *rdmacm.Conn) error { receive(c.QP(), 1); return nil }})
	accepted := background(func() (*rdmacm.Conn, error) { return l.Accept(limited(t)) })
	ch := closing(t, rdmacm.NewChannel())
	client := must(ch.NewID(rdmacm.TCP))
	check(client.ResolveAddr(netip.AddrPortFrom(config.Source, 0), l.Addr(), time.Minute))
	wantEvent(t, ch, rdmacm.EventAddrResolved)
	check(client.ResolveRoute(time.Minute))
	wantEvent(t, ch, rdmacm.EventRouteResolved)
	qp := createQP(client)
	check(client.Connect(rdmacm.ConnParam{QPN: qp.Number(), Retries: 6}))
	wantEvent(t, ch, rdmacm.EventConnectResponse)
	bringUp(client, qp)

	loss := testenv.Impair(t, testenv.Faults{LossPercent: 100})
	check(client.Establish())
	testenv.Eventually(t, "the loss", func() bool { return loss.Dropped() > 0 })
	loss.Clear()
	post(qp, work.Send{Op: work.OpSend})
	check(client.Disconnect())

	server := closing(t, must(accepted()))
	succeed(server.CQ())
	wantEnd(t, server, rdmacm.ErrDisconnected)
}
