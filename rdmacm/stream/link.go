package stream

import (
	"context"
	"errors"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/stream/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// sendDepth has room for a message to each of the peer's receives.
const sendDepth = wire.Receives

// link is a connection's queue pair and its two rings. They are separate
// regions, so that the peer's key opens only the incoming one.
type link struct {
	cm          *rdmacm.Conn
	qp          *uverbs.QP
	cq          *uverbs.CQ
	inMR, outMR *uverbs.MR
	in, out     []byte
	peer        work.Remote
}

// receives have no buffers: the data goes straight into the ring.
var receives [wire.Receives]work.Recv

// newLink leaves what it made to cm's Close.
func newLink(cm *rdmacm.Conn, size int) (*link, error) {
	err := cm.CreateQP(uverbs.QPConfig{SendDepth: sendDepth, RecvDepth: wire.Receives, SignalAll: true})
	if err != nil {
		return nil, err
	}
	l := &link{cm: cm, qp: cm.QP(), cq: cm.CQ()}
	if l.inMR, err = cm.PD().Alloc(size, uverbs.LocalWrite|uverbs.RemoteWrite); err != nil {
		return nil, err
	}
	if l.outMR, err = cm.PD().Alloc(size, 0); err != nil {
		return nil, err
	}
	l.in, l.out = l.inMR.Bytes(), l.outMR.Bytes()
	_, err = l.qp.PostRecv(receives[:])
	return l, err
}

func (l *link) hello() wire.Hello {
	ring := l.inMR.Remote(0, len(l.in))
	return wire.Hello{Size: ring.Length, Key: ring.Key, Addr: ring.Addr}
}

// send posts m, with its length as the request's id.
func (l *link) send(m wire.Message) error {
	request := work.Send{ID: uint64(m.Length), Op: work.OpWriteImm, Imm: m.Imm, Remote: l.peer.Slice(m.Offset, m.Length)}
	if m.Length > 0 {
		request.Local = []work.Local{l.outMR.Local(m.Offset, m.Length)}
	}
	_, err := l.qp.PostSend([]work.Send{request})
	return err
}

// probe asks the peer's device for an acknowledgement, unnoticed by its program.
func (l *link) probe() error {
	_, err := l.qp.PostSend([]work.Send{{Op: work.OpWrite, Remote: l.peer.Slice(0, 0)}})
	return err
}

// flushed returns why the queue pair was stopped. The connection manager does
// that just before it has its reason ready, and a device does it unasked.
func (l *link) flushed() error {
	if err := l.cm.Err(); err != nil {
		return err
	}
	return errors.New("the peer disconnected, or the queue pair failed")
}

// hangUp stops the queue pair and tells the peer, without waiting for an answer.
func (l *link) hangUp() {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_ = l.cm.Disconnect(ctx)
}
