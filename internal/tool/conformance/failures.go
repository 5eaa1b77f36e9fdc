package conformance

import (
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func failureCases() []Case {
	var cases []Case
	for _, operation := range []struct {
		name string
		op   work.Op
	}{{"write", work.OpWrite}, {"read", work.OpRead}, {"atomic", work.OpFetchAdd}} {
		for _, fault := range []struct {
			name   string
			target func(b *end) work.Remote
		}{{"bad-rkey", badKey}, {"out-of-bounds", pastTheEnd}, {"no-permission", withoutPermission}, {"other-pd", inAnotherPD}} {
			cases = append(cases, Case{"failure/" + operation.name + "-" + fault.name, func(r *rig) {
				if operation.op == work.OpFetchAdd {
					r.needAtomics()
				}
				a, b := r.pair(uverbs.QPConfig{})
				r.denied(a, b, operation.op, fault.target(b), work.RemoteAccess)
			}})
		}
	}
	return append(cases,
		Case{"failure/qp-without-access", qpWithoutAccess},
		Case{"failure/uc-bad-rkey", unreliableBadKey},
		Case{"failure/bad-lkey", badLocalKey},
		Case{"failure/short-receive", shortReceive},
		Case{"failure/rnr-exceeded", rnrExceeded},
		Case{"failure/rnr-recovers", rnrRecovers},
		Case{"failure/retry-exceeded", retryExceeded},
		Case{"failure/flush", flush})
}

func badKey(b *end) work.Remote {
	remote := b.mr.Remote(0, 8)
	remote.Key ^= 0x55
	return remote
}

// pastTheEnd is 8 bytes of which the last is outside their region.
func pastTheEnd(b *end) work.Remote {
	remote := b.region(b.pd, 1007, b.fullAccess()).Remote(1000, 7)
	remote.Length = 8
	return remote
}

func withoutPermission(b *end) work.Remote { return b.region(b.pd, 8, uverbs.LocalWrite).Remote(0, 8) }

func inAnotherPD(b *end) work.Remote {
	pd, err := b.device.AllocPD()
	b.r.keep(pd, err)
	return b.region(pd, 8, b.fullAccess()).Remote(0, 8)
}

// denied runs an operation that b must refuse, with no byte moved either way.
func (r *rig) denied(a, b *end, op work.Op, remote work.Remote, accepted ...work.Status) {
	local, _ := a.slice(0, int(remote.Length))
	r.breaks(a, work.Send{Op: op, Local: local, Remote: remote, Operand: 1}, accepted...)
	a.unchanged()
	b.unchanged()
}

// breaks posts a request that must fail although it is unsignalled, and must
// take the queue pair and the next request with it.
func (r *rig) breaks(a *end, request work.Send, accepted ...work.Status) {
	request.ID = 1
	a.post(request, work.Send{ID: 2, Op: work.OpWrite, Flags: work.Signaled})
	a.failed(a.sendCQ, 1, accepted...)
	a.failed(a.sendCQ, 2, work.Flushed)
	attr, err := a.qp.Query()
	r.must(err)
	r.check(attr.State == uverbs.StateError, "the QP is in %s after a failure", attr.State)
}

func qpWithoutAccess(r *rig) {
	a, b := r.ends()
	r.join(a.withQP(uverbs.QPConfig{}), b.withQP(uverbs.QPConfig{}), uverbs.ConnectConfig{Access: uverbs.LocalWrite})
	// The specification leaves a responder the choice.
	r.denied(a, b, work.OpWrite, b.mr.Remote(0, 8), work.RemoteInvalidRequest, work.RemoteAccess)
}

// unreliableBadKey shows a write that is dropped, unknown to its sender.
func unreliableBadKey(r *rig) {
	a, b := r.pair(uverbs.QPConfig{Type: uverbs.UC})
	local, _ := a.slice(0, 8)
	a.complete(work.Send{Op: work.OpWrite, Local: local, Remote: badKey(b)})
	time.Sleep(quietTime)
	b.unchanged()
}

func badLocalKey(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	local, _ := a.slice(0, 100)
	local[0].Key ^= 0x55
	r.breaks(a, work.Send{Op: work.OpWrite, Local: local, Remote: b.mr.Remote(0, 100)},
		r.orInexact(work.LocalProtection, work.LocalQPOperation, work.Flushed)...)
	b.unchanged()
}

func shortReceive(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	b.receive(1, b.mr.Local(0, 99))
	local, _ := a.slice(0, 100)
	r.breaks(a, work.Send{Op: work.OpSend, Local: local}, r.orInexact(work.RemoteInvalidRequest, work.RemoteOperation)...)
	b.failed(b.recvCQ, 1, r.orInexact(work.LocalLength, work.LocalQPOperation)...)
	b.undefined(0, 99)
	b.unchanged()
}

func rnrExceeded(r *rig) {
	a, b := r.ends()
	r.join(a.withQP(uverbs.QPConfig{}), b.withQP(uverbs.QPConfig{}), uverbs.ConnectConfig{RNRRetries: 2})
	r.breaks(a, work.Send{Op: work.OpSend}, work.RNRRetryExceeded)
}

func rnrRecovers(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	local, payload := a.slice(0, 100)
	a.post(work.Send{ID: 1, Op: work.OpSend, Flags: work.Signaled, Local: local})
	time.Sleep(quietTime)
	a.empty(a.sendCQ)
	b.receive(2, b.mr.Local(0, 100))
	a.succeeded(a.sendCQ, 1, work.OpSend)
	b.received(2, 0, payload)
}

func retryExceeded(r *rig) {
	a, b := r.ends()
	r.join(a.withQP(uverbs.QPConfig{}), b.withQP(uverbs.QPConfig{}), uverbs.ConnectConfig{Timeout: 4 * time.Millisecond, Retries: 2})
	b.moveTo(uverbs.StateReset)
	r.denied(a, b, work.OpWrite, b.mr.Remote(0, 8), work.RetryExceeded)
}

// flush fails a queue pair with requests in both queues, and then posts more.
func flush(r *rig) {
	a, _ := r.pair(uverbs.QPConfig{})
	for id := range uint64(3) {
		a.receive(id)
		a.post(work.Send{ID: id, Op: work.OpSend}) // held up, since the peer has no receive
	}
	a.moveTo(uverbs.StateError)
	for id := range uint64(4) {
		if id == 3 {
			r.step = "posted in the error state"
			a.receive(id)
			a.post(work.Send{ID: id, Op: work.OpSend})
		}
		a.failed(a.recvCQ, id, work.Flushed)
		a.failed(a.sendCQ, id, work.Flushed)
	}
}
