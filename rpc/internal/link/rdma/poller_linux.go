package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/fabric/budget"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Every outstanding request needs an entry of the CQ. Each link has a few of
// its own, so that it can always go on, and borrows the rest from a surplus.
const (
	ownEntries     = 2
	surplusEntries = 400
)

// A poller is a completion queue, as a [link.Source].
type poller struct {
	*link.Poller
	hub     *hub
	device  *uverbs.Context
	group   *link.Group[*poller]
	channel *uverbs.Channel
	cq      *uverbs.CQ
	stopped chan struct{}

	surplus atomic.Int32
	sizing  struct {
		sync.Mutex
		reserved int
	}

	// mu is held for a whole poll, so no link or receiver ends during one.
	mu          sync.Mutex
	conns       map[uint32]*conn // by queue pair number
	completions []work.Completion
	err         error
	broken      atomic.Bool // err is set
}

func (h *hub) holdPoller(device *uverbs.Context) (*poller, error) {
	group, _ := h.devices.Get(device, func() (*link.Group[*poller], error) { return new(link.Group[*poller]), nil })
	p, err := group.Join((*poller).full, func() (*poller, error) { return h.newPoller(device, group) })
	if err != nil {
		h.devices.Put(device)
	}
	return p, err
}

func (h *hub) newPoller(device *uverbs.Context, group *link.Group[*poller]) (p *poller, err error) {
	p = &poller{
		hub: h, device: device, group: group, stopped: make(chan struct{}),
		conns: map[uint32]*conn{}, completions: make([]work.Completion, h.PollBatch),
	}
	p.surplus.Store(surplusEntries)
	p.sizing.reserved = surplusEntries
	if p.channel, err = device.CreateChannel(); err != nil {
		return nil, err
	}
	entries := min(max(h.CQEntries, surplusEntries), device.Attr().MaxCQEntries)
	err = budget.Essential(func() error {
		p.cq, err = device.CreateCQ(uverbs.CQConfig{Entries: entries, Channel: p.channel})
		return err
	})
	if err != nil {
		return nil, errors.Join(err, p.channel.Close())
	}
	tuning := device.Tuning()
	p.Poller = link.NewPoller(p, link.PollerConfig{
		Spin: cmp.Or(h.Spin, tuning.WakeSpin), YieldEvery: tuning.YieldEvery, Client: h.client, CallersPoll: h.client,
	})
	p.Start()
	return p, nil
}

func (p *poller) release() {
	if p.group.Leave(p) {
		p.Close()
	}
	p.hub.devices.Put(p.device)
}

// full leaves half of the largest CQ for the links that are joining at this moment.
func (p *poller) full() bool {
	p.sizing.Lock()
	defer p.sizing.Unlock()
	return p.broken.Load() || p.sizing.reserved > p.device.Attr().MaxCQEntries/2
}

// reserve makes the CQ larger by entries, if it lacks them.
func (p *poller) reserve(entries int) error {
	p.sizing.Lock()
	defer p.sizing.Unlock()
	need := p.sizing.reserved + entries
	if need > p.cq.Capacity() {
		// Devices round up to a power of two, so this is rare.
		if err := budget.Essential(func() error { return p.cq.Resize(need) }); err != nil {
			return err
		}
	}
	p.sizing.reserved = need
	return nil
}

func (p *poller) unreserve(entries int) {
	p.sizing.Lock()
	defer p.sizing.Unlock()
	p.sizing.reserved -= entries
}

// borrow takes an entry of the surplus, and returns how many are left then.
// That is negative if there was none.
func (p *poller) borrow() int {
	left := p.surplus.Add(-1)
	if left < 0 {
		p.surplus.Add(1)
	}
	return int(left)
}

func (p *poller) add(c *conn) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.conns[c.qp.Number()] = c
	return p.err
}

// remove follows the close of c's queue pair, whose number may have a new owner.
func (p *poller) remove(c *conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.conns[c.number] == c {
		delete(p.conns, c.number)
	}
	for _, id := range c.qp.DroppedReceives() {
		c.receiver.consume(id)
	}
	if err := c.receiver.repost(); err != nil {
		p.failLocked(err)
	}
}

func (p *poller) Poll() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	n, err := p.cq.Poll(p.completions)
	var last *conn
	for i := range p.completions[:n] {
		done := &p.completions[i]
		c := last
		if c == nil || c.number != done.QPN {
			c = p.conns[done.QPN]
		}
		if c == nil {
			err = fmt.Errorf("a completion for the unknown queue pair %d", done.QPN)
			continue
		}
		if last != nil && last != c {
			err = errors.Join(err, last.repost())
		}
		c.complete(done)
		last = c
	}
	if last != nil {
		err = errors.Join(err, last.repost())
	}
	if err != nil {
		p.failLocked(err)
	}
	return n > 0
}

func (p *poller) failLocked(err error) {
	if p.err != nil {
		return
	}
	p.err = err
	p.broken.Store(true)
	for _, c := range p.conns {
		c.fail(err)
	}
}

func (p *poller) fail(err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failLocked(err)
}

func (p *poller) Arm() {
	if err := p.cq.Arm(false); err != nil {
		p.fail(err)
	}
}

func (p *poller) Sleep() {
	if p.broken.Load() {
		<-p.stopped
	} else if _, err := p.channel.Next(context.Background()); err != nil {
		p.fail(err)
	}
}

// Interrupt closes the channel and its CQ, which spares each Sleep a context.
func (p *poller) Interrupt() {
	_ = p.channel.Close() // it fails only on a device that is gone
	close(p.stopped)
}
