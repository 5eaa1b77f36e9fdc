package conformance

import (
	"encoding/binary"
	"math"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func readAndAtomicCases() []Case {
	return []Case{
		{"rc/read", read}, {"rc/read-scatter", readScatter}, {"rc/fence", fence},
		{"rc/fetch-add", fetchAdd}, {"rc/compare-swap", compareSwap},
	}
}

func read(r *rig) {
	a, b := r.pair(uverbs.QPConfig{})
	r.eachSize(a, b, func(size int) {
		local, _ := a.slice(4093, size)
		c := a.complete(work.Send{Op: work.OpRead, Local: local, Remote: b.mr.Remote(5, size)})
		r.check(int(c.Length) == size, "the completion tells of %d bytes", c.Length)
		a.holds(4093, b.model[5:5+size])
		b.unchanged()
	})
}

func readScatter(r *rig) {
	r.needBoth("reads into 3 slices", func(attr uverbs.DeviceAttr) bool { return attr.MaxReadSGE >= 3 })
	a, b := r.pair(uverbs.QPConfig{SendSGE: 3})
	scatter := []work.Local{a.mr.Local(20000, 1), a.mr.Local(101, 5000), a.mr.Local(15000, 50)}
	a.complete(work.Send{Op: work.OpRead, Local: scatter, Remote: b.mr.Remote(0, 5051)})
	a.model[20000] = b.model[0]
	copy(a.model[101:], b.model[1:5001])
	a.holds(15000, b.model[5001:5051])
}

// fence sends back the end of a read that is still under way. Without the fence,
// the send may gather its data before that has arrived.
func fence(r *rig) {
	const size, tail = memorySize / 2, 64
	a, b := r.pair(uverbs.QPConfig{})
	for range 4 {
		b.scramble()
		into, _ := a.slice(0, size)
		from, _ := a.slice(size-tail, tail)
		b.receive(1, b.mr.Local(size, tail))
		a.post(
			work.Send{Op: work.OpRead, Local: into, Remote: b.mr.Remote(0, size)},
			work.Send{ID: 2, Op: work.OpSend, Flags: work.Fence | work.Signaled, Local: from})
		a.succeeded(a.sendCQ, 2, work.OpSend)
		b.received(1, size, b.model[size-tail:size])
	}
}

func (r *rig) needAtomics() {
	r.needBoth("atomics", func(attr uverbs.DeviceAttr) bool { return attr.Atomics })
}

// atomic runs request on a word that holds before, and must then hold after.
func (r *rig) atomic(a, b *end, request work.Send, before, after uint64) {
	binary.NativeEndian.PutUint64(b.mr.Bytes()[64:], before)
	request.Local, _ = a.slice(8, 8)
	request.Remote = b.mr.Remote(64, 8)
	a.complete(request)
	r.settle(a, b)
	a.holds(8, binary.NativeEndian.AppendUint64(nil, before))
	b.holds(64, binary.NativeEndian.AppendUint64(nil, after))
}

func fetchAdd(r *rig) {
	r.needAtomics()
	a, b := r.pair(uverbs.QPConfig{})
	r.atomic(a, b, work.Send{Op: work.OpFetchAdd, Operand: 0x0100000001}, 0x02ffffffff, 0x0400000000)
	r.atomic(a, b, work.Send{Op: work.OpFetchAdd, Operand: math.MaxUint64}, 7, 6)
}

func compareSwap(r *rig) {
	const old, swapped = 0x0102030405060708, 0x1112131415161718
	r.needAtomics()
	a, b := r.pair(uverbs.QPConfig{})
	r.atomic(a, b, work.Send{Op: work.OpCompareSwap, Compare: old, Operand: swapped}, old, swapped)
	r.step = "with another value there"
	r.atomic(a, b, work.Send{Op: work.OpCompareSwap, Compare: old + 1<<40, Operand: swapped}, old, old)
}
