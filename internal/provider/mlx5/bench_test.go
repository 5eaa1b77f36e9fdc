package mlx5_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// postPoll does the work of the oracle's bench.h.
type postPoll struct {
	*host
	qp          *uverbs.QP
	cq          *uverbs.CQ
	requests    []work.Send
	completions []work.Completion
}

func newPostPoll(tb testing.TB, batch int) *postPoll {
	p := &postPoll{host: newHost(tb, mlx5test.Config{Asleep: true}), completions: make([]work.Completion, batch)}
	p.cq = p.newCQ(mlx5test.RoundSize)
	p.qp = p.connect(uverbs.QPConfig{SendCQ: p.cq, SendDepth: 32, RecvDepth: 1})
	payload := p.local(0, 64)
	for i := range batch {
		p.requests = append(p.requests, work.Send{ID: uint64(i + 1), Op: work.OpSend, Flags: work.Signaled, Local: payload})
	}
	return p
}

// round returns the nanoseconds per message.
func (p *postPoll) round() float64 {
	qp, cq := p.qp, p.cq
	requests, completions := p.requests, p.completions
	batch := len(p.requests)
	p.card.CompleteAhead(qp.Number(), mlx5test.RoundSize)
	start := time.Now()
	for sent := 0; sent < mlx5test.RoundSize; sent += batch {
		if _, err := qp.PostSend(requests); err != nil {
			p.tb.Fatal(err)
		}
		if n, err := cq.Poll(completions); n != batch {
			p.tb.Fatalf("polled %d of %d: %v", n, batch, err)
		}
	}
	elapsed := time.Since(start)
	if last := completions[batch-1]; last.Status != work.Success || last.ID != uint64(batch) {
		p.tb.Fatalf("the last completion is %+v", last)
	}
	return float64(elapsed) / mlx5test.RoundSize
}

func eachBatch(b *testing.B, measure func(b *testing.B, batch int)) {
	for _, batch := range []int{1, 16} {
		b.Run(fmt.Sprintf("batch=%d", batch), func(b *testing.B) { measure(b, batch) })
	}
}

// BenchmarkPostPoll is the CPU's cost of posting a send and polling its
// completion. The doorbell page is ordinary memory.
func BenchmarkPostPoll(b *testing.B) {
	eachBatch(b, func(b *testing.B, batch int) {
		p, rounds := newPostPoll(b, batch), make([]float64, mlx5test.Rounds(b))
		b.ReportAllocs()
		b.ResetTimer()
		for i := range rounds {
			rounds[i] = p.round()
		}
		b.StopTimer()
		mlx5test.ReportRounds(b, rounds)
	})
}

// BenchmarkLibmlx5 is the same in C. The module in bench has it through cgo.
func BenchmarkLibmlx5(b *testing.B) {
	libmlx5 := mlx5test.BuildOracle(b, oracle)
	eachBatch(b, func(b *testing.B, batch int) { libmlx5.Benchmark(b, libmlx5.Program("bench"), batch) })
}

func TestPostAndPollDontAllocate(t *testing.T) {
	for _, batch := range []int{1, 16} {
		p := newPostPoll(t, batch)
		if allocations := testing.AllocsPerRun(20, func() { p.round() }); allocations != 0 {
			t.Errorf("a round in batches of %d makes %v allocations", batch, allocations)
		}
	}
}
