package transfer

import (
	"context"
	"time"
)

// signal leaves a wake-up in a channel of one element.
func signal(wake chan<- struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}

func isClosed(event <-chan struct{}) bool {
	select {
	case <-event:
		return true
	default:
		return false
	}
}

// sleep reports whether the whole pause passed before ctx ended.
func sleep(ctx context.Context, pause time.Duration) bool {
	timer := time.NewTimer(pause)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-ctx.Done():
		return false
	}
}

// A backoff doubles its pause from one attempt to the next.
type backoff struct {
	longest, pause time.Duration
}

const firstPause = 20 * time.Millisecond

func (b *backoff) wait(ctx context.Context) bool {
	b.pause = min(max(2*b.pause, firstPause), b.longest)
	return sleep(ctx, b.pause)
}

func (b *backoff) reset() { b.pause = 0 }
