package transfer_test

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/transfer"
	"github.com/goverbs/goverbs/transfer/internal/suite"
	"github.com/goverbs/goverbs/transfer/internal/wire"
)

func impatient(ends suite.Ends) suite.Ends {
	ends.Holder.Timeout = 4 * time.Second
	return ends
}

func TestHeldWriteNeverLands(t *testing.T) {
	t.Parallel()
	proxy := suite.NewProxy(t)
	r := suite.NewRig(t, suite.Behind(t, impatient(overTCP()), proxy), 1000)
	// A path now and then asks for the owner's clock first, and then only that is held.
	check.Eventually(t, "a write to be held", func() bool {
		r.RoundTrip(t)
		suite.Scramble(r.Local.Bytes())
		proxy.Hold(true)
		check.OK(t, r.Remote.Write(t.Context(), r.Whole()))
		return proxy.Held.Load() >= 1000
	})
	suite.Same(t, "after the write", r.Owned.Bytes(), r.Local.Bytes())
	if _, failures := suite.Totals(r.Remote); failures == 0 {
		t.Fatal("no path failed")
	}

	clear(r.Owned.Bytes())
	proxy.Release()
	for range 50 {
		check.OK(t, r.Remote.Read(t.Context(), r.Whole()))
	}
	suite.Same(t, "after the first attempt arrived", r.Owned.Bytes(), make([]byte, 1000))
}

// To a holder, a paused owner looks like this: the write waits in a socket.
func TestWriteThatCouldNotBeFencedNeverLands(t *testing.T) {
	t.Parallel()
	proxy := suite.NewProxy(t)
	ends := suite.Behind(t, overTCP(), proxy)
	ends.Holder.Timeout = 2 * time.Second
	r := suite.NewRig(t, ends, 1000)
	check.Eventually(t, "a write to be held, and not the call for the clock", func() bool {
		proxy.Release()
		suite.AwaitPaths(t, r.Remote)
		r.RoundTrip(t)
		clear(r.Owned.Bytes())
		before := proxy.Held.Load()
		proxy.Cut()
		check.Is(t, r.Remote.Write(t.Context(), r.Whole()), transfer.ErrUnreachable)
		return proxy.Held.Load()-before >= 1000
	})
	check.OK(t, r.Remote.Close())
	proxy.Release()
	reader := suite.Connect(t, r.Holder, r.Ticket.String())
	for range 50 {
		check.OK(t, reader.Read(t.Context(), r.Whole()))
	}
	suite.Same(t, "after the write arrived", r.Local.Bytes(), make([]byte, 1000))
}

func TestCancelledWriteSaysThatItCouldNotBeFenced(t *testing.T) {
	t.Parallel()
	proxy := suite.NewProxy(t)
	ends := suite.Behind(t, overTCP(), proxy)
	ends.Holder.Timeout = 2 * time.Second
	r := suite.NewRig(t, ends, 1<<20)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	batch := suite.Endless(t, ctx, r.Remote, transfer.Write, r.Whole())
	proxy.Cut()
	check.Eventually(t, "a path to fail", func() bool {
		_, failures := suite.Totals(r.Remote)
		return failures > 0
	})
	cancel()
	check.Is(t, batch.Wait(), context.Canceled)
	check.Is(t, batch.Wait(), transfer.ErrUnreachable, "may still land")
}

func TestRevokedWriteNeedsNoFence(t *testing.T) {
	t.Parallel()
	proxy := suite.NewProxy(t)
	r := suite.NewRig(t, suite.Behind(t, impatient(overTCP()), proxy), 1000)
	r.RoundTrip(t)
	proxy.Hold(true)
	batch := transfer.Batch{Op: transfer.Write, Items: []transfer.Item{r.Whole()}}
	r.Remote.Go(t.Context(), &batch)
	check.Eventually(t, "the write to be held", func() bool { return proxy.Held.Load() > 0 })
	check.OK(t, r.Ticket.Revoke())
	check.Eventually(t, "the holder to hear of it", func() bool { return r.Remote.Read(t.Context()) != nil })
	proxy.Cut()
	check.Is(t, batch.Wait(), transfer.ErrRevoked)
	if errors.Is(batch.Wait(), transfer.ErrUnreachable) {
		t.Errorf("the holder tried to reach the owner: %v", batch.Wait())
	}
}

func TestNotificationComesOnceThoughItsReplyIsLost(t *testing.T) {
	t.Parallel()
	proxy := suite.NewProxy(t)
	r := suite.NewRig(t, suite.Behind(t, impatient(overTCP()), proxy), 1)
	proxy.Hold(false)
	for _, message := range []string{"first", "second"} {
		check.OK(t, r.Remote.Do(t.Context(), &transfer.Batch{Op: transfer.Write, Notification: []byte(message)}))
	}
	if proxy.Held.Load() == 0 {
		t.Fatal("no reply was held")
	}
	for _, want := range []string{"first", "second"} {
		if got := check.Must(r.Ticket.Receive(t.Context())); string(got) != want {
			t.Fatalf("received %q, want %q", got, want)
		}
	}
}

func TestControlMovesToAnotherAddress(t *testing.T) {
	t.Parallel()
	first, second := suite.NewProxy(t), suite.NewProxy(t)
	second.Cut()
	r := suite.NewRig(t, suite.Behind(t, impatient(overTCP()), first, second), 1000)
	first.Cut()
	second.Release()
	r.RoundTrip(t)
	if first.Held.Load() == 0 {
		t.Fatal("the first address held nothing")
	}
}

func TestSilentOwnerFailsBatchesUntilItIsBack(t *testing.T) {
	t.Parallel()
	proxy := suite.NewProxy(t)
	ends := suite.Behind(t, overTCP(), proxy)
	ends.Holder.Timeout = 2 * time.Second
	r := suite.NewRig(t, ends, 1000)
	proxy.Cut()
	write := transfer.Batch{Op: transfer.Write, Items: []transfer.Item{r.Whole()}}
	r.Remote.Go(t.Context(), &write)
	check.Is(t, r.Remote.Read(t.Context(), r.Whole()), transfer.ErrUnreachable)
	check.Is(t, write.Wait(), transfer.ErrUnreachable)
	check.Is(t, write.Err(0), transfer.ErrUnreachable)

	proxy.Release()
	suite.AwaitPaths(t, r.Remote)
	r.RoundTrip(t)
}

func TestOwnerForgetsHolderThatVanished(t *testing.T) {
	t.Parallel()
	ends := overTCP()
	ends.Owner.Timeout = time.Second
	ends.Owner.MaxPeers = 1
	owner, holder := suite.Open(t, ends.Owner), suite.Open(t, ends.Holder)
	ticket := suite.Export(t, owner, suite.ReadWrite, suite.Random(t, owner, 1, suite.ReadWrite).All())
	client := check.Must(rpc.Dial(t.Context(), "tcp://"+owner.Addrs()[0], rpc.Config{}))
	defer client.Close()
	vanished := wire.Holder{Ticket: ticket.String(), ID: 1}
	check.Must(wire.Notify.Call(t.Context(), client, &wire.Notification{Holder: vanished, Sequence: 1}))
	check.Must(ticket.Receive(t.Context()))

	var remote *transfer.Remote
	check.Eventually(t, "the holder's place to be free", func() bool {
		time.Sleep(100 * time.Millisecond)
		remote, _ = holder.Connect(t.Context(), ticket.String())
		return remote != nil
	})
	check.OK(t, remote.Close())

	// A repeat from before it was forgotten must not be delivered again.
	check.Eventually(t, "the repeat to be refused", func() bool {
		_, err := wire.Notify.Call(t.Context(), client, &wire.Notification{Holder: vanished, Sequence: 1, Age: 3 * time.Second})
		return rpc.CodeOf(err) == rpc.Aborted
	})
}

func TestBatchOutlivesRemovedCard(t *testing.T) {
	first := mlx5test.Attach(t, mlx5test.Config{})
	second := mlx5test.Attach(t, mlx5test.Config{Addr: netip.MustParseAddr("192.0.2.102")})
	r := suite.NewRig(t, onCards(first, second), 1<<20)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	batch := suite.Endless(t, ctx, r.Remote, transfer.Write, r.Whole())
	check.Eventually(t, "both cards to carry bytes", func() bool {
		return !slices.ContainsFunc(r.Remote.Paths(), func(p transfer.PathInfo) bool { return !p.Standby && p.Bytes == 0 })
	})

	first.Remove()
	check.Eventually(t, "the path to fail", func() bool { return r.Remote.Paths()[0].Failures > 0 })
	before, _ := suite.Totals(r.Remote)
	check.Eventually(t, "the batch to go on", func() bool {
		now, _ := suite.Totals(r.Remote)
		return now > before+10<<20
	})
	cancel()
	check.Is(t, batch.Wait(), context.Canceled)
	r.RoundTrip(t)

	// New regions and tickets make do with the card that is left.
	r.Local = suite.Random(t, r.Holder, 1<<20, transfer.Local)
	r.Remote = check.Must(r.Holder.Connect(t.Context(), suite.Export(t, r.Owner, suite.ReadWrite, r.Owned.All()).String()))
	r.RoundTrip(t)
}

func TestOnInfiniBand(t *testing.T) {
	ends := onCards(mlx5test.Attach(t, mlx5test.Config{InfiniBand: true}))
	ends.Holder.ServiceLevel = 5
	r := suite.NewRig(t, ends, 100_000)
	r.RoundTrip(t)
	if levels := r.Ticket.ServiceLevels(); !slices.Equal(levels, []uint8{5}) {
		t.Errorf("the owner answers at the service levels %v, want its holder's 5", levels)
	}
	_, err := suite.Open(t, onStandIn(t).Holder).Connect(t.Context(), r.Ticket.String())
	check.Is(t, err, transfer.ErrUnreachable, "InfiniBand", "RoCE")
}
