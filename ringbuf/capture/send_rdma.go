package capture

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	// A sender's buffers take about sendBytes of locked memory.
	sendBytes = 2 << 20
	sendDepth = 64
	maxChunk  = 512 << 10 // the longest Write
	sendBatch = 16
)

// A queueOutlet sends from a circle of registered buffers, as far as the
// receiver's credits allow.
type queueOutlet struct {
	link   *link
	ticker ticker
	dest   *work.Dest // in ModeUD

	buffers     *uverbs.MR
	size, count int
	batch       []work.Send
	gather      [sendBatch]work.Local

	inbox  *uverbs.MR    // a place for each receive of a credit
	grants []work.Remote // in ModeWrite

	posted, completed uint64
	limit, reported   uint32 // credits, and the count last reported; these wrap
}

func (s *sender) overRDMA(ctx context.Context, address string) (err error) {
	conn, err := rdmacm.Resolve(ctx, address, rdmacm.Config{Source: s.cfg.Source, Device: s.cfg.Device})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, conn.Close()) }()
	pd, err := conn.Context().AllocPD()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, pd.Close()) }()
	out := &queueOutlet{batch: make([]work.Send, 0, sendBatch)}
	defer out.ticker.stop()
	if out.link, err = newLink(pd, conn, linkShape{mode: s.cfg.Mode, sendDepth: sendDepth}); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, out.link.cq.Close()) }()
	size, err := s.handshake(ctx, pd, out)
	if err != nil {
		return err
	}
	if s.cfg.Mode == ModeWrite {
		err = s.sendBlocks(ctx, out, size)
	} else {
		err = s.sendMessages(ctx, out)
	}
	if err == nil { // the receiver is waiting for this
		parting, cancel := context.WithTimeout(ctx, linger)
		defer cancel()
		_ = conn.Disconnect(parting) // the data has arrived, whatever becomes of this
	}
	return err
}

// handshake connects, readies out, and returns the size of a block or packet.
func (s *sender) handshake(ctx context.Context, pd *uverbs.PD, out *queueOutlet) (size int, err error) {
	if out.inbox, err = pd.Alloc(controlDepth*grantSize, uverbs.LocalWrite); err != nil {
		return 0, err
	}
	for i := range uint64(controlDepth) {
		if err := out.expectCredit(i); err != nil {
			return 0, err
		}
	}
	conn := out.link.conn
	err = conn.Connect(ctx, hello{mode: s.cfg.Mode, size: uint32(s.cfg.PacketSize)}.encode())
	if refusal, ok := errors.AsType[*rdmacm.RejectError](err); ok && refusal.Reason == rdmacm.RejectApplication {
		return 0, fmt.Errorf("%w: %q", err, bytes.TrimRight(refusal.Data, "\x00"))
	} else if err != nil {
		return 0, err
	}
	answer, err := parseHello(conn.PeerData())
	size = int(answer.size)
	if err != nil {
		return 0, err
	}
	if answer.mode != s.cfg.Mode || size == 0 || size >= lastFlag {
		return 0, fmt.Errorf("the receiver answered with %v mode and a size of %d", answer.mode, size)
	}
	if err := checkPackets(s.cfg.Mode, size, s.cfg.HeaderSize, 0, s.cfg.Sequence); err != nil {
		return 0, err
	}
	out.size = size
	if s.cfg.Mode == ModeWrite {
		chunks := (size + maxChunk - 1) / maxChunk
		out.size = (size + chunks - 1) / chunks
	}
	out.count = min(max(sendBytes/out.size, 2), sendDepth)
	if out.buffers, err = pd.Alloc(out.count*out.size, 0); err != nil || s.cfg.Mode != ModeUD {
		return size, err
	}
	if size > int(conn.MTU()) {
		return 0, errAboveMTU(size, conn.MTU())
	}
	return size, out.openDatagramPath(pd, answer)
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
	return o.queue(work.Send{Op: work.OpSend, Dest: o.dest}, length)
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

func (s *sender) sendBlocks(ctx context.Context, out *queueOutlet, blockSize int) error {
	s.start = time.Now()
	for used, ended := 0, false; !ended; {
		if err := out.await(ctx, out.hasBuffer); err != nil {
			return err
		}
		var n int
		var err error
		if n, ended, err = s.read(out.current()[:min(out.size, blockSize-used)]); err != nil {
			return err
		}
		request := work.Send{Op: work.OpWrite}
		if n > 0 {
			if err := out.await(ctx, func() bool { return len(out.grants) > 0 }); err != nil {
				return err
			}
			request.Remote = out.grants[0].Slice(used, n)
		}
		used += n
		if ended || used == blockSize {
			request.Op, request.Imm = work.OpWriteImm, uint32(used)
			if ended {
				request.Imm |= lastFlag
			}
			if used > 0 {
				out.grants = append(out.grants[:0], out.grants[1:]...)
				s.stats.Packets++
			}
			used = 0
		}
		if err := errors.Join(out.queue(request, n), out.flush()); err != nil {
			return err
		}
		if pause := s.sent(n, n); pause > paceSlack/2 {
			sleep(ctx, pause, nil)
		}
	}
	err := out.await(ctx, out.drained)
	s.stats.Elapsed = time.Since(s.start)
	return err
}

func (s *sender) sendMessages(ctx context.Context, out *queueOutlet) error {
	mark, err := s.sendPackets(ctx, out)
	if err != nil {
		return err
	}
	if _, err := out.buffer(ctx); err != nil {
		return err
	}
	// A datagram may be lost, so the mark goes again until the receiver hangs up.
	conn := out.link.conn
	for i := range linger / tick {
		if err := out.send(copy(out.current(), mark.encode())); err != nil {
			return err
		}
		err := out.await(ctx, out.drained)
		if i == 0 {
			s.stats.Elapsed = time.Since(s.start)
		}
		if out.dest == nil || ctx.Err() != nil {
			return err
		}
		sleep(ctx, tick, conn.Done())
		if conn.Err() != nil {
			break
		}
	}
	return nil
}
