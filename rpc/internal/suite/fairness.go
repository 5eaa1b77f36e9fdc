package suite

// Whatever one client does or fails to do, the others' calls go on, and the
// server's memory stays within its bound.

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

var fairnessTests = []test{
	{"SmallPassesLarge", testSmallPassesLarge},
	{"LargePassesSmall", testLargePassesSmall},
	{"GreedyClient", testGreedyClient},
	{"StoppedSenders", testStoppedSenders},
	{"StoppedReaders", testStoppedReaders},
	{"StoppedWithHeldRequests", testStoppedWithHeldRequests},
	{"ReplyBoundOverConnections", testReplyBoundOverConnections},
	{"PlaceIsBounded", testPlaceIsBounded},
	{"NestedLargeCalls", testNestedLargeCalls},
	{"ReplyBound", testReplyBound},
	{"NestedCalls", testNestedCalls},
	{"DepartedClients", testDepartedClients},
}

func testSmallPassesLarge(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, Both(rpc.EndpointConfig{DataPoolCapacity: 16, Receives: 4}))
	for attempt := 0; ; attempt++ {
		before := s.Stats().BytesReceived
		large := Go(Context(t), c, "sink", make([]byte, tr.load(4<<20)<<attempt))
		Echo(t, c, 0)
		passed := s.Stats().BytesReceived == before
		check.OK(t, large.Wait())
		if passed {
			return
		}
		if attempt == 4 {
			t.Fatal("a small call always waited for the large one before it")
		}
	}
}

func testLargePassesSmall(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	s.HandleStream("echo", EchoStream)
	ctx, stop := context.WithCancel(Context(t))
	var flood sync.WaitGroup
	defer flood.Wait()
	defer stop()
	for range max(tr.load(400), 40) {
		flood.Go(func() {
			for request := make([]byte, 8000); ctx.Err() == nil; {
				_, _ = c.Call(ctx, "borrow", request, request)
			}
		})
	}
	check.Eventually(t, "small calls flood the connection", func() bool { return c.Stats().Calls > 40 })
	Echo(t, c, 100_000)
	echoAll(t, openStream(ctx, t, c, "echo"), []int{10, 20_000, 10})
	check.OK(t, ctx.Err())
}

func testGreedyClient(t *testing.T, tr Transport) {
	s, greedy := tr.Pair(t, rpc.Config{Server: rpc.ServerConfig{MaxHandlers: 16}})
	calls := holdExactly(t, s, greedy, 14, 0)
	hammer(t, tr.Dial(t, s.URL, rpc.Config{}), 4, 3, 10, 20_000)
	letGo(t, s, calls)
}

// patient has timeouts that can't be what frees a server of a stuck client.
func patient(server rpc.ServerConfig) rpc.Config {
	server.Timeout, server.KeepaliveTimeout = ms(3_600_000), ms(3_600_000)
	return rpc.Config{Server: server}
}

func testStoppedSenders(t *testing.T, tr Transport) {
	const size = 100_000
	s := tr.Serve(t, patient(rpc.ServerConfig{MaxBufferedBytes: 2 * size}))
	var stopped []*Peer
	for range 4 {
		peer := tr.DialPeer(t, s.URL, true)
		for slot := range wire.ID(3) {
			peer.Send(Request(slot, "echo", wire.Asks|wire.PayloadFollows, size, ""))
		}
		stopped = append(stopped, peer)
	}
	stopped[0].Await(t, wire.KindProceed)
	Echo(t, tr.Dial(t, s.URL, rpc.Config{}), size)
	if reply := stopped[0].Await(t, wire.KindReply); reply.Flags&wire.SendAgain == 0 {
		t.Errorf("the stalled request was not sent back: %+v", reply)
	}
}

func testStoppedReaders(t *testing.T, tr Transport) {
	const size, limit, peers = 1 << 20, 8 << 20, 3
	s := tr.Serve(t, patient(rpc.ServerConfig{MaxBufferedBytes: limit}))
	reply := make([]byte, size)
	var made atomic.Int64
	s.Handle("read", func(context.Context, *rpc.Request) ([]byte, error) {
		made.Add(1)
		return reply, nil
	})
	healthy := tr.Dial(t, s.URL, rpc.Config{})
	read := func() {
		if got, err := healthy.Call(Context(t), "read", nil, nil); err != nil || len(got) != size {
			t.Fatalf("got %d bytes, %v", len(got), err)
		}
	}
	read()
	for range peers {
		peer := tr.DialPeer(t, s.URL, false)
		var requests []byte
		for slot := range wire.ID(32) {
			requests = append(requests, Request(slot, "read", 0, 0, "")...)
		}
		peer.Send(requests)
	}
	check.Eventually(t, "their calls wait", func() bool { return made.Load() > peers && s.Stats().InFlight > 16*peers })
	read()
	time.Sleep(300 * time.Millisecond) // some ticks
	// A socket's buffers take a few too.
	if n := made.Load(); n > 2+peers*(limit/4/size+8) {
		t.Errorf("%d replies were made for %d clients that read none", n, peers)
	}
}

// testStoppedWithHeldRequests has clients whose requests are whole, and wait for
// replies that are never read.
func testStoppedWithHeldRequests(t *testing.T, tr Transport) {
	const size = 100_000
	if !tr.Bulk {
		t.Skip("a scripted peer that reads at all takes its replies here")
	}
	s := tr.Serve(t, patient(rpc.ServerConfig{MaxBufferedBytes: 2*size + 100}))
	healthy := tr.Dial(t, s.URL, rpc.Config{})
	Echo(t, healthy, size)
	for i := range 2 {
		peer := tr.DialPeer(t, s.URL, true)
		for slot := range wire.ID(2) {
			peer.Send(Request(slot, "echo", wire.Asks|wire.PayloadFollows, size, ""))
			check.Eventually(t, "the server has memory", func() bool { return peer.Count(wire.KindProceed) > int(slot) })
			peer.Send(Data(slot, string(make([]byte, size))))
			check.Eventually(t, "it has the request", func() bool { return int(s.Stats().BytesReceived) == (2+2*i+int(slot))*size })
		}
	}
	Echo(t, healthy, 2*size)
}

func testReplyBoundOverConnections(t *testing.T, tr Transport) {
	const size, limit, clients = 128 << 10, 8 * 128 << 10, 6
	s := tr.Serve(t, rpc.Config{Server: rpc.ServerConfig{MaxBufferedBytes: limit}})
	var running, peak atomic.Int64
	s.Handle("read", func(context.Context, *rpc.Request) ([]byte, error) {
		peak.Store(max(peak.Load(), running.Add(1)))
		defer running.Add(-1)
		time.Sleep(30 * time.Millisecond)
		return make([]byte, size), nil
	})
	check.OK(t, Go(Context(t), tr.Dial(t, s.URL, rpc.Config{}), "read", nil).Wait())
	var all []*rpc.Client
	for range clients {
		all = append(all, tr.Dial(t, s.URL, rpc.Config{}))
	}
	var calls []*rpc.Call
	for i := range 3 * clients {
		calls = append(calls, Go(Context(t), all[i/3], "read", nil))
	}
	for _, call := range calls {
		check.OK(t, call.Wait())
	}
	// The first four connections fill the budget, and the others get one each.
	if n := peak.Load(); n > limit/size+2 {
		t.Errorf("%d replies were being made at once, with room for %d", n, limit/size)
	}
}

func testPlaceIsBounded(t *testing.T, tr Transport) {
	const size = 20_000
	s, c := tr.Pair(t, rpc.Config{Server: rpc.ServerConfig{MaxBufferedBytes: 130_000}})
	var placed atomic.Int32
	proceed := make(chan struct{})
	s.Handle("write", func(context.Context, *rpc.Request) ([]byte, error) {
		<-proceed
		return nil, nil
	}, rpc.Place(func(_ *rpc.Request, size int) ([]byte, func(), error) {
		placed.Add(1)
		return make([]byte, size), nil, nil
	}))
	var calls []*rpc.Call
	for range 10 {
		calls = append(calls, Go(Context(t), c, "write", make([]byte, size)))
	}
	check.Eventually(t, "the server has all calls", func() bool { return s.Stats().InFlight == len(calls) && placed.Load() >= 3 })
	time.Sleep(30 * time.Millisecond)
	if n := placed.Load(); n != 3 {
		t.Errorf("%d payloads were placed, with room for 3", n)
	}
	close(proceed)
	letGo(t, s, calls)
}

// testNestedLargeCalls has requests fill the server's memory, whose handlers
// each need more of it.
func testNestedLargeCalls(t *testing.T, tr Transport) {
	const size, clients = 20_000, 5
	s, inner := tr.Pair(t, rpc.Config{Server: rpc.ServerConfig{MaxBufferedBytes: 4*size + 100}})
	forward := make(chan struct{})
	s.Handle("front", func(ctx context.Context, req *rpc.Request) ([]byte, error) {
		<-forward
		return inner.Call(ctx, "sink", req.Payload, nil)
	})
	var calls []*rpc.Call
	for range clients {
		calls = append(calls, Go(Context(t), tr.Dial(t, s.URL, rpc.Config{}), "front", make([]byte, size)))
	}
	check.Eventually(t, "the memory is full", func() bool { return s.Stats().BytesReceived >= 4*size })
	close(forward)
	for _, call := range calls {
		check.OK(t, call.Wait())
	}
}

func testReplyBound(t *testing.T, tr Transport) {
	const size, limit = 128 << 10, 1 << 20
	s, c := tr.Pair(t, rpc.Config{Server: rpc.ServerConfig{MaxBufferedBytes: 4 * limit}})
	var unsent, peak atomic.Int64
	s.Handle("read", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		if len(req.Payload) == 0 {
			return nil, nil
		}
		time.Sleep(5 * time.Millisecond)
		reply := req.ReplyBuffer(size)
		peak.Store(max(peak.Load(), unsent.Add(size)))
		req.AfterReply(func() { unsent.Add(-size) })
		return reply, nil
	})
	warm(t, c, "read") // so that nothing expects large replies
	var calls []*rpc.Call
	for range max(tr.load(256), 64) {
		calls = append(calls, Go(Context(t), c, "read", []byte("large")))
	}
	for _, call := range calls {
		check.OK(t, call.Wait())
	}
	// AfterReply comes a little after the server has counted a reply as sent.
	if n := peak.Load(); n > 4*limit {
		t.Errorf("%d bytes of replies were unsent, with a limit of %d", n, limit)
	}
}

func testNestedCalls(t *testing.T, tr Transport) {
	s, outer := tr.Pair(t, rpc.Config{})
	inner := tr.Dial(t, s.URL, rpc.Config{})
	n := max(tr.load(200), 40)
	var started sync.WaitGroup
	started.Add(n)
	s.Handle("front", func(ctx context.Context, req *rpc.Request) ([]byte, error) {
		started.Done()
		started.Wait()
		return inner.Call(ctx, "sink", req.Payload, nil)
	})
	var calls []*rpc.Call
	for range n {
		calls = append(calls, Go(Context(t), outer, "front", make([]byte, 60<<10)))
	}
	for _, call := range calls {
		check.OK(t, call.Wait())
	}
}

func testDepartedClients(t *testing.T, tr Transport) {
	s := tr.Serve(t, rpc.Config{Server: rpc.ServerConfig{MaxConnections: 1}})
	running, finish := make(chan context.Context), make(chan struct{})
	defer close(finish)
	s.Handle("deaf", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		running <- req.Connection()
		<-finish
		return nil, nil
	})
	for range 3 {
		c := tr.Dial(t, s.URL, rpc.Config{})
		Go(Context(t), c, "deaf", nil)
		connection := <-running
		check.OK(t, errors.Join(connection.Err(), c.Close()))
		<-connection.Done()
		check.Eventually(t, "the client has left", func() bool { return s.Stats().Connections == 0 })
	}
}
