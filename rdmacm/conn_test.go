package rdmacm_test

import (
	"bytes"
	"errors"
	"net"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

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
	check(l.Close())
	exercise(client.QP(), server.QP())
	if client.Err() != nil || server.Err() != nil {
		t.Errorf("an end has ended: %v, %v", client.Err(), server.Err())
	}
}

func TestDisconnectFlushesBothEnds(t *testing.T) {
	testenv.CheckLeaks(t)
	for name, end := range map[string]func(client, server *rdmacm.Conn) (other *rdmacm.Conn){
		"the client disconnects": func(c, s *rdmacm.Conn) *rdmacm.Conn { check(c.Disconnect(limited(t))); return s },
		"the server disconnects": func(c, s *rdmacm.Conn) *rdmacm.Conn { check(s.Disconnect(limited(t))); return c },
		"the client closes":      func(c, s *rdmacm.Conn) *rdmacm.Conn { check(c.Close()); return s },
		"the server closes":      func(c, s *rdmacm.Conn) *rdmacm.Conn { check(s.Close()); return c },
	} {
		client, server := pair(t)
		receive(client.QP(), 1)
		receive(server.QP(), 1)
		other := end(client, server)
		wantEnd(t, other, rdmacm.ErrDisconnected)
		if done := next(other.CQ()); done.Status != work.Flushed {
			t.Errorf("%s: the receive ended with %v", name, done.Status)
		}
		check(other.Disconnect(limited(t)))
	}
}

func TestOwnQPAndAPDKeptAcrossConnections(t *testing.T) {
	testenv.CheckLeaks(t)
	l, config := listenAcross(t, rdmacm.Config{})
	var pd *uverbs.PD
	for range 2 {
		client := must(rdmacm.Resolve(limited(t), l.Addr().String(), config))
		if pd == nil {
			closing(t, client.Hold())
			pd = must(client.Context().AllocPD())
		}
		cq := must(client.Context().CreateCQ(uverbs.CQConfig{}))
		qp := must(pd.CreateQP(uverbs.QPConfig{SendCQ: cq}))
		check(client.Attach(qp))
		early := receive(qp, 1)
		connected := background(func() (bool, error) { return true, client.Connect(limited(t), []byte("who")) })

		server := must(l.Request(limited(t)))
		if !bytes.Equal(server.PeerData(), padded("who", rdmacm.MaxConnectData)) {
			t.Errorf("the request says %q", server.PeerData())
		}
		check(server.CreateQP(uverbs.QPConfig{InlineSize: 1}))
		check(server.Accept(limited(t), nil))
		must(connected())
		post(server.QP(), work.Send{Op: work.OpSend, Inline: []byte{7}})
		if succeed(cq); early.Bytes()[0] != 7 {
			t.Error("the receive posted before Connect got nothing")
		}
		check(errors.Join(client.Close(), server.Close()))
		if attr := must(qp.Query()); attr.State != uverbs.StateError {
			t.Errorf("Close left the queue pair in %v", attr.State)
		}
	}
}

func TestSettingsReachTheQueuePairs(t *testing.T) {
	l, config := listenAcross(t, rdmacm.Config{ReadDepth: 4, Retries: 2, RNRRetries: 4, ACKTimeout: time.Second})
	config.TOS, config.ReadDepth, config.Retries, config.RNRRetries, config.ACKTimeout = 0x68, 255, 5, -1, 60*time.Millisecond
	type seen struct{ tos, timeout, retries, rnrRetries, rnrTimer, initiator, responder uint8 }
	expect := func(c *rdmacm.Conn, want seen) {
		t.Helper()
		a := must(c.QP().Query())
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
		wantError(t, err, syscall.EMSGSIZE, "smaller MTU")
		_, err = dialed()
		wantError(t, err, syscall.ECONNREFUSED, "")
	})
}

func TestListenerGetsItsPortBackWhileConnectionsLast(t *testing.T) {
	l, config := listenAcross(t, rdmacm.Config{})
	client, server := connect(t, l, l.Addr().String(), config)
	check(l.Close())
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
	wantError(t, err, syscall.EADDRINUSE, "bind")
}

func TestManyConnectionsShareOneContextAndNoGoroutines(t *testing.T) {
	testenv.CheckLeaks(t)
	count := 256
	if testing.Short() {
		count = 16
	}
	l, config := listenAcross(t, rdmacm.Config{})
	client, server := connect(t, l, l.Addr().String(), config)
	goroutines, files := runtime.NumGoroutine(), len(must(os.ReadDir("/proc/self/fd")))
	// With one CQ and PD a side, whatever else grows is the package's.
	attach := func(c, first *rdmacm.Conn) error {
		if c.Context() != first.Context() {
			return errors.New("the connection has a context of its own")
		}
		return c.Attach(must(first.PD().CreateQP(uverbs.QPConfig{SendCQ: first.CQ(), SendDepth: 1, RecvDepth: 1})))
	}
	ctx := limited(t)
	clients, servers := make([]*rdmacm.Conn, count), make([]*rdmacm.Conn, count)
	var running sync.WaitGroup
	for i := range count {
		running.Go(func() {
			clients[i] = must(rdmacm.Resolve(ctx, l.Addr().String(), config))
			check(errors.Join(attach(clients[i], client), clients[i].Connect(ctx, nil)))
		})
		running.Go(func() {
			servers[i] = must(l.Request(ctx))
			check(errors.Join(attach(servers[i], server), servers[i].Accept(ctx, nil)))
		})
	}
	running.Wait()
	testenv.Eventually(t, "the goroutines to end", func() bool { return runtime.NumGoroutine() <= goroutines })
	if now := len(must(os.ReadDir("/proc/self/fd"))); now != files {
		t.Errorf("%d descriptors became %d", files, now)
	}
	for _, c := range clients {
		check(c.Close())
	}
	for _, c := range servers {
		wantEnd(t, c, rdmacm.ErrDisconnected)
		check(c.Close())
	}
}

func TestMisuse(t *testing.T) {
	testenv.CheckLeaks(t)
	ctx := limited(t)
	client, server := pair(t)
	wantError(t, client.Connect(ctx, nil), syscall.EISCONN, "")
	wantError(t, client.Accept(ctx, nil), nil, "call Connect")
	wantError(t, server.Connect(ctx, nil), nil, "call Accept")
	wantError(t, server.Reject(nil), nil, "no waiting request")
	wantError(t, client.CreateQP(uverbs.QPConfig{}), nil, "has one already")
	exercise(client.QP(), server.QP())

	c := must(rdmacm.Resolve(ctx, server.LocalAddr().String(), rdmacm.Config{Source: client.LocalAddr().Addr()}))
	wantError(t, c.Connect(ctx, nil), nil, "no queue pair")
	wantError(t, c.Connect(ctx, make([]byte, 57)), syscall.EMSGSIZE, "57 bytes")
	wantError(t, c.Disconnect(ctx), nil, "not established")
	wantError(t, c.Attach(server.QP()), nil, "this connection's Context")
	wantError(t, c.Attach(must(client.PD().CreateQP(uverbs.QPConfig{Type: uverbs.UD, SendCQ: client.CQ()}))), nil, "needs RC")
	wantError(t, c.CreateQP(uverbs.QPConfig{SendCQ: client.CQ()}), nil, "call Attach")
	check(errors.Join(c.Close(), c.Close()))
	for _, err := range []error{c.Err(), c.Connect(ctx, nil), c.Disconnect(ctx), c.CreateQP(uverbs.QPConfig{})} {
		wantError(t, err, net.ErrClosed, "")
	}
}

func TestSharedReceiveQueue(t *testing.T) {
	l, config := listenAcross(t, rdmacm.Config{})
	dialed := dialing(limited(t), l.Addr().String(), config)
	server := closing(t, must(l.Request(limited(t))))
	pd, cq := must(server.Context().AllocPD()), must(server.Context().CreateCQ(uverbs.CQConfig{}))
	srq := must(pd.CreateSRQ(uverbs.SRQConfig{Depth: 1}))
	must(srq.PostRecv([]work.Recv{{ID: 7}}))
	check(errors.Join(server.Attach(must(pd.CreateQP(uverbs.QPConfig{SendCQ: cq, SRQ: srq}))), server.Accept(limited(t), nil)))
	post(closing(t, must(dialed())).QP(), work.Send{Op: work.OpSend})
	if done := succeed(cq); done.ID != 7 {
		t.Errorf("got %+v", done)
	}
}
