package rpc_test

// Tests with a peer that is scripted, so that it can break the protocol.

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/link/mem"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// The IDs of a client's first call, and of a stream that it opens next.
var callID, streamID = wire.ID(0).Next(), wire.ID(1).Next()

// scriptedServer returns a peer, and a client that is connected to it.
func scriptedServer(tb testing.TB, cfg rpc.Config) (*suite.Peer, *rpc.Client) {
	listener, err := mem.Network{}.NewHost(overMemory.PeerSettings(), new(link.Counters)).Listen(tb.Context(), "scripted:0")
	check.OK(tb, err)
	defer listener.Close()
	links := suite.AcceptLink(tb, listener)
	cfg.RDMA = rpc.RDMAConfig{ConnectRetries: new(0), Spin: -1}
	c := overMemory.Dial(tb, "mem://"+listener.Address(), cfg)
	return suite.NewPeer(tb, <-links, true), c
}

// scriptedCall is scriptedServer with a call and a stream in flight.
func scriptedCall(tb testing.TB) (*suite.Peer, *rpc.Client, *rpc.Call, rpc.ClientStream) {
	peer, c := scriptedServer(tb, rpc.Config{})
	call := suite.Go(context.Background(), c, "echo", nil)
	stream, err := c.OpenStream(context.Background(), "watch")
	check.OK(tb, err)
	return peer, c, call, stream
}

func message(kind wire.Kind, id wire.ID, flags wire.Flags, size int) []byte {
	return suite.Frame(wire.Message{Kind: kind, ID: id, Flags: flags, Size: uint32(size)}, "")
}

func signal(kind wire.Kind, id wire.ID, count int) []byte {
	return wire.Signal{Kind: kind, ID: id, Count: count}.Append(nil)
}

var (
	beginReply = message(wire.KindReply, callID, wire.PayloadFollows, 500)
	beginItem  = message(wire.KindItem, streamID, wire.PayloadFollows, 500)

	badReplies = map[string][]byte{
		"an unknown kind":        signal(99, callID, 0),
		"a request":              suite.Request(callID, "echo", 0, 0, ""),
		"an old call's reply":    message(wire.KindReply, 0, 0, 0),
		"no such slot":           message(wire.KindReply, callID+7, 0, 0),
		"a length that lies":     message(wire.KindReply, callID, 0, 1<<32-1),
		"too large a payload":    message(wire.KindReply, callID, wire.PayloadFollows, 1<<20+1),
		"broken metadata":        suite.Frame(wire.Message{Kind: wire.KindReply, ID: callID, HeadSize: 2}, "\xff\xff"),
		"two replies":            suite.Join(beginReply, beginReply),
		"an abort unasked":       signal(wire.KindAbort, callID, 0),
		"an invented release":    signal(wire.KindRelease, 0, 1),
		"bytes beyond the end":   suite.Join(beginReply, signal(wire.KindWritten, callID, 501)),
		"a write without a room": suite.Join(beginReply, signal(wire.KindWritten, callID, 500)),
		"an item for a call":     message(wire.KindItem, callID, 0, 0),
		"an item inside an item": suite.Join(beginItem, beginItem),
		"a header after an item": suite.Join(message(wire.KindItem, streamID, 0, 0), message(wire.KindHeader, streamID, 0, 0)),
		"an invented window":     signal(wire.KindWindow, streamID, 1),
	}
)

func TestBadReplyFailsTheCall(t *testing.T) {
	for name, frames := range badReplies {
		peer, _, call, _ := scriptedCall(t)
		peer.Send(frames)
		if err := call.Wait(); rpc.CodeOf(err) != rpc.Unavailable || !errors.Is(err, wire.ErrProtocol) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}

func TestStreamThatEndsInsideAMessageIsNoSuccess(t *testing.T) {
	peer, _, _, stream := scriptedCall(t)
	peer.Send(suite.Join(beginItem, message(wire.KindReply, streamID, 0, 0)))
	_, err := stream.Recv()
	suite.WantError(t, err, rpc.Internal, suite.MayHaveRun)
}

func TestSilentServerEndsAStream(t *testing.T) {
	var cfg rpc.Config
	cfg.Client.KeepaliveTimeout = rpc.Duration(200 * time.Millisecond)
	_, c := scriptedServer(t, cfg)
	stream, err := c.OpenStream(t.Context(), "watch")
	if err == nil {
		_, err = stream.Recv()
	}
	if rpc.CodeOf(err) != rpc.Unavailable {
		t.Errorf("got %v", err)
	}
}

func TestServerThatNeverReleasesLosesItsConnection(t *testing.T) {
	checkLeaks(t)
	var log suite.Log
	cfg := rpc.Config{Logger: log.Logger()}
	cfg.Client.KeepaliveTimeout = rpc.Duration(time.Second)
	peer, c := scriptedServer(t, cfg)
	buffer, err := c.NewBuffer(100_000)
	check.OK(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	call := suite.Go(ctx, c, "sink", buffer.Bytes())
	peer.Await(t, wire.KindOffer)
	cancel()
	suite.WantError(t, call.Wait(), rpc.Canceled, suite.MayHaveRun)
	check.Eventually(t, "the stall is logged", func() bool {
		peer.Send(signal(wire.KindPong, 0, 0))
		return log.Has("without progress")
	})
	check.OK(t, buffer.Wait(suite.Context(t)))
}

func TestRequestThatWasSentBackIsSentAgain(t *testing.T) {
	peer, _, call, _ := scriptedCall(t)
	sendBack := wire.Message{Kind: wire.KindReply, ID: callID, Code: uint16(rpc.ResourceExhausted), Flags: wire.NotRun | wire.SendAgain}
	peer.Send(suite.Frame(sendBack, ""))
	check.Eventually(t, "the call comes again", func() bool { return peer.Count(wire.KindRequest) == 3 })
	peer.Send(message(wire.KindReply, callID.Next(), 0, 0))
	check.OK(t, call.Wait())
}

// A quick method whose calls become a little slow, each too short for the
// watchdog, must not run a whole packet of them one after the other.
func TestManySlowishCallsLeaveThePoller(t *testing.T) {
	s := overMemory.StrictServer(t)
	var running, ran atomic.Int32
	var overlapped atomic.Bool
	s.Handle("slowish", func(context.Context, *rpc.Request) ([]byte, error) {
		if running.Add(1) > 1 {
			overlapped.Store(true)
		}
		time.Sleep(500 * time.Microsecond)
		running.Add(-1)
		ran.Add(1)
		return nil, nil
	})
	const calls = 16
	var requests []byte
	for id := range wire.ID(calls) {
		requests = append(requests, suite.Request(id, "slowish", 0, 0, "")...)
	}
	for attempt := 1; !overlapped.Load(); attempt++ { // a timer may be late
		if attempt > 10 {
			t.Fatal("the calls ran one after the other")
		}
		rpc.MakeQuick(s.Server, "slowish")
		overMemory.DialPeer(t, s.URL, true).Send(requests)
		check.Eventually(t, "the calls have run", func() bool { return int(ran.Load()) == attempt*calls })
	}
}

func FuzzServer(f *testing.F) {
	for _, frames := range suite.BadRequests {
		f.Add(frames, signal(wire.KindCancel, 0, 0))
	}
	f.Add(suite.Request(0, "echo", wire.PayloadFollows, 500, ""), suite.Data(0, strings.Repeat("x", 500)))
	f.Add(suite.Request(0, "back", wire.OpensStream, 0, ""), suite.Join(message(wire.KindItem, 0, 0, 0), signal(wire.KindCloseSend, 0, 0)))
	f.Add(suite.Request(0, "fetch", 0, 3, "..."), wire.Chunk{Kind: wire.KindRoom, Size: 1000, NoMemory: true}.Append(nil))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		s := overMemory.StrictServer(t)
		s.HandleStream("back", suite.EchoStream)
		peer := overMemory.DialPeer(t, s.URL, true)
		peer.Send(first)
		time.Sleep(100 * time.Microsecond) // mostly enough for handlers to answer
		peer.Send(second)
		peer.Close()
		check.OK(t, s.Shutdown(suite.Context(t)))
		check.Eventually(t, "the server holds nothing", func() bool {
			stats := s.Stats()
			return stats.InFlight == 0 && stats.OpenStreams == 0 && stats.DataPoolBytes == 0 && rpc.Held(s.Server) == 0
		})
	})
}

func FuzzClient(f *testing.F) {
	for _, frames := range badReplies {
		f.Add(frames, signal(wire.KindGoAway, 0, 0))
	}
	f.Add(beginReply, signal(wire.KindWritten, callID, 500))
	f.Add(beginItem, suite.Data(streamID, strings.Repeat("x", 500)))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		peer, c, call, stream := scriptedCall(t)
		read := make(chan struct{})
		go func() {
			defer close(read)
			for _, err := range rpc.Messages(stream.Recv) {
				if err != nil {
					return
				}
			}
		}()
		peer.Send(first)
		time.Sleep(100 * time.Microsecond) // mostly enough for Rooms to be made
		peer.Send(second)
		peer.Close()
		_ = call.Wait() // it must end, in whatever way
		<-read
		check.OK(t, c.Close())
		if stats := c.Stats(); stats.Calls != 1 || stats.Streams != 1 || stats.InFlight+stats.OpenStreams+rpc.ExposedChunks(c) != 0 {
			t.Errorf("the client still holds something: %+v", stats)
		}
	})
}

// TestWireFormat holds the bytes of version 2, as docs/wire/rpc-protocol.md has them.
func TestWireFormat(t *testing.T) {
	s := overTCP.StrictServer(t)
	exchange := func(send string, want string) {
		t.Helper()
		socket, err := net.Dial("tcp", strings.TrimPrefix(s.URL, "tcp://"))
		check.OK(t, err)
		defer socket.Close()
		_, err = socket.Write([]byte(send))
		check.OK(t, err)
		got := make([]byte, len(want))
		if _, err := io.ReadFull(socket, got); err != nil || string(got) != want {
			t.Errorf("got %q, %v\nwant %q", got, err, want)
		}
	}
	const (
		start       = "GVRP\x02\x00\x00\x00" + "\x00\x04\x00\x00" + "\x00\x00\x00\x00"
		clientHello = start + "\x08\x00\x01\x00" + "\x00\x00\x10\x00" + "\x00\x00\x00\x00" + "\x00\x10\x00\x00" + "\x00\x00\x00\x00"
		serverHello = start + "\x00\x04\x00\x01" + "\x00\x00\x10\x00" + "\xe8\x03\x00\x00" + "\x00\x10\x00\x00" + "\x00\x00\x00\x00"
		request     = "\x01\x00\x04\x00" + "\x02\x00\x10\x00" + "\x04\x00\x00\x00" + "\x02\x00\x00\x00" + "\x00\x58\x47\xf8\x0d\x00\x00\x00" + "echohi"
		reply       = "\x02\x00\x00\x00" + "\x02\x00\x10\x00" + "\x00\x00\x00\x00" + "\x02\x00\x00\x00" + "\x00\x00\x00\x00\x00\x00\x00\x00" + "hi"
	)
	exchange(clientHello+request, serverHello+reply)
	exchange("GVRP\x01\x00\x00\x00", string(wire.Refusal("protocol violation: one end speaks version 1 of goverbs RPC and the other version 2; upgrade the older")))
	exchange("GET / HTTP/1.1\r\n\r\n", "GVRP\x02\x00\x37\x00protocol violation: the peer does not speak goverbs RPC")
}

func TestDialOfAMuteSocketEnds(t *testing.T) {
	mute, err := net.Listen("tcp", "127.0.0.1:0")
	check.OK(t, err)
	defer mute.Close()
	cfg := rpc.Config{RDMA: rpc.RDMAConfig{ConnectRetries: new(0), CMEventTimeout: rpc.Duration(20 * time.Millisecond)}}
	check.Eventually(t, "the handshake, and not the connect, times out", func() bool {
		_, err := overTCP.TryDial(t, "tcp://"+mute.Addr().String(), cfg)
		return strings.Contains(err.Error(), "poll_cm_event_timeout_us")
	})
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err = rpc.Dial(ctx, "TCP://"+mute.Addr().String()+"/", rpc.Config{Logger: slog.New(slog.DiscardHandler)})
	check.Is(t, err, context.DeadlineExceeded)
}

func TestBadURLs(t *testing.T) {
	s := overMemory.Serve(t, rpc.Config{})
	for _, url := range []string{"", "localhost:1", "udp://localhost:1", "tcp://", "tcp://localhost", "tcp://localhost:", "tcp://localhost:70000"} {
		_, dialErr := rpc.NewClient(url, rpc.Config{})
		if _, err := s.Listen(t.Context(), url); !errors.Is(err, rpc.ErrBadURL) || !errors.Is(dialErr, rpc.ErrBadURL) {
			t.Errorf("%q gave %v and %v", url, dialErr, err)
		}
	}
}
