package rpc

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// An rdmaLink is an RC queue pair with one CQ.
type rdmaLink struct {
	conn       *rdmacm.Conn
	config     RDMAConfig
	domain     *rdmaDomain
	ownsDomain bool
	cq         *uverbs.CQ
	qp         *uverbs.QP
	inline     int
	stopping   sync.WaitGroup

	// Scratch space of the poster and of the driver.
	sends       []work.Send
	sendLocals  []work.Local
	recvs       []work.Recv
	recvLocals  []work.Local
	completions []work.Completion
}

func (l *rdmaLink) open(sends, receives int) (traits linkTraits, err error) {
	if l.domain == nil {
		if l.domain, err = newRDMADomain(l.conn); err != nil {
			return traits, err
		}
		l.ownsDomain = true
	}
	device := l.conn.Context()
	attr := device.Attr()
	sends = min(sends, attr.MaxQPDepth)
	receives = min(receives, attr.MaxQPDepth, attr.MaxCQEntries-sends)
	// The engine spins by itself, since it has more to watch than the CQ.
	l.cq, err = device.CreateCQ(uverbs.CQConfig{Entries: min(max(l.config.CQEntries, sends+receives), attr.MaxCQEntries), Spin: -1})
	if err != nil {
		return traits, err
	}
	config := uverbs.QPConfig{
		SendCQ: l.cq, SendDepth: sends, RecvDepth: receives, SignalAll: l.config.SignalAll,
		SendSGE: min(l.config.MaxSendSGE, attr.MaxSGE), RecvSGE: min(l.config.MaxRecvSGE, attr.MaxSGE),
		InlineSize: min(*l.config.MaxInlineData, 1024),
	}
	// No device reports its limit on inline data, or on that and the
	// scatter/gather list together, except by refusing.
	for {
		l.qp, err = l.domain.pd.CreateQP(config)
		if !errors.Is(err, unix.EINVAL) || config.InlineSize == 0 && config.SendSGE == 1 {
			break
		}
		config.InlineSize, config.SendSGE = config.InlineSize/2, max(1, config.SendSGE/2)
	}
	if err != nil {
		return traits, err
	}
	l.inline = config.InlineSize
	return linkTraits{domain: l.domain, sends: sends, receives: receives, software: device.Device().Driver == "rxe"}, l.conn.Attach(l.qp)
}

func (l *rdmaLink) connect(ctx context.Context, hello []byte) ([]byte, error) {
	err := l.conn.Connect(ctx, hello)
	if rejected, ok := errors.AsType[*rdmacm.RejectError](err); ok && isRefusal(rejected.Data) {
		return rejected.Data, nil
	}
	return l.conn.PeerData(), err
}

func (l *rdmaLink) hello(context.Context) ([]byte, error) { return l.conn.PeerData(), nil }

func (l *rdmaLink) accept(ctx context.Context, hello []byte) error { return l.conn.Accept(ctx, hello) }

func (l *rdmaLink) reject(refusal []byte) {
	_ = l.conn.Reject(refusal) // closing rejects too, if without the reason
}

// local relies on a region's local and remote addresses being the same.
func (s span) local() work.Local {
	return work.Local{Addr: s.region.address + uint64(s.offset), Length: uint32(s.length), Key: s.region.localKey}
}

func (l *rdmaLink) receive(blocks []span) error {
	if len(blocks) > len(l.recvs) {
		l.recvs, l.recvLocals = make([]work.Recv, len(blocks)), make([]work.Local, len(blocks))
		for i := range l.recvs {
			l.recvs[i].Local = l.recvLocals[i : i+1]
		}
	}
	for i, block := range blocks {
		l.recvLocals[i] = block.local()
	}
	_, err := l.qp.PostRecv(l.recvs[:len(blocks)])
	return err
}

func (l *rdmaLink) post(ops []op) error {
	if len(ops) > len(l.sends) {
		l.sends, l.sendLocals = make([]work.Send, 2*len(ops)), make([]work.Local, 2*len(ops))
	}
	for i := range ops {
		o, send := &ops[i], &l.sends[i]
		send.ID, send.Op, send.Flags = o.count, work.OpSend, 0
		if o.signal {
			send.Flags = work.Signaled
		}
		if o.read {
			send.Op, send.Remote = work.OpRead, work.Remote{Addr: o.address, Length: uint32(o.local.length), Key: o.key}
		}
		if !o.read && o.local.length <= l.inline {
			send.Local, send.Inline = nil, o.local.bytes()
		} else {
			l.sendLocals[i] = o.local.local()
			send.Local, send.Inline = l.sendLocals[i:i+1], nil
		}
	}
	_, err := l.qp.PostSend(l.sends[:len(ops)])
	return err
}

func (l *rdmaLink) poll(events []event) (int, error) {
	if len(l.completions) != len(events) {
		l.completions = make([]work.Completion, len(events))
	}
	n, err := l.cq.Poll(l.completions)
	if n == 0 {
		return 0, err
	}
	return l.translate(events[:n], err)
}

func (l *rdmaLink) wait(events []event) (int, error) {
	if n, err := l.poll(events); n > 0 || err != nil {
		return n, err
	}
	n, err := l.cq.Wait(context.Background(), l.completions)
	return l.translate(events[:n], err)
}

func (l *rdmaLink) translate(events []event, err error) (int, error) {
	for i := range events {
		switch c := &l.completions[i]; {
		case c.Status != work.Success:
			return i, l.failure(c)
		case c.Op == work.OpRecv:
			events[i] = event{kind: eventReceived, length: int(c.Length)}
		case c.Op == work.OpSend:
			events[i] = event{kind: eventSent, count: c.ID}
		case c.Op == work.OpRead:
			events[i] = event{kind: eventRead}
		default:
			return i, violation("a completion of the kind %v", c.Op)
		}
	}
	return len(events), err
}

// flushPatience is spent in full only on a flush that the device itself began.
const flushPatience = 500 * time.Millisecond

// failure explains a failed completion. A flush has no cause of its own, and
// comes just before the connection manager gives one, even on a busy host.
func (l *rdmaLink) failure(c *work.Completion) error {
	if c.Status == work.Flushed {
		select {
		case <-l.conn.Done():
		case <-time.After(flushPatience):
		}
	}
	switch err := l.conn.Err(); {
	case errors.Is(err, rdmacm.ErrDisconnected):
		return errPeerClosed
	case err != nil:
		return err
	}
	return c.Err()
}

// interrupt closes the CQ, which spares each wait the cost of a context.
func (l *rdmaLink) interrupt() {
	l.stopping.Go(func() { _ = l.cq.Close() })
}

func (l *rdmaLink) close() (err error) {
	l.stopping.Wait()
	if l.cq != nil {
		err = l.cq.Close()
	}
	return errors.Join(err, l.conn.Close())
}

func (l *rdmaLink) free() error {
	if !l.ownsDomain {
		return nil
	}
	return l.domain.close()
}

func (l *rdmaLink) describe() ConnectionInfo {
	info := ConnectionInfo{
		Local: l.conn.LocalAddr().String(), Remote: l.conn.RemoteAddr().String(),
		Device: l.conn.Context().Device().Name, MTU: int(l.conn.MTU()),
	}
	if l.qp != nil {
		granted := l.qp.Config()
		info.SendWR, info.SendSGE = granted.SendDepth, granted.SendSGE
		info.RecvWR, info.RecvSGE = granted.RecvDepth, granted.RecvSGE
		info.MaxInlineData, info.CQEntries = l.inline, l.cq.Capacity()
	}
	return info
}
