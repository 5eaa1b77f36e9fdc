package transfer

import (
	"context"
	"errors"
	"time"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/transfer/internal/wire"
)

// notify delivers a notification. They go one at a time, so the owner needs only
// the last one's number to drop a repeat.
func (r *Remote) notify(ctx context.Context, message []byte) error {
	start := time.Now()
	select {
	case r.notifying <- struct{}{}:
		defer func() { <-r.notifying }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	// Those in line share a failure, rather than each wait for Timeout in turn.
	stuck := errors.Is(r.notifyErr, ErrUnreachable) || errors.Is(r.notifyErr, ErrLimit)
	if stuck && time.Since(start) >= r.engine.config.Timeout {
		return r.notifyErr
	}
	err := r.sendNotification(ctx, message)
	if ctx.Err() == nil {
		r.notifyErr = err
	}
	return err
}

func (r *Remote) sendNotification(ctx context.Context, message []byte) error {
	r.sequence++
	n := wire.Notification{Holder: r.holder, Sequence: r.sequence, Message: message}
	var firstSent time.Time
	send := func(ctx context.Context, client *rpc.Client) error {
		if firstSent.IsZero() {
			firstSent = time.Now()
		} else {
			n.Age = time.Since(firstSent)
		}
		_, err := wire.Notify.Call(ctx, client, &n)
		return err
	}

	timeout := r.engine.config.Timeout
	start, pauses := time.Now(), backoff{longest: timeout / 8}
	for {
		err := r.call(ctx, send)
		if !errors.Is(err, ErrLimit) || time.Since(start) > timeout {
			return err
		}
		if !pauses.wait(ctx) {
			return context.Cause(ctx)
		}
	}
}
