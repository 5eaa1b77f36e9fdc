package rdmatest

import (
	"strings"
	"sync/atomic"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
)

// TestNoCreditReturnsBeforeItsReceive writes while the poller is in the middle
// of a delivery, as another goroutine may.
func TestNoCreditReturnsBeforeItsReceive(t *testing.T) {
	testenv.CheckLeaks(t)
	const receives = 4
	client, server := linkPair(t, receives)
	release := make(chan struct{})
	defer close(release)
	atClient, atServer := &countingSink{holdUntil: release}, &countingSink{}
	client.Start(atClient)
	server.Start(atServer)

	sent := sendUpTo(t, server, 1)
	check.Eventually(t, "the client's poller is held", func() bool { return atClient.received.Load() == 1 })
	fromClient := 0
	// The first Send could return a credit. The others let the server spend its last.
	for _, n := range []int{1, 2} {
		fromClient += sendUpTo(t, client, n)
		check.Eventually(t, "the server has all", func() bool { return atServer.served.Load() == int64(fromClient) })
		sent += sendUpTo(t, server, receives)
	}
	if sent != receives {
		t.Errorf("the server made %d Sends to %d receives", sent, receives)
	}
}

// sendUpTo makes Sends of one byte for as long as the link takes them.
func sendUpTo(t *testing.T, l link.Link, limit int) (sent int) {
	for range limit {
		n, err := l.Write([]byte{0}, nil)
		check.OK(t, err)
		sent += n
	}
	return sent
}

// linkPair connects two links that have no engine.
func linkPair(t *testing.T, receives int) (client, server link.Link) {
	tr, ctx := overWire(), suite.Context(t)
	settings := tr.PeerSettings()
	settings.Receives = receives
	listener, err := tr.Network.NewHost(settings, new(link.Counters)).Listen(ctx, strings.TrimPrefix(tr.URL(t), "rdma://"))
	check.OK(t, err)
	t.Cleanup(func() { check.OK(t, listener.Close()) })
	dialer, err := tr.Network.NewDialer(listener.Address(), settings, new(link.Counters))
	check.OK(t, err)
	t.Cleanup(func() { check.OK(t, dialer.Close()) })

	accepted := suite.AcceptLink(t, listener)
	client, _, err = dialer.Dial(ctx, suite.PeerHello)
	check.OK(t, err)
	server = <-accepted
	t.Cleanup(func() { check.OK(t, server.Close()) })
	t.Cleanup(func() { check.OK(t, client.Close()) })
	return client, server
}

// A countingSink counts bytes, and never writes.
type countingSink struct {
	holdUntil        chan struct{} // if set, Receive waits for it
	received, served atomic.Int64
}

func (s *countingSink) Receive(b []byte) {
	s.received.Add(int64(len(b)))
	if s.holdUntil != nil {
		<-s.holdUntil
	}
}

func (s *countingSink) Serve() link.Activity {
	s.served.Store(s.received.Load())
	return link.Quiet
}

func (*countingSink) Completed(int) {}
func (*countingSink) Fail(error)    {}
func (*countingSink) Resume()       {}
func (*countingSink) Detach() bool  { return false }
