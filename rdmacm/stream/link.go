package stream

import (
	"context"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/stream/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	sendDepth = 32
	// controlArea has a slot for each receive.
	controlArea = wire.Receives * wire.ControlSize
	ringAccess  = uverbs.LocalWrite | uverbs.RemoteWrite
)

// link is a connection's queue pair, and the memory that it can't do without.
type link struct {
	cm    *rdmacm.Conn
	qp    *uverbs.QP
	cq    *uverbs.CQ
	limit int
	// ring is the first incoming ring. It is a region of its own, so that the
	// peer's key opens nothing else.
	ring *uverbs.MR
	// local has the control area, and then the first staging buffer.
	local   *uverbs.MR
	staging work.Local // the present one
	peer    wire.Hello

	slots    [wire.Receives]work.Local
	receives []work.Recv // waiting to be posted
}

// newLink leaves what it made to cm's Close.
func newLink(ctx context.Context, cm *rdmacm.Conn, size sizes) (*link, error) {
	l := &link{cm: cm, limit: size.limit}
	for _, lock := range []func() error{
		func() error {
			return cm.CreateQP(uverbs.QPConfig{SendDepth: sendDepth, RecvDepth: wire.Receives, InlineSize: wire.ControlSize, SignalAll: true})
		},
		func() (err error) {
			l.ring, err = cm.PD().Alloc(size.ring, ringAccess)
			return err
		},
		func() (err error) {
			l.local, err = cm.PD().Alloc(size.local, uverbs.LocalWrite)
			return err
		},
	} {
		if err := lockEssential(ctx, lock); err != nil {
			return nil, err
		}
	}
	l.qp, l.cq = cm.QP(), cm.CQ()
	for slot := range l.slots {
		l.slots[slot] = l.local.Local(slot*wire.ControlSize, wire.ControlSize)
		l.reuse(uint64(slot))
	}
	return l, l.postReceives()
}

func (l *link) hello() wire.Hello {
	ring := l.ring.Remote(0, l.ring.Len())
	return wire.Hello{Limit: uint32(l.limit), Ring: wire.Ring{Size: ring.Length, Key: ring.Key, Addr: ring.Addr}}
}

// stageIn makes sends come from mr, from offset on, and returns that memory.
func (l *link) stageIn(mr *uverbs.MR, offset int) []byte {
	l.staging = mr.Local(offset, mr.Len()-offset)
	return mr.Bytes()[offset:]
}

// parse returns the message that completed a receive.
func (l *link) parse(done *work.Completion) (wire.Message, error) {
	if done.Op == work.OpRecvWriteImm {
		return wire.ParseData(done.Length, done.Imm), nil
	}
	slot := l.local.Bytes()[done.ID*wire.ControlSize:]
	return wire.ParseControl(slot[:min(done.Length, wire.ControlSize)])
}

// reuse has the next postReceives post a slot.
func (l *link) reuse(slot uint64) {
	l.receives = append(l.receives, work.Recv{ID: slot, Local: l.slots[slot : slot+1]})
}

func (l *link) postReceives() error {
	if len(l.receives) == 0 {
		return nil
	}
	_, err := l.qp.PostRecv(l.receives)
	l.receives = l.receives[:0]
	return err
}

// send posts m, with the length of its data as the request's id.
func (l *link) send(m *wire.Message, data wire.Transfer) error {
	if m.Kind == wire.Control {
		var control [wire.ControlSize]byte
		_, err := l.qp.PostSend([]work.Send{{Op: work.OpSend, Inline: m.AppendControl(control[:0])}})
		return err
	}
	request := work.Send{
		ID: uint64(data.Length), Op: work.OpWrite,
		Local:  []work.Local{l.staging.Slice(data.Offset, data.Length)},
		Remote: work.Remote{Addr: data.Addr, Length: uint32(data.Length), Key: data.Key},
	}
	if m.Kind == wire.Data {
		request.Op, request.Imm = work.OpWriteImm, m.Imm()
	}
	_, err := l.qp.PostSend([]work.Send{request})
	return err
}

// probe asks the peer's device for an acknowledgement, unnoticed by its program.
func (l *link) probe() error {
	_, err := l.qp.PostSend([]work.Send{{Op: work.OpWrite, Remote: work.Remote{Addr: l.peer.Ring.Addr, Key: l.peer.Ring.Key}}})
	return err
}

// disconnect stops the queue pair and tells the peer, without waiting for an answer.
func (l *link) disconnect() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = l.cm.Disconnect(ctx)
}
