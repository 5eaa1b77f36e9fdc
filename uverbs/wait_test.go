package uverbs_test

import (
	"context"
	"net"
	"sync"
	"testing"
	"time"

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
		wantError(t, err, context.DeadlineExceeded)
		check(t, deliver(a, b, "afterwards"))
	}
}

func TestConcurrentSleepersMissNoCompletion(t *testing.T) {
	const sleepers = 8
	a, b := newEnds(t)
	b.cq = must(b.context.CreateCQ(uverbs.CQConfig{Spin: -1}))
	check(t, connect(a.makeQP(uverbs.QPConfig{}), b.makeQP(uverbs.QPConfig{})))
	for range 30 {
		var group sync.WaitGroup
		var woken [sleepers]bool
		for id := range uint64(sleepers) {
			b.recv(id)
			group.Go(func() { woken[b.next().ID] = true })
		}
		sends := make([]work.Send, sleepers)
		sends[sleepers-1].Flags = work.Signaled
		must(a.qp.PostSend(sends))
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
	channel := must(b.context.CreateChannel())
	idle := must(b.context.CreateCQ(uverbs.CQConfig{Channel: channel}))
	b.cq = must(b.context.CreateCQ(uverbs.CQConfig{Channel: channel}))
	check(t, connect(a.makeQP(uverbs.QPConfig{}), b.makeQP(uverbs.QPConfig{})))
	check(t, idle.Arm(false))
	check(t, b.cq.Arm(false))
	b.recv(1)
	a.send(2, "wake up")
	ctx, cancel := patience()
	defer cancel()
	if must(channel.Next(ctx)) != b.cq {
		t.Error("the event names the idle CQ")
	}
	_, err := b.cq.Wait(ctx, make([]work.Completion, 1))
	wantError(t, err, errInvalid, "Channel.Next")
	wantError(t, a.cq.Arm(false), errInvalid, "Wait")

	go func() { _ = channel.Close() }()
	_, err = channel.Next(ctx)
	wantError(t, err, net.ErrClosed)
	_, err = b.qp.PostRecv([]work.Recv{{}})
	wantError(t, err, net.ErrClosed)
}

func TestALongSpinEndsWithItsContext(t *testing.T) {
	a, _ := newEnds(t)
	ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
	defer cancel()
	_, err := must(a.context.CreateCQ(uverbs.CQConfig{Spin: time.Hour})).Wait(ctx, make([]work.Completion, 1))
	wantError(t, err, context.DeadlineExceeded)
}
