package conformance

import (
	"errors"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const windowOffset, windowLength = 1000, 500

func windowCases() []Case {
	return []Case{
		{"window/type-1-move", moveWindow},
		{"window/type-1-revoke", revokeWindow},
		{"window/type-1-bounds", func(r *rig) { windowBounds(r, uverbs.MWType1) }},
		{"window/type-2-bounds", func(r *rig) { windowBounds(r, uverbs.MWType2) }},
		{"window/type-2-local-invalidate", localInvalidate},
		{"window/type-2-send-invalidate", sendInvalidate},
		{"window/binds-fill-the-queue", manyBinds},
	}
}

// window is a memory window on b, over a region that grants no remote access.
type window struct {
	r      *rig
	a, b   *end
	mw     *uverbs.MW
	mr     *uverbs.MR
	remote work.Remote
}

// openWindow returns a window that is bound, and has been seen to work.
func (r *rig) openWindow(kind uverbs.MWType) *window {
	r.needBoth("memory windows", func(attr uverbs.DeviceAttr) bool { return attr.MaxMW > 0 })
	w := &window{r: r}
	w.a, w.b = r.pair(uverbs.QPConfig{})
	w.mr = w.b.region(w.b.pd, memorySize, uverbs.LocalWrite|uverbs.WindowBind)
	var err error
	w.mw, err = w.b.pd.AllocMW(kind)
	r.keep(w.mw, err)
	w.bind(windowOffset, windowLength)
	w.use(windowOffset)
	return w
}

func (w *window) bind(offset, length int) {
	var err error
	w.remote, err = w.b.qp.PostBind(w.mw, uverbs.Bind{
		ID: 7, Flags: work.Signaled, Range: w.mr.Local(offset, length), Access: uverbs.RemoteRead | uverbs.RemoteWrite,
	})
	w.r.must(err)
	w.b.succeeded(w.b.sendCQ, 7, work.OpBind)
}

// use writes the whole window, which is at offset, and reads it back.
func (w *window) use(offset int) {
	w.a.scramble()
	from, payload := w.a.slice(0, windowLength)
	into, _ := w.a.slice(windowLength, windowLength)
	w.a.complete(work.Send{Op: work.OpWrite, Local: from, Remote: w.remote})
	w.a.complete(work.Send{Op: work.OpRead, Local: into, Remote: w.remote})
	w.a.holds(windowLength, payload)
	w.b.holds(offset, payload)
}

func (w *window) denies(remote work.Remote) {
	w.a.scramble()
	w.r.denied(w.a, w.b, work.OpWrite, remote, work.RemoteAccess)
}

func moveWindow(r *rig) {
	w := r.openWindow(uverbs.MWType1)
	old := w.remote
	w.bind(3*windowOffset, windowLength)
	w.use(3 * windowOffset)
	w.denies(old)
}

func revokeWindow(r *rig) {
	w := r.openWindow(uverbs.MWType1)
	old := w.remote
	w.bind(windowOffset, 0)
	w.denies(old)
}

func windowBounds(r *rig, kind uverbs.MWType) {
	r.need(r.suite.responder.device.Attr().WindowBounds, "the device checks a window's key and rights, but only its region's bounds")
	w := r.openWindow(kind)
	w.remote.Addr++
	w.denies(w.remote)
}

func localInvalidate(r *rig) {
	w := r.openWindow(uverbs.MWType2)
	w.b.complete(work.Send{Op: work.OpInvalidate, Remote: w.remote})
	r.step = "bound again"
	w.bind(3*windowOffset, windowLength)
	w.use(3 * windowOffset)
	w.b.complete(work.Send{Op: work.OpInvalidate, Remote: w.remote})
	w.denies(w.remote)
}

func sendInvalidate(r *rig) {
	w := r.openWindow(uverbs.MWType2)
	local, payload := w.a.slice(5000, 100)
	c := r.deliver(w.a, w.b, 5000, payload, work.Send{Op: work.OpSendInvalidate, Local: local, Remote: w.remote})
	r.check(c.Flags&work.HasInvalidate != 0 && c.Imm == w.remote.Key,
		"the receive tells of key %#x, with flags %#x; key %#x was revoked", c.Imm, c.Flags, w.remote.Key)
	w.denies(w.remote)
}

// manyBinds posts binds and writes for as long as the send queue takes them. A
// bind may be longer than other requests, and must overwrite none.
func manyBinds(r *rig) {
	w := r.openWindow(uverbs.MWType1)
	a, b := w.a, w.b
	for range 4 {
		b.scramble()
		var ops []work.Op
		for err := error(nil); err == nil; {
			id := len(ops)
			op := work.OpWrite
			if id%3 == 0 {
				op = work.OpBind
				_, err = b.qp.PostBind(w.mw, uverbs.Bind{ID: uint64(id), Flags: work.Signaled, Range: w.mr.Local(id, 1), Access: uverbs.RemoteRead})
			} else {
				local, payload := b.slice(id, 1)
				_, err = b.qp.PostSend([]work.Send{{ID: uint64(id), Op: op, Flags: work.Signaled, Local: local, Remote: a.mr.Remote(id, 1)}})
				if err == nil {
					a.model[id] = payload[0]
				}
			}
			if err == nil {
				ops = append(ops, op)
			}
			r.check(err == nil || id > 0 && errors.Is(err, work.ErrQueueFull), "request %d was refused: %w", id, err)
		}
		for id, op := range ops {
			b.succeeded(b.sendCQ, uint64(id), op)
		}
		r.settle(b, a)
		a.unchanged()
	}
}
