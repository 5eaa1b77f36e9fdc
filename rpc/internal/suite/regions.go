package suite

// Zero copy at the server.

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
)

var regionTests = []test{
	{"RegionReplies", testRegionReplies},
	{"AfterReply", testAfterReply},
	{"Place", testPlace},
}

func wantNoCopy(t *testing.T, s *Server) {
	t.Helper()
	if n := s.Stats().DataPoolBytes; n != 0 {
		t.Errorf("the server took %d bytes of its data pool to copy through", n)
	}
}

func testRegionReplies(t *testing.T, tr Transport) {
	s := tr.Serve(t, rpc.Config{})
	cache := Pattern(600_000, 1)
	region, err := s.Register(cache) // before any connection
	check.OK(t, err)
	_, err = s.Register(cache[10:20])
	check.Says(t, err, "overlaps")
	parts := [][]byte{[]byte("header"), cache[300_000:], nil, cache[1:20_001], cache[5:6]}
	s.Handle("whole", func(context.Context, *rpc.Request) ([]byte, error) { return cache, nil })
	s.Handle("parts", func(_ context.Context, req *rpc.Request) ([]byte, error) { return req.ReplySlices(parts...), nil })
	s.Handle("small", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		return req.ReplySlices(parts[0], parts[4]), nil
	})
	s.HandleStream("whole", func(_ context.Context, _ *rpc.Request, stream rpc.ServerStream) error { return stream.Send(cache) })
	c := tr.Dial(t, s.URL, rpc.Config{})
	callAll := func() {
		for method, want := range map[string][]byte{"whole": cache, "parts": slices.Concat(parts...), "small": slices.Concat(parts[0], parts[4])} {
			if reply, err := c.Call(Context(t), method, nil, nil); err != nil || !bytes.Equal(reply, want) {
				t.Errorf("%s: a wrong reply of %d bytes: %v", method, len(reply), err)
			}
		}
		if message, err := openStream(Context(t), t, c, "whole").Recv(); err != nil || !bytes.Equal(message, cache) {
			t.Errorf("a wrong message of %d bytes: %v", len(message), err)
		}
	}
	callAll()
	wantNoCopy(t, s)
	s.Handle("added", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		return append(req.ReplySlices(parts...), '!'), nil
	})
	_, err = c.Call(Context(t), "added", nil, nil)
	check.Says(t, err, "ReplySlices")
	check.OK(t, errors.Join(region.Close(), region.Close()))
	callAll()
}

// testAfterReply scribbles on a reply as soon as it is told that it may.
func testAfterReply(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	const size = 700_000
	page := make([]byte, size)
	_, err := s.Register(page)
	check.OK(t, err)
	free := make(chan struct{}, 1)
	free <- struct{}{}
	s.Handle("read", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		<-free
		copy(page, Pattern(size, 1))
		req.AfterReply(func() {
			clear(page)
			free <- struct{}{}
		})
		if len(req.Payload) > 0 {
			panic("out of cheese")
		}
		return page, nil
	})
	read := func(c *rpc.Client, timeout time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		defer cancel()
		reply, err := c.Call(ctx, "read", nil, nil)
		if err == nil && !bytes.Equal(reply, Pattern(size, 1)) {
			t.Fatal("the reply was changed before it was sent")
		}
		return err
	}
	for timeout := 50 * time.Microsecond; read(c, timeout) != nil; timeout *= 2 {
		doomed := tr.Dial(t, s.URL, rpc.Config{})
		time.AfterFunc(timeout, func() { doomed.Close() })
		_ = read(doomed, Patience)
	}
	_, err = c.Call(Context(t), "read", []byte("panic"), nil)
	WantError(t, err, rpc.Internal, MayHaveRun)
	check.OK(t, read(c, Patience))
	<-free
}

func testPlace(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	arena := make([]byte, 500_000)
	_, err := s.Register(arena)
	check.OK(t, err)
	var lent atomic.Int32
	s.Handle("write", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		if &req.Payload[0] != &arena[1] || !bytes.Equal(req.Payload, Pattern(len(req.Payload), 1)) {
			return nil, errors.New("the payload is wrong, or elsewhere")
		}
		return nil, nil
	}, rpc.Place(func(req *rpc.Request, size int) ([]byte, func(), error) {
		lent.Add(1)
		done := func() { lent.Add(-1) }
		switch req.Metadata.Get("do") {
		case "refuse":
			return nil, done, rpc.Errorf(rpc.PermissionDenied, "not %d bytes", size)
		case "short":
			size--
		}
		return arena[1:][:size], done, nil
	}))
	write := func(ctx context.Context, size int, do string) error {
		_, err := c.Call(rpc.WithMetadata(ctx, rpc.Metadata{"do": {do}}), "write", Pattern(size, 1), nil)
		check.Eventually(t, "the memory is given back", func() bool { return s.Stats().InFlight == 0 && lent.Load() == 0 })
		return err
	}
	for _, size := range []int{10, 20_000, 499_999} {
		check.OK(t, write(Context(t), size, ""))
		WantError(t, write(Context(t), size, "refuse"), rpc.PermissionDenied, MayHaveRun)
		WantError(t, write(Context(t), size, "short"), rpc.Internal, MayHaveRun)
	}
	wantNoCopy(t, s)
	for timeout := 20 * time.Microsecond; timeout < 20*time.Millisecond; timeout *= 2 {
		ctx, cancel := context.WithTimeout(t.Context(), timeout)
		if err := write(ctx, 499_999, ""); err != nil {
			check.Is(t, err, context.DeadlineExceeded)
		}
		cancel()
		Echo(t, c, 1) // the server has seen the cancellation
		check.Eventually(t, "the memory is given back", func() bool { return s.Stats().InFlight == 0 && lent.Load() == 0 })
	}
}
