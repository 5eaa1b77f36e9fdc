package accept_test

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/wait/accept"
)

var (
	errGone    = errors.New("the listener is gone")
	errPassing = errors.New("out of descriptors")
)

func TestSilentPeersHoldOnlyTheirOwnSlots(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var taken, running atomic.Int32
		answer := make(chan struct{})
		loop := accept.Loop[int32]{
			Limit: 3,
			Next:  func(context.Context) (int32, error) { return taken.Add(1), nil },
			Handshake: func(ctx context.Context, _ int32) {
				running.Add(1)
				defer running.Add(-1)
				select {
				case <-answer:
				case <-ctx.Done():
				}
			},
		}
		ctx, stop := context.WithCancelCause(t.Context())
		ended := make(chan error)
		go func() { ended <- loop.Run(ctx) }()
		for want := int32(3); want < 6; want++ {
			synctest.Wait()
			if taken.Load() != want || running.Load() != 3 {
				t.Fatalf("took %d requests with %d running, want %d with 3", taken.Load(), running.Load(), want)
			}
			answer <- struct{}{}
		}
		stop(errGone)
		check.Is(t, <-ended, errGone)
		if running.Load() != 0 {
			t.Errorf("%d handshakes outlived Run", running.Load())
		}
	})
}

func TestPassingErrorsPauseAndAFinalOneCancelsTheHandshakes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		results := []error{errPassing, errPassing, nil, errPassing, errGone}
		start := time.Now()
		var warned []time.Duration
		var cause error
		err := accept.Loop[struct{}]{
			Limit: 2,
			Next: func(context.Context) (struct{}, error) {
				err := results[0]
				results = results[1:]
				return struct{}{}, err
			},
			Handshake: func(ctx context.Context, _ struct{}) {
				<-ctx.Done()
				cause = context.Cause(ctx)
			},
			Final: func(err error) bool { return errors.Is(err, errGone) },
			Warn:  func(error) { warned = append(warned, time.Since(start)) },
		}.Run(t.Context())
		check.Is(t, err, errGone)
		check.Is(t, cause, errGone)
		if want := []time.Duration{0, 5 * time.Millisecond, 15 * time.Millisecond}; !slices.Equal(warned, want) {
			t.Errorf("warned at %v, want %v", warned, want)
		}
	})
}
