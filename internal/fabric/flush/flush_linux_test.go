package flush_test

import (
	"errors"
	"testing"

	"github.com/goverbs/goverbs/internal/fabric/flush"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func TestWithoutAnEnd(t *testing.T) {
	check.OK(t, flush.Cause(nil, &work.Completion{}))
	check.Is(t, flush.Cause(nil, &work.Completion{Status: work.Flushed}), work.Flushed, "the device stopped")
	check.Is(t, flush.Cause(nil, &work.Completion{Status: work.RemoteAccess}), work.RemoteAccess)
}

func TestTheCauseIsThereAsSoonAsTheFlush(t *testing.T) {
	l := check.Must(rdmacm.Listen(t.Context(), "localhost:0", rdmacm.Config{}))
	defer l.Close()
	for range 10 {
		dialed := make(chan *rdmacm.Conn)
		go func() { dialed <- check.Must(rdmacm.Dial(t.Context(), l.Addr().String(), rdmacm.Config{})) }()
		server, client := check.Must(l.Accept(t.Context())), <-dialed
		check.Must(server.QP().PostRecv([]work.Recv{{}}))
		check.OK(t, client.Close())

		var done [1]work.Completion
		check.Must(server.CQ().Wait(t.Context(), done[:]))
		if err := flush.Cause(server, &done[0]); !errors.Is(err, rdmacm.ErrDisconnected) || errors.Is(err, work.Flushed) {
			t.Errorf("the flush gave %v", err)
		}
		both := flush.Cause(server, &work.Completion{Status: work.RemoteAccess})
		check.Is(t, both, rdmacm.ErrDisconnected)
		check.Is(t, both, work.RemoteAccess)
		check.OK(t, server.Close())
	}
}
