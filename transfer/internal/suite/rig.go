// Package suite has the tests that package transfer passes on every kind of
// device and over TCP, and their helpers. Only tests import it.
package suite

import (
	"bytes"
	"context"
	"log/slog"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/transfer"
)

// ReadWrite is all remote access.
const ReadWrite = transfer.RemoteRead | transfer.RemoteWrite

// Ends holds the settings of two engines that reach each other.
type Ends struct {
	Owner, Holder transfer.Config
}

// Open opens an engine until the test ends.
func Open(tb testing.TB, config transfer.Config) *transfer.Engine {
	tb.Helper()
	config.Logger = slog.New(slog.NewTextHandler(tb.Output(), nil))
	engine, err := transfer.Open(config)
	check.OK(tb, err)
	tb.Cleanup(func() { check.OK(tb, engine.Close()) })
	return engine
}

// Random returns a region of random bytes.
func Random(tb testing.TB, engine *transfer.Engine, size int, access transfer.Access) *transfer.Region {
	tb.Helper()
	region, err := engine.Alloc(size, access)
	check.OK(tb, err)
	Scramble(region.Bytes())
	return region
}

// Scramble fills mem with bytes that no other call gives.
func Scramble(mem []byte) {
	// The length is a prime, so bytes that land in the wrong place show.
	const period = 4099
	n := min(len(mem), period)
	for i := range n {
		mem[i] = byte(rand.Uint32())
	}
	for n < len(mem) {
		n += copy(mem[n:], mem[:n])
	}
}

// Export exports parts.
func Export(tb testing.TB, engine *transfer.Engine, access transfer.Access, parts ...transfer.Part) *transfer.Ticket {
	tb.Helper()
	ticket, err := engine.Export(access, parts...)
	check.OK(tb, err)
	return ticket
}

// Connect opens a ticket, and waits until all the paths that don't stand by are up.
func Connect(tb testing.TB, engine *transfer.Engine, ticket string) *transfer.Remote {
	tb.Helper()
	remote, err := engine.Connect(tb.Context(), ticket)
	check.OK(tb, err)
	AwaitPaths(tb, remote)
	return remote
}

// AwaitPaths waits until exactly the paths that don't stand by are up.
func AwaitPaths(tb testing.TB, remote *transfer.Remote) {
	tb.Helper()
	check.Eventually(tb, "all paths to be up", func() bool {
		return !slices.ContainsFunc(remote.Paths(), func(p transfer.PathInfo) bool { return p.Up == p.Standby })
	})
}

// Totals adds up the counters of all paths.
func Totals(remote *transfer.Remote) (bytes uint64, failures int) {
	for _, path := range remote.Paths() {
		bytes += path.Bytes
		failures += path.Failures
	}
	return bytes, failures
}

// A Rig is an owner that has exported a region, and a holder with a region of
// the same size.
type Rig struct {
	Owner, Holder *transfer.Engine
	Owned, Local  *transfer.Region
	Ticket        *transfer.Ticket
	Remote        *transfer.Remote
}

// NewRig returns a Rig whose regions have size random bytes.
func NewRig(tb testing.TB, ends Ends, size int) *Rig {
	tb.Helper()
	r := &Rig{Owner: Open(tb, ends.Owner), Holder: Open(tb, ends.Holder)}
	r.Owned = Random(tb, r.Owner, size, ReadWrite)
	r.Local = Random(tb, r.Holder, size, transfer.Local)
	r.Ticket = Export(tb, r.Owner, ReadWrite, r.Owned.All())
	r.Remote = Connect(tb, r.Holder, r.Ticket.String())
	return r
}

// Whole is the item that covers both regions.
func (r *Rig) Whole() transfer.Item { return transfer.Item{Local: r.Local, Length: r.Local.Len()} }

// RoundTrip writes new bytes over the whole region, reads others back, and
// checks both.
func (r *Rig) RoundTrip(tb testing.TB) {
	tb.Helper()
	Scramble(r.Local.Bytes())
	check.OK(tb, r.Remote.Write(tb.Context(), r.Whole()))
	Same(tb, "after a write", r.Owned.Bytes(), r.Local.Bytes())
	Scramble(r.Owned.Bytes())
	check.OK(tb, r.Remote.Read(tb.Context(), r.Whole()))
	Same(tb, "after a read", r.Local.Bytes(), r.Owned.Bytes())
}

// Endless starts a batch of the items, followed by more repeats of last than
// could ever finish. It returns once some of its bytes have moved.
func Endless(tb testing.TB, ctx context.Context, remote *transfer.Remote, op transfer.Op, last transfer.Item, items ...transfer.Item) *transfer.Batch {
	tb.Helper()
	const endless = 32 << 30
	batch := &transfer.Batch{Op: op, Items: append(items, slices.Repeat([]transfer.Item{last}, endless/last.Length)...)}
	before, _ := Totals(remote)
	remote.Go(ctx, batch)
	check.Eventually(tb, "the batch to move bytes", func() bool {
		now, _ := Totals(remote)
		return now > before
	})
	return batch
}

// Same ends the test unless got equals want.
func Same(tb testing.TB, when string, got, want []byte) {
	tb.Helper()
	if bytes.Equal(got, want) {
		return
	}
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			tb.Fatalf("%s, byte %d of %d is %#x, want %#x", when, i, len(got), got[i], want[i])
		}
	}
	tb.Fatalf("%s, got %d bytes, want %d", when, len(got), len(want))
}
