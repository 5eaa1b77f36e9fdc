package rpc

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"testing"
	"time"
)

// rawShmSession gives a test a server's side of a connection, to feed steps to.
func rawShmSession(tb testing.TB, timeout time.Duration) (*Server, *shmAcceptor, *shmSession) {
	cfg := Config{Logger: slog.New(slog.DiscardHandler)}
	cfg.Server.Timeout, cfg.Server.MaxMessageSize = Duration(timeout), 1<<17
	cfg.RDMA.CMEventTimeout = Duration(time.Hour)
	s, err := NewServer(cfg)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = s.Close() })
	s.Handle("e", func(_ context.Context, req *Request) ([]byte, error) { return req.Payload, nil })
	l, err := s.Listen(tb.Context(), fmt.Sprint("shm://rpc-raw-", os.Getpid()))
	if err != nil {
		tb.Fatal(err)
	}
	a := l.acceptor.(*shmAcceptor)
	c, err := a.admit(shmHello{maxCalls: 4, maxMessage: 1 << 30})
	if err != nil {
		tb.Fatal(err)
	}
	return s, a, c
}

func rawStep(step shmStep, part string) []byte {
	b := make([]byte, shmStepSize)
	step.conn, step.timeout = 1, int64(time.Hour)
	step.encode(b)
	return append(b, part...)
}

func TestShmStalledTransferIsDropped(t *testing.T) {
	s, a, _ := rawShmSession(t, 10*time.Millisecond)
	put := shmStep{seq: 1, kind: shmPut, flags: shmFirst, short: 1, head: 1, size: 100_000}
	out := make([]byte, shmSmall)
	if _, err := a.step(t.Context(), rawStep(put, "e..."), out); err != nil {
		t.Fatal(err)
	}
	for start := time.Now(); s.Stats().Timeouts != 1; time.Sleep(time.Millisecond) {
		if time.Since(start) > time.Minute {
			t.Fatalf("the transfer is still there: %+v", s.Stats())
		}
	}
	put.flags = 0
	_, err := a.step(t.Context(), rawStep(put, "..."), out)
	if answer, _, _ := parseShmAnswer(out, 0); err != nil || answer.flags&shmGone == 0 || s.memory.used != 0 {
		t.Errorf("the next step got %+v, %v, with %d bytes still held", answer, err, s.memory.used)
	}
}

func TestShmCancellationMayOvertakeItsCall(t *testing.T) {
	s, a, _ := rawShmSession(t, time.Hour)
	out := make([]byte, shmSmall)
	for _, in := range [][]byte{
		rawStep(shmStep{seq: 1, kind: shmCancel}, ""),
		rawStep(shmStep{seq: 1, kind: shmRun, flags: shmFirst, short: 1, head: 1}, "e"),
	} {
		if _, err := a.step(t.Context(), in, out); err != nil {
			t.Fatal(err)
		}
	}
	if answer, _, _ := parseShmAnswer(out, 0); answer.flags&shmNotRun == 0 || s.Stats().Calls != 0 {
		t.Errorf("the call got %+v", answer)
	}
}

// FuzzShmSteps checks that no two steps make a server fault or keep anything,
// and that a client survives them as answers.
func FuzzShmSteps(f *testing.F) {
	first := shmStep{seq: 1, kind: shmPut, flags: shmFirst, short: 1, head: 1, size: 40}
	f.Add(rawStep(first, "e123"), rawStep(shmStep{seq: 1, kind: shmRun}, "456"))
	first.kind, first.size = shmRun, 10
	f.Add(rawStep(first, "e0123456789"), rawStep(shmStep{seq: 1, kind: shmGet}, ""))
	f.Fuzz(func(t *testing.T, one, two []byte) {
		s, a, c := rawShmSession(t, time.Hour)
		x := shmExchange{conn: &shmConn{info: c.info}, step: shmStep{kind: shmRun}}
		for _, in := range [][]byte{one, two} {
			out := make([]byte, shmAnswerSize+4)
			if n, err := a.step(t.Context(), in, out); err == nil && (n < shmAnswerSize || n > len(out)) {
				t.Errorf("an answer of %d bytes", n)
			}
			_, _ = parseShmHello(in)
			_ = x.receive(in, &Call{})
			x.step.kind = shmGet
		}
		c.disconnect(false)
		if stats := s.Stats(); stats.InFlight != 0 || s.memory.used+s.handlers.used != 0 {
			t.Errorf("left behind: %+v", stats)
		}
	})
}
