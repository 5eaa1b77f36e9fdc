package transferload

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"github.com/goverbs/goverbs/internal/tool/timing"
	"github.com/goverbs/goverbs/transfer"
)

// A Load is one batch after another, each of blocks at random places in the
// ticket's first part.
type Load struct {
	Op           transfer.Op
	Block, Batch int
	Duration     time.Duration
	// Verify checks each block, and reads written ones back for that.
	Verify bool
}

// A Result counts the batches that succeeded, and those that failed.
type Result struct {
	Batches, Bytes uint64
	Errors         uint64
	FirstError     error
	Corrupt        uint64 // blocks
	Elapsed        time.Duration
	Latency        timing.Histogram
}

type runner struct {
	Load
	Result
	remote *transfer.Remote
	local  *transfer.Region
	items  []transfer.Item
	stride int // from one place to the next
	places int
	writer uint16
	round  uint8
}

// Run runs a load until its time is up or ctx ends.
func Run(ctx context.Context, engine *transfer.Engine, remote *transfer.Remote, load Load) (*Result, error) {
	size := remote.Sizes()[0]
	if load.Block > size {
		return nil, fmt.Errorf("a block of %d bytes doesn't fit the ticket's %d", load.Block, size)
	}
	local, err := engine.Alloc(load.Batch*load.Block, transfer.Local)
	if err != nil {
		return nil, err
	}
	defer local.Close()
	r := &runner{Load: load, remote: remote, local: local, items: make([]transfer.Item, load.Batch)}
	r.stride = (load.Block + wordSize - 1) / wordSize * wordSize
	r.places = (size-load.Block)/r.stride + 1
	r.writer = 1 + rand.N[uint16](math.MaxUint16)
	r.prepare()

	start := time.Now()
	for time.Since(start) < load.Duration {
		err := r.step(ctx)
		if ctx.Err() != nil {
			break
		}
		if err == nil {
			continue
		}
		r.Errors++
		r.FirstError = cmp.Or(r.FirstError, err)
		if !errors.Is(err, transfer.ErrUnreachable) {
			break // it would only fail again
		}
	}
	r.Elapsed = time.Since(start)
	return &r.Result, nil
}

// prepare chooses new places, and readies the local blocks for them.
func (r *runner) prepare() {
	r.round++
	for i := range r.items {
		r.items[i] = transfer.Item{Local: r.local, LocalOffset: i * r.Block, RemoteOffset: rand.N(r.places) * r.stride, Length: r.Block}
		if r.Op == transfer.Write {
			newStamp(r.writer, r.round).fill(r.block(i), r.items[i].RemoteOffset)
		}
	}
	if r.Op == transfer.Read {
		clear(r.local.Bytes())
	}
}

func (r *runner) block(i int) []byte { return r.local.Bytes()[i*r.Block:][:r.Block] }

func (r *runner) step(ctx context.Context) error {
	if r.Verify {
		defer r.prepare()
	}
	start := time.Now()
	if err := r.remote.Do(ctx, &transfer.Batch{Op: r.Op, Items: r.items}); err != nil {
		return err
	}
	r.Latency.Record(time.Since(start))
	r.Batches++
	r.Bytes += uint64(r.local.Len())
	if r.Verify {
		return r.verify(ctx)
	}
	return nil
}

func (r *runner) verify(ctx context.Context) error {
	var written stamp
	if r.Op == transfer.Write {
		written = newStamp(r.writer, r.round)
		clear(r.local.Bytes())
		if err := r.remote.Read(ctx, r.items...); err != nil {
			return fmt.Errorf("reading back: %w", err)
		}
	}
	for i, item := range r.items {
		if !intact(r.block(i), item.RemoteOffset, written) {
			r.Corrupt++
		}
	}
	return nil
}
