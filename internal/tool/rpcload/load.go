package rpcload

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/tool/timing"
	"github.com/goverbs/goverbs/rpc"
)

// A Load describes the calls to make.
type Load struct {
	Method   string
	Size     int // of each request
	Depth    int // calls in flight on each connection
	Conns    int
	Duration time.Duration
	// WarmUp is further load before Duration, whose calls count only if they
	// fail or are corrupt.
	WarmUp time.Duration
	// Verify makes every request differ, and compares each reply with it.
	Verify bool
	// Registered keeps requests and replies in Buffers.
	Registered bool
}

// A Result is what a load achieved. Latencies and rates are of the calls that
// succeeded.
type Result struct {
	Calls      uint64 // that succeeded
	Errors     uint64
	Corrupt    uint64 // of Calls
	FirstError error
	Elapsed    time.Duration
	Latency    timing.Histogram
}

func (r *Result) fail(err error) {
	r.Errors++
	r.FirstError = cmp.Or(r.FirstError, err)
}

// Run connects to url and keeps calls in flight until the load's time is over
// or ctx ends. It then waits for those in flight, which the clients' timeout
// bounds.
func Run(ctx context.Context, url string, cfg rpc.Config, load Load) (_ *Result, err error) {
	cfg.Client.MaxCalls = cmp.Or(cfg.Client.MaxCalls, max(load.Depth, cfg.Client.Connections))
	workers := make([]*worker, load.Conns)
	for i := range workers {
		client, dialErr := rpc.Dial(ctx, url, cfg)
		if dialErr != nil {
			return nil, dialErr
		}
		defer func() { err = errors.Join(err, client.Close()) }()
		if workers[i], err = newWorker(client, load, uint64(i)); err != nil {
			return nil, err
		}
	}

	if load.WarmUp > 0 {
		runFor(ctx, load.WarmUp, workers)
		for _, w := range workers {
			w.Calls, w.Latency = 0, timing.Histogram{}
		}
	}
	total := &Result{Elapsed: runFor(ctx, load.Duration, workers)}
	for _, w := range workers {
		total.Calls += w.Calls
		total.Errors += w.Errors
		total.Corrupt += w.Corrupt
		total.FirstError = cmp.Or(total.FirstError, w.FirstError)
		total.Latency.Merge(&w.Latency)
	}
	return total, nil
}

// runFor returns how long it took until the last call had ended.
func runFor(ctx context.Context, d time.Duration, workers []*worker) time.Duration {
	// Calls have no context of their own, which would cost each an allocation.
	var over atomic.Bool
	ctx, cancel := context.WithTimeout(ctx, d)
	defer cancel()
	context.AfterFunc(ctx, func() { over.Store(true) })
	start := time.Now()
	var running sync.WaitGroup
	for _, w := range workers {
		running.Go(func() { w.run(start, &over) })
	}
	running.Wait()
	return time.Since(start)
}

// A worker loads one connection from one goroutine.
type worker struct {
	Result
	load    Load
	client  *rpc.Client
	calls   []rpc.Call
	started []time.Duration
	serial  uint64
}

func newWorker(client *rpc.Client, load Load, id uint64) (*worker, error) {
	w := &worker{
		load: load, client: client, serial: id << 48,
		calls: make([]rpc.Call, load.Depth), started: make([]time.Duration, load.Depth),
	}
	random := rand.NewChaCha8([32]byte{byte(id), byte(id >> 8)})
	for i := range w.calls {
		call := &w.calls[i]
		call.Method, call.Request = load.Method, w.calls[0].Request
		var err error
		if i == 0 || load.Verify {
			if call.Request, err = w.memory(); err != nil {
				return nil, err
			}
			_, _ = random.Read(call.Request) // never fails
		}
		if load.Method != "sink" {
			if call.Reply, err = w.memory(); err != nil {
				return nil, err
			}
		}
	}
	return w, nil
}

func (w *worker) memory() ([]byte, error) {
	if !w.load.Registered || w.load.Size == 0 {
		return make([]byte, w.load.Size), nil
	}
	buffer, err := w.client.NewBuffer(w.load.Size)
	if err != nil {
		return nil, err
	}
	return buffer.Bytes(), nil
}

// run starts each call anew as soon as it has ended. One reading of the clock
// serves as the end of a call and as the start of the next.
func (w *worker) run(start time.Time, over *atomic.Bool) {
	ctx := context.Background()
	at := time.Since(start)
	if len(w.calls) == 1 {
		for call, first := &w.calls[0], true; first || !over.Load(); first = false {
			w.stamp(0, at)
			at = w.record(0, w.client.Do(ctx, call), start)
		}
		return
	}
	for i := range w.calls {
		w.stamp(i, time.Since(start))
		w.client.Go(ctx, &w.calls[i])
	}
	for i, left := 0, len(w.calls); left > 0; i = (i + 1) % len(w.calls) {
		at = w.record(i, w.calls[i].Wait(), start)
		if over.Load() {
			left--
			continue
		}
		w.stamp(i, at)
		w.client.Go(ctx, &w.calls[i])
	}
}

// stamp notes a call's start, and if it is to be verified, makes each page of
// its request differ from every other.
func (w *worker) stamp(i int, at time.Duration) {
	w.started[i] = at
	if !w.load.Verify {
		return
	}
	request := w.calls[i].Request
	for offset := 0; offset < len(request); offset += 4096 {
		var serial [8]byte
		w.serial++
		binary.LittleEndian.PutUint64(serial[:], w.serial)
		copy(request[offset:], serial[:])
	}
}

func (w *worker) record(i int, err error, start time.Time) (now time.Duration) {
	now = time.Since(start)
	if err != nil {
		w.fail(err)
		return now
	}
	w.Calls++
	w.Latency.Record(now - w.started[i])
	if call := &w.calls[i]; w.load.Verify && !bytes.Equal(call.Reply, call.Request) {
		w.Corrupt++
	}
	return now
}
