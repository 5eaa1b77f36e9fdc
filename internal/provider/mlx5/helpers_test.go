package mlx5_test

import (
	"context"
	"io"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// keep is for keep(f())(t). It closes the object when the test ends.
func keep[T io.Closer](value T, err error) func(testing.TB) T {
	return func(tb testing.TB) T {
		tb.Helper()
		check.OK(tb, err)
		tb.Cleanup(func() { check.OK(tb, value.Close()) })
		return value
	}
}

const fullAccess = uverbs.LocalWrite | uverbs.RemoteWrite | uverbs.RemoteRead | uverbs.RemoteAtomic

// host is an open stand-in card.
type host struct {
	tb      testing.TB
	card    *mlx5test.Card
	address uverbs.Address
	device  *uverbs.Context
	pd      *uverbs.PD
	mr      *uverbs.MR
}

func newHost(tb testing.TB, config mlx5test.Config) *host {
	tb.Helper()
	h := &host{tb: tb, card: mlx5test.Attach(tb, config)}
	h.device = keep(uverbs.Open(h.card.Name))(tb)
	h.address = check.Must(h.device.Choose(uverbs.Selector{}))
	h.pd = check.Must(h.device.AllocPD())
	h.mr = check.Must(h.pd.Alloc(1<<16, fullAccess))
	return h
}

func (h *host) newCQ(entries int) *uverbs.CQ {
	h.tb.Helper()
	return check.Must(h.device.CreateCQ(uverbs.CQConfig{Entries: entries}))
}

// connect returns a queue pair that talks to itself.
func (h *host) connect(config uverbs.QPConfig) *uverbs.QP {
	h.tb.Helper()
	qp := check.Must(h.pd.CreateQP(config))
	check.OK(h.tb, qp.Connect(qp.Endpoint(h.address), qp.Endpoint(h.address), uverbs.ConnectConfig{}))
	return qp
}

func (h *host) local(offset, length int) []work.Local {
	return []work.Local{h.mr.Local(offset, length)}
}

// wait returns the next count completions, whatever their status.
func (h *host) wait(cq *uverbs.CQ, count int) []work.Completion {
	h.tb.Helper()
	ctx, cancel := context.WithTimeout(h.tb.Context(), time.Minute)
	defer cancel()
	got := make([]work.Completion, count)
	for n := 0; n < count; {
		n += check.Must(cq.Wait(ctx, got[n:]))
	}
	return got
}

// succeed is wait for completions that must be successes.
func (h *host) succeed(cq *uverbs.CQ, count int) []work.Completion {
	h.tb.Helper()
	got := h.wait(cq, count)
	for i := range got {
		check.OK(h.tb, got[i].Err())
	}
	return got
}
