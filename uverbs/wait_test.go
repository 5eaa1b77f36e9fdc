package uverbs_test

import (
	"context"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestWaitEndsWithItsContextAndWorksAfterwards(t *testing.T) {
	a, b := newPair(t, uverbs.QPConfig{})
	for range 3 {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
		_, err := b.cq.Wait(ctx, make([]work.Completion, 1))
		cancel()
		check.Is(t, err, context.DeadlineExceeded)
		check.OK(t, deliver(a, b, "afterwards"))
	}
}

func TestConcurrentSleepersMissNoCompletion(t *testing.T) {
	const sleepers = 8
	a, b := newEnds(t)
	b.cq = check.Must(b.context.CreateCQ(uverbs.CQConfig{Spin: -1}))
	check.OK(t, connect(a.makeQP(uverbs.QPConfig{}), b.makeQP(uverbs.QPConfig{})))
	for range 30 {
		var group sync.WaitGroup
		var woken [sleepers]bool
		for id := range uint64(sleepers) {
			b.recv(id)
			group.Go(func() { woken[b.next().ID] = true })
		}
		sends := make([]work.Send, sleepers)
		sends[sleepers-1].Flags = work.Signaled
		check.Must(a.qp.PostSend(sends))
		a.next()
		group.Wait()
		for id, ok := range woken {
			if !ok {
				t.Fatalf("nobody got receive %d", id)
			}
		}
	}
}

func TestChannelServesSeveralCQs(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := newEnds(t)
	channel := check.Must(b.context.CreateChannel())
	idle := check.Must(b.context.CreateCQ(uverbs.CQConfig{Channel: channel}))
	b.cq = check.Must(b.context.CreateCQ(uverbs.CQConfig{Channel: channel}))
	check.OK(t, connect(a.makeQP(uverbs.QPConfig{}), b.makeQP(uverbs.QPConfig{})))
	check.OK(t, idle.Arm(false))
	check.OK(t, b.cq.Arm(false))
	b.recv(1)
	a.send(2, "wake up")
	ctx, cancel := patience()
	defer cancel()
	if check.Must(channel.Next(ctx)) != b.cq {
		t.Error("the event names the idle CQ")
	}
	_, err := b.cq.Wait(ctx, make([]work.Completion, 1))
	check.Is(t, err, errInvalid, "Channel.Next")
	check.Is(t, a.cq.Arm(false), errInvalid, "Wait")

	go func() { _ = channel.Close() }()
	_, err = channel.Next(ctx)
	check.Is(t, err, net.ErrClosed)
	_, err = b.qp.PostRecv([]work.Recv{{}})
	check.Is(t, err, net.ErrClosed)
}

func TestALongSpinEndsWithItsContext(t *testing.T) {
	a, _ := newEnds(t)
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
	defer cancel()
	_, err := check.Must(a.context.CreateCQ(uverbs.CQConfig{Spin: time.Hour})).Wait(ctx, make([]work.Completion, 1))
	check.Is(t, err, context.DeadlineExceeded)
}
