package conformance

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	memorySize = 32 << 10
	qkey       = 0x5e1f7e57
)

// rig holds the objects of one case. Its helpers end the case at the first
// surprise, so that a case reads as the steps that it takes.
type rig struct {
	ctx     context.Context
	suite   *Suite
	closers []io.Closer
	random  *rand.ChaCha8
	step    string // what the case is at, for its failure
}

// abort is the panic that ends a case. It never leaves run.
type abort struct{ err error }

func (r *rig) run(c Case) (err error) {
	defer func() {
		switch p := recover().(type) {
		case nil:
		case abort:
			err = p.err
		default:
			panic(p)
		}
	}()
	c.run(r)
	return nil
}

func (r *rig) close() (err error) {
	for _, closer := range slices.Backward(r.closers) {
		err = errors.Join(err, closer.Close())
	}
	return err
}

func (r *rig) must(err error) {
	if err == nil {
		return
	}
	if r.step != "" {
		err = fmt.Errorf("%s: %w", r.step, err)
	}
	panic(abort{err})
}

func (r *rig) check(ok bool, format string, args ...any) {
	if !ok {
		r.must(fmt.Errorf(format, args...))
	}
}

// need ends the case as unsupported unless the device has a feature.
func (r *rig) need(has bool, feature string) {
	r.check(has, "%s: %w", feature, errors.ErrUnsupported)
}

// needBoth is like need, for a limit of both devices.
func (r *rig) needBoth(feature string, has func(uverbs.DeviceAttr) bool) {
	r.need(has(r.suite.requester.device.Attr()) && has(r.suite.responder.device.Attr()), feature)
}

// waited is must for a call that blocked.
func (r *rig) waited(what string, err error) {
	if err != nil && r.ctx.Err() != nil {
		err = context.Cause(r.ctx)
	}
	r.check(err == nil, "waiting for %s: %w", what, err)
}

// keep takes an object that was just made, to be closed when the case ends.
func (r *rig) keep(object io.Closer, err error) {
	r.must(err)
	r.closers = append(r.closers, object)
}

// orInexact adds other statuses to the specified one, if a device may give them.
func (r *rig) orInexact(specified work.Status, others ...work.Status) []work.Status {
	if r.suite.requester.device.Attr().ExactStatuses && r.suite.responder.device.Attr().ExactStatuses {
		return []work.Status{specified}
	}
	return append([]work.Status{specified}, others...)
}

// pair returns a requester and a responder that are connected.
func (r *rig) pair(config uverbs.QPConfig) (a, b *end) {
	a, b = r.ends()
	r.join(a.withQP(config), b.withQP(config), uverbs.ConnectConfig{})
	return a, b
}

// ends returns a requester and a responder without queue pairs.
func (r *rig) ends() (a, b *end) { return r.newEnd(r.suite.requester), r.newEnd(r.suite.responder) }

func (r *rig) join(a, b *end, config uverbs.ConnectConfig) {
	if config.Timeout == 0 {
		config.Timeout = 250 * time.Millisecond // a busy host must not look like a dead one
	}
	config.QKey, config.TrafficClass = qkey, r.suite.TOS
	for _, way := range [][2]*end{{a, b}, {b, a}} {
		local, peer := way[0], way[1]
		r.must(local.qp.Connect(local.endpoint(), peer.endpoint(), config))
		local.mtu = int(min(local.address.MTU, peer.address.MTU))
		if local.qp.Config().Type == uverbs.UD {
			path, err := local.device.PathTo(local.endpoint(), peer.endpoint())
			r.must(err)
			path.TrafficClass = r.suite.TOS
			local.ah, err = local.pd.CreateAH(path)
			r.must(err)
			local.dest, local.header = local.ah.Dest(peer.qp.Number(), qkey), work.GRHSize
		}
	}
}

// deliver sends payload from a, and receives it at an offset of b's memory.
func (r *rig) deliver(a, b *end, offset int, payload []byte, send work.Send) work.Completion {
	b.receive(send.ID, b.mr.Local(offset, b.header+len(payload)+8))
	a.complete(send)
	return b.received(send.ID, offset, payload)
}

// settle returns once b's memory shows all that a has written to it.
func (r *rig) settle(a, b *end) {
	const id = 0x5e771e
	b.receive(id)
	a.complete(work.Send{ID: id, Op: work.OpSend})
	b.succeeded(b.recvCQ, id, work.OpRecv)
}
