package uverbs

import (
	"cmp"
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/wait/park"
	"github.com/goverbs/goverbs/internal/wait/spin"
	"github.com/goverbs/goverbs/uverbs/work"
)

// CQConfig describes a completion queue.
type CQConfig struct {
	// Entries is the number of requests that may be outstanding on all queues
	// that complete here, signalled or not. An SRQ counts with its whole
	// depth. The default is 256.
	Entries int
	// Spin is how long Wait polls before it sleeps. The default is a few of
	// the device's round trips; negative means not at all.
	Spin time.Duration
	// Channel, if set, gets the CQ's events: use Arm and Channel.Next, not Wait.
	Channel *Channel
	// Vector chooses the interrupt, below DeviceAttr.CompletionVectors.
	Vector int
}

// CQ is a completion queue.
type CQ struct {
	mu      sync.Mutex // guards the driver's ring, refusal, freed and capacity
	refusal error
	driver  provider.CQ
	// The sum of room and freed is the capacity, less one entry for each
	// outstanding request.
	room     atomic.Int64
	freed    int
	capacity int

	life    lifetime
	context *Context
	id      uint64

	// Wait's own, unless there is a Channel. The holder of turn owns the rest.
	file    *park.File
	spinner spin.Waiter
	turn    chan struct{}
	armed   bool
	event   abi.CompEventDesc
}

// CreateCQ makes a completion queue.
func (c *Context) CreateCQ(config CQConfig) (*CQ, error) {
	cq := &CQ{context: c, turn: make(chan struct{}, 1)}
	cq.spinner.Budget = cmp.Or(config.Spin, c.Tuning().Spin)
	parents := []*lifetime{&c.life}
	if config.Channel != nil {
		parents = append(parents, &config.Channel.life)
	}
	err := use(func() error {
		if err := cq.create(config); err != nil {
			return err
		}
		cq.life.rank, cq.life.release = rankOther, cq.release
		c.events.register(cq.id, Event{CQ: cq})
		cq.life.dependOn(parents...)
		return nil
	}, parents...)
	if err != nil {
		return nil, c.failure("create a CQ", err)
	}
	return cq, nil
}

func (cq *CQ) create(config CQConfig) error {
	c, entries := cq.context, cmp.Or(config.Entries, 256)
	err := cmp.Or(
		inRange("Entries", entries, 1, c.attr.MaxCQEntries),
		inRange("Vector", config.Vector, 0, c.attr.CompletionVectors-1))
	if err != nil {
		return err
	}
	cq.id = c.events.newID()
	request := ioctl.CQRequest{UserHandle: cq.id, Entries: uint32(entries), Vector: uint32(config.Vector)}
	if config.Channel != nil {
		request.ChannelFD, err = config.Channel.fd, c.owns("channel", config.Channel.context)
	} else {
		request.ChannelFD, cq.file, err = c.openChannel()
	}
	if err != nil {
		return err
	}
	if cq.driver, err = c.driver.CreateCQ(request); err != nil {
		return errors.Join(explainRings(err), cq.closeFile())
	}
	cq.capacity = cq.driver.Capacity()
	cq.room.Store(int64(cq.capacity))
	return nil
}

func (cq *CQ) closeFile() error {
	if cq.file == nil {
		return nil
	}
	return cq.file.Close()
}

// fail makes every later poll return cause, and wakes the waiters.
func (cq *CQ) fail(cause error) {
	cq.mu.Lock()
	if cq.refusal == nil || errors.Is(cause, net.ErrClosed) {
		cq.refusal = cq.context.failure("use a CQ", cause)
	}
	cq.mu.Unlock()
	_ = cq.closeFile() // nothing was written to it
}

func (cq *CQ) release(cause error) error {
	cq.fail(cause)
	cq.context.events.forget(cq.id)
	return cq.context.failure("destroy a CQ", cq.driver.Close())
}

// Poll moves the completions that are ready to the start of into, oldest
// first, and counts them. It never waits. A failed request is no error of
// Poll: see [work.Completion.Err].
func (cq *CQ) Poll(into []work.Completion) (int, error) {
	cq.mu.Lock()
	if err := cq.refusal; err != nil {
		cq.mu.Unlock()
		return 0, err
	}
	n, retired, err := cq.driver.Poll(abi.NoEscape(into))
	cq.freed += retired
	if cq.freed >= freedBatch {
		cq.collectLocked()
	}
	cq.mu.Unlock()
	if err != nil {
		return n, cq.context.failure("poll a CQ", err)
	}
	return n, nil
}

// Wait is like Poll, but waits for at least one completion. It spins briefly,
// yielding to other goroutines, and then sleeps at no cost. If the context ends
// first, it returns the context's error.
func (cq *CQ) Wait(ctx context.Context, into []work.Completion) (n int, err error) {
	switch {
	case cq.file == nil:
		return 0, cq.context.failure("wait on a CQ", invalid("it has a Channel, so use Arm and Channel.Next"))
	case len(into) == 0:
		return 0, cq.context.failure("wait on a CQ", invalid("the slice has no room for a completion"))
	}
	if cq.spinner.Until(func() bool {
		if n, err = cq.Poll(into); n == 0 && err == nil {
			err = ctx.Err()
		}
		return n > 0 || err != nil
	}) {
		return n, err
	}
	// One sleeper at a time: an event wakes only one, and disarms the CQ.
	select {
	case cq.turn <- struct{}{}:
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	defer func() { <-cq.turn }()
	return cq.sleep(ctx, into)
}

func (cq *CQ) sleep(ctx context.Context, into []work.Completion) (int, error) {
	for {
		if !cq.armed {
			if err := cq.arm(false); err != nil {
				return 0, err
			}
			cq.armed = true
		}
		// Arming raises no event for a completion that is already there.
		if n, err := cq.Poll(into); n > 0 || err != nil {
			return n, err
		}
		switch err := readEvent(ctx, cq.file, &cq.event); {
		case err == nil:
			cq.armed = false
			cq.eventRead()
		case errors.Is(err, net.ErrClosed): // Poll knows why
		case ctx.Err() != nil:
			return 0, ctx.Err()
		default:
			return 0, cq.context.failure("wait on a CQ", err)
		}
		if n, err := cq.Poll(into); n > 0 || err != nil {
			return n, err
		}
	}
}

// Arm asks for one event on the CQ's Channel, at its next completion or next
// solicited one. Completions that are already there may raise none, so poll
// after arming. Soft-RoCE on 6.12 doesn't count a failed completion as solicited.
func (cq *CQ) Arm(solicitedOnly bool) error {
	if cq.file != nil {
		return cq.context.failure("arm a CQ", invalid("it has no Channel, so use Wait"))
	}
	return cq.arm(solicitedOnly)
}

func (cq *CQ) arm(solicitedOnly bool) error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.refusal != nil {
		return cq.refusal
	}
	return cq.context.failure("arm a CQ", cq.driver.Arm(solicitedOnly))
}

func (cq *CQ) eventRead() {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.refusal == nil {
		cq.driver.EventRead()
	}
}

// Capacity returns the number of entries, which may be more than was asked for.
func (cq *CQ) Capacity() int {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.capacity
}

// Resize changes the number of entries, and keeps the unpolled completions. It
// refuses to go below the number of outstanding requests.
func (cq *CQ) Resize(entries int) error {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.refusal != nil {
		return cq.refusal
	}
	return cq.context.failure("resize a CQ", cq.resizeLocked(entries))
}

func (cq *CQ) resizeLocked(entries int) error {
	if err := inRange("the number of entries", entries, 1, cq.context.attr.MaxCQEntries); err != nil {
		return err
	}
	// Posts go on meanwhile, so the room to be lost is taken away first.
	lost := max(cq.capacity-entries, 0)
	cq.collectLocked()
	if cq.take(lost, lost) < lost {
		return invalidf("%d entries are too few for its %d outstanding requests", entries, cq.capacity-int(cq.room.Load()))
	}
	err := explainRings(cq.driver.Resize(entries))
	granted := cq.capacity
	if err == nil {
		granted = cq.driver.Capacity()
	}
	cq.room.Add(int64(lost + granted - cq.capacity))
	cq.capacity = granted
	return err
}

// Close closes the CQ, and the queue pairs and XRC SRQs that use it.
func (cq *CQ) Close() error { return cq.life.close() }
