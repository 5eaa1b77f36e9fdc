package pingpong

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/uverbs/work"
)

// spinTime is endless next to a round trip, yet lets a signal be noticed.
const spinTime = 100 * time.Millisecond

// roundTrips sends again whenever the last send and a receive have both completed.
func (e *end) roundTrips(ctx context.Context) error {
	var received atomic.Int64
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go e.watch(ctx, cancel, &received)

	var completions [2]work.Completion
	var posted, sent, got int
	receives := len(e.recvs)
	start, last := time.Now(), time.Duration(0)
	for sent < e.Iters || got < e.Iters {
		// The client is one message ahead.
		if posted == sent && sent < e.Iters && (got > sent || e.client && got == sent) {
			if _, err := e.qp.PostSend(e.send); err != nil {
				return err
			}
			posted++
		}
		n, err := e.cq.Wait(ctx, completions[:])
		if ctx.Err() != nil {
			return context.Cause(ctx)
		} else if err != nil {
			return err
		}
		for i := range completions[:n] {
			c := &completions[i]
			if c.Status != work.Success {
				return fmt.Errorf("after %d round trips (both ends need the same size, MTU and count): %w", got, c.Status)
			}
			if c.Op != work.OpRecv {
				sent++
				continue
			}
			now := time.Since(start)
			if e.client || got > 0 {
				e.RoundTrips.Record(now - last)
			}
			last, got = now, got+1
			received.Store(int64(got))
			receives--
			if receives <= 1 {
				if _, err := e.qp.PostRecv(e.recvs[receives:]); err != nil {
					return err
				}
				receives = len(e.recvs)
			}
		}
	}
	e.Elapsed = time.Since(start)
	return nil
}

// watch ends a run in which nothing arrives any more. The C programs close
// the TCP connection before they start, so that tells nothing.
func (e *end) watch(ctx context.Context, cancel context.CancelCauseFunc, received *atomic.Int64) {
	ticker := time.NewTicker(e.Timeout)
	defer ticker.Stop()
	for before := int64(0); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		now := received.Load()
		if now == before {
			cancel(fmt.Errorf("nothing came for %v after %d of %d messages: the peer has gone, a packet was lost on UC or UD, "+
				"the path drops packets of this size, "+
				"or the ends differ in type, size, MTU or count", e.Timeout, now, e.Iters))
			return
		}
		before = now
	}
}
