package perf

import (
	"context"
	"math"
	"net"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/tool/timing"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Summary is a measurement, as both ends report it.
type Summary struct {
	Verb    Verb    `json:"verb"`
	Size    int     `json:"size"`
	QPs     int     `json:"qps"`
	Depth   int     `json:"depth"`
	Iters   int     `json:"iters"`
	Seconds float64 `json:"seconds"`
	OpsPerS float64 `json:"ops_per_s"`
	MBPerS  float64 `json:"mb_per_s"`
	// The rest are set only if latency was measured.
	MeanUs float64 `json:"mean_us,omitempty"`
	P50Us  float64 `json:"p50_us,omitempty"`
	P99Us  float64 `json:"p99_us,omitempty"`
	P999Us float64 `json:"p999_us,omitempty"`
	MaxUs  float64 `json:"max_us,omitempty"`
}

type client struct {
	*end
	requests  [][]work.Send // for each queue pair, a batch that ends in a signalled one
	left      int           // operations still to post
	timeUp    atomic.Bool
	latencies *timing.Histogram
}

// Measure carries out a plan with the server at the other end of conn. For
// latency it fills in the histogram.
func Measure(ctx context.Context, conn *net.TCPConn, selector uverbs.Selector, plan Plan, latencies *timing.Histogram) (summary Summary, err error) {
	if plan.Latency {
		plan.Depth = 1
	}
	err = withEnd(ctx, conn, selector, func(e *end) error {
		e.plan = plan
		c := &client{end: e, latencies: latencies}
		if err := c.setUp(ctx); err != nil {
			return err
		}
		if summary, err = c.measure(ctx); err != nil {
			return err
		}
		if plan.Verb == Read {
			if err := c.verify(); err != nil {
				return err
			}
		}
		if err := c.writeMessage(ctx, message{Summary: summary}); err != nil {
			return err
		}
		_, err := c.readMessage(ctx, talkTimeout)
		return err
	})
	return summary, err
}

func (c *client) setUp(ctx context.Context) error {
	// A full queue keeps the device busy while the client sleeps, and Soft-RoCE
	// needs the core.
	var spin time.Duration
	if c.plan.Latency {
		spin = latencySpin
	}
	if err := c.create(uverbs.LocalWrite, spin, uverbs.QPConfig{SendDepth: c.plan.Depth, RecvDepth: -1}); err != nil {
		return err
	}
	if c.plan.Verb != Read {
		c.fill()
	}
	if err := c.writeMessage(ctx, message{Plan: c.plan, Endpoints: c.endpoints()}); err != nil {
		return err
	}
	server, err := c.readMessage(ctx, talkTimeout)
	if err != nil {
		return err
	}
	request := work.Send{Op: ops[c.plan.Verb], Local: []work.Local{c.mr.Local(0, c.plan.Size)}, Remote: server.Memory, Operand: 1}
	for range c.qps {
		// A quarter of the depth shares a doorbell and a completion.
		batch := make([]work.Send, min(max(c.plan.Depth/4, 1), 32))
		for i := range batch {
			batch[i] = request
		}
		batch[len(batch)-1].Flags = work.Signaled
		c.requests = append(c.requests, batch)
	}
	return c.connect(server.Endpoints)
}

func (c *client) measure(ctx context.Context) (Summary, error) {
	// The client spins, and so would not notice the end of ctx or of the time.
	defer context.AfterFunc(ctx, func() { c.timeUp.Store(true) })()
	c.left = c.plan.Iters
	if c.left == 0 {
		c.left = math.MaxInt
		defer time.AfterFunc(c.plan.Duration, func() { c.timeUp.Store(true) }).Stop()
	}
	run := c.stream
	if c.plan.Latency {
		run = c.oneByOne
	}
	planned, start := c.left, time.Now()
	err := run(ctx)
	seconds, iters := time.Since(start).Seconds(), planned-c.left
	if ctx.Err() != nil {
		return Summary{}, context.Cause(ctx)
	}
	rate, h := float64(iters)/seconds, c.latencies
	return Summary{
		Verb: c.plan.Verb, Size: c.plan.Size, QPs: c.plan.QPs, Depth: c.plan.Depth,
		Iters: iters, Seconds: seconds, OpsPerS: rate, MBPerS: rate * float64(c.plan.Size) / 1e6,
		MeanUs: timing.Micros(h.Mean()), P50Us: timing.Micros(h.Quantile(0.5)), P99Us: timing.Micros(h.Quantile(0.99)),
		P999Us: timing.Micros(h.Quantile(0.999)), MaxUs: timing.Micros(h.Quantile(1)),
	}, err
}

// post posts up to limit operations on a queue pair, and counts them. The id of
// the last holds that count and the queue pair's index.
func (c *client) post(qp, limit int) (int, error) {
	batch := c.requests[qp]
	n := min(len(batch), limit, c.left)
	batch[len(batch)-1].ID = uint64(qp)<<32 | uint64(n)
	c.left -= n
	return c.qps[qp].PostSend(batch[len(batch)-n:])
}

func (c *client) more() bool { return c.left > 0 && !c.timeUp.Load() }

func (c *client) stream(ctx context.Context) error {
	inFlight := 0
	for filled := 0; filled < c.plan.Depth; filled += len(c.requests[0]) {
		for qp := 0; qp < len(c.qps) && (inFlight == 0 || c.more()); qp++ {
			n, err := c.post(qp, c.plan.Depth-filled)
			inFlight += n
			if err != nil {
				return err
			}
		}
	}
	var completions [16]work.Completion
	for inFlight > 0 {
		n, err := c.cq.Wait(ctx, completions[:])
		if err != nil {
			return err
		}
		for i := range completions[:n] {
			if err := c.checkCompletion(&completions[i]); err != nil {
				return err
			}
			qp, done := int(completions[i].ID>>32), int(uint32(completions[i].ID))
			inFlight -= done
			if c.more() {
				posted, err := c.post(qp, done)
				inFlight += posted
				if err != nil {
					return err
				}
			}
		}
	}
	return nil
}

func (c *client) oneByOne(ctx context.Context) error {
	var completion [1]work.Completion
	start, last := time.Now(), time.Duration(0)
	for i := 0; i == 0 || c.more(); i++ {
		if _, err := c.post(i%len(c.qps), 1); err != nil {
			return err
		}
		if _, err := c.cq.Wait(ctx, completion[:]); err != nil {
			return err
		}
		if err := c.checkCompletion(&completion[0]); err != nil {
			return err
		}
		now := time.Since(start)
		c.latencies.Record(now - last)
		last = now
	}
	return nil
}
