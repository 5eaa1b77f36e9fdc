package uverbs_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestMain(m *testing.M) { testenv.Main(m) }

const (
	allAccess  = uverbs.LocalWrite | uverbs.RemoteWrite | uverbs.RemoteRead | uverbs.RemoteAtomic | uverbs.WindowBind
	regionSize = 64 << 10
	testQKey   = 0x1234
)

// end is one side of a connection.
type end struct {
	address uverbs.Address
	context *uverbs.Context
	pd      *uverbs.PD
	mr      *uverbs.MR
	cq      *uverbs.CQ
	qp      *uverbs.QP
}

func openEnd(selector uverbs.Selector) *end {
	e := &end{address: check.Must(uverbs.Choose(selector))}
	e.context = check.Must(uverbs.Open(e.address.Device))
	e.pd = check.Must(e.context.AllocPD())
	e.mr = check.Must(e.pd.Alloc(regionSize, allAccess))
	e.cq = check.Must(e.context.CreateCQ(uverbs.CQConfig{}))
	return e
}

func newEnd(tb testing.TB, device testenv.Device) *end {
	tb.Helper()
	e := openEnd(uverbs.Selector{Device: device.Name})
	tb.Cleanup(func() { check.OK(tb, e.context.Close()) })
	return e
}

func newEnds(tb testing.TB) (a, b *end) {
	tb.Helper()
	first, second := testenv.Devices()
	return newEnd(tb, first), newEnd(tb, second)
}

func (e *end) makeQP(config uverbs.QPConfig) *end {
	if config.SendCQ == nil {
		config.SendCQ = e.cq
	}
	e.qp = check.Must(e.pd.CreateQP(config))
	return e
}

func (e *end) endpoint() uverbs.Endpoint { return e.qp.Endpoint(e.address) }

func connect(a, b *end) error {
	config := uverbs.ConnectConfig{QKey: testQKey}
	return errors.Join(a.qp.Connect(a.endpoint(), b.endpoint(), config), b.qp.Connect(b.endpoint(), a.endpoint(), config))
}

func newPair(tb testing.TB, config uverbs.QPConfig) (a, b *end) {
	tb.Helper()
	a, b = newEnds(tb)
	check.OK(tb, connect(a.makeQP(config), b.makeQP(config)))
	return a, b
}

func (e *end) recv(id uint64) {
	check.Must(e.qp.PostRecv([]work.Recv{{ID: id, Local: []work.Local{e.mr.Local(0, 4096)}}}))
}

func (e *end) send(id uint64, text string) {
	const offset = 8192
	local := e.mr.Local(offset, copy(e.mr.Bytes()[offset:], text))
	check.Must(e.qp.PostSend([]work.Send{{ID: id, Flags: work.Signaled, Local: []work.Local{local}}}))
}

func patience() (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.Background(), 30*time.Second)
}

func (e *end) next() work.Completion {
	ctx, cancel := patience()
	defer cancel()
	var completions [1]work.Completion
	check.Must(e.cq.Wait(ctx, completions[:]))
	return completions[0]
}

func (e *end) nextEvent(kind uverbs.EventType) uverbs.Event {
	ctx, cancel := patience()
	defer cancel()
	for {
		if event := check.Must(e.context.NextEvent(ctx)); event.Type == kind {
			return event
		}
	}
}

// deliver sends a text from one end to the other, and checks that it arrives.
func deliver(from, to *end, text string) error {
	to.recv(1)
	from.send(2, text)
	sent := from.next()
	if err := sent.Err(); err != nil {
		return err
	}
	received := to.next()
	if got := string(to.mr.Bytes()[:received.Length]); received.Status == work.Success && got != text {
		return errors.New("received " + got + ", not " + text)
	}
	return received.Err()
}

func wantCompletion(t *testing.T, got work.Completion, id uint64, op work.Op, status work.Status) {
	t.Helper()
	if got.ID != id || got.Op != op || got.Status != status {
		t.Fatalf("got %s %d with %q, want %s %d with %q", got.Op, got.ID, got.Status.String(), op, id, status.String())
	}
}

func wantEmpty(t *testing.T, cq *uverbs.CQ) {
	t.Helper()
	var completions [1]work.Completion
	if check.Must(cq.Poll(completions[:])) != 0 {
		t.Fatalf("unexpected completion %+v", completions[0])
	}
}
