package conformance

import (
	"context"
	"errors"
	"time"

	"github.com/goverbs/goverbs/internal/wait/spin"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// quietTime is how long something that must not happen is given to happen.
const quietTime = 20 * time.Millisecond

func queueCases() []Case {
	return []Case{
		{"queue/srq-limit", srqLimit}, {"queue/resize-cq", resizeCQ}, {"queue/query", query}, {"queue/reset-and-reuse", resetAndReuse},
		{"queue/full-send-queue", fullSendQueue}, {"queue/full-receive-queue", fullReceiveQueue}, {"queue/full-cq", fullCQ},
	}
}

func solicitedEvent(r *rig, kind uverbs.QPType) {
	a, b := r.ends()
	channel, err := b.device.CreateChannel()
	r.keep(channel, err)
	b.recvCQ = b.newCQ(uverbs.CQConfig{Channel: channel})
	r.join(a.withQP(uverbs.QPConfig{Type: kind}), b.withQP(uverbs.QPConfig{Type: kind}), uverbs.ConnectConfig{})
	r.must(b.recvCQ.Arm(true))
	send := func(flags work.Flags) {
		b.receive(1, b.mr.Local(0, 64))
		a.complete(work.Send{Op: work.OpSend, Flags: flags})
		var got [1]work.Completion
		for !spin.Until(quietTime, func() bool {
			n, err := b.recvCQ.Poll(got[:])
			r.must(err)
			return n > 0
		}) {
			r.waited("a receive", r.ctx.Err())
		}
		r.must(got[0].Err())
	}

	send(0)
	brief, cancel := context.WithTimeout(r.ctx, quietTime)
	defer cancel()
	_, err = channel.Next(brief)
	r.check(err != nil, "a send that was not solicited raised an event")
	send(work.Solicited)
	cq, err := channel.Next(r.ctx)
	r.waited("the event", err)
	r.check(cq == b.recvCQ, "the event names another CQ")
}

// newSRQ makes a shared queue whose receive i goes to offset i×256.
func (e *end) newSRQ(receives int) *uverbs.SRQ {
	e.r.need(e.device.Attr().MaxSRQ > 0, "shared receive queues")
	srq, err := e.pd.CreateSRQ(uverbs.SRQConfig{Depth: 16})
	e.r.keep(srq, err)
	for i := range receives {
		local, _ := e.slice(i*256, 256)
		_, err := srq.PostRecv([]work.Recv{{ID: uint64(i), Local: local}})
		e.r.must(err)
	}
	return srq
}

func sharedReceives(r *rig, kind uverbs.QPType) {
	const messages = 6
	a, b := r.ends()
	srq := b.newSRQ(messages)
	senders, receivers := []*end{a, a.sibling()}, []*end{b, b.sibling()}
	for i := range senders {
		r.join(senders[i].withQP(uverbs.QPConfig{Type: kind}), receivers[i].withQP(uverbs.QPConfig{Type: kind, SRQ: srq}), uverbs.ConnectConfig{})
	}
	for i := range messages {
		local, payload := a.slice(i*100, 100)
		senders[i%2].complete(work.Send{Op: work.OpSend, Local: local})
		receivers[i%2].received(uint64(i), i*256, payload)
	}
}

func srqLimit(r *rig) {
	a, b := r.ends()
	srq := b.newSRQ(8)
	r.join(a.withQP(uverbs.QPConfig{}), b.withQP(uverbs.QPConfig{SRQ: srq}), uverbs.ConnectConfig{})
	r.must(srq.SetLimit(4))
	for i := range 6 {
		a.complete(work.Send{Op: work.OpSend})
		b.received(uint64(i), 0, nil)
	}
	for {
		event, err := b.device.NextEvent(r.ctx)
		r.waited("the limit event", err)
		if event.Type == uverbs.EventSRQLimit && event.SRQ == srq {
			return
		}
	}
}

func resizeCQ(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	exchange := func(id uint64) {
		b.receive(id)
		a.complete(work.Send{Op: work.OpSend})
	}
	exchange(0)
	exchange(1)
	r.must(b.recvCQ.Resize(500))
	r.check(b.recvCQ.Capacity() >= 500, "the CQ has %d entries, and 500 were asked for", b.recvCQ.Capacity())
	exchange(2)
	for id := range uint64(3) {
		b.received(id, 0, nil)
	}
}

func query(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	attr, err := a.qp.Query()
	r.must(err)
	r.check(attr.State == uverbs.StateRTS && attr.DestQPN == b.qp.Number() && int(attr.MTU) == a.mtu,
		"the QP is in %s, towards QP %d, with an MTU of %d; it should be in RTS, towards %d, with %d",
		attr.State, attr.DestQPN, attr.MTU, b.qp.Number(), a.mtu)
}

func resetAndReuse(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	for range 2 {
		a.scramble()
		local, payload := a.slice(0, 100)
		r.carry(a, b, work.Send{Op: work.OpSend, Local: local}, payload)
		b.receive(99) // dropped by the reset
		a.moveTo(uverbs.StateReset)
		b.moveTo(uverbs.StateReset)
		r.join(a, b, uverbs.ConnectConfig{})
	}
	b.empty(b.recvCQ)
}

// fullSendQueue shows that only a polled completion frees send slots.
func fullSendQueue(r *rig) {
	a, b := r.pair(uverbs.QPConfig{SendDepth: 8})
	depth := a.qp.Config().SendDepth
	requests := make([]work.Send, depth+1)
	for i := range requests {
		requests[i] = work.Send{ID: uint64(i), Op: work.OpWrite, Remote: b.mr.Remote(i, 1)}
		requests[i].Local, _ = a.slice(i, 1)
	}
	requests[depth-1].Flags = work.Signaled
	n, err := a.qp.PostSend(requests)
	r.check(n == depth && errors.Is(err, work.ErrQueueFull), "a queue of %d took %d requests: %v", depth, n, err)
	a.succeeded(a.sendCQ, uint64(depth-1), work.OpWrite)
	r.settle(a, b)
	b.holds(0, a.model[:depth])
}

func fullReceiveQueue(r *rig) {
	a, b := r.pair(uverbs.QPConfig{RecvDepth: 8})
	depth := b.qp.Config().RecvDepth
	n, err := b.qp.PostRecv(make([]work.Recv, depth+1))
	r.check(n == depth && errors.Is(err, work.ErrQueueFull), "a queue of %d took %d receives: %v", depth, n, err)
	a.complete(work.Send{Op: work.OpSend})
	b.received(0, 0, nil)
	b.receive(1)
}

// fullCQ fills a CQ to the brim with flushed receives, and loses none.
func fullCQ(r *rig) {
	a, b := r.ends()
	b.recvCQ = b.newCQ(uverbs.CQConfig{Entries: 7})
	room := b.recvCQ.Capacity()
	r.join(a.withQP(uverbs.QPConfig{}), b.withQP(uverbs.QPConfig{RecvDepth: room + 1}), uverbs.ConnectConfig{})
	n, err := b.qp.PostRecv(make([]work.Recv, room+1))
	r.check(n == room && errors.Is(err, work.ErrCQFull), "a CQ of %d took %d receives: %v", room, n, err)
	b.moveTo(uverbs.StateError)
	for range room {
		b.failed(b.recvCQ, 0, work.Flushed)
	}
}
