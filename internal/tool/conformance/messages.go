package conformance

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// immediate reads differently in each byte order.
const immediate = 0x01020304

// messageCases are the sends of a queue pair type, and its writes if it has any.
func messageCases(kind uverbs.QPType) []Case {
	var cases []Case
	add := func(name string, run func(*rig, uverbs.QPType)) {
		cases = append(cases, Case{strings.ToLower(kind.String()) + "/" + name, func(r *rig) { run(r, kind) }})
	}
	add("send", carrying(work.OpSend))
	add("send-immediate", carrying(work.OpSendImm))
	if kind != uverbs.UD {
		add("write", carrying(work.OpWrite))
		add("write-immediate", carrying(work.OpWriteImm))
	}
	add("inline", inline)
	add("scatter-gather", scatterGather)
	add("selective-signalling", selectiveSignalling)
	add("solicited-event", solicitedEvent)
	if kind != uverbs.UC { // the specification gives UC no SRQ
		add("srq", sharedReceives)
	}
	if kind != uverbs.RC {
		add("refused-operations", refusedOperations)
	}
	return cases
}

// eachSize calls try with sizes on both sides of a packet's end, and fresh data.
func (r *rig) eachSize(a, b *end, try func(size int)) {
	sizes := []int{0, 1, 61, a.mtu}
	if a.qp.Config().Type != uverbs.UD {
		sizes = append(sizes, a.mtu+1, 3*a.mtu+17)
	}
	for _, size := range sizes {
		r.step = fmt.Sprintf("%d bytes", size)
		a.scramble()
		b.scramble()
		try(size)
	}
}

func carrying(op work.Op) func(*rig, uverbs.QPType) {
	return func(r *rig, kind uverbs.QPType) {
		a, b := r.pair(uverbs.QPConfig{Type: kind})
		r.eachSize(a, b, func(size int) {
			local, payload := a.slice(3, size)
			r.carry(a, b, work.Send{ID: 1<<63 | uint64(size), Op: op, Local: local}, payload)
		})
	}
}

// carry runs a send or a write of payload, and checks all that b sees of it.
func (r *rig) carry(a, b *end, request work.Send, payload []byte) {
	const offset = 4093 // unaligned, and across a page's end
	request.Imm, request.Remote = immediate, b.mr.Remote(offset, len(payload))
	var c work.Completion
	switch request.Op {
	case work.OpWrite:
		a.complete(request)
		r.settle(a, b)
	case work.OpWriteImm:
		b.receive(request.ID)
		a.complete(request)
		c = b.succeeded(b.recvCQ, request.ID, work.OpRecvWriteImm)
		r.check(int(c.Length) == len(payload), "the completion tells of %d bytes", c.Length)
	default:
		c = r.deliver(a, b, offset, payload, request)
	}
	b.holds(offset+b.header, payload)
	a.unchanged()
	if request.Op == work.OpSendImm || request.Op == work.OpWriteImm {
		r.check(c.Flags&work.HasImm != 0 && c.Imm == immediate, "the immediate data is %#x, with flags %#x", c.Imm, c.Flags)
	} else {
		r.check(c.Flags&work.HasImm == 0, "immediate data came, and none was sent")
	}
}

func inline(r *rig, kind uverbs.QPType) {
	a, b := r.pair(uverbs.QPConfig{Type: kind, InlineSize: 128})
	ops := []work.Op{work.OpSend, work.OpSendImm, work.OpWrite, work.OpWriteImm}
	if kind == uverbs.UD {
		ops = ops[:2]
	}
	for _, op := range ops {
		for _, size := range []int{1, 45, min(a.qp.Config().InlineSize, a.mtu)} {
			r.step = fmt.Sprintf("%s of %d bytes", op, size)
			a.scramble()
			r.carry(a, b, work.Send{Op: op, Inline: a.model[:size]}, a.model[:size])
		}
	}
	r.step = "changing the data after the post"
	data := slices.Clone(a.model[200:264])
	b.receive(1, b.mr.Local(0, 256))
	a.post(work.Send{Op: work.OpSend, Inline: data})
	clear(data)
	b.received(1, 0, a.model[200:264])
}

func scatterGather(r *rig, kind uverbs.QPType) {
	r.needBoth("lists of 4 slices", func(attr uverbs.DeviceAttr) bool { return attr.MaxSGE >= 4 })
	a, b := r.pair(uverbs.QPConfig{Type: kind, SendSGE: 4, RecvSGE: 3})
	long := a.mtu - 100
	if kind != uverbs.UD {
		long += a.mtu
	}
	gather := []work.Local{a.mr.Local(20000, 1), a.mr.Local(101, long), a.mr.Local(7, 0), a.mr.Local(15000, 50)}
	payload := slices.Concat(a.model[20000:20001], a.model[101:101+long], a.model[15000:15050])

	b.receive(1, b.mr.Local(30000, b.header+7), b.mr.Local(25000, 60), b.mr.Local(9, len(payload)))
	a.complete(work.Send{Op: work.OpSend, Local: gather})
	c := b.succeeded(b.recvCQ, 1, work.OpRecv)
	r.check(int(c.Length) == b.header+len(payload), "%d bytes were received, of %d", c.Length, b.header+len(payload))
	b.undefined(30000, b.header)
	copy(b.model[30000+b.header:], payload[:7])
	copy(b.model[25000:], payload[7:67])
	b.holds(9, payload[67:])
	if kind != uverbs.UD {
		r.step = "write"
		r.carry(a, b, work.Send{Op: work.OpWrite, Local: gather}, payload)
	}
}

// selectiveSignalling goes round the send queue several times, in batches of
// which only the last request is signalled.
func selectiveSignalling(r *rig, kind uverbs.QPType) {
	const batch, stride = 8, 128
	a, b := r.pair(uverbs.QPConfig{Type: kind, SendDepth: batch})
	for round := range uint64(5) {
		a.scramble()
		requests := make([]work.Send, batch)
		for i := range requests {
			requests[i].ID = round*batch + uint64(i)
			requests[i].Local, _ = a.slice(i*stride, 64)
			b.receive(requests[i].ID, b.mr.Local(i*stride, stride))
		}
		requests[batch-1].Flags = work.Signaled
		a.post(requests...)
		a.succeeded(a.sendCQ, requests[batch-1].ID, work.OpSend)
		for i := range requests {
			b.succeeded(b.recvCQ, requests[i].ID, work.OpRecv)
			b.undefined(i*stride, b.header)
			copy(b.model[i*stride+b.header:], a.model[i*stride:][:64])
		}
		b.unchanged()
		a.empty(a.sendCQ)
	}
}

func refusedOperations(r *rig, kind uverbs.QPType) {
	a, b := r.pair(uverbs.QPConfig{Type: kind})
	ops := []work.Op{work.OpRead, work.OpCompareSwap, work.OpFetchAdd}
	if kind == uverbs.UD {
		ops = append(ops, work.OpWrite, work.OpWriteImm)
	}
	local, payload := a.slice(0, 8)
	for _, op := range ops {
		_, err := a.qp.PostSend([]work.Send{{Op: op, Local: local, Remote: b.mr.Remote(0, 8), Dest: a.dest}})
		r.check(errors.Is(err, work.ErrInvalid), "posting a %s gave %v", op, err)
	}
	r.carry(a, b, work.Send{Op: work.OpSend, Local: local}, payload)
}

func datagramCases() []Case {
	return []Case{{"ud/reply-by-header", replyByHeader}, {"ud/wrong-qkey", wrongQKey}}
}

func replyByHeader(r *rig) {
	a, b := r.pair(uverbs.QPConfig{Type: uverbs.UD})
	local, payload := a.slice(0, 100)
	c := r.deliver(a, b, 0, payload, work.Send{Op: work.OpSend, Local: local})
	r.check(c.SourceQPN == a.qp.Number(), "the sender is QP %d, and appears as %d", a.qp.Number(), c.SourceQPN)
	path, err := b.device.ReplyPath(b.address.Port, c, b.mr.Bytes())
	r.must(err)
	r.check(!path.Global || path.GID == a.address.GID, "the sender is %s, and appears as %s", a.address.GID, path.GID)
	ah, err := b.pd.CreateAH(path)
	r.must(err)
	local, payload = b.slice(1000, 100)
	r.deliver(b, a, 2000, payload, work.Send{Op: work.OpSend, Local: local, Dest: ah.Dest(c.SourceQPN, qkey)})
}

func wrongQKey(r *rig) {
	a, b := r.pair(uverbs.QPConfig{Type: uverbs.UD})
	b.receive(1, b.mr.Local(0, 256))
	dropped, _ := a.slice(0, 100)
	a.complete(work.Send{Op: work.OpSend, Local: dropped, Dest: a.ah.Dest(b.qp.Number(), qkey+1)})
	local, payload := a.slice(100, 50)
	a.complete(work.Send{Op: work.OpSend, Local: local})
	b.received(1, 0, payload)
}
