package suite

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
)

var streamTests = []test{
	{"StreamSizes", testStreamSizes},
	{"StreamsShareSends", testStreamsShareSends},
	{"StreamMetadata", testStreamMetadata},
	{"StreamStoppedReader", testStreamStoppedReader},
	{"StreamCancel", testStreamCancel},
	{"StreamDeadline", testStreamDeadline},
	{"StreamCut", testStreamCut},
	{"StreamFailures", testStreamFailures},
	{"StreamLimit", testStreamLimit},
	{"StreamShutdown", testStreamShutdown},
	{"StreamInterceptors", testStreamInterceptors},
	{"TypedStreams", testTypedStreams},
}

// EchoStream sends each message back.
func EchoStream(_ context.Context, _ *rpc.Request, stream rpc.ServerStream) error {
	for message, err := range rpc.Messages(stream.Recv) {
		if err == nil {
			err = stream.Send(message)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func waitForEnd(ctx context.Context, _ *rpc.Request, _ rpc.ServerStream) error {
	<-ctx.Done()
	return nil
}

func openStream(ctx context.Context, t *testing.T, c *rpc.Client, method string) rpc.ClientStream {
	t.Helper()
	stream, err := c.OpenStream(ctx, method)
	check.OK(t, err)
	return stream
}

// echoAll sends messages of the given sizes, and checks all that come back
// only at the end.
func echoAll(t *testing.T, stream rpc.ClientStream, sizes []int) {
	var sender sync.WaitGroup
	defer sender.Wait()
	sender.Go(func() {
		for i, size := range sizes {
			message := Pattern(size, uint64(i))
			if err := stream.Send(message); err != nil {
				t.Errorf("sending %d bytes: %v", size, err)
			}
			clear(message)
		}
		_ = stream.CloseSend()
	})
	var received [][]byte
	for message, err := range rpc.Messages(stream.Recv) {
		if err != nil {
			t.Error(err)
		}
		received = append(received, message)
	}
	for i, size := range sizes {
		if len(received) != len(sizes) || !bytes.Equal(received[i], Pattern(size, uint64(i))) {
			t.Errorf("message %d of %d is wrong, or missing", i, len(received))
			return
		}
	}
}

func testStreamSizes(t *testing.T, tr Transport) {
	// The last two are beyond the server's window, and then the client's.
	sizes := []int{0, 1, 9192, 9193, 0, 100_000, 5, 20_000, 20_000, 600_000, 7}
	if !tr.Emulated || !testing.Short() {
		sizes = append(sizes, 4<<20+1, 3)
	}
	s, c := tr.Pair(t, rpc.Config{})
	s.HandleStream("echo", EchoStream)
	var all sync.WaitGroup
	for _, sizes := range [][]int{sizes, sizes[:9], sizes[:9]} {
		stream := openStream(Context(t), t, c, "echo")
		all.Go(func() { echoAll(t, stream, sizes) })
	}
	Echo(t, c, 20_000)
	all.Wait()
	n := uint64(len(sizes) + 18)
	for _, stats := range []rpc.Stats{c.Stats(), s.Stats()} {
		if stats.Streams != 3 || stats.StreamErrors != 0 || stats.OpenStreams != 0 || stats.MessagesSent != n || stats.MessagesReceived != n || stats.Calls != 1 {
			t.Errorf("want 3 streams with %d messages each way, and a call: %+v", n, stats)
		}
	}
}

func testStreamsShareSends(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	s.HandleStream("echo", EchoStream)
	sizes := make([]int, tr.load(40_000))
	for i := range sizes {
		sizes[i] = i % 128
	}
	check.Eventually(t, "messages share Sends", func() bool {
		before := c.Stats().Sends
		echoAll(t, openStream(Context(t), t, c, "echo"), sizes)
		return c.Stats().Sends-before < uint64(len(sizes)/2) || t.Failed()
	})
}

func testStreamMetadata(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	s.HandleStream("mirror", func(_ context.Context, req *rpc.Request, stream rpc.ServerStream) error {
		req.ReplyMetadata = req.Metadata
		if err := stream.SendHeader(req.Metadata); err != nil {
			return err
		}
		if _, err := stream.Recv(); !errors.Is(err, io.EOF) || stream.SendHeader(nil) == nil {
			return fmt.Errorf("the end was %w, or a second header was taken", err)
		}
		return errors.Join(stream.Send([]byte("last")), rpc.Errorf(rpc.Aborted, "%s", strings.Repeat("why", 5000)))
	})
	for _, md := range []rpc.Metadata{nil, {"k": {"v", "w"}}, {"token": {strings.Repeat("t", 60_000)}}} {
		stream := openStream(rpc.WithMetadata(Context(t), md), t, c, "mirror")
		header, err := stream.Header() // while the handler waits
		check.OK(t, errors.Join(err, stream.CloseSend()))
		WantError(t, stream.Send(nil), rpc.FailedPrecondition, NotSent)
		last, err := stream.Recv()
		check.OK(t, err)
		_, err = stream.Recv()
		WantError(t, err, rpc.Aborted, MayHaveRun)
		if string(last) != "last" || !reflect.DeepEqual(header, md) || !reflect.DeepEqual(stream.Trailer(), md) {
			t.Errorf("got %q, the header %.40q and the trailer %.40q", last, header, stream.Trailer())
		}
	}
}

// awaitStill waits until a counter has begun to grow, and has then stopped.
func awaitStill(t *testing.T, counter *atomic.Int64) int64 {
	var last int64
	check.Eventually(t, "the sender is held up", func() bool {
		time.Sleep(100 * time.Millisecond)
		before := last
		last = counter.Load()
		return last > 0 && last == before
	})
	return last
}

func testStreamStoppedReader(t *testing.T, tr Transport) {
	const size, messages, clientWindow, serverWindow = 50_000, 100, 4 << 20, 512 << 10
	s, c := tr.Pair(t, rpc.Config{})
	var serverSent, clientSent atomic.Int64
	flood := func(send func([]byte) error, sent *atomic.Int64) error {
		for range messages {
			if err := send(make([]byte, size)); err != nil {
				return err
			}
			sent.Add(size)
		}
		return nil
	}
	s.HandleStream("flood", func(_ context.Context, _ *rpc.Request, stream rpc.ServerStream) error {
		return flood(stream.Send, &serverSent)
	})
	s.HandleStream("echo", EchoStream)
	stream := openStream(Context(t), t, c, "flood")
	done := make(chan error)
	go func() { done <- flood(stream.Send, &clientSent) }()
	if server, client := awaitStill(t, &serverSent), awaitStill(t, &clientSent); server > clientWindow || client > serverWindow {
		t.Errorf("the server sent %d bytes and the client %d, which nobody read", server, client)
	}
	Echo(t, c, 100_000)
	echoAll(t, openStream(Context(t), t, c, "echo"), []int{10, 100_000})
	received := 0
	for _, err := range rpc.Messages(stream.Recv) {
		check.OK(t, err)
		received++
	}
	if err := <-done; received != messages || !errors.Is(err, io.EOF) {
		t.Errorf("%d messages came, and the sender ended with %v", received, err)
	}
}

func testStreamCancel(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	ended := make(chan error, 1)
	s.HandleStream("echo", func(ctx context.Context, req *rpc.Request, stream rpc.ServerStream) error {
		err := EchoStream(ctx, req, stream)
		<-ctx.Done()
		ended <- err
		return nil
	})
	// At every stage of large messages in both directions.
	for round := range 12 {
		ctx, cancel := context.WithCancel(Context(t))
		stream := openStream(ctx, t, c, "echo")
		var sender sync.WaitGroup
		sender.Go(func() {
			for stream.Send(Pattern(30_000<<(round%6), 0)) == nil {
				continue
			}
		})
		time.AfterFunc(100*time.Microsecond<<(round/2), cancel)
		for message, err := range rpc.Messages(stream.Recv) {
			if err != nil {
				WantError(t, err, rpc.Canceled, MayHaveRun)
			} else if !bytes.Equal(message, Pattern(30_000<<(round%6), 0)) {
				t.Fatal("a wrong message")
			}
		}
		sender.Wait()
		check.Is(t, <-ended, context.Canceled)
	}
	stream := openStream(Context(t), t, c, "echo")
	check.OK(t, stream.Close())
	check.Is(t, <-ended, context.Canceled)
	Echo(t, c, 300_000)
	check.Eventually(t, "the streams have ended", func() bool { return s.Stats().OpenStreams == 0 })
	if stats := c.Stats(); stats.Connects != 1 || stats.StreamErrors != 13 {
		t.Errorf("want one connection and 13 failed streams: %+v", stats)
	}
}

func testStreamDeadline(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, Both(rpc.EndpointConfig{Timeout: ms(20)}))
	ended := make(chan error, 1)
	s.HandleStream("wait", func(ctx context.Context, _ *rpc.Request, stream rpc.ServerStream) error {
		if _, has := ctx.Deadline(); !has {
			time.Sleep(100 * time.Millisecond)
			return ctx.Err()
		}
		_, _ = stream.Recv()
		<-ctx.Done()
		ended <- ctx.Err()
		return nil
	})
	if _, err := openStream(t.Context(), t, c, "wait").Recv(); !errors.Is(err, io.EOF) {
		t.Errorf("a stream without a deadline ended with %v", err)
	}
	for timeout := 50 * time.Millisecond; ; timeout *= 2 {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		if stream, err := c.OpenStream(ctx, "wait"); err == nil {
			_, err = stream.Recv()
			WantError(t, err, rpc.DeadlineExceeded, MayHaveRun)
			check.Is(t, <-ended, context.DeadlineExceeded)
			return
		}
	}
}

func testStreamCut(t *testing.T, tr Transport) {
	for _, side := range []string{"server", "client"} {
		s, c := tr.Pair(t, rpc.Config{})
		ended := make(chan error, 1)
		s.HandleStream("echo", func(ctx context.Context, req *rpc.Request, stream rpc.ServerStream) error {
			ended <- EchoStream(ctx, req, stream)
			return nil
		})
		stream := openStream(Context(t), t, c, "echo")
		check.OK(t, stream.Send(nil))
		_, err := stream.Recv()
		check.OK(t, err)
		want := rpc.Unavailable
		if side == "server" {
			check.OK(t, s.Close())
		} else {
			check.OK(t, c.Close())
			want = rpc.Canceled
		}
		_, err = stream.Recv()
		WantError(t, err, want, MayHaveRun)
		if handlers := <-ended; handlers == nil || errors.Is(handlers, io.EOF) || errors.Is(err, io.EOF) {
			t.Errorf("closing the %s read as a clean end: %v, %v", side, handlers, err)
		}
	}
}

func testStreamFailures(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, Both(rpc.EndpointConfig{MaxMessageSize: 1000}))
	s.HandleStream("panic", func(context.Context, *rpc.Request, rpc.ServerStream) error { panic("out of cheese") })
	s.HandleStream("eof", func(context.Context, *rpc.Request, rpc.ServerStream) error { return io.EOF })
	s.HandleStream("back", EchoStream)
	for method, want := range map[string]rpc.Code{"absent": rpc.Unimplemented, "sink": rpc.Unimplemented, "panic": rpc.Internal, "eof": rpc.Unknown} {
		stream := openStream(Context(t), t, c, method)
		_, err := stream.Header()
		WantError(t, err, want, MayHaveRun)
		WantError(t, stream.Send(nil), want, MayHaveRun)
		if _, err = stream.Recv(); errors.Is(err, io.EOF) {
			t.Errorf("%s read as a clean end", method)
		}
	}
	_, err := c.Call(Context(t), "back", nil, nil)
	check.Says(t, err, "is a stream")
	stream := openStream(Context(t), t, c, "back")
	WantError(t, stream.Send(make([]byte, 1001)), rpc.ResourceExhausted, NotSent)
	echoAll(t, stream, []int{1000})
}

func testStreamLimit(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{Server: rpc.ServerConfig{MaxStreamsPerConnection: 2, MaxCallsPerConnection: 1, MaxHandlers: 1}})
	s.HandleStream("wait", waitForEnd)
	first := openStream(Context(t), t, c, "wait")
	openStream(Context(t), t, c, "wait")
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Millisecond)
	defer cancel()
	_, err := c.OpenStream(ctx, "wait")
	WantError(t, err, rpc.DeadlineExceeded, NotSent)
	opened := make(chan error)
	go func() {
		_, err := c.OpenStream(Context(t), "wait")
		opened <- err
	}()
	Echo(t, c, 10)
	check.OK(t, errors.Join(first.Close(), <-opened))
}

func testStreamShutdown(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, noRetries)
	s.HandleStream("echo", EchoStream)
	stream := openStream(Context(t), t, c, "echo")
	check.Eventually(t, "the stream is open", func() bool { return s.Stats().OpenStreams == 1 })
	done := make(chan error, 1)
	go func() { done <- s.Shutdown(Context(t)) }()
	check.Eventually(t, "the client is told", func() bool { return c.State() != rpc.Ready })
	if len(done) > 0 {
		t.Fatal("Shutdown returned while a stream was open")
	}
	echoAll(t, stream, []int{10, 100_000})
	check.OK(t, <-done)
}

type suffixClient struct {
	rpc.ClientStream
	suffix string
}

func (s suffixClient) Send(message []byte) error {
	return s.ClientStream.Send(append(message, s.suffix...))
}

type suffixServer struct {
	rpc.ServerStream
	suffix string
}

func (s suffixServer) Send(message []byte) error {
	return s.ServerStream.Send(append(message, s.suffix...))
}

func testStreamInterceptors(t *testing.T, tr Transport) {
	var cfg rpc.Config
	for _, name := range []string{"a", "b"} {
		cfg.Client.StreamInterceptors = append(cfg.Client.StreamInterceptors, func(ctx context.Context, method string, next rpc.StreamOpener) (rpc.ClientStream, error) {
			stream, err := next(ctx, method)
			return suffixClient{stream, name}, err
		})
		cfg.Server.StreamInterceptors = append(cfg.Server.StreamInterceptors, func(ctx context.Context, req *rpc.Request, stream rpc.ServerStream, next rpc.StreamHandler) error {
			if req.Method == "absent" {
				return rpc.Errorf(rpc.Unauthenticated, "who?")
			}
			return next(ctx, req, suffixServer{stream, strings.ToUpper(name)})
		})
	}
	s, c := tr.Pair(t, cfg)
	s.HandleStream("echo", EchoStream)
	stream := openStream(Context(t), t, c, "echo")
	check.OK(t, stream.Send(nil))
	if message, err := stream.Recv(); err != nil || string(message) != "abBA" {
		t.Errorf("got %q, %v; want abBA", message, err)
	}
	_, err := openStream(Context(t), t, c, "absent").Recv()
	WantError(t, err, rpc.Unauthenticated, MayHaveRun)
}

func testTypedStreams(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	count := rpc.JSONStream[int, string]("count")
	count.Handle(s.Server, func(ctx context.Context, stream *rpc.TypedServerStream[int, string]) error {
		for limit, err := range stream.All() {
			for i := 0; err == nil && i < *limit; i++ {
				err = stream.Send(new(fmt.Sprint(rpc.RequestOf(ctx).Metadata.Get("prefix"), i)))
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
	ctx := rpc.WithMetadata(Context(t), rpc.Metadata{"prefix": {"#"}})
	for limit, want := range map[int]string{3: "#0#1#2", 1 << 40: "#0#1#2#3"} {
		got := ""
		for word, err := range count.Range(ctx, c, &limit) {
			check.OK(t, err)
			got += *word
			if *word == "#3" {
				break
			}
		}
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	check.Eventually(t, "leaving the loop has ended the handler", func() bool { return s.Stats().OpenStreams == 0 })
	var last error
	for _, last = range rpc.JSONStream[string, string]("count").Range(ctx, c, nil) {
		continue
	}
	WantError(t, last, rpc.InvalidArgument, MayHaveRun)
}
