package uverbs_test

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestBadRequestsAreRefusedAndHarmNothing(t *testing.T) {
	a, b := newPair(t, uverbs.QPConfig{InlineSize: 16})
	eight, remote := []work.Local{a.mr.Local(0, 8)}, b.mr.Remote(0, 16)
	for text, request := range map[string]work.Send{
		"no such operation":          {Op: work.OpRecv},
		"operation 200":              {Op: 200},
		"unknown flags":              {Flags: 0x80, Local: eight},
		"both Local and Inline":      {Local: eight, Inline: []byte("x")},
		"but InlineSize is":          {Inline: make([]byte, 4096)},
		"only sends and writes":      {Op: work.OpRead, Inline: []byte("x"), Remote: remote},
		"Local has 40 slices":        {Local: make([]work.Local, 40)},
		"Local[0] was cut outside":   {Local: []work.Local{a.mr.Local(regionSize-1, 2)}},
		"Remote was cut outside":     {Op: work.OpWrite, Local: eight, Remote: remote.Slice(9, 8)},
		"8 bytes, but Remote only 7": {Op: work.OpRead, Local: eight, Remote: remote.Slice(0, 7)},
		"one Local of 8 bytes":       {Op: work.OpFetchAdd, Remote: remote},
		"must be a multiple of 8":    {Op: work.OpCompareSwap, Local: eight, Remote: remote.Slice(4, 8)},
		"no other takes one":         {Local: eight, Dest: &work.Dest{}},
		"it carries no data":         {Op: work.OpInvalidate, Local: eight},
	} {
		good := work.Send{ID: 7, Op: work.OpWrite, Flags: work.Signaled, Local: eight, Remote: remote}
		n, err := a.qp.PostSend([]work.Send{good, request, good})
		check.Is(t, err, work.ErrInvalid, "request 1", text)
		if n != 1 {
			t.Fatalf("%s: posted %d", text, n)
		}
		wantCompletion(t, a.next(), 7, work.OpWrite, work.Success)
	}
	_, err := a.qp.PostRecv([]work.Recv{{Local: []work.Local{a.mr.Local(-1, 1)}}})
	check.Is(t, err, work.ErrInvalid, "cut outside")
	check.OK(t, deliver(a, b, "unharmed"))
}

func TestPostNeedsTheRightState(t *testing.T) {
	a, _ := newEnds(t)
	qp := a.makeQP(uverbs.QPConfig{}).qp
	_, err := qp.PostRecv([]work.Recv{{}})
	check.Is(t, err, uverbs.ErrState, "RESET")
	check.OK(t, qp.Modify(uverbs.QPAttr{State: uverbs.StateInit, Port: 1}, uverbs.AttrState|uverbs.AttrPort|uverbs.AttrAccess|uverbs.AttrPKeyIndex))
	a.recv(1)
	_, err = qp.PostSend([]work.Send{{}})
	check.Is(t, err, uverbs.ErrState, "INIT", "RTS")
}

func TestOnlyAPolledCompletionFreesSendSlots(t *testing.T) {
	a, b := newPair(t, uverbs.QPConfig{SendDepth: 4})
	depth := a.qp.Config().SendDepth
	writes := make([]work.Send, depth+1)
	for i := range writes {
		writes[i] = work.Send{ID: uint64(i), Op: work.OpWriteImm, Remote: b.mr.Remote(0, 0)}
	}
	writes[depth-1].Flags = work.Signaled
	for range 3 {
		check.Must(b.qp.PostRecv(make([]work.Recv, depth)))
		if n, err := a.qp.PostSend(writes); n != depth || !errors.Is(err, work.ErrQueueFull) {
			t.Fatalf("posted %d, %v", n, err)
		}
		for range depth {
			wantCompletion(t, b.next(), 0, work.OpRecvWriteImm, work.Success)
		}
		if n, err := a.qp.PostSend(writes); n != 0 || !errors.Is(err, work.ErrQueueFull) {
			t.Fatalf("posted %d more, %v, although nothing was polled", n, err)
		}
		wantCompletion(t, a.next(), uint64(depth-1), work.OpWriteImm, work.Success)
	}
}

func TestCQCannotOverrun(t *testing.T) {
	a, b := newEnds(t)
	a.cq = check.Must(a.context.CreateCQ(uverbs.CQConfig{Entries: 7}))
	check.OK(t, connect(a.makeQP(uverbs.QPConfig{}), b.makeQP(uverbs.QPConfig{})))
	capacity := a.cq.Capacity()
	if n, err := a.qp.PostRecv(make([]work.Recv, 20)); n != capacity || !errors.Is(err, work.ErrCQFull) || !errors.Is(err, work.ErrQueueFull) {
		t.Fatalf("posted %d of %d, %v", n, capacity, err)
	}
	_, err := a.qp.PostSend([]work.Send{{}})
	check.Is(t, err, work.ErrCQFull)

	check.OK(t, moveTo(a.qp, uverbs.StateError))
	check.Is(t, a.cq.Resize(capacity-1), errInvalid, "outstanding")
	check.OK(t, a.cq.Resize(100))
	check.Must(a.qp.PostRecv([]work.Recv{{ID: 1}}))
	for range capacity {
		wantCompletion(t, a.next(), 0, work.OpRecv, work.Flushed)
	}
	wantCompletion(t, a.next(), 1, work.OpRecv, work.Flushed)
}

func TestClosingAQPRemovesOnlyItsCompletions(t *testing.T) {
	a, b := newEnds(t)
	var qps [2]*uverbs.QP
	for i := range qps {
		check.OK(t, connect(a.makeQP(uverbs.QPConfig{}), b.makeQP(uverbs.QPConfig{})))
		check.OK(t, moveTo(a.qp, uverbs.StateError))
		qps[i] = a.qp
	}
	for id := range uint64(10) {
		check.Must(qps[id%2].PostRecv([]work.Recv{{ID: id}}))
	}
	check.OK(t, qps[0].Close())
	a.makeQP(uverbs.QPConfig{}) // takes over the handle
	for id := uint64(1); id < 10; id += 2 {
		wantCompletion(t, a.next(), id, work.OpRecv, work.Flushed)
	}
	wantEmpty(t, a.cq)
	check.OK(t, a.cq.Resize(1))
}

func TestDataPathAllocatesNothing(t *testing.T) {
	a, b := newEnds(t)
	b.cq = check.Must(b.context.CreateCQ(uverbs.CQConfig{Spin: -1}))
	config := uverbs.QPConfig{InlineSize: 8}
	check.OK(t, connect(a.makeQP(config), b.makeQP(config)))
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	allocations := testing.AllocsPerRun(100, func() {
		var completions [2]work.Completion
		check.Must(b.qp.PostRecv([]work.Recv{{Local: []work.Local{b.mr.Local(0, 64)}}}))
		check.Must(a.qp.PostSend([]work.Send{
			{Op: work.OpWrite, Local: []work.Local{a.mr.Local(0, 64)}, Remote: b.mr.Remote(64, 64)},
			{Flags: work.Signaled, Inline: []byte("inline")},
		}))
		check.Must(b.cq.Wait(ctx, completions[:]))
		check.Must(a.cq.Wait(ctx, completions[:]))
		check.Must(a.cq.Poll(completions[:]))
		check.OK(t, completions[0].Err())
	})
	if allocations != 0 {
		t.Errorf("a round of posts, polls and waits allocates %v times", allocations)
	}
}

func TestDatagramReply(t *testing.T) {
	first, second := testenv.Devices()
	for _, sources := range [][2]uverbs.Selector{{{Source: first.IPv4}, {Source: second.IPv4}}, {{Source: first.IPv6}, {Source: second.IPv6}}} {
		a, b := newPair(t, uverbs.QPConfig{Type: uverbs.UD, InlineSize: 8})
		a.address, b.address = check.Must(uverbs.Choose(sources[0])), check.Must(uverbs.Choose(sources[1]))
		there := check.Must(a.pd.CreateAH(check.Must(a.context.PathTo(a.endpoint(), b.endpoint())))).Dest(b.qp.Number(), testQKey)
		a.recv(1)
		b.recv(2)
		check.Must(a.qp.PostSend([]work.Send{{Dest: there, Inline: []byte("ping")}}))

		asked := b.next()
		path := check.Must(b.context.ReplyPath(1, asked, b.mr.Bytes()))
		if path.GID != a.address.GID || int(path.SourceGIDIndex) != b.address.GIDIndex {
			t.Fatalf("the way back from %+v is %+v", b.address, path)
		}
		check.Must(b.qp.PostSend([]work.Send{{Dest: check.Must(b.pd.CreateAH(path)).Dest(asked.SourceQPN, testQKey), Inline: []byte("pong")}}))
		if got := string(a.mr.Bytes()[work.GRHSize:a.next().Length]); got != "pong" {
			t.Errorf("got %q", got)
		}

		_, err := a.qp.PostSend([]work.Send{{Dest: there, Local: []work.Local{a.mr.Local(0, int(a.address.MTU)+1)}}})
		check.Is(t, err, work.ErrInvalid, "longest UD message")
		_, err = a.qp.PostSend([]work.Send{{}})
		check.Is(t, err, work.ErrInvalid, "needs a Dest")
	}
}

func TestWhatRXELacksIsUnsupported(t *testing.T) {
	a, _ := newEnds(t)
	if a.context.Device().Driver != "rxe" {
		t.Skip("the device is not Soft-RoCE")
	}
	for _, kind := range []uverbs.QPType{uverbs.XRC, uverbs.RawPacket} {
		_, err := a.pd.CreateQP(uverbs.QPConfig{Type: kind, SendCQ: a.cq})
		check.Is(t, err, errors.ErrUnsupported, kind.String())
	}
	_, err := a.makeQP(uverbs.QPConfig{}).qp.CreateFlow(uverbs.FlowRule{})
	check.Is(t, err, errors.ErrUnsupported)
	_, err = a.pd.RegisterDMABuf(0, 0, 4096, 0, uverbs.LocalWrite)
	check.Is(t, err, errors.ErrUnsupported)
	_, err = a.pd.Alloc(4096, uverbs.OnDemand)
	check.Is(t, err, errors.ErrUnsupported)
}

func TestSizesPastTheLimitsAreRefused(t *testing.T) {
	a, b := newEnds(t)
	for text, config := range map[string]uverbs.QPConfig{
		"SendCQ is required":   {},
		"another Context":      {SendCQ: b.cq},
		"SendSGE is 128":       {SendCQ: a.cq, SendSGE: 128},
		"RecvDepth is 1073741": {SendCQ: a.cq, RecvDepth: 1 << 30},
		"InlineSize":           {SendCQ: a.cq, InlineSize: 1 << 15},
	} {
		_, err := a.pd.CreateQP(config)
		check.Is(t, err, errInvalid, text)
	}
	_, err := a.context.CreateCQ(uverbs.CQConfig{Entries: 1 << 32})
	check.Is(t, err, errInvalid, "Entries")
}

func TestOneWayQueuePairs(t *testing.T) {
	a, b := newEnds(t)
	check.OK(t, connect(a.makeQP(uverbs.QPConfig{RecvDepth: -1}), b.makeQP(uverbs.QPConfig{SendDepth: -1})))
	check.OK(t, deliver(a, b, "one way"))
	_, err := a.qp.PostRecv([]work.Recv{{}})
	check.Is(t, err, work.ErrQueueFull)
}

func TestReadThatBreaksOffIsNoSuccess(t *testing.T) {
	const size = 512 << 10
	reader, owner := newEnds(t)
	config := uverbs.ConnectConfig{Timeout: 500 * time.Millisecond}
	reader.makeQP(uverbs.QPConfig{})
	owner.makeQP(uverbs.QPConfig{})
	check.OK(t, reader.qp.Connect(reader.endpoint(), owner.endpoint(), config))
	check.OK(t, owner.qp.Connect(owner.endpoint(), reader.endpoint(), config))
	source, target := check.Must(owner.pd.Alloc(size, allAccess)), check.Must(reader.pd.Alloc(size, allAccess))
	copy(source.Bytes(), bytes.Repeat([]byte{1}, size))

	// The Read stalls at the first lost response, and its retry finds no region.
	towardsReader, _ := testenv.Devices()
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 20}, towardsReader)
	check.Must(reader.qp.PostSend([]work.Send{{
		Op: work.OpRead, Flags: work.Signaled, Local: []work.Local{target.Local(0, size)}, Remote: source.Remote(0, size),
	}}))
	check.Eventually(t, "a part of the Read", func() bool { return target.Bytes()[0] == 1 && loss.Dropped() > 0 })
	check.OK(t, source.Close())
	loss.Clear()
	done := reader.next()
	if target.Bytes()[size-1] != 0 {
		t.Fatal("the Read was not broken off")
	}
	// If the refusal itself was lost, the failed peer answers no further retry.
	if done.Status != work.BadResponse && done.Status != work.RemoteAccess && done.Status != work.RetryExceeded {
		t.Errorf("with bytes missing, the status is %q", done.Status.String())
	}
}
