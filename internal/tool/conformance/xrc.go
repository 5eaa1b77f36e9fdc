package conformance

import (
	"errors"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

var errNoXRC = errors.New("the device has no XRC")

func xrcCases() []Case {
	return []Case{
		{"xrc/send", xrcSends}, {"xrc/write-and-read", xrcWriteAndRead}, {"xrc/atomics", xrcAtomics},
		{"xrc/two-srqs", xrcTwoSRQs}, {"xrc/other-domain", xrcOtherDomain}, {"xrc/opened-target", xrcOpenedTarget},
	}
}

// xrcPair returns an XRC queue pair that is connected to a target, and sends to
// the SRQ of that end.
func (r *rig) xrcPair() (a, b *end, domain *uverbs.XRCDomain) {
	r.check(r.suite.requester.device.Attr().XRC && r.suite.responder.device.Attr().XRC, "%w", errNoXRC)
	a, b = r.ends()
	domain = b.newXRCDomain()
	var err error
	b.qp, err = domain.CreateQP()
	r.keep(b.qp, err)
	r.join(a.withQP(uverbs.QPConfig{Type: uverbs.XRC, InlineSize: 100}), b, uverbs.ConnectConfig{})
	a.dest = b.withXRCSRQ(domain)
	return a, b, domain
}

func (e *end) newXRCDomain() *uverbs.XRCDomain {
	domain, err := e.device.OpenXRCDomain(nil)
	e.r.keep(domain, err)
	return domain
}

// withXRCSRQ has e receive through a new SRQ, and returns how senders name it.
func (e *end) withXRCSRQ(domain *uverbs.XRCDomain) *work.Dest {
	var err error
	e.xrcSRQ, err = e.pd.CreateSRQ(uverbs.SRQConfig{Depth: 16, XRCDomain: domain, CQ: e.recvCQ})
	e.r.keep(e.xrcSRQ, err)
	return &work.Dest{SRQ: e.xrcSRQ.Number()}
}

func xrcSends(r *rig) {
	a, b, _ := r.xrcPair()
	r.eachSize(a, b, func(size int) {
		local, payload := a.slice(3, size)
		r.carry(a, b, work.Send{Op: work.OpSendImm, Local: local}, payload)
	})
	r.step = "inline"
	r.carry(a, b, work.Send{Op: work.OpSend, Inline: a.model[:100]}, a.model[:100])
}

func xrcWriteAndRead(r *rig) {
	a, b, _ := r.xrcPair()
	r.eachSize(a, b, func(size int) {
		local, payload := a.slice(3, size)
		r.carry(a, b, work.Send{Op: work.OpWriteImm, Local: local}, payload)
		a.complete(work.Send{Op: work.OpRead, Local: local, Remote: b.mr.Remote(5, size)})
		a.holds(3, b.model[5:5+size])
	})
}

func xrcAtomics(r *rig) {
	a, b, _ := r.xrcPair()
	r.needAtomics()
	r.atomic(a, b, work.Send{Op: work.OpFetchAdd, Operand: 2}, 40, 42)
	r.atomic(a, b, work.Send{Op: work.OpCompareSwap, Compare: 42, Operand: 7}, 42, 7)
}

// xrcTwoSRQs reaches two SRQs, each with a PD and a CQ of its own, over one connection.
func xrcTwoSRQs(r *rig) {
	a, b, domain := r.xrcPair()
	c := r.newEnd(b.port)
	c.qp = b.qp
	receivers, dests := []*end{b, c}, []*work.Dest{a.dest, c.withXRCSRQ(domain)}
	for i := range 4 {
		local, payload := a.slice(i*100, 100)
		r.carry(a, receivers[i%2], work.Send{ID: uint64(i), Op: work.OpSend, Local: local, Dest: dests[i%2]}, payload)
		receivers[(i+1)%2].unchanged()
	}
}

func xrcOtherDomain(r *rig) {
	a, b, _ := r.xrcPair()
	a.dest = b.withXRCSRQ(b.newXRCDomain())
	b.receive(1, b.mr.Local(0, 100))
	local, _ := a.slice(0, 100)
	r.breaks(a, work.Send{Op: work.OpSend, Local: local}, work.RemoteInvalidRequest, work.RemoteAccess, work.RemoteOperation)
	b.unchanged()
}

// xrcOpenedTarget shows that a target lasts until its last holder closes it.
func xrcOpenedTarget(r *rig) {
	a, b, domain := r.xrcPair()
	opened, err := domain.OpenQP(b.qp.Number())
	r.keep(opened, err)
	r.must(b.qp.Close())
	b.qp = opened
	local, payload := a.slice(0, 100)
	r.carry(a, b, work.Send{Op: work.OpSend, Local: local}, payload)
}
