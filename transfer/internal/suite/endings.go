package suite

import (
	"net"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/transfer"
)

func testCloseUnderBatches(t *testing.T, ends Ends) {
	const size = 1 << 20
	r := NewRig(t, ends, size)

	// Closing this region unmaps it.
	doomed := transfer.Item{Local: Random(t, r.Holder, size, transfer.Local), Length: size}
	batch := Endless(t, t.Context(), r.Remote, transfer.Read, doomed)
	check.OK(t, doomed.Local.Close())
	check.Is(t, batch.Wait(), net.ErrClosed, "region is closed")
	check.Is(t, r.Remote.Read(t.Context(), doomed), net.ErrClosed, "region is closed")
	r.RoundTrip(t)

	batch = Endless(t, t.Context(), r.Remote, transfer.Write, r.Whole())
	check.OK(t, r.Remote.Close())
	r.checkStill(t)
	check.Is(t, batch.Wait(), net.ErrClosed, "Remote is closed")
	check.Is(t, r.Remote.Read(t.Context(), r.Whole()), net.ErrClosed)

	batch = Endless(t, t.Context(), Connect(t, r.Holder, r.Ticket.String()), transfer.Read, r.Whole())
	check.OK(t, r.Holder.Close())
	check.Is(t, batch.Wait(), net.ErrClosed)
	_, err := r.Holder.Connect(t.Context(), r.Ticket.String())
	check.Is(t, err, net.ErrClosed, "engine is closed")
	_, err = r.Holder.Alloc(1, transfer.Local)
	check.Is(t, err, net.ErrClosed, "engine is closed")
}

func testRevoke(t *testing.T, ends Ends) {
	const size = 1 << 20
	r := NewRig(t, ends, size)
	// The batch's writes overlap, which on the Go heap would be a race.
	mem := Random(t, r.Owner, size, ReadWrite).Bytes()
	region := check.Must(r.Owner.Register(mem, ReadWrite))
	defer region.Close()
	for _, end := range []func(*transfer.Ticket) error{
		(*transfer.Ticket).Revoke,
		func(*transfer.Ticket) error { return region.Close() },
	} {
		ticket := Export(t, r.Owner, ReadWrite, region.All())
		remote := Connect(t, r.Holder, ticket.String())
		batch := Endless(t, t.Context(), remote, transfer.Write, r.Whole())
		check.OK(t, end(ticket))
		clear(mem)

		check.Is(t, batch.Wait(), transfer.ErrRevoked)
		check.Is(t, remote.Read(t.Context(), r.Whole()), transfer.ErrRevoked)
		_, err := r.Holder.Connect(t.Context(), ticket.String())
		check.Is(t, err, transfer.ErrRevoked)
		Same(t, "after the ticket ended", mem, make([]byte, size))
	}
	_, err := r.Owner.Export(ReadWrite, region.All())
	check.Is(t, err, net.ErrClosed)
	r.RoundTrip(t) // another ticket is unharmed
}

func testEarlierRun(t *testing.T, ends Ends) {
	const size = 4096
	r := NewRig(t, ends, size)
	ends.Owner.Listen = r.Owner.Addrs()[0]
	check.OK(t, r.Owner.Close())
	_, err := r.Holder.Connect(t.Context(), r.Ticket.String())
	check.Is(t, err, transfer.ErrOwnerGone, "refused")

	// The new run has the same address, the same ticket number, and maybe the same keys.
	second := NewRig(t, ends, size)
	before := slices.Clone(second.Owned.Bytes())
	_, err = r.Holder.Connect(t.Context(), r.Ticket.String())
	check.Is(t, err, transfer.ErrOwnerGone, "a later run")
	check.Says(t, r.Remote.Write(t.Context(), r.Whole()), "owner")
	Same(t, "in the new run's memory", second.Owned.Bytes(), before)
	second.RoundTrip(t)
}
