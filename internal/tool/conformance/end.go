package conformance

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// end is one side of a case. Its memory starts out random, and model is what
// all of it should hold, so that a byte written astray is found too.
type end struct {
	port
	r              *rig
	pd             *uverbs.PD
	sendCQ, recvCQ *uverbs.CQ
	mr             *uverbs.MR
	model          []byte

	qp     *uverbs.QP
	xrcSRQ *uverbs.SRQ // takes the receives, if qp is an XRC target
	mtu    int
	ah     *uverbs.AH
	dest   *work.Dest
	header int // the bytes before a received message
}

func (r *rig) newEnd(p port) *end {
	e := &end{port: p, r: r, model: make([]byte, memorySize)}
	e.sendCQ, e.recvCQ = e.newCQ(uverbs.CQConfig{}), e.newCQ(uverbs.CQConfig{})
	var err error
	e.pd, err = p.device.AllocPD()
	r.keep(e.pd, err)
	e.mr, err = e.pd.Alloc(memorySize, e.fullAccess())
	r.must(err)
	e.scramble()
	return e
}

func (e *end) fullAccess() uverbs.Access {
	access := uverbs.LocalWrite | uverbs.RemoteWrite | uverbs.RemoteRead
	if e.device.Attr().Atomics {
		access |= uverbs.RemoteAtomic
	}
	return access
}

func (e *end) newCQ(config uverbs.CQConfig) *uverbs.CQ {
	config.Entries = cmp.Or(config.Entries, 64)
	cq, err := e.device.CreateCQ(config)
	e.r.keep(cq, err)
	return cq
}

// withQP gives e a new queue pair.
func (e *end) withQP(config uverbs.QPConfig) *end {
	config.SendCQ, config.RecvCQ = e.sendCQ, e.recvCQ
	config.SendDepth = cmp.Or(config.SendDepth, 16)
	if config.SRQ == nil {
		config.RecvDepth = cmp.Or(config.RecvDepth, 16)
	}
	var err error
	e.qp, err = e.pd.CreateQP(config)
	e.r.keep(e.qp, err)
	return e
}

// sibling returns an end with the same memory and CQs, for another queue pair.
func (e *end) sibling() *end {
	sibling := *e
	return &sibling
}

// region registers the start of e's memory again, with other rights.
func (e *end) region(pd *uverbs.PD, length int, access uverbs.Access) *uverbs.MR {
	mr, err := pd.Register(e.mr.Bytes()[:length], access)
	e.r.keep(mr, err)
	return mr
}

func (e *end) endpoint() uverbs.Endpoint { return e.qp.Endpoint(e.address) }

func (e *end) scramble() {
	_, _ = e.r.random.Read(e.model) // it never fails
	copy(e.mr.Bytes(), e.model)
}

// slice returns a scatter or gather list of one entry, and its bytes.
func (e *end) slice(offset, length int) ([]work.Local, []byte) {
	return []work.Local{e.mr.Local(offset, length)}, e.model[offset : offset+length]
}

// holds checks that data is at offset, and that nothing else has changed.
func (e *end) holds(offset int, data []byte) {
	copy(e.model[offset:], data)
	e.unchanged()
}

func (e *end) unchanged() {
	memory := e.mr.Bytes()
	if bytes.Equal(memory, e.model) {
		return
	}
	for i := range memory {
		e.r.check(memory[i] == e.model[i], "byte %d of the memory on %s is %#02x, and should be %#02x",
			i, e.address.Device, memory[i], e.model[i])
	}
}

// undefined accepts whatever a range holds now.
func (e *end) undefined(offset, length int) {
	copy(e.model[offset:offset+length], e.mr.Bytes()[offset:])
}

func (e *end) post(requests ...work.Send) {
	for i := range requests {
		requests[i].Dest = cmp.Or(requests[i].Dest, e.dest)
	}
	_, err := e.qp.PostSend(requests)
	e.r.must(err)
}

func (e *end) receive(id uint64, into ...work.Local) {
	post := e.qp.PostRecv
	if e.xrcSRQ != nil {
		post = e.xrcSRQ.PostRecv
	}
	_, err := post([]work.Recv{{ID: id, Local: into}})
	e.r.must(err)
}

// complete posts a request and waits for its success.
func (e *end) complete(request work.Send) work.Completion {
	request.Flags |= work.Signaled
	e.post(request)
	return e.succeeded(e.sendCQ, request.ID, request.Op)
}

// next waits for a completion, which must be that of the request id.
func (e *end) next(cq *uverbs.CQ, id uint64) work.Completion {
	var got [1]work.Completion
	_, err := cq.Wait(e.r.ctx, got[:])
	e.r.waited("a completion on "+e.address.Device, err)
	c := got[0]
	e.r.check(c.ID == id && c.QPN == e.qp.Number(), "request %d of QP %d completed (%s), where %d of QP %d was due",
		c.ID, c.QPN, c.Status.String(), id, e.qp.Number())
	return c
}

func (e *end) succeeded(cq *uverbs.CQ, id uint64, op work.Op) work.Completion {
	c := e.next(cq, id)
	e.r.must(c.Err())
	e.r.check(c.Op == op, "a %s completed as a %s", op, c.Op)
	return c
}

func (e *end) failed(cq *uverbs.CQ, id uint64, accepted ...work.Status) {
	c := e.next(cq, id)
	e.r.check(slices.Contains(accepted, c.Status), "the status is %q, and should be %q", c.Status.String(), accepted[0].String())
}

// received waits for a receive at offset, and checks its length and data.
func (e *end) received(id uint64, offset int, payload []byte) work.Completion {
	c := e.succeeded(e.recvCQ, id, work.OpRecv)
	e.r.check(int(c.Length) == e.header+len(payload), "%d bytes were received, of %d", c.Length, e.header+len(payload))
	e.r.check(e.header > 0 || c.Flags&work.HasGRH == 0, "a connected QP's receive claims a routing header")
	e.undefined(offset, e.header)
	e.holds(offset+e.header, payload)
	return c
}

func (e *end) empty(cq *uverbs.CQ) {
	var got [1]work.Completion
	n, err := cq.Poll(got[:])
	e.r.must(err)
	e.r.check(n == 0, "request %d completed (%s), where none was due", got[0].ID, got[0].Status.String())
}

func (e *end) moveTo(state uverbs.QPState) {
	e.r.must(e.qp.Modify(uverbs.QPAttr{State: state}, uverbs.AttrState))
}
