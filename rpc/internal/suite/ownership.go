package suite

// What a handler is given is its own, and no call sees another's bytes.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/race"
)

var ownershipTests = []test{
	{"KeptRequests", testKeptRequests},
	{"ReplyBufferIsZeros", testReplyBufferIsZeros},
	{"TwoReplyBuffers", testTwoReplyBuffers},
	{"AliasingCodec", testAliasingCodec},
	{"InterceptorsMemory", testInterceptorsMemory},
	{"BorrowedIsPoisoned", testBorrowedIsPoisoned},
}

var keptSizes = []int{1, 64, 65, 4096, 16 << 10, 100_000}

func testKeptRequests(t *testing.T, tr Transport) {
	type keptCall struct {
		ctx   context.Context
		req   *rpc.Request
		reply []byte
	}
	s, c := tr.Pair(t, rpc.Config{})
	const calls = 24
	kept := make(chan keptCall, calls)
	keep := func(ctx context.Context, req *rpc.Request) ([]byte, error) {
		reply := append(req.ReplyBuffer(100)[:0], req.Method...)
		kept <- keptCall{ctx, req, reply}
		return reply, nil
	}
	s.Handle("keep0", keep)
	s.Handle("keep1", keep)
	clients := []*rpc.Client{c, tr.Dial(t, s.URL, rpc.Config{})}
	payload := func(i int) []byte { return Pattern(keptSizes[i%len(keptSizes)], uint64(i)) }
	for i := range calls {
		ctx, cancel := context.WithTimeout(rpc.WithMetadata(t.Context(), rpc.Metadata{"call": {fmt.Sprint(i)}}), time.Duration(i+1)*time.Hour)
		_, err := clients[i/12].Call(ctx, fmt.Sprint("keep", i%2), payload(i), nil)
		cancel()
		check.OK(t, err)
	}
	running := Go(Context(t), clients[1], "hold", Pattern(64, 99))
	s.AwaitHeld(t, 1)
	for i := range calls {
		k, method := <-kept, fmt.Sprint("keep", i%2)
		if !bytes.Equal(k.req.Payload, payload(i)) || k.req.Method != method || k.req.Metadata.Get("call") != fmt.Sprint(i) || string(k.reply) != method {
			t.Errorf("request %d, of %d bytes, has changed", i, len(k.req.Payload))
		}
		deadline, _ := k.ctx.Deadline()
		if left := time.Until(deadline).Round(time.Hour); !errors.Is(k.ctx.Err(), context.Canceled) || left != time.Duration(i+1)*time.Hour {
			t.Errorf("context %d has the error %v, and %v left", i, k.ctx.Err(), left)
		}
		<-k.ctx.Done()
		clear(k.req.ReplyBuffer(100_000))
	}
	letGo(t, s, []*rpc.Call{running})
}

func testReplyBufferIsZeros(t *testing.T, tr Transport) {
	s, secretive := tr.Pair(t, rpc.Config{})
	other := tr.Dial(t, s.URL, rpc.Config{})
	short := func(_ context.Context, req *rpc.Request) ([]byte, error) {
		reply := req.ReplyBuffer(len(req.Payload))
		if req.Payload[0] != 0 {
			copy(reply, req.Payload)
		}
		return reply, nil
	}
	s.Handle("owned", short)
	s.Handle("borrowed", short, rpc.Borrowed)
	for _, method := range []string{"owned", "borrowed"} {
		for _, size := range keptSizes {
			for _, c := range []*rpc.Client{secretive, other} {
				_, err := secretive.Call(Context(t), method, bytes.Repeat([]byte("S"), size), nil)
				check.OK(t, err)
				if reply, err := c.Call(Context(t), method, make([]byte, size), nil); err != nil || !bytes.Equal(reply, make([]byte, size)) {
					t.Fatalf("%s: a ReplyBuffer of %d bytes was not zeros: %v", method, size, err)
				}
			}
		}
	}
}

func testTwoReplyBuffers(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	s.Handle("two", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		head, body := append(req.ReplyBuffer(4)[:0], "HEAD"...), append(req.ReplyBuffer(4)[:0], "body"...)
		req.AfterReply(func() { panic("out of cheese") })
		return req.ReplySlices(head, body), nil
	}, rpc.Borrowed)
	if reply, err := c.Call(Context(t), "two", nil, nil); err != nil || string(reply) != "HEADbody" {
		t.Errorf("got %q, %v", reply, err)
	}
	check.Eventually(t, "the panic after the reply is contained", func() bool { return s.Stats().Panics == 1 })
}

// aliasCodec keeps what it decodes, and fills only half of what it encodes into.
type aliasCodec struct{}

func (aliasCodec) Marshal(value *[]byte, buffer func(int) []byte) ([]byte, error) {
	data := buffer(len(*value))
	copy(data, (*value)[:len(data)/2])
	return data, nil
}

func (aliasCodec) Unmarshal(data []byte, value *[]byte) error {
	*value = data
	return nil
}

func testAliasingCodec(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	method := rpc.Method[[]byte, []byte]{Name: "alias", Request: aliasCodec{}, Reply: aliasCodec{}}
	sizes := []int{40_000, 30_000, 4000, 3000, 40, 30}
	requests := make(chan []byte, len(sizes))
	method.Handle(s.Server, func(_ context.Context, in *[]byte) (*[]byte, error) {
		requests <- *in
		return in, nil
	})
	var replies [][]byte
	for _, size := range sizes {
		reply, err := method.Call(Context(t), c, new(Pattern(size, 1)))
		check.OK(t, err)
		replies = append(replies, *reply)
	}
	for i, size := range sizes {
		want := append(Pattern(size, 1)[:size/2], make([]byte, size/2)...)
		if request := <-requests; !bytes.Equal(request, want) || !bytes.Equal(replies[i], want) {
			t.Errorf("a request or a reply of %d bytes has another call's bytes", size)
		}
	}
}

func testInterceptorsMemory(t *testing.T, tr Transport) {
	var seen []*rpc.Call
	cached := []byte("cached")
	var cfg rpc.Config
	cfg.Client.Interceptors = []rpc.ClientInterceptor{func(ctx context.Context, call *rpc.Call, next rpc.Invoker) error {
		if len(call.Request) == 0 {
			call.Reply = cached
			return nil
		}
		seen = append(seen, call)
		return next(ctx, call)
	}}
	_, c := tr.Pair(t, cfg)
	words := []string{"one", "two"}
	for _, word := range words {
		_, err := c.Call(Context(t), "echo", []byte(word), nil)
		check.OK(t, err)
	}
	for i, word := range words {
		if string(seen[i].Request) != word || string(seen[i].Reply) != word {
			t.Errorf("the call %q that an interceptor kept became %q and %q", word, seen[i].Request, seen[i].Reply)
		}
	}
	call := &rpc.Call{Method: "echo"}
	for _, step := range [][2]string{{"", "cached"}, {"live", "live"}, {"", "cached"}} {
		call.Request = []byte(step[0])
		if err := c.Do(Context(t), call); err != nil || string(call.Reply) != step[1] {
			t.Errorf("got %q, %v; want %q", call.Reply, err, step[1])
		}
	}
}

func testBorrowedIsPoisoned(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	kept := make(chan []byte, 1)
	s.Handle("careless", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		kept <- req.Payload
		return req.Payload, nil
	}, rpc.Borrowed)
	for _, size := range keptSizes {
		request := Pattern(size, 1)
		if reply, err := c.Call(Context(t), "careless", request, nil); err != nil || !bytes.Equal(reply, request) {
			t.Errorf("a borrowed echo of %d bytes is wrong: %v", size, err)
		}
		s.Stats() // takes the connection's lock, which orders the server's writes for the detector
		if payload := <-kept; race.Enabled && !bytes.Equal(payload, bytes.Repeat([]byte{0xDB}, size)) {
			t.Errorf("%d borrowed bytes were not poisoned", size)
		}
	}
}
