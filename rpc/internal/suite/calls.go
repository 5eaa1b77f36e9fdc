package suite

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/race"
)

var callTests = []test{
	{"Sizes", testSizes},
	{"MaximumSize", testMaximumSize},
	{"ReplyMemory", testReplyMemory},
	{"ManyInFlight", testManyInFlight},
	{"Async", testAsync},
	{"Errors", testErrors},
	{"Panic", testPanic},
	{"Metadata", testMetadata},
	{"Interceptors", testInterceptors},
	{"Deadline", testDeadline},
	{"Cancel", testCancel},
	{"CancelCause", testCancelCause},
	{"ClientTimeout", testClientTimeout},
	{"ServerTimeout", testServerTimeout},
	{"SlowHandler", testSlowHandler},
	{"Buffer", testBuffer},
	{"Stats", testStats},
	{"Allocations", testAllocations},
	{"GoStartsNoGoroutines", testGoStartsNoGoroutines},
}

func testSizes(t *testing.T, tr Transport) {
	const metadataBlock, dataBlock = 1024, 8192
	const headers = 24 + len("echo")
	_, c := tr.Pair(t, Both(rpc.EndpointConfig{MetadataBlockSize: metadataBlock, DataBlockSize: dataBlock}))
	for _, size := range []int{1, metadataBlock - headers, metadataBlock - headers + 4, metadataBlock, dataBlock, 256 << 10} {
		Echo(t, c, size-1)
		Echo(t, c, size)
		Echo(t, c, size+1)
	}
	Echo(t, c, 1<<20+1)
}

func testMaximumSize(t *testing.T, tr Transport) {
	const limit = 100_000
	for _, side := range []string{"client", "server"} {
		var cfg rpc.Config
		if side == "client" {
			cfg.Client.MaxMessageSize = limit
		} else {
			cfg.Server.MaxMessageSize = limit
		}
		_, c := tr.Pair(t, cfg)
		_, err := c.Call(Context(t), "echo", make([]byte, limit+1), nil)
		WantError(t, err, rpc.ResourceExhausted, NotSent)
		check.Says(t, err, "100001", "100000")
		_, err = c.Call(Context(t), "fetch", make([]byte, 98), nil)
		WantError(t, err, rpc.ResourceExhausted, MayHaveRun)
		Echo(t, c, limit)
		if n := c.Stats().Connects; n != 1 {
			t.Errorf("the %s's limit: %d connections were made, want 1", side, n)
		}
	}
}

func testReplyMemory(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	s.Handle("double", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		reply := req.ReplyBuffer(2 * len(req.Payload))
		copy(reply[copy(reply, req.Payload):], req.Payload)
		return reply, nil
	})
	for _, size := range []int{10, 50_000} {
		request := Pattern(size, 1)
		for _, room := range []int{2*size - 1, 2 * size} {
			memory := make([]byte, 1, room)
			reply, err := c.Call(Context(t), "double", request, memory)
			check.OK(t, err)
			if !bytes.Equal(reply, slices.Concat(request, request)) || (&reply[0] == &memory[0]) != (room == 2*size) {
				t.Errorf("a reply of %d bytes, given room for %d, is wrong or in the wrong memory", 2*size, room)
			}
		}
		reply, err := c.Call(Context(t), "echo", request, request)
		if err != nil || !bytes.Equal(reply, Pattern(size, 1)) {
			t.Errorf("a reply of %d bytes in its request's memory is wrong: %v", size, err)
		}
	}
}

// hammer makes calls of the given sizes from several goroutines.
func hammer(t *testing.T, c *rpc.Client, goroutines, calls int, sizes ...int) {
	var all sync.WaitGroup
	for g := range goroutines {
		all.Go(func() {
			for i := 0; i < calls && !t.Failed(); i++ {
				Echo(t, c, sizes[(g+i)%len(sizes)])
			}
		})
	}
	all.Wait()
}

func testManyInFlight(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	hammer(t, c, 32, tr.load(64), 0, 64, 100, 4096, 7, 20_000, 64, 1)
	var calls []*rpc.Call
	for i := range 100 {
		calls = append(calls, Go(Context(t), c, "hold", Pattern(i, 0)))
	}
	s.AwaitHeld(t, len(calls))
	s.LetGo()
	for i, call := range calls {
		if err := call.Wait(); err != nil || !bytes.Equal(call.Reply, Pattern(i, 0)) {
			t.Errorf("call %d has a wrong reply: %v", i, err)
		}
	}
}

func testAsync(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	calls := make([]rpc.Call, 64)
	for round := range uint64(3) {
		for i := range calls {
			calls[i].Method, calls[i].Request = "echo", Pattern(i*i*3, round)
			c.Go(context.Background(), &calls[i])
		}
		for i := range calls {
			if i%2 == 0 {
				<-calls[i].Done()
			}
			if err := calls[i].Wait(); err != nil || !bytes.Equal(calls[i].Reply, calls[i].Request) {
				t.Fatalf("call %d has a wrong reply: %v", i, err)
			}
		}
	}
	ctx, cancel := context.WithCancel(Context(t))
	defer cancel()
	call := Go(ctx, c, "hold", nil)
	s.AwaitHeld(t, 1)
	select {
	case <-call.Done():
		t.Fatal("Done is closed while the handler runs")
	default:
	}
	cancel()
	<-call.Done()
	WantError(t, call.Wait(), rpc.Canceled, MayHaveRun)
	WantError(t, Go(ctx, c, "echo", nil).Wait(), rpc.Canceled, NotSent)
}

func testErrors(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	_, notSent := c.Call(Context(t), "", nil, nil)
	WantError(t, notSent, rpc.InvalidArgument, NotSent)
	for i, test := range []struct {
		err     error
		code    rpc.Code
		message string
	}{
		{rpc.Errorf(rpc.NotFound, "no block %d", 7), rpc.NotFound, "no block 7"},
		{rpc.Errorf(1000, "ours"), 1000, "ours"},
		{rpc.Errorf(rpc.OK, "yet an error"), rpc.Unknown, "yet an error"},
		{errors.New("plain"), rpc.Unknown, "plain"},
		{fmt.Errorf("disk: %w", rpc.Errorf(rpc.DataLoss, "bad")), rpc.DataLoss, "disk: rpc: data loss: bad"},
		{errors.New(strings.Repeat("x", 1<<20)), rpc.Unknown, strings.Repeat("x", 16<<10)},
		// That a handler's own call was not sent says nothing of this one.
		{notSent, rpc.InvalidArgument, "a method's name must have 1 to 1024 bytes, not 0"},
	} {
		method := fmt.Sprint("fail", i)
		s.Handle(method, func(context.Context, *rpc.Request) ([]byte, error) { return []byte("ignored"), test.err })
		reply, err := c.Call(Context(t), method, nil, nil)
		WantError(t, err, test.code, MayHaveRun)
		if e, _ := errors.AsType[*rpc.Error](err); e.Message != test.message || len(reply) > 0 {
			t.Errorf("got the message %.80q and the reply %q; want %.80q alone", e.Message, reply, test.message)
		}
	}
	_, err := c.Call(Context(t), "absent", nil, nil)
	WantError(t, err, rpc.Unimplemented, MayHaveRun)
	check.Says(t, err, `"absent"`)
}

// A Log collects what is logged.
type Log struct {
	mu   sync.Mutex
	text strings.Builder
}

// Logger returns a logger that writes to l.
func (l *Log) Logger() *slog.Logger { return slog.New(slog.NewTextHandler(l, nil)) }

func (l *Log) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(b)
}

// Has tells whether text was logged.
func (l *Log) Has(text string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Contains(l.text.String(), text)
}

// warm makes a method known as quick, so that it may run without a goroutine.
func warm(t *testing.T, c *rpc.Client, method string) {
	ctx := Context(t)
	for range 40 {
		_, err := c.Call(ctx, method, nil, nil)
		check.OK(t, err)
	}
}

func testPanic(t *testing.T, tr Transport) {
	var log Log
	s, c := tr.Pair(t, rpc.Config{Logger: log.Logger()})
	s.Handle("fragile", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		switch string(req.Payload) {
		case "panic":
			panic("out of cheese")
		case "exit":
			runtime.Goexit()
		}
		return nil, nil
	})
	bystander := Go(Context(t), c, "hold", nil)
	for i, request := range []string{"panic", "exit", "panic", "exit"} {
		if i >= 2 {
			warm(t, c, "fragile")
		}
		_, err := c.Call(Context(t), "fragile", []byte(request), nil)
		WantError(t, err, rpc.Internal, MayHaveRun)
	}
	s.LetGo()
	check.OK(t, bystander.Wait())
	if n := s.Stats().Panics; n != 4 || !log.Has("out of cheese") {
		t.Errorf("%d panics were counted, want 4; logged: %v", n, log.Has("out of cheese"))
	}
}

func testMetadata(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	s.Handle("mirror", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		req.ReplyMetadata = req.Metadata
		if req.Metadata.Get("fail") != "" || req.Peer == "" {
			return nil, rpc.Errorf(rpc.Aborted, "as asked")
		}
		return req.Payload, nil
	})
	for _, md := range []rpc.Metadata{
		{"Key": {"one", "", "\x00\xff"}, "": {"empty"}}, nil, {"token": {strings.Repeat("t", 60_000)}}, {"fail": {"yes"}},
	} {
		for _, size := range []int{0, 30_000} {
			call := &rpc.Call{Method: "mirror", Request: Pattern(size, 0)}
			ctx := Context(t)
			if size == 0 {
				call.Metadata = md
			} else {
				ctx = rpc.WithMetadata(ctx, md)
			}
			if err := c.Do(ctx, call); md.Get("fail") != "" {
				WantError(t, err, rpc.Aborted, MayHaveRun)
			} else if err != nil || !bytes.Equal(call.Reply, call.Request) {
				t.Errorf("a wrong reply of %d bytes: %v", size, err)
			}
			if !reflect.DeepEqual(call.ReplyMetadata, md) {
				t.Errorf("got the metadata %.40q, want %.40q", call.ReplyMetadata, md)
			}
		}
	}
	err := c.Do(Context(t), &rpc.Call{Method: "mirror", Metadata: rpc.Metadata{"k": {strings.Repeat("v", 1<<16)}}})
	WantError(t, err, rpc.InvalidArgument, NotSent)
}

func testInterceptors(t *testing.T, tr Transport) {
	var cfg rpc.Config
	for _, name := range []string{"a", "b"} {
		cfg.Client.Interceptors = append(cfg.Client.Interceptors, func(ctx context.Context, call *rpc.Call, next rpc.Invoker) error {
			call.Request = append(call.Request, name...)
			return next(ctx, call)
		})
		cfg.Server.Interceptors = append(cfg.Server.Interceptors, func(ctx context.Context, req *rpc.Request, next rpc.Handler) ([]byte, error) {
			if req.Method == "absent" {
				return nil, rpc.Errorf(rpc.Unauthenticated, "who?")
			}
			req.Payload = append(req.Payload, strings.ToUpper(name)...)
			return next(ctx, req)
		})
	}
	_, c := tr.Pair(t, cfg)
	reply, err := c.Call(Context(t), "echo", nil, nil)
	check.OK(t, err)
	call := Go(Context(t), c, "echo", nil)
	check.OK(t, call.Wait())
	if string(reply) != "abAB" || string(call.Reply) != "abAB" {
		t.Errorf("Call gave %q and Go %q, want abAB", reply, call.Reply)
	}
	WantError(t, Go(Context(t), c, "absent", nil).Wait(), rpc.Unauthenticated, MayHaveRun)
}

func wantEnded(t *testing.T, s *Server, want error) {
	t.Helper()
	select {
	case err := <-s.Ended:
		if !errors.Is(err, want) {
			t.Errorf("the handler's context ended with %v, want %v", err, want)
		}
	case <-time.After(Patience):
		t.Fatal("the handler's context did not end")
	}
}

// timeOut repeats a call of hold, with a longer timeout each time, until a
// handler had started in time.
func timeOut(t *testing.T, s *Server, call func(timeout time.Duration) error) {
	t.Helper()
	for timeout := 50 * time.Millisecond; s.Started.Load() == 0; timeout *= 2 {
		start := time.Now()
		if err := call(timeout); !errors.Is(err, context.DeadlineExceeded) || time.Since(start) < timeout {
			t.Fatalf("a call with a timeout of %v gave %v after %v", timeout, err, time.Since(start))
		}
	}
	wantEnded(t, s, context.DeadlineExceeded)
}

func testDeadline(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	s.Handle("deadline", func(ctx context.Context, _ *rpc.Request) ([]byte, error) {
		if deadline, ok := ctx.Deadline(); !ok || (time.Until(deadline)-time.Hour).Abs() > Patience {
			return nil, fmt.Errorf("the deadline is %v away, want an hour", time.Until(deadline))
		}
		return nil, ctx.Err()
	})
	ctx, cancel := context.WithTimeout(context.Background(), time.Hour)
	defer cancel()
	_, err := c.Call(ctx, "deadline", nil, nil)
	check.OK(t, err)

	timeOut(t, s, func(timeout time.Duration) error {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		_, err := c.Call(ctx, "hold", nil, nil)
		return err
	})
	Echo(t, c, 10)
}

func testCancel(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	result := make(chan error)
	go func() {
		_, err := c.Call(ctx, "hold", nil, nil)
		result <- err
	}()
	s.AwaitHeld(t, 1)
	cancel()
	WantError(t, <-result, rpc.Canceled, MayHaveRun)
	wantEnded(t, s, context.Canceled)

	// Calls given up at every stage leave their memory alone, and others whole.
	request, reply := Pattern(tr.load(2<<20), 0), make([]byte, tr.load(2<<20))
	for timeout := 10 * time.Microsecond; ; timeout = timeout * 3 / 2 {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		got, err := c.Call(ctx, "echo", request, reply)
		cancel()
		if err == nil {
			if !bytes.Equal(got, request) {
				t.Error("a wrong reply after calls that timed out")
			}
			break
		}
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatal(err)
		}
		clear(reply)
		request[0]++
		Echo(t, c, 20_000)
		if bytes.Count(reply, []byte{0}) != len(reply) {
			t.Fatal("a reply was written after its call had returned")
		}
	}
	if n := c.Stats().Connects; n != 1 {
		t.Errorf("%d connections were made, want 1", n)
	}
}

// testCancelCause cancels a call that has run because another was not sent.
func testCancelCause(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	ctx, cancel := context.WithCancelCause(Context(t))
	call := Go(ctx, c, "hold", nil)
	s.AwaitHeld(t, 1)
	_, other := c.Call(ctx, "", nil, nil)
	WantError(t, other, rpc.InvalidArgument, NotSent)
	cancel(other)
	WantError(t, call.Wait(), rpc.Canceled, MayHaveRun)
	check.Says(t, call.Wait(), "a method's name")
}

func testClientTimeout(t *testing.T, tr Transport) {
	s := tr.Serve(t, rpc.Config{})
	var c *rpc.Client
	timeOut(t, s, func(timeout time.Duration) error {
		var cfg rpc.Config
		cfg.Client.Timeout = rpc.Duration(timeout)
		c = tr.Dial(t, s.URL, cfg)
		_, err := c.Call(context.Background(), "hold", nil, nil)
		return err
	})
	outlast(t, s, c)
}

// outlast checks that a context's own deadline overrides the default.
func outlast(t *testing.T, s *Server, c *rpc.Client) {
	call := Go(Context(t), c, "hold", nil)
	time.Sleep(150 * time.Millisecond)
	s.LetGo()
	check.OK(t, call.Wait())
}

func testServerTimeout(t *testing.T, tr Transport) {
	var cfg rpc.Config
	cfg.Server.Timeout, cfg.Client.Timeout = ms(50), ms(3_600_000)
	s, c := tr.Pair(t, cfg)
	_, err := c.Call(context.Background(), "hold", nil, nil)
	WantError(t, err, rpc.DeadlineExceeded, MayHaveRun)
	wantEnded(t, s, context.DeadlineExceeded)
	outlast(t, s, c)
}

func testSlowHandler(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	blocked, proceed := make(chan struct{}), make(chan struct{})
	s.Handle("moody", func(_ context.Context, req *rpc.Request) ([]byte, error) {
		if len(req.Payload) > 0 {
			blocked <- struct{}{}
			<-proceed
		}
		return req.Payload, nil
	})
	warm(t, c, "moody")
	var slow []*rpc.Call
	for range 8 {
		slow = append(slow, Go(Context(t), c, "moody", []byte("slowly")))
	}
	for range slow {
		<-blocked
	}
	warm(t, c, "moody")
	Echo(t, c, 100_000)
	close(proceed)
	for _, call := range slow {
		if err := call.Wait(); err != nil || string(call.Reply) != "slowly" {
			t.Errorf("got %q, %v", call.Reply, err)
		}
	}
}

func testBuffer(t *testing.T, tr Transport) {
	_, c := tr.Pair(t, rpc.Config{})
	const size = 300_000
	buffer, err := c.NewBuffer(2*size + 2)
	check.OK(t, err)
	request, room := buffer.Bytes()[1:size+1], buffer.Bytes()[size+1:]
	for _, n := range []int{size, 10} {
		copy(request, Pattern(n, 0))
		reply, err := c.Call(Context(t), "echo", request[:n], room)
		if err != nil || !bytes.Equal(reply, Pattern(n, 0)) || &reply[0] != &room[0] {
			t.Errorf("a reply of %d bytes is wrong or outside the Buffer: %v", n, err)
		}
	}
	if n := c.Stats().DataPoolBytes; n != 0 {
		t.Errorf("the client took %d bytes of its data pool to copy through", n)
	}
	check.OK(t, buffer.Wait(Context(t)))
	check.OK(t, errors.Join(buffer.Close(), buffer.Close()))
	if reply, err := c.Call(Context(t), "echo", request, nil); err != nil || !bytes.Equal(reply, request) {
		t.Errorf("a closed Buffer does not serve as plain memory: %v", err)
	}
	if _, err := c.NewBuffer(0); err == nil {
		t.Error("an empty Buffer was made")
	}
	_, err = c.NewBuffer(size) // for Close to free
	check.OK(t, err)
}

func testStats(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{})
	Echo(t, c, 100)
	Echo(t, c, 20_000)
	WantError(t, Go(Context(t), c, "absent", nil).Wait(), rpc.Unimplemented, MayHaveRun)
	Go(Context(t), c, "hold", nil)
	s.AwaitHeld(t, 1)
	want := [...]int{3, 1, 1, 20_100, 20_100, 1}
	for _, stats := range []func() rpc.Stats{c.Stats, s.Stats} {
		check.Eventually(t, fmt.Sprint("the counters are ", want), func() bool {
			s := stats()
			return want == [...]int{int(s.Calls), int(s.Errors), s.InFlight, int(s.BytesSent), int(s.BytesReceived), s.Connections}
		})
	}
	if len(c.Connections()) != 1 || len(s.Connections()) != 1 {
		t.Errorf("the client lists %v and the server %v, want one connection each", c.Connections(), s.Connections())
	}
}

func testAllocations(t *testing.T, tr Transport) {
	if race.Enabled {
		t.Skip("the detector poisons borrowed memory, and makes sync.Pool drop things")
	}
	_, c := tr.Pair(t, rpc.Config{})
	request, reply := make([]byte, 100), make([]byte, 100)
	ctx := Context(t)
	for method, want := range map[string]float64{"borrow": 0, "echo": 2} {
		call := &rpc.Call{Method: method, Request: request, Reply: reply}
		for name, once := range map[string]func() error{
			"Call": func() error {
				_, err := c.Call(context.Background(), method, request, reply)
				return err
			},
			"Do with a deadline": func() error { return c.Do(ctx, call) },
		} {
			warm(t, c, method)
			if n := testing.AllocsPerRun(tr.load(1000), func() { check.OK(t, once()) }); n > want {
				t.Errorf("%s of %s: %v allocations in client and server together, want %v", name, method, n, want)
			}
		}
	}
}

func testGoStartsNoGoroutines(t *testing.T, tr Transport) {
	s, c := tr.Pair(t, rpc.Config{Server: rpc.ServerConfig{MaxHandlers: 1}})
	before := runtime.NumGoroutine()
	var calls []*rpc.Call
	for range 200 {
		calls = append(calls, Go(Context(t), c, "hold", nil))
	}
	check.Eventually(t, "the server has the calls", func() bool { return s.Stats().InFlight == len(calls) })
	if more := runtime.NumGoroutine() - before; more > 20 {
		t.Errorf("%d calls in flight took %d goroutines", len(calls), more)
	}
	letGo(t, s, calls)
}
