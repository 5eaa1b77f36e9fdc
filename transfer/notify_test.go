package transfer_test

import (
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/transfer"
	"github.com/goverbs/goverbs/transfer/internal/suite"
)

func TestOwnerMayCloseAsSoonAsItIsNotified(t *testing.T) {
	for range 30 {
		r := suite.NewRig(t, overTCP(), 1)
		batch := transfer.Batch{Op: transfer.Read, Notification: []byte("done")}
		r.Remote.Go(t.Context(), &batch)
		check.Must(r.Ticket.Receive(t.Context()))
		check.OK(t, r.Owner.Close())
		check.OK(t, batch.Wait())
		check.OK(t, r.Holder.Close())
	}
}

func TestNotificationsToSilentOwnerFailTogether(t *testing.T) {
	t.Parallel()
	proxy := suite.NewProxy(t)
	ends := suite.Behind(t, overTCP(), proxy)
	ends.Holder.Timeout = 2 * time.Second
	r := suite.NewRig(t, ends, 1)
	proxy.Cut()

	// One after the other, these would take half an hour.
	batches := make([]transfer.Batch, 1000)
	for i := range batches {
		batches[i] = transfer.Batch{Op: transfer.Write, Notification: []byte("lost")}
		r.Remote.Go(t.Context(), &batches[i])
	}
	for i := range batches {
		check.Eventually(t, "a batch to end", func() bool {
			select {
			case <-batches[i].Done():
				return true
			default:
				return false
			}
		})
		check.Is(t, batches[i].Wait(), transfer.ErrUnreachable)
	}

	proxy.Release()
	check.OK(t, r.Remote.Do(t.Context(), &batches[0]))
}
