package rdmacm_test

import (
	"bytes"
	"errors"
	"net"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestDialAndAccept(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	request, answer := strings.Repeat("q", rdmacm.MaxConnectData), strings.Repeat("a", rdmacm.MaxAcceptData)
	l, config := listenAcross(t, rdmacm.Config{Data: []byte(answer)})
	config.Data = []byte(request)
	client, server := connect(t, l, l.Addr().String(), config)

	if string(server.PeerData()) != request || string(client.PeerData()) != answer {
		t.Errorf("the private data arrived as %q and %q", server.PeerData(), client.PeerData())
	}
	if client.RemoteAddr() != l.Addr() || server.LocalAddr() != l.Addr() || server.RemoteAddr() != client.LocalAddr() || client.LocalAddr().Addr() != a.IPv4 {
		t.Errorf("the client is %s->%s and the server %s<-%s", client.LocalAddr(), client.RemoteAddr(), server.LocalAddr(), server.RemoteAddr())
	}
	if client.Context().Device().Name != a.Name || server.Context().Device().Name != b.Name || client.Port() != 1 {
		t.Error("an end is on the wrong device")
	}
	check.OK(t, l.Close())
	exercise(client.QP(), server.QP())
	if client.Err() != nil || server.Err() != nil {
		t.Errorf("an end has ended: %v, %v", client.Err(), server.Err())
	}
}

func TestDisconnectFlushesBothEnds(t *testing.T) {
	testenv.CheckLeaks(t)
	for name, end := range map[string]func(client, server *rdmacm.Conn) (other *rdmacm.Conn){
		"the client disconnects": func(c, s *rdmacm.Conn) *rdmacm.Conn { check.OK(t, c.Disconnect(limited(t))); return s },
		"the server disconnects": func(c, s *rdmacm.Conn) *rdmacm.Conn { check.OK(t, s.Disconnect(limited(t))); return c },
		"the client closes":      func(c, s *rdmacm.Conn) *rdmacm.Conn { check.OK(t, c.Close()); return s },
		"the server closes":      func(c, s *rdmacm.Conn) *rdmacm.Conn { check.OK(t, s.Close()); return c },
	} {
		client, server := pair(t)
		receive(client.QP(), 1)
		receive(server.QP(), 1)
		other := end(client, server)
		wantEnd(t, other, rdmacm.ErrDisconnected)
		if done := next(other.CQ()); done.Status != work.Flushed {
			t.Errorf("%s: the receive ended with %v", name, done.Status)
		}
		check.OK(t, other.Disconnect(limited(t)))
	}
}

func TestOwnQPAndAPDKeptAcrossConnections(t *testing.T) {
	testenv.CheckLeaks(t)
	l, config := listenAcross(t, rdmacm.Config{})
	var pd *uverbs.PD
	for range 2 {
		client := check.Must(rdmacm.Resolve(limited(t), l.Addr().String(), config))
		if pd == nil {
			closing(t, client.Hold())
			pd = check.Must(client.Context().AllocPD())
		}
		cq := check.Must(client.Context().CreateCQ(uverbs.CQConfig{}))
		qp := check.Must(pd.CreateQP(uverbs.QPConfig{SendCQ: cq}))
		check.OK(t, client.Attach(qp))
		early := receive(qp, 1)
		connected := background(func() (bool, error) { return true, client.Connect(limited(t), []byte("who")) })

		server := check.Must(l.Request(limited(t)))
		if !bytes.Equal(server.PeerData(), padded("who", rdmacm.MaxConnectData)) {
			t.Errorf("the request says %q", server.PeerData())
		}
		check.OK(t, server.CreateQP(uverbs.QPConfig{InlineSize: 1}))
		check.OK(t, server.Accept(limited(t), nil))
		check.Must(connected())
		post(server.QP(), work.Send{Op: work.OpSend, Inline: []byte{7}})
		succeed(cq)
		if early.Bytes()[0] != 7 {
			t.Error("the receive posted before Connect got nothing")
		}
		check.OK(t, errors.Join(client.Close(), server.Close()))
		if attr := check.Must(qp.Query()); attr.State != uverbs.StateError {
			t.Errorf("Close left the queue pair in %v", attr.State)
		}
	}
}

func TestSettingsReachTheQueuePairs(t *testing.T) {
	l, config := listenAcross(t, rdmacm.Config{ReadDepth: 4, Retries: 2, RNRRetries: 4, ACKTimeout: time.Second})
	config = rdmacm.Config{Source: config.Source, TOS: 0x68, ReadDepth: 255, Retries: 5, RNRRetries: -1, ACKTimeout: 60 * time.Millisecond}
	type seen struct{ tos, timeout, retries, rnrRetries, rnrTimer, initiator, responder uint8 }
	expect := func(c *rdmacm.Conn, want seen) {
		t.Helper()
		a := check.Must(c.QP().Query())
		got := seen{a.Path.TrafficClass, a.Timeout, a.Retries, a.RNRRetries, a.RNRTimer, a.InitiatorDepth, a.ResponderResources}
		if got != want || c.ReadDepth() != int(want.initiator) {
			t.Errorf("got %+v and a ReadDepth of %d, want %+v", got, c.ReadDepth(), want)
		}
	}
	client, server := connect(t, l, l.Addr().String(), config)
	expect(client, seen{0x68, 14, 5, 4, 12, 4, 4})
	expect(server, seen{0x68, 18, 2, 0, 12, 4, 4})
	client, server = pair(t)
	expect(client, seen{0, 16, 6, 7, 12, 16, 16})
	expect(server, seen{0, 16, 6, 7, 12, 16, 16})
}

func TestBothEndsTakeTheSmallerMTU(t *testing.T) {
	a, b := testenv.Devices()
	for _, small := range []testenv.Device{a, b} {
		t.Run(small.Name, func(t *testing.T) {
			small.SetMTU(t, 1500)
			l, config := listenAcross(t, rdmacm.Config{Data: []byte("hi")})
			client, server := connect(t, l, l.Addr().String(), config)
			if client.MTU() != 1024 || server.MTU() != 1024 || !bytes.Equal(client.PeerData(), padded("hi", rdmacm.MaxAcceptData)) {
				t.Fatalf("the MTUs are %d and %d, and the data %q", client.MTU(), server.MTU(), client.PeerData())
			}
			exercise(client.QP(), server.QP())
		})
	}
	t.Run("no room to say so", func(t *testing.T) {
		b.SetMTU(t, 1500)
		l, config := listenAcross(t, rdmacm.Config{Data: make([]byte, rdmacm.MaxAcceptData-7)})
		dialed := dialing(limited(t), l.Addr().String(), config)
		_, err := l.Accept(limited(t))
		check.Is(t, err, syscall.EMSGSIZE, "smaller MTU")
		_, err = dialed()
		check.Is(t, err, syscall.ECONNREFUSED)
	})
}

func TestListenerGetsItsPortBackWhileConnectionsLast(t *testing.T) {
	l, config := listenAcross(t, rdmacm.Config{})
	client, server := connect(t, l, l.Addr().String(), config)
	check.OK(t, l.Close())
	connect(t, listen(t, l.Addr().String(), rdmacm.Config{}), l.Addr().String(), config)
	exercise(client.QP(), server.QP())
}

func TestReuseAddr(t *testing.T) {
	first, config := listenAcross(t, rdmacm.Config{})
	second, _ := listenAcross(t, rdmacm.Config{})
	config.SourcePort, config.ReuseAddr = 7001, true
	for _, l := range []*rdmacm.Listener{first, second} {
		if _, server := connect(t, l, l.Addr().String(), config); server.RemoteAddr().Port() != 7001 {
			t.Errorf("the peer is %s", server.RemoteAddr())
		}
	}
	config.ReuseAddr = false
	_, err := rdmacm.Dial(limited(t), first.Addr().String(), config)
	check.Is(t, err, syscall.EADDRINUSE, "bind")
}

func TestMisuse(t *testing.T) {
	testenv.CheckLeaks(t)
	ctx := limited(t)
	client, server := pair(t)
	check.Is(t, client.Connect(ctx, nil), syscall.EISCONN)
	check.Says(t, client.Accept(ctx, nil), "call Connect")
	check.Says(t, server.Connect(ctx, nil), "call Accept")
	check.Says(t, server.Reject(nil), "no waiting request")
	check.Says(t, client.CreateQP(uverbs.QPConfig{}), "has one already")
	exercise(client.QP(), server.QP())

	c := check.Must(rdmacm.Resolve(ctx, server.LocalAddr().String(), rdmacm.Config{Source: client.LocalAddr().Addr()}))
	check.Says(t, c.Connect(ctx, nil), "no queue pair")
	check.Is(t, c.Connect(ctx, make([]byte, 57)), syscall.EMSGSIZE, "57 bytes")
	check.Says(t, c.Disconnect(ctx), "not established")
	check.Says(t, c.Attach(server.QP()), "this connection's Context")
	check.Says(t, c.Attach(check.Must(client.PD().CreateQP(uverbs.QPConfig{Type: uverbs.UD, SendCQ: client.CQ()}))), "needs RC")
	check.Says(t, c.CreateQP(uverbs.QPConfig{SendCQ: client.CQ()}), "call Attach")
	check.OK(t, errors.Join(c.Close(), c.Close()))
	for _, err := range []error{c.Err(), c.Connect(ctx, nil), c.Disconnect(ctx), c.CreateQP(uverbs.QPConfig{})} {
		check.Is(t, err, net.ErrClosed)
	}
}

func TestSharedReceiveQueue(t *testing.T) {
	l, config := listenAcross(t, rdmacm.Config{})
	dialed := dialing(limited(t), l.Addr().String(), config)
	server := closing(t, check.Must(l.Request(limited(t))))
	pd, cq := check.Must(server.Context().AllocPD()), check.Must(server.Context().CreateCQ(uverbs.CQConfig{}))
	srq := check.Must(pd.CreateSRQ(uverbs.SRQConfig{Depth: 1}))
	check.Must(srq.PostRecv([]work.Recv{{ID: 7}}))
	check.OK(t, errors.Join(server.Attach(check.Must(pd.CreateQP(uverbs.QPConfig{SendCQ: cq, SRQ: srq}))), server.Accept(limited(t), nil)))
	post(closing(t, check.Must(dialed())).QP(), work.Send{Op: work.OpSend})
	if done := succeed(cq); done.ID != 7 {
		t.Errorf("got %+v", done)
	}
}
