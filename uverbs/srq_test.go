package uverbs_test

import (
	"errors"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func postShared(srq *uverbs.SRQ, first, count uint64) (int, error) {
	requests := make([]work.Recv, count)
	for i := range requests {
		requests[i].ID = first + uint64(i)
	}
	return srq.PostRecv(requests)
}

func TestSRQLimitAndResize(t *testing.T) {
	a, b := newEnds(t)
	srq := check.Must(b.pd.CreateSRQ(uverbs.SRQConfig{Depth: 4}))
	check.OK(t, connect(a.makeQP(uverbs.QPConfig{}), b.makeQP(uverbs.QPConfig{SRQ: srq})))
	_, err := b.qp.PostRecv([]work.Recv{{}})
	check.Is(t, err, errInvalid, "SRQ")
	if n, err := postShared(srq, 0, 5); n != 4 || !errors.Is(err, work.ErrQueueFull) {
		t.Fatalf("posted %d, %v", n, err)
	}
	check.OK(t, srq.SetLimit(3))
	if limit := check.Must(srq.Limit()); limit != 3 {
		t.Errorf("the limit is %d", limit)
	}
	consume := func(first, count uint64) {
		for id := first; id < first+count; id++ {
			a.send(0, "")
			a.next()
			wantCompletion(t, b.next(), id, work.OpRecv, work.Success)
		}
	}
	consume(0, 2)
	if event := b.nextEvent(uverbs.EventSRQLimit); event.SRQ != srq || check.Must(srq.Limit()) != 0 {
		t.Errorf("got %+v, and the limit is %d", event, check.Must(srq.Limit()))
	}

	check.Is(t, srq.Resize(b.cq.Capacity()+1), work.ErrCQFull)
	if err := srq.Resize(20); errors.Is(err, errors.ErrUnsupported) && b.context.Device().Driver != "rxe" {
		return
	} else if err != nil {
		t.Fatal(err)
	}
	check.Must(postShared(srq, 4, 18))
	consume(2, 20)
}

func TestSRQHoldsRoomInEachCQOnce(t *testing.T) {
	a, _ := newEnds(t)
	srq := check.Must(a.pd.CreateSRQ(uverbs.SRQConfig{Depth: a.cq.Capacity()}))
	small := check.Must(a.context.CreateCQ(uverbs.CQConfig{Entries: 8}))
	_, err := a.pd.CreateQP(uverbs.QPConfig{SendCQ: small, SRQ: srq})
	check.Is(t, err, work.ErrCQFull, "SRQ")

	first := a.makeQP(uverbs.QPConfig{SRQ: srq}).qp
	second := a.makeQP(uverbs.QPConfig{SRQ: srq}).qp
	check.OK(t, first.Close())
	check.Is(t, a.cq.Resize(1), errInvalid)
	check.OK(t, second.Close())
	check.OK(t, a.cq.Resize(1))
}

func TestClosingAQPFreesItsUnpolledSRQSlots(t *testing.T) {
	a, b := newEnds(t)
	srq := check.Must(b.pd.CreateSRQ(uverbs.SRQConfig{Depth: 1}))
	for id := range uint64(3) {
		check.OK(t, connect(a.makeQP(uverbs.QPConfig{}), b.makeQP(uverbs.QPConfig{SRQ: srq})))
		check.Must(postShared(srq, id, 1))
		a.send(id, "")
		wantCompletion(t, a.next(), id, work.OpSend, work.Success)
		check.OK(t, b.qp.Close())
		wantEmpty(t, b.cq)
		if got := b.qp.DroppedReceives(); !slices.Equal(got, []uint64{id}) {
			t.Errorf("dropped %v, want %d", got, id)
		}
	}
}
