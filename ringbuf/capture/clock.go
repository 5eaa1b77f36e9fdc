package capture

import (
	"context"
	"errors"
	"time"
)

const (
	// tick is the longest wait before a loop looks around.
	tick = 100 * time.Millisecond

	// stopGrace is how long a stopped receiver goes on delivering what it has.
	stopGrace = 2 * time.Second
)

// steadyZero lies before any packet's arrival.
var steadyZero = time.Now().Add(-time.Hour)

// steadyNow reads a clock that is never set.
func steadyNow() time.Duration { return time.Since(steadyZero) }

// A ticker makes contexts for short waits, at most one a tick.
type ticker struct {
	ctx    context.Context
	cancel context.CancelFunc
}

func (t *ticker) next(parent context.Context) context.Context {
	if t.ctx == nil || t.ctx.Err() != nil {
		t.stop()
		t.ctx, t.cancel = context.WithTimeout(parent, tick)
	}
	return t.ctx
}

func (t *ticker) stop() {
	if t.cancel != nil {
		t.cancel()
	}
}

func isTimeout(err error) bool {
	return errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
}

// withGrace returns a context that ends stopGrace after ctx does.
func withGrace(ctx context.Context) (context.Context, context.CancelFunc) {
	grace, cancel := context.WithCancel(context.WithoutCancel(ctx))
	forget := context.AfterFunc(ctx, func() { time.AfterFunc(stopGrace, cancel) })
	return grace, func() { forget(); cancel() }
}

// sleep waits for d, or until ctx ends or done is closed.
func sleep(ctx context.Context, d time.Duration, done <-chan struct{}) {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
	case <-ctx.Done():
	case <-done:
	}
}
