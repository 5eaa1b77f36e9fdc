package stream_test

import (
	"context"
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/stream"
	"github.com/goverbs/goverbs/rdmacm/stream/internal/wire"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs/work"
)

func dialRaw(ctx context.Context, l *stream.Listener, hello []byte) (*rdmacm.Conn, error) {
	config := across(stream.Config{}).CM
	config.Data = hello
	return rdmacm.Dial(ctx, l.Addr().String(), config)
}

func TestABadPeerLosesOnlyItsOwnConnection(t *testing.T) {
	testenv.CheckLeaks(t)
	l := listen(t, stream.Config{})
	client, server := connect(t, l, stream.Config{})
	hello := wire.Hello{Limit: wire.MinRing, Ring: wire.Ring{Size: wire.MinRing}}.Marshal()

	later := wire.Hello{Limit: wire.MinRing, Ring: wire.Ring{Size: wire.MinRing}}.Marshal()
	later[4]++
	for want, data := range map[string][]byte{"not a goverbs stream": []byte("GET / HTTP/1.1"), "version 3": later} {
		_, err := dialRaw(t.Context(), l, data)
		if refusal, ok := errors.AsType[*rdmacm.RejectError](err); !ok || !strings.Contains(string(refusal.Data), want) {
			t.Errorf("got %v, want a refusal with %q", err, want)
		}
	}

	for want, request := range map[string]work.Send{
		"control message of 0 bytes": {Op: work.OpSend},
		"freed 5 bytes":              {Op: work.OpWriteImm, Imm: 5},
	} {
		bad := check.Must(dialRaw(t.Context(), l, hello))
		victim := check.Must(l.Accept())
		check.Must(bad.QP().PostSend([]work.Send{request}))
		if _, err := victim.Read(make([]byte, 1)); !errors.Is(err, syscall.ECONNRESET) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want a reset with %q", err, want)
		}
		<-bad.Done()
		check.OK(t, errors.Join(bad.Close(), victim.Close()))
	}
	exchange(t, client, server, 1000)
}

func TestDialToSomethingElse(t *testing.T) {
	testenv.CheckLeaks(t)
	l := check.Must(rdmacm.Listen(t.Context(), "localhost:0", rdmacm.Config{}))
	defer l.Close()
	served := make(chan error, 1)
	go func() {
		err := check.Must(l.Request(t.Context())).Reject(wire.Refusal("out of \x1bmemory"))
		c := check.Must(l.Accept(t.Context()))
		<-c.Done()
		served <- errors.Join(err, c.Close())
	}()
	for _, want := range []string{`"out of \x1bmemory"`, "not a goverbs stream"} {
		if _, err := stream.Dial(t.Context(), l.Addr().String(), stream.Config{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	check.OK(t, <-served)
}
