package rdmacm_test

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// slow marks a test that is about the kernel rather than about goroutines, and
// so isn't worth its time under the race detector.
func slow(t *testing.T) {
	if testing.Short() {
		t.Skip("it is slow")
	}
}

// limited ends a wait that should have ended by itself.
func limited(t testing.TB) context.Context { return within(t, time.Minute) }

func within(t testing.TB, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	t.Cleanup(cancel)
	return ctx
}

func closing[T interface{ Close() error }](t testing.TB, object T) T {
	t.Cleanup(func() {
		if err := object.Close(); err != nil {
			t.Error(err)
		}
	})
	return object
}

func at(ip netip.Addr, port uint16) string { return netip.AddrPortFrom(ip, port).String() }

func listen(t testing.TB, address string, config rdmacm.Config) *rdmacm.Listener {
	return closing(t, check.Must(rdmacm.Listen(t.Context(), address, config)))
}

// listenAcross listens on the second device, and returns the settings that
// dial from the first.
func listenAcross(t testing.TB, config rdmacm.Config) (*rdmacm.Listener, rdmacm.Config) {
	a, b := testenv.Devices()
	return listen(t, at(b.IPv4, 0), config), rdmacm.Config{Source: a.IPv4, PortSpace: config.PortSpace}
}

// background runs f, and returns the wait for its result.
func background[T any](f func() (T, error)) func() (T, error) {
	var value T
	done := make(chan error, 1)
	go func() {
		var err error
		value, err = f()
		done <- err
	}()
	return func() (T, error) {
		err := <-done
		return value, err
	}
}

func dialing(ctx context.Context, address string, config rdmacm.Config) func() (*rdmacm.Conn, error) {
	return background(func() (*rdmacm.Conn, error) { return rdmacm.Dial(ctx, address, config) })
}

func connect(t testing.TB, l *rdmacm.Listener, address string, config rdmacm.Config) (client, server *rdmacm.Conn) {
	t.Helper()
	ctx := limited(t)
	accepted := background(func() (*rdmacm.Conn, error) { return l.Accept(ctx) })
	client, err := rdmacm.Dial(ctx, address, config)
	if err != nil {
		t.Fatal(err)
	}
	return closing(t, client), closing(t, check.Must(accepted()))
}

func pair(t testing.TB) (client, server *rdmacm.Conn) {
	t.Helper()
	l, config := listenAcross(t, rdmacm.Config{})
	return connect(t, l, l.Addr().String(), config)
}

func next(cq *uverbs.CQ) work.Completion {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	var done [1]work.Completion
	check.Must(cq.Wait(ctx, done[:]))
	return done[0]
}

func succeed(cq *uverbs.CQ) work.Completion {
	done := next(cq)
	check.Must(0, done.Err())
	return done
}

func whole(mr *uverbs.MR) []work.Local { return []work.Local{mr.Local(0, mr.Len())} }

func receive(qp *uverbs.QP, size int) *uverbs.MR {
	mr := check.Must(qp.PD().Alloc(size, uverbs.LocalWrite|uverbs.RemoteRead))
	check.Must(qp.PostRecv([]work.Recv{{Local: whole(mr)}}))
	return mr
}

func post(qp *uverbs.QP, request work.Send) {
	request.Flags = work.Signaled
	check.Must(qp.PostSend([]work.Send{request}))
	succeed(qp.Config().SendCQ)
}

// exercise sends several packets each way, and reads them back.
func exercise(a, b *uverbs.QP) {
	want := bytes.Repeat([]byte("goverbs"), 1500)
	for from, to := range map[*uverbs.QP]*uverbs.QP{a: b, b: a} {
		inbox, outbox := receive(to, len(want)), check.Must(from.PD().Alloc(len(want), uverbs.LocalWrite))
		copy(outbox.Bytes(), want)
		post(from, work.Send{Op: work.OpSend, Local: whole(outbox)})
		succeed(to.Config().RecvCQ)
		clear(outbox.Bytes())
		post(from, work.Send{Op: work.OpRead, Local: whole(outbox), Remote: inbox.Remote(0, len(want))})
		if !bytes.Equal(outbox.Bytes(), want) {
			panic("the data came back changed")
		}
		check.Must(0, errors.Join(inbox.Close(), outbox.Close()))
	}
}

func wantEnd(t *testing.T, c *rdmacm.Conn, want error) {
	t.Helper()
	select {
	case <-c.Done():
	case <-limited(t).Done():
	}
	check.Is(t, c.Err(), want)
}

// padded returns text as private data of that size arrives.
func padded(text string, size int) []byte {
	return append([]byte(text), make([]byte, size-len(text))...)
}

func TestExample(t *testing.T) {
	slow(t)
	if out := testenv.Run(t, testenv.Command{Path: testenv.Build(t, "../examples/rdmacm")}).Stdout; out != "received \"hello over rdma\"\n" {
		t.Errorf("the example printed %q", out)
	}
}
