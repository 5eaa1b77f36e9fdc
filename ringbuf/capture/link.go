package capture

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/internal/fabric/flush"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	batchSize = 64

	// maxGrants is the most blocks that a sender is lent at once.
	maxGrants = 32

	// controlDepth sizes the queues for credits and the like.
	controlDepth = 2 * maxGrants

	probeAfter = time.Second

	// How long an end waits for its peer to learn that the stream is over.
	linger       = 2 * time.Second
	staticLinger = 300 * time.Millisecond
)

// errPeerLost marks what ends one stream, and not the receiver.
var errPeerLost = errors.New("the connection ended before the stream did")

// A link is either end's queues for one stream. All sends are signalled.
type link struct {
	conn    *rdmacm.Conn // nil without a handshake
	cq      *uverbs.CQ
	data    *uverbs.QP
	control *uverbs.QP // the RC queue pair, if there is one; often also data

	memory *memory // at a receiver

	indexed      bool // each datagram has its number as immediate data
	halted       bool // nothing more is posted
	controlSends int  // outstanding, other than data
	heard        time.Time
	failure      error
	completions  [batchSize]work.Completion
}

// controlID marks the requests that carry no data.
const controlID = 1 << 63

// linkShape sizes the queues for data; those for control are added.
type linkShape struct {
	mode                 Mode
	sendDepth, recvDepth int
}

func newLink(pd *uverbs.PD, conn *rdmacm.Conn, shape linkShape) (_ *link, err error) {
	l := &link{conn: conn, heard: time.Now()}
	entries := shape.sendDepth + shape.recvDepth + 2*controlDepth
	if l.cq, err = pd.Context().CreateCQ(uverbs.CQConfig{Entries: entries}); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, l.cq.Close())
		}
	}()
	const scatter = 3 // prefix, packet, excess
	rc := uverbs.QPConfig{SendCQ: l.cq, SendDepth: controlDepth, RecvDepth: controlDepth, InlineSize: endMarkSize, SignalAll: true}
	if kind, apart := map[Mode]uverbs.QPType{ModeUD: uverbs.UD, ModeRaw: uverbs.RawPacket}[shape.mode]; apart {
		config := uverbs.QPConfig{Type: kind, SendCQ: l.cq, SendDepth: -1, RecvDepth: shape.recvDepth, RecvSGE: scatter}
		if shape.sendDepth > 0 {
			config.SendDepth = shape.sendDepth
			config.RecvDepth = -1
			config.SignalAll = true
		}
		if l.data, err = pd.CreateQP(config); err != nil || conn == nil {
			return l, err
		}
	} else {
		rc.SendDepth += shape.sendDepth
		rc.RecvDepth += shape.recvDepth
		rc.RecvSGE = scatter
	}
	if l.control, err = pd.CreateQP(rc); err != nil {
		return nil, err
	}
	if l.data == nil {
		l.data = l.control
	}
	if conn != nil {
		err = conn.Attach(l.control)
	}
	return l, err
}

// poll returns the requests that have succeeded, other than control sends. If
// wait is set it waits for one until ctx ends. A failure is reported only
// after all that came before it.
func (l *link) poll(ctx context.Context, wait bool) ([]work.Completion, error) {
	for {
		ended := l.ended()
		n, err := l.cq.Poll(l.completions[:])
		if n == 0 && err == nil && wait && ended == nil {
			n, err = l.cq.Wait(ctx, l.completions[:])
			if isTimeout(err) {
				return nil, l.probe()
			}
		}
		if err != nil {
			return nil, err
		}
		if n == 0 && ended != nil {
			return nil, fmt.Errorf("%w: %w", errPeerLost, ended)
		}
		if good := l.keepSuccesses(l.completions[:n]); len(good) > 0 || n == 0 {
			return good, nil
		}
	}
}

func (l *link) keepSuccesses(all []work.Completion) []work.Completion {
	good := all[:0]
	for i := range all {
		switch c := &all[i]; {
		case c.Status != work.Success:
			if l.failure == nil || c.Status != work.Flushed {
				l.failure = flush.Cause(l.conn, c)
			}
		case c.ID == controlID && !c.Op.IsRecv():
			l.controlSends--
		default:
			good = append(good, *c)
		}
	}
	if len(good) > 0 {
		l.heard = time.Now()
	}
	return good
}

func (l *link) ended() error {
	if l.failure == nil && l.conn != nil {
		return l.conn.Err()
	}
	return l.failure
}

// probe writes nothing to a quiet peer, which fails if its host is gone.
func (l *link) probe() error {
	if l.conn == nil || l.halted || l.controlSends > 0 || time.Since(l.heard) < probeAfter {
		return nil
	}
	l.heard = time.Now()
	return l.sendControl(work.Send{Op: work.OpWrite})
}

func (l *link) canSendControl() bool { return !l.halted && l.controlSends < controlDepth }

// sendControl posts a control message, for which there must be room.
func (l *link) sendControl(message work.Send) error {
	message.ID = controlID
	l.controlSends++
	_, err := l.control.PostSend([]work.Send{message})
	return err
}

// expectControl posts n receives for control messages that are only immediate data.
func (l *link) expectControl(n int) error {
	if l.halted {
		return nil
	}
	for range n {
		if _, err := l.control.PostRecv([]work.Recv{{ID: controlID}}); err != nil {
			return err
		}
	}
	return nil
}

// halt makes the device acknowledge nothing more, so that all that the sender
// takes for delivered is in the completion queue.
func (l *link) halt() error {
	l.halted = true
	if l.data != l.control {
		return nil
	}
	return l.data.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState)
}

// linger lets an RC sender collect its last acknowledgement, which may have to
// be sent again.
func (l *link) linger(ctx context.Context) {
	switch {
	case l.data != l.control:
	case l.conn == nil:
		sleep(ctx, staticLinger, nil)
	default:
		sleep(ctx, linger, l.conn.Done())
	}
}

func (l *link) close() error {
	err := l.cq.Close()
	if l.conn != nil {
		err = errors.Join(err, l.conn.Close())
	}
	return err
}

// startDatagrams readies a UD queue pair on the connection's port.
func (l *link) startDatagrams(qkey uint32) error {
	local, err := l.conn.Context().Choose(uverbs.Selector{Port: l.conn.Port()})
	if err != nil {
		return err
	}
	return l.data.Connect(l.data.Endpoint(local), uverbs.Endpoint{}, uverbs.ConnectConfig{QKey: qkey})
}
