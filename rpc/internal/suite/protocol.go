package suite

// Tests with a client that breaks the protocol.

import (
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

var protocolTests = []test{
	{"BadRequests", testBadRequests},
	{"SilentClient", testSilentClient},
	{"StalledClient", testStalledClient},
}

var (
	begin = Request(0, "echo", wire.PayloadFollows, 500, "")
	open  = Request(0, "watch", wire.OpensStream, 0, "")
)

func offer(size int) []byte {
	return wire.Chunk{Kind: wire.KindOffer, Size: size, Key: 0x1234}.Append(nil)
}

func signal(kind wire.Kind, count int) []byte {
	return wire.Signal{Kind: kind, Count: count}.Append(nil)
}

func item(flags wire.Flags, size int) []byte {
	return Frame(wire.Message{Kind: wire.KindItem, Flags: flags, Size: uint32(size)}, "")
}

// BadRequests are what a server with StrictConfig must close a connection for.
var BadRequests = map[string][]byte{
	"an unknown kind":          signal(99, 0),
	"a server's frame":         signal(wire.KindGoAway, 0),
	"a reply":                  Frame(wire.Message{Kind: wire.KindReply}, ""),
	"a length that lies":       Request(0, "echo", 0, 1<<32-1, ""),
	"too large a payload":      Request(0, "echo", wire.Asks|wire.PayloadFollows, 1<<20+1, ""),
	"too much metadata":        Frame(wire.Message{Kind: wire.KindRequest, Flags: wire.HeadFollows | wire.Asks, MethodSize: 4, HeadSize: 1 << 20}, ""),
	"broken metadata":          Frame(wire.Message{Kind: wire.KindRequest, MethodSize: 4, HeadSize: 6}, "echo\xff\xff"),
	"nothing to follow":        Request(0, "echo", wire.PayloadFollows, 0, ""),
	"a method beyond the head": Frame(wire.Message{Kind: wire.KindRequest, MethodSize: 5, HeadSize: 4}, "echo"),
	"no method":                Request(0, "", 0, 0, ""),
	"a slot beyond the limit":  Request(100, "echo", 0, 0, ""),
	"a slot in use":            Join(begin, begin),
	"beyond the allowance":     Request(0, "echo", wire.PayloadFollows, 2000, ""),
	"data before Proceed":      Join(Request(0, "echo", wire.Asks|wire.PayloadFollows, 500, ""), Data(0, "early")),
	"empty data":               Join(begin, Data(0, "")),
	"an offer beyond the end":  Join(begin, offer(501)),
	"a key that lies":          Join(begin, offer(500)),
	"a stream with a payload":  Request(0, "watch", wire.OpensStream, 1, "x"),
	"beyond the window":        Join(open, item(wire.PayloadFollows, 1<<20)),
	"an item inside an item":   Join(open, item(wire.PayloadFollows, 100), item(0, 0)),
	"an item after the end":    Join(open, signal(wire.KindCloseSend, 0), item(0, 0)),
	"an invented window":       Join(open, signal(wire.KindWindow, 1)),
}

// StrictServer has small limits, no timeouts to speak of, and a stream "watch"
// that only waits.
func (tr Transport) StrictServer(tb testing.TB) *Server {
	cfg := patient(rpc.ServerConfig{MaxBufferedBytes: 128_000})
	cfg.Server.MaxMessageSize, cfg.Server.MetadataBlockSize = 1<<20, 1024
	cfg.RDMA.Spin = -1
	s := tr.Serve(tb, cfg)
	s.HandleStream("watch", waitForEnd)
	return s
}

func testBadRequests(t *testing.T, tr Transport) {
	s := tr.StrictServer(t)
	bystander := tr.Dial(t, s.URL, rpc.Config{})
	for name, frames := range BadRequests {
		peer := tr.DialPeer(t, s.URL, true)
		peer.Send(frames)
		peer.AwaitEnd(t, name)
		peer.Close()
	}
	Echo(t, bystander, 100_000)
	check.Eventually(t, "the server holds nothing of the others", func() bool {
		stats := s.Stats()
		return stats.Connections == 1 && stats.InFlight+stats.OpenStreams == 0
	})
	if bystander.Stats().Connects != 1 {
		t.Error("another client lost its connection")
	}
}

func testSilentClient(t *testing.T, tr Transport) {
	var cfg rpc.Config
	cfg.Server.KeepaliveTimeout = ms(200)
	s := tr.Serve(t, cfg)
	peer := tr.DialPeer(t, s.URL, true)
	peer.AwaitEnd(t, "silence")
	check.Eventually(t, "the failure is counted", func() bool { return s.Stats().ConnectionFailures == 1 })
	if s.Stats().Sends == 0 {
		t.Error("the client was not pinged first")
	}
}

func testStalledClient(t *testing.T, tr Transport) {
	var log Log
	cfg := patient(rpc.ServerConfig{})
	cfg.Logger, cfg.Server.Timeout = log.Logger(), ms(200)
	peer := tr.DialPeer(t, tr.Serve(t, cfg).URL, true)
	peer.Send(begin)
	peer.AwaitEnd(t, "half a request")
	check.Eventually(t, "the stall is logged", func() bool { return log.Has("without progress") })
}
