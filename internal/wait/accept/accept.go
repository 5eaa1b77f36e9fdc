// Package accept is the accept loop of every listener. It shakes hands with
// several peers at once, so that a silent one holds up no other.
package accept

import (
	"context"
	"sync"
	"time"
)

// After an error that may pass, the loop pauses. The pause doubles while the
// errors go on, so that a lack of descriptors neither spins nor floods the log.
const (
	firstPause   = 5 * time.Millisecond
	longestPause = time.Second
)

// Loop takes requests of type R from a listener.
type Loop[R any] struct {
	// Limit is how many handshakes may run at once, and must be positive.
	// Further requests stay in the listener's backlog.
	Limit int
	// Next waits for a request. It must return once its context has ended.
	Next func(context.Context) (R, error)
	// Handshake runs in a goroutine of its own, and owns the request. It must
	// return once its context has ended, which may be so from the start.
	Handshake func(context.Context, R)
	// Final reports whether an error of Next means that the listener has ended.
	// If it is nil, every error does.
	Final func(error) bool
	// Warn, if set, hears the errors of Next that are not final.
	Warn func(error)
}

// Run accepts until ctx ends or Next fails for good, and returns ctx's cause or
// that error. Before it returns, it cancels the handshakes and waits for them.
func (l Loop[R]) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancelCause(ctx)
	var handshakes sync.WaitGroup
	err := l.serve(ctx, &handshakes)
	cancel(err)
	handshakes.Wait()
	return err
}

func (l Loop[R]) serve(ctx context.Context, handshakes *sync.WaitGroup) error {
	slots := make(chan struct{}, l.Limit)
	for {
		select {
		case slots <- struct{}{}:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
		request, err := l.nextRequest(ctx)
		if err != nil {
			return err
		}
		handshakes.Go(func() {
			defer func() { <-slots }()
			l.Handshake(ctx, request)
		})
	}
}

// nextRequest calls Next until it succeeds or fails for good.
func (l Loop[R]) nextRequest(ctx context.Context) (R, error) {
	var none R
	for pause := firstPause; ctx.Err() == nil; pause = min(2*pause, longestPause) {
		request, err := l.Next(ctx)
		switch {
		case err == nil:
			return request, nil
		case ctx.Err() != nil:
			return none, context.Cause(ctx)
		case l.Final == nil || l.Final(err):
			return none, err
		case l.Warn != nil:
			l.Warn(err)
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
		}
	}
	return none, context.Cause(ctx)
}
