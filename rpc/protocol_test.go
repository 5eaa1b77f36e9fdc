package rpc

// Tests with a peer that is scripted, so that it can break the protocol.

import (
	"bytes"
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func patient(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	tb.Cleanup(cancel)
	return ctx
}

var (
	strictConfig = func() Config {
		e := EndpointConfig{MaxMessageSize: 1 << 20, MetadataBlockSize: 1024, Receives: 8}
		return Config{
			Client: ClientConfig{EndpointConfig: e}, Server: ServerConfig{EndpointConfig: e, MaxBufferedBytes: 128_000},
			RDMA: RDMAConfig{ConnectRetries: new(0), Spin: -1}, Logger: slog.New(slog.DiscardHandler),
		}
	}()
	plainHello = hello{blockSize: 1024, receives: 256, calls: 8, maxMessage: 1 << 20, allowance: 1 << 20}
)

func echoServer(tb testing.TB, url string, cfg Config) (*Server, string) {
	s, err := NewServer(cfg)
	must(tb, err)
	tb.Cleanup(func() { must(tb, s.Close()) })
	s.Handle("echo", func(_ context.Context, req *Request) ([]byte, error) { return req.Payload, nil })
	l, err := s.Listen(patient(tb), url)
	must(tb, err)
	return s, l.URL()
}

// A scriptedPeer is one end of a mem:// link, with no engine.
type scriptedPeer struct{ link }

func openScripted(tb testing.TB, l link) scriptedPeer {
	_, err := l.open(16, plainHello.receives)
	must(tb, err)
	block := span{&region{buf: make([]byte, 1024)}, 0, 1024}
	must(tb, l.receive(slices.Repeat([]span{block}, plainHello.receives)))
	return scriptedPeer{l}
}

func scriptedClient(tb testing.TB, url string) scriptedPeer {
	d, _ := memNetwork{}.newDialer(strings.TrimPrefix(url, "mem://"), netip.Addr{}, RDMAConfig{})
	l, err := d.dial(patient(tb))
	must(tb, err)
	peer := openScripted(tb, l)
	_, err = l.connect(patient(tb), plainHello.encode())
	must(tb, err)
	return peer
}

// scriptedServer returns a client whose first call, with the id firstID, has
// been sent to the peer.
func scriptedServer(tb testing.TB) (scriptedPeer, *Client, *Call) {
	listener, err := memNetwork{}.listen(patient(tb), "scripted:0", nil)
	must(tb, err)
	defer listener.close() //nolint:errcheck // it can't fail
	peers := make(chan scriptedPeer, 1)
	go func() {
		l, _ := listener.accept(context.Background())
		peers <- openScripted(tb, l)
		_ = l.accept(context.Background(), plainHello.encode())
	}()
	c, err := Dial(patient(tb), "mem://"+listener.address(), strictConfig)
	must(tb, err)
	call := &Call{Method: "echo"}
	c.Go(context.Background(), call)
	peer := <-peers
	_, err = peer.wait(make([]event, 1))
	must(tb, err)
	return peer, c, call
}

const firstID = 1 << 16

func (p scriptedPeer) send(packet []byte) {
	_ = p.post([]op{{local: span{&region{buf: packet}, 0, len(packet)}}})
}

func (p scriptedPeer) awaitEnd() {
	for {
		if _, err := p.wait(make([]event, 8)); err != nil {
			return
		}
	}
}

func encode(f frame, body string) []byte {
	b := make([]byte, frameSize)
	f.put(b)
	return append(b, body...)
}

func packetOf(frames ...[]byte) []byte {
	return append(make([]byte, packetHeaderSize), bytes.Join(frames, nil)...)
}

const aMinute = 60_000_000

var (
	beginRequest = encode(frame{kind: frameBegin, short: 4, word: 4, size: 500, wide: aMinute}, "")
	methodChunk  = encode(frame{kind: frameData, size: 4}, "echo")
	beginReply   = encode(frame{kind: frameBegin, id: firstID, size: 500}, "")

	badForBoth = map[string][]byte{
		"a short packet":      {1, 2},
		"a short frame":       packetOf(make([]byte, 10)),
		"an unknown kind":     packetOf(encode(frame{kind: 99, id: firstID}, "")),
		"invented credits":    {200, 0, 0, 0},
		"a length that lies":  packetOf(encode(frame{kind: frameMessage, id: firstID, short: 4, word: 4, size: 1<<32 - 1}, "echo")),
		"an invented release": packetOf(encode(frame{kind: frameRelease, size: 1}, "")),
		"too large a payload": packetOf(encode(frame{kind: frameBegin, id: firstID, flags: flagAsk, short: 4, word: 4, size: 1<<20 + 1}, "")),
		"too much metadata":   packetOf(encode(frame{kind: frameBegin, id: firstID, flags: flagAsk, short: 4, word: 1 << 20}, "")),
		"broken metadata":     packetOf(encode(frame{kind: frameMessage, id: firstID, short: 4, word: 6}, "echo\xff\xff")),
		"an empty begin":      packetOf(encode(frame{kind: frameBegin, id: firstID}, "")),
		"a missing checksum":  packetOf(encode(frame{kind: frameOffer, flags: flagSum, size: 1}, "")),
		"an empty chunk":      packetOf(encode(frame{kind: frameData}, "")),
	}
	badRequests = map[string][]byte{
		"a method beyond the head": packetOf(encode(frame{kind: frameMessage, short: 5, word: 4}, "echo")),
		"no method":                packetOf(encode(frame{kind: frameMessage}, "")),
		"a slot beyond the limit":  packetOf(encode(frame{kind: frameMessage, id: 8, short: 4, word: 4}, "echo")),
		"a slot in use":            packetOf(beginRequest, beginRequest),
		"beyond the allowance":     packetOf(encode(frame{kind: frameBegin, short: 4, word: 4, size: 2000}, "")),
		"an offer of the head":     packetOf(beginRequest, encode(frame{kind: frameOffer, size: 4}, "")),
		"a chunk across the head":  packetOf(beginRequest, encode(frame{kind: frameData, size: 5}, "echo!")),
		"a chunk beyond the end":   packetOf(beginRequest, methodChunk, encode(frame{kind: frameOffer, size: 501}, "")),
		"a key that lies":          packetOf(beginRequest, methodChunk, encode(frame{kind: frameOffer, size: 500}, "")),
		"a server's frame":         packetOf(encode(frame{kind: frameGoAway}, "")),
	}
	badReplies = map[string][]byte{
		"an old call's reply":    packetOf(encode(frame{kind: frameMessage, id: 0}, "")),
		"no such slot":           packetOf(encode(frame{kind: frameMessage, id: firstID + 1}, "")),
		"two replies":            packetOf(beginReply, beginReply),
		"an abort unasked":       packetOf(encode(frame{kind: frameAbort, id: firstID}, "")),
		"a chunk beyond the end": packetOf(beginReply, encode(frame{kind: frameOffer, id: firstID, size: 501}, "")),
		"a key that lies":        packetOf(beginReply, encode(frame{kind: frameOffer, id: firstID, size: 500}, "")),
	}
)

func TestBadPacketClosesThatConnectionAlone(t *testing.T) {
	s, url := echoServer(t, "mem://test:0", strictConfig)
	bystander, err := Dial(patient(t), url, strictConfig)
	must(t, err)
	defer bystander.Close()
	for _, packets := range []map[string][]byte{badForBoth, badRequests} {
		for name, packet := range packets {
			peer := scriptedClient(t, url)
			peer.send(packet)
			start := time.Now()
			if peer.awaitEnd(); time.Since(start) >= time.Duration(s.endpoint.KeepaliveTimeout) {
				t.Errorf("%s was taken", name)
			}
			must(t, peer.close())
		}
	}
	if _, err := bystander.Call(patient(t), "echo", make([]byte, 100_000), nil); err != nil || bystander.Stats().Connects != 1 {
		t.Errorf("another client suffered: %v", err)
	}
}

func TestBadReplyFailsTheCall(t *testing.T) {
	for _, packets := range []map[string][]byte{badForBoth, badReplies} {
		for name, packet := range packets {
			peer, c, call := scriptedServer(t)
			peer.send(packet)
			if err := call.Wait(); CodeOf(err) != Unavailable || !errors.Is(err, errProtocol) && name != "a key that lies" {
				t.Errorf("%s gave %v", name, err)
			}
			must(t, errors.Join(c.Close(), peer.close()))
		}
	}
}

func TestSilentPeer(t *testing.T) {
	cfg := strictConfig
	cfg.Server.KeepaliveTimeout = Duration(minKeepalive)
	s, url := echoServer(t, "mem://test:0", cfg)
	peer := scriptedClient(t, url)
	peer.awaitEnd()
	must(t, errors.Join(peer.close(), s.Close()))
	if stats := s.Stats(); stats.ConnectionFailures != 1 || stats.Sends == 0 {
		t.Errorf("an idle, silent client was not pinged and dropped: %+v", stats)
	}
}

// A quick method whose calls become a little slow, each too short for the
// watchdog, must not run a whole packet of them one after the other.
func TestManySlowishCallsLeaveTheDriver(t *testing.T) {
	s, url := echoServer(t, "mem://test:0", strictConfig)
	var running, ran atomic.Int32
	var overlapped atomic.Bool
	s.Handle("nap", func(context.Context, *Request) ([]byte, error) {
		if running.Add(1) > 1 {
			overlapped.Store(true)
		}
		time.Sleep(watchdogInterval / 2)
		running.Add(-1)
		ran.Add(1)
		return nil, nil
	})
	var requests [][]byte
	for id := range uint32(plainHello.calls) {
		requests = append(requests, encode(frame{kind: frameMessage, id: id, short: 3, word: 3, wide: aMinute}, "nap"))
	}
	for attempt := 0; !overlapped.Load(); attempt++ { // a timer may be late
		if attempt == 10 {
			t.Fatal("the calls ran one after the other")
		}
		(*s.methods.Load())["nap"].probation.Store(0)
		peer := scriptedClient(t, url)
		peer.send(packetOf(requests...))
		for ctx := patient(t); int(ran.Load()) < (attempt+1)*len(requests); time.Sleep(time.Millisecond) {
			must(t, ctx.Err())
		}
		must(t, peer.close())
	}
}

func TestProbation(t *testing.T) {
	const quick, middling, slow = quickHandler, 2 * quickHandler, 2 * slowHandler
	for _, test := range []struct {
		runs []time.Duration
		want bool
	}{
		{[]time.Duration{middling}, true},
		{[]time.Duration{middling, middling, middling}, false},
		{[]time.Duration{slow, quick}, false},
		{slices.Repeat([]time.Duration{middling, quick}, 8), false},
		{append([]time.Duration{slow}, slices.Repeat([]time.Duration{quick}, shortProbation)...), true},
	} {
		var m method
		for _, took := range append(slices.Repeat([]time.Duration{quick}, 100), test.runs...) {
			m.observe(took)
		}
		if m.quick() != test.want {
			t.Errorf("after %v, quick is %v", test.runs, m.quick())
		}
	}
}

func addSeeds(f *testing.F, seeds ...map[string][]byte) {
	for _, packets := range seeds {
		for _, packet := range packets {
			f.Add(packet, packetOf(encode(frame{kind: frameCancel}, "")))
		}
	}
}

// play sends two packets that fit a receive, and waits until they are handled.
func (p scriptedPeer) play(first, second []byte) {
	p.send(first[:min(len(first), 1024)])
	p.send(second[:min(len(second), 1024)])
	p.send(nil)
	p.awaitEnd()
}

func FuzzServer(f *testing.F) {
	addSeeds(f, badForBoth, badRequests)
	f.Add(packetOf(beginRequest, methodChunk), packetOf(encode(frame{kind: frameData, size: 500}, strings.Repeat("x", 500))))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		s, url := echoServer(t, "mem://test:0", strictConfig)
		peer := scriptedClient(t, url)
		peer.play(first, second)
		must(t, errors.Join(peer.close(), s.Shutdown(patient(t))))
		if stats := s.Stats(); stats.InFlight+stats.MetadataPoolBytes+stats.DataPoolBytes+s.memory.used != 0 {
			t.Errorf("the server still holds something: %+v", stats)
		}
	})
}

func FuzzClient(f *testing.F) {
	addSeeds(f, badForBoth, badReplies)
	f.Fuzz(func(t *testing.T, first, second []byte) {
		peer, c, call := scriptedServer(t)
		peer.play(first, second)
		must(t, errors.Join(c.Close(), peer.close()))
		_ = call.Wait() // it must end, in whatever way
		if stats := c.Stats(); stats.Calls != 1 || stats.InFlight+stats.MetadataPoolBytes+stats.DataPoolBytes != 0 {
			t.Errorf("the client still holds something: %+v", stats)
		}
	})
}

func FuzzHello(f *testing.F) {
	f.Add(plainHello.encode())
	f.Add(encodeRefusal("full"))
	f.Fuzz(func(t *testing.T, b []byte) {
		if h, err := parseHello(b); err == nil && !bytes.Equal(h.encode(), b[:helloSize]) {
			t.Errorf("%x came back as %x", b, h.encode())
		}
	})
}

func FuzzMetadata(f *testing.F) {
	f.Add([]byte("\x01\x00k\x02\x00v1\x01\x00k\x00\x00"))
	f.Fuzz(func(t *testing.T, b []byte) {
		md, err := parseMetadata(b)
		if err != nil || len(b) > maxMetadataSize {
			return
		}
		encoded, _ := appendMetadata(nil, md)
		if again, err := parseMetadata(encoded); err != nil || len(encoded) != len(b) || !reflect.DeepEqual(md, again) {
			t.Errorf("%q came back as %q, %v", md, again, err)
		}
	})
}

// TestWireFormat holds the bytes of version 1, as docs/rpc-protocol.md has them.
func TestWireFormat(t *testing.T) {
	_, url := echoServer(t, "tcp://127.0.0.1:0", strictConfig)
	exchange := func(send string, want string) {
		t.Helper()
		socket, err := net.Dial("tcp", strings.TrimPrefix(url, "tcp://"))
		must(t, err)
		defer socket.Close()
		_, err = socket.Write([]byte(send))
		must(t, err)
		got := make([]byte, len(want))
		if _, err := io.ReadFull(socket, got); err != nil || string(got) != want {
			t.Errorf("got %q, %v\nwant %q", got, err, want)
		}
	}
	const (
		clientHello = "GVRP\x01\x00\x00\x00" + "\x00\x04\x00\x00" + "\x10\x00\x08\x00" + "\x00\x00\x10\x00" + "\x00\x00\x00\x00" + "\x00\x00\x00\x00"
		serverHello = "GVRP\x01\x00\x00\x00" + "\x00\x04\x00\x00" + "\x08\x00\x00\x04" + "\x00\x00\x10\x00" + "\xe8\x03\x00\x00" + "\x00\x00\x00\x00"
		request     = "\x22\x00\x00\x00" + "\x00\x00\x00\x00" +
			"\x01\x00\x04\x00" + "\x02\x00\x01\x00" + "\x04\x00\x00\x00" + "\x02\x00\x00\x00" + "\x00\x87\x93\x03\x00\x00\x00\x00" + "echohi"
		reply = "\x1e\x00\x00\x00" + "\x01\x00\x00\x00" +
			"\x01\x00\x00\x00" + "\x02\x00\x01\x00" + "\x00\x00\x00\x00" + "\x02\x00\x00\x00" + "\x00\x00\x00\x00\x00\x00\x00\x00" + "hi"
	)
	exchange(clientHello+request, serverHello+reply)
	exchange("GVRP\x02\x00\x00\x00", string(encodeRefusal("protocol violation: protocol version 2 was offered, and only 1 is supported")))
	exchange("GET / HTTP/1.1\r\n\r\n", "GVRP\x01\x00\x37\x00protocol violation: the peer does not speak goverbs RPC")
}

// TestChecksum follows docs/rpc-protocol.md step by step.
func TestChecksum(t *testing.T) {
	data := []byte(strings.Repeat("0123456789abcdefg", 5))
	for n := range data {
		want := uint64(n)
		for at := 0; at < n; {
			word, size := uint64(data[at]), 1
			if at < n/32*32 {
				word, size = le.Uint64(data[at:]), 8
			}
			want ^= word
			want = (want<<29 | want>>35) * 0x9e3779b97f4a7c15
			at += size
		}
		if got := checksum(data[:n]); got != want {
			t.Errorf("%d bytes give %#x, want %#x", n, got, want)
		}
	}
}

func TestDialOfAMuteSocketEnds(t *testing.T) {
	mute, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer mute.Close()
	cfg := strictConfig
	cfg.RDMA.CMEventTimeout = Duration(20 * time.Millisecond)
	if _, err := Dial(patient(t), "tcp://"+mute.Addr().String(), cfg); err == nil || !strings.Contains(err.Error(), "poll_cm_event_timeout_us") {
		t.Errorf("got %v", err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if _, err := Dial(ctx, "TCP://"+mute.Addr().String()+"/", Config{}); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

func TestBadURLs(t *testing.T) {
	s, _ := echoServer(t, "mem://test:0", strictConfig)
	for _, url := range []string{"", "localhost:1", "udp://localhost:1", "tcp://", "tcp://localhost", "tcp://localhost:", "tcp://localhost:70000"} {
		_, dialErr := Dial(t.Context(), url, Config{})
		if _, err := s.Listen(t.Context(), url); !errors.Is(err, ErrBadURL) || !errors.Is(dialErr, ErrBadURL) {
			t.Errorf("%q gave %v and %v", url, dialErr, err)
		}
	}
}
