package transfer_test

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/transfer"
	"github.com/goverbs/goverbs/transfer/internal/suite"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A round writes about a thousand scattered blocks. The card sleeps, and its
// CQEs are written before the clock starts, so only our own code is timed.
const (
	roundChains = 32
	roundItems  = roundChains * transfer.ChainSlices
	block       = 4096
)

func scattered(local *transfer.Region) []transfer.Item {
	items := make([]transfer.Item, roundItems)
	for i, place := range rand.New(rand.NewPCG(1, 1)).Perm(roundItems) {
		items[i] = transfer.Item{Local: local, LocalOffset: i * block, RemoteOffset: place * block, Length: block}
	}
	return items
}

// A round returns its nanoseconds for each item.
type round func() float64

func timedRound(card *mlx5test.Card, qpn uint32, run func()) round {
	return func() float64 {
		card.CompleteChainsAhead(qpn, roundChains, transfer.ChainSlices)
		start := time.Now()
		run()
		return float64(time.Since(start)) / roundItems
	}
}

func batchRound(tb testing.TB) round {
	card := mlx5test.Attach(tb, mlx5test.Config{})
	r := suite.NewRig(tb, onCards(card), roundItems*block)
	card.Sleep()
	batch, ctx := transfer.Batch{Op: transfer.Write, Items: scattered(r.Local)}, tb.Context()
	return timedRound(card, r.Ticket.HolderQPN(), func() {
		if err := r.Remote.Do(ctx, &batch); err != nil {
			tb.Fatal(err)
		}
	})
}

// rawRound does the same on bare verbs: the same list of blocks, chains and window.
func rawRound(tb testing.TB) round {
	const depth = transfer.WindowChains * transfer.ChainSlices
	card := mlx5test.Attach(tb, mlx5test.Config{Asleep: true})
	device := check.Must(uverbs.Open(card.Name))
	tb.Cleanup(func() { check.OK(tb, device.Close()) })
	pd := check.Must(device.AllocPD())
	mr := check.Must(pd.Alloc(roundItems*block, uverbs.LocalWrite|uverbs.RemoteWrite))
	cq := check.Must(device.CreateCQ(uverbs.CQConfig{Entries: depth}))
	qp := check.Must(pd.CreateQP(uverbs.QPConfig{SendCQ: cq, SendDepth: depth, RecvDepth: -1}))
	self := qp.Endpoint(check.Must(device.Choose(uverbs.Selector{})))
	check.OK(tb, qp.Connect(self, self, uverbs.ConnectConfig{}))

	items := scattered(nil)
	local, remote := mr.Local(0, block), mr.Remote(0, block)
	requests, completions := make([]work.Send, transfer.ChainSlices), make([]work.Completion, transfer.WindowChains)
	for i := range requests {
		requests[i] = work.Send{Op: work.OpWrite, Local: []work.Local{local}, Remote: remote}
	}
	requests[len(requests)-1].Flags = work.Signaled
	return timedRound(card, qp.Number(), func() {
		for window := range slices.Chunk(items, depth) {
			for chain := range slices.Chunk(window, transfer.ChainSlices) {
				for i := range chain {
					requests[i].Local[0].Addr = local.Addr + uint64(chain[i].LocalOffset)
					requests[i].Remote.Addr = remote.Addr + uint64(chain[i].RemoteOffset)
				}
				if _, err := qp.PostSend(requests); err != nil {
					tb.Fatal(err)
				}
			}
			if n, err := cq.Poll(completions); n != len(completions) {
				tb.Fatalf("polled %d of %d: %v", n, len(completions), err)
			}
		}
	})
}

func median(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}

// BenchmarkItem is the CPU's cost of an item, beside that of raw posting and polling.
func BenchmarkItem(b *testing.B) {
	ours, raw := batchRound(b), rawRound(b)
	var ourTimes, rawTimes []float64
	for b.Loop() {
		ourTimes = append(ourTimes, ours())
		rawTimes = append(rawTimes, raw())
	}
	b.ReportMetric(median(ourTimes), "ns/item")
	b.ReportMetric(median(rawTimes), "raw-ns/item")
	b.ReportMetric(0, "ns/op")
}

func TestBatchDoesNotAllocate(t *testing.T) {
	round := batchRound(t)
	if allocations := testing.AllocsPerRun(50, func() { round() }); allocations != 0 {
		t.Errorf("a batch makes %v allocations", allocations)
	}
}

// BenchmarkGrowth sets up, reads and closes, at one size and at ten times that.
// Its memory is all that the Go heap was asked for, at both ends and by the
// stand-in.
func BenchmarkGrowth(b *testing.B) {
	for _, test := range []struct {
		name string
		size int
		run  func(b *testing.B, r *suite.Rig, n int)
	}{{"items", 10_000, manyItems}, {"regions", 300, manyRegions}, {"peers", 10, manyPeers}} {
		b.Run(fmt.Sprintf("%s=%dto%d", test.name, test.size, 10*test.size), func(b *testing.B) {
			for b.Loop() {
				for prefix, n := range map[string]int{"": test.size, "10x-": 10 * test.size} {
					r := suite.NewRig(b, onStandIn(b), 1<<20)
					var before, after runtime.MemStats
					runtime.GC()
					runtime.ReadMemStats(&before)
					start := time.Now()
					test.run(b, r, n)
					check.OK(b, r.Holder.Close())
					check.OK(b, r.Owner.Close())
					b.ReportMetric(time.Since(start).Seconds()*1e3, prefix+"ms")
					runtime.ReadMemStats(&after)
					b.ReportMetric(float64(after.TotalAlloc-before.TotalAlloc)/(1<<20), prefix+"MiB")
				}
			}
			b.ReportMetric(0, "ns/op")
		})
	}
}

func manyItems(b *testing.B, r *suite.Rig, n int) {
	items := make([]transfer.Item, n)
	for i := range items {
		items[i] = transfer.Item{Local: r.Local, LocalOffset: i * 8, RemoteOffset: i * 8, Length: 8}
	}
	check.OK(b, r.Remote.Read(b.Context(), items...))
}

func manyRegions(b *testing.B, r *suite.Rig, n int) {
	parts, items := make([]transfer.Part, n), make([]transfer.Item, n)
	for i := range n {
		parts[i] = check.Must(r.Owner.Alloc(block, transfer.RemoteRead)).All()
		items[i] = transfer.Item{Local: check.Must(r.Holder.Alloc(block, transfer.Local)), Part: i, Length: block}
	}
	remote := check.Must(r.Holder.Connect(b.Context(), suite.Export(b, r.Owner, transfer.RemoteRead, parts...).String()))
	check.OK(b, remote.Read(b.Context(), items...))
}

func manyPeers(b *testing.B, r *suite.Rig, n int) {
	for range n {
		remote := check.Must(r.Holder.Connect(b.Context(), r.Ticket.String()))
		check.OK(b, remote.Read(b.Context(), transfer.Item{Local: r.Local, Length: block}))
	}
}
