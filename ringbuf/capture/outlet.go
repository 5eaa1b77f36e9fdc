package capture

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A queueOutlet sends from a circle of registered buffers, as far as the
// receiver's credits allow.
type queueOutlet struct {
	pd     *uverbs.PD
	link   *link
	ticker ticker
	dest   *work.Dest // in ModeUD

	buffers     *uverbs.MR
	size, count int
	batch       []work.Send
	gather      [sendBatch]work.Local

	inbox     *uverbs.MR    // a place for each receive of a credit
	grants    []work.Remote // in ModeWrite
	blockSize int

	posted, completed uint64
	limit, reported   uint32 // credits, and the count last reported; these wrap
}

func (o *queueOutlet) close() error {
	o.ticker.stop()
	return errors.Join(o.link.cq.Close(), o.pd.Close())
}

// openDatagramPath sends datagrams along the connection's path.
func (o *queueOutlet) openDatagramPath(pd *uverbs.PD, receiver hello) error {
	attr, err := o.link.control.Query()
	if err != nil {
		return err
	}
	ah, err := pd.CreateAH(attr.Path)
	if err != nil {
		return err
	}
	o.dest = ah.Dest(receiver.qpn, receiver.qkey)
	return o.link.startDatagrams(receiver.qkey)
}

func (o *queueOutlet) expectCredit(i uint64) error {
	_, err := o.link.control.PostRecv([]work.Recv{{ID: i, Local: []work.Local{o.inbox.Local(int(i)*grantSize, grantSize)}}})
	return err
}

// await collects completions and credits until ready.
func (o *queueOutlet) await(ctx context.Context, ready func() bool) error {
	for !ready() {
		if err := errors.Join(ctx.Err(), o.flush()); err != nil {
			return err
		}
		completions, err := o.link.poll(o.ticker.next(ctx), true)
		for i := 0; i < len(completions) && err == nil; i++ {
			err = o.take(&completions[i])
		}
		if err == nil && len(completions) == 0 {
			err = o.report()
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (o *queueOutlet) take(c *work.Completion) error {
	switch {
	case !c.Op.IsRecv():
		o.completed++
		return nil
	case c.Length != grantSize:
		o.limit = c.Imm
	case len(o.grants) > maxGrants:
		return fmt.Errorf("the receiver granted more than %d blocks", maxGrants)
	default:
		o.grants = append(o.grants, parseGrant(o.inbox.Bytes()[int(c.ID)*grantSize:]))
	}
	return o.expectCredit(c.ID)
}

// report tells the receiver how many datagrams were sent, once any that were
// not lost have had time to arrive.
func (o *queueOutlet) report() error {
	if o.dest == nil || o.reported == uint32(o.posted) || !o.link.canSendControl() || time.Since(o.link.heard) < tick/2 {
		return nil
	}
	o.reported = uint32(o.posted)
	return o.link.sendControl(work.Send{Op: work.OpSendImm, Imm: o.reported})
}

func (o *queueOutlet) hasBuffer() bool { return o.posted-o.completed < uint64(o.count) }
func (o *queueOutlet) drained() bool   { return o.posted == o.completed }
func (o *queueOutlet) offset() int     { return int(o.posted%uint64(o.count)) * o.size }
func (o *queueOutlet) current() []byte { return o.buffers.Bytes()[o.offset():][:o.size] }

func (o *queueOutlet) buffer(ctx context.Context) ([]byte, error) {
	err := o.await(ctx, func() bool { return o.hasBuffer() && int32(o.limit-uint32(o.posted)) > 0 })
	return o.current(), err
}

func (o *queueOutlet) send(length int) error {
	if o.dest != nil {
		return o.queue(work.Send{Op: work.OpSendImm, Imm: uint32(o.posted), Dest: o.dest}, length)
	}
	return o.queue(work.Send{Op: work.OpSend}, length)
}

// queue adds a request for the start of the current buffer.
func (o *queueOutlet) queue(request work.Send, length int) error {
	if i := len(o.batch); length > 0 {
		o.gather[i] = o.buffers.Local(o.offset(), length)
		request.Local = o.gather[i : i+1]
	}
	o.posted++
	o.batch = append(o.batch, request)
	if len(o.batch) < sendBatch {
		return nil
	}
	return o.flush()
}

func (o *queueOutlet) flush() (err error) {
	if len(o.batch) > 0 {
		_, err = o.link.data.PostSend(o.batch)
		o.batch = o.batch[:0]
	}
	return err
}
