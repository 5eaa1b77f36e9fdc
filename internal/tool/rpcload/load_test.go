package rpcload

import (
	"context"
	"testing"
	"time"

	"github.com/goverbs/goverbs/rpc"
)

func serve(t *testing.T) (*rpc.Server, string) {
	t.Helper()
	s, err := rpc.NewServer(rpc.Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.Close() })
	Register(s)
	l, err := s.Listen(t.Context(), "tcp://127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	return s, l.URL()
}

func TestRunCountsWhatTheServerSaw(t *testing.T) {
	for _, depth := range []int{1, 5} {
		for _, method := range []string{"echo", "corrupt", "absent"} {
			s, url := serve(t)
			s.Handle("corrupt", func(_ context.Context, req *rpc.Request) ([]byte, error) {
				req.Payload[len(req.Payload)-1]++
				return req.Payload, nil
			})
			load := Load{Method: method, Size: 5000, Depth: depth, Conns: 2, Duration: 10 * time.Millisecond, Verify: true}
			r, err := Run(t.Context(), url, rpc.Config{}, load)
			if err != nil {
				t.Fatal(err)
			}
			n := s.Stats().Calls
			want := map[string][3]uint64{"echo": {n, 0, 0}, "corrupt": {n, n, 0}, "absent": {0, 0, n}}[method]
			if got := [3]uint64{r.Calls, r.Corrupt, r.Errors}; got != want || n == 0 || r.Latency.Count() != r.Calls {
				t.Errorf("%s at depth %d: calls, corrupt and errors are %v, want %v", method, depth, got, want)
			}
		}
	}
}

func TestSleep(t *testing.T) {
	for text, want := range map[string]rpc.Code{
		"1ms": rpc.OK, "\ufeff1MS\r\n": rpc.OK, "": rpc.InvalidArgument, "-1s": rpc.InvalidArgument, "2": rpc.InvalidArgument,
	} {
		if _, err := sleep(t.Context(), &rpc.Request{Payload: []byte(text)}); rpc.CodeOf(err) != want {
			t.Errorf("%q gave %v, want %v", text, err, want)
		}
	}
}
