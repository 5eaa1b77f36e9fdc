package rpc_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"math"
	"strings"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/rpc"
)

func ExampleMethod() {
	type Terms struct{ A, B int }
	add := rpc.JSONMethod[Terms, int]("math.Add")

	ctx := context.Background()
	server, err := rpc.NewServer(rpc.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer server.Close()
	add.Handle(server, func(_ context.Context, in *Terms) (*int, error) { return new(in.A + in.B), nil })
	listener, err := server.Listen(ctx, "tcp://127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}

	client, err := rpc.Dial(ctx, listener.URL(), rpc.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	sum, err := add.Call(ctx, client, &Terms{A: 2, B: 3})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(*sum)
	// Output: 5
}

func ExampleParseConfig() {
	_, err := rpc.ParseConfig([]byte(`{
		"disks": ["/dev/nvme0n1"], // the application's own
		"msg": {"client": {"rpc_timout_us": 1000000}},
	}`))
	fmt.Println(err)
	// Output: line 3: msg.client.rpc_timout_us is unknown; the nearest key is rpc_timeout_us
}

// textCodec encodes into the buffer that it is offered.
type textCodec struct{}

func (textCodec) Marshal(value *string, buffer func(int) []byte) ([]byte, error) {
	return append(buffer(len(*value))[:0], *value...), nil
}

func (textCodec) Unmarshal(data []byte, value *string) error {
	*value = string(data)
	return nil
}

var upper = rpc.Method[string, string]{Name: "typed.Upper", Request: textCodec{}, Reply: textCodec{}}

func handleUpper(_ context.Context, in *string) (*string, error) {
	return new(strings.ToUpper(*in)), nil
}

func TestTypedCallsKeepTheirMemoryApart(t *testing.T) {
	s, c := overMemory.Pair(t, rpc.Config{})
	upper.Handle(s.Server, handleUpper)
	var callers sync.WaitGroup
	for _, letter := range "abcd" {
		callers.Go(func() {
			for _, size := range []int{0, 1, 8192, 8193, 300_000, 100, 9000, 0} {
				in := strings.Repeat(string(letter), size)
				if out, err := upper.Call(t.Context(), c, &in); err != nil || *out != strings.ToUpper(in) {
					t.Errorf("%d of %c came back wrong: %v", size, letter, err)
				}
			}
		})
	}
	callers.Wait()
}

func TestTypedCallLeavesAnInterceptorsReplyAlone(t *testing.T) {
	cached := []byte("cached")
	var cfg rpc.Config
	cfg.Client.Interceptors = []rpc.ClientInterceptor{func(ctx context.Context, call *rpc.Call, next rpc.Invoker) error {
		if len(call.Request) > 0 {
			return next(ctx, call)
		}
		call.Reply = cached
		return nil
	}}
	s, c := overMemory.Pair(t, cfg)
	upper.Handle(s.Server, handleUpper)
	for _, step := range [][2]string{{"", "cached"}, {"live", "LIVE"}, {"", "cached"}} {
		if out, err := upper.Call(t.Context(), c, &step[0]); err != nil || *out != step[1] {
			t.Fatalf("got %v, %v; want %q", out, err, step[1])
		}
	}
}

func TestTypedMetadataAndErrors(t *testing.T) {
	s, c := overMemory.Pair(t, rpc.Config{})
	invert := rpc.JSONMethod[float64, float64]("typed.Invert")
	invert.Handle(s.Server, func(ctx context.Context, in *float64) (*float64, error) {
		req := rpc.RequestOf(ctx)
		req.ReplyMetadata = rpc.Metadata{"seen": req.Metadata["user"]}
		switch {
		case *in < 0:
			return nil, rpc.Errorf(rpc.OutOfRange, "negative")
		case *in == 7:
			return nil, nil
		}
		return new(1 / *in), nil
	})
	ctx := rpc.WithMetadata(t.Context(), rpc.Metadata{"user": {"u"}})
	for _, test := range []struct {
		name      string
		in        *float64
		out       float64
		code      rpc.Code
		unhandled bool
	}{
		{name: "success", in: new(4.0), out: 0.25},
		{name: "nil reply", in: new(7.0)},
		{name: "handler's error", in: new(-1.0), code: rpc.OutOfRange},
		{name: "nil request, whose reply can't be encoded", code: rpc.Internal},
		{name: "request can't be encoded", in: new(math.NaN()), code: rpc.InvalidArgument, unhandled: true},
	} {
		out, md, err := invert.Do(ctx, c, test.in)
		if rpc.CodeOf(err) != test.code || err == nil && *out != test.out ||
			errors.Is(err, rpc.ErrNotSent) != test.unhandled || (md.Get("seen") == "") != test.unhandled {
			t.Errorf("%s: got %v, %v, %v", test.name, out, md, err)
		}
	}

	if _, md, err := rpc.JSONMethod[string, float64](invert.Name).Do(ctx, c, nil); rpc.CodeOf(err) != rpc.InvalidArgument || md != nil {
		t.Errorf("a request of another type gave %v, %v", md, err)
	}
	if _, err := rpc.JSONMethod[int, string](invert.Name).Call(ctx, c, new(1)); rpc.CodeOf(err) != rpc.Internal {
		t.Errorf("a reply of another type gave %v", err)
	}
	if rpc.RequestOf(ctx) != nil {
		t.Error("a caller's context has a request")
	}
}
