package capture

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/ringbuf/capture/internal/payload"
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

func (s *sender) overRDMA(ctx context.Context, address string) (err error) {
	var out *queueOutlet
	config := rdmacm.Config{Source: s.cfg.Source, Device: s.cfg.Device, TOS: s.cfg.TOS, ServiceLevel: s.cfg.ServiceLevel}
	conn, err := rdmacm.DialFunc(ctx, address, config, func(ctx context.Context, conn *rdmacm.Conn) (err error) {
		out, err = s.connect(ctx, conn)
		return err
	})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, out.close(), conn.Close()) }()
	if s.cfg.Mode == ModeWrite {
		err = s.sendBlocks(ctx, out)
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

func (s *sender) connect(ctx context.Context, conn *rdmacm.Conn) (*queueOutlet, error) {
	pd, err := conn.Context().AllocPD()
	if err != nil {
		return nil, err
	}
	out := &queueOutlet{pd: pd, batch: make([]work.Send, 0, sendBatch)}
	if out.link, err = newLink(pd, conn, linkShape{mode: s.cfg.Mode, sendDepth: sendDepth}); err != nil {
		return nil, errors.Join(err, pd.Close())
	}
	if out.blockSize, err = s.handshake(ctx, pd, out); err != nil {
		return nil, errors.Join(err, out.close())
	}
	return out, nil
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
	err = conn.Connect(ctx, s.request.encode())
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
	if err := cmp.Or(checkPackets(s.cfg.Mode, size, s.cfg.HeaderSize, 0, s.cfg.Sequence), s.cfg.Sources.check(size, s.cfg.Sequence)); err != nil {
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

func (s *sender) sendBlocks(ctx context.Context, out *queueOutlet) error {
	blockSize := out.blockSize
	s.start = time.Now()
	for used, ended := 0, false; !ended; {
		if err := out.await(ctx, out.hasBuffer); err != nil {
			return err
		}
		var n int
		var err error
		if n, ended, err = payload.Read(s.data, out.current()[:min(out.size, blockSize-used)]); err != nil {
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
