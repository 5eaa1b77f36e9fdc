package transfer

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// A link is one connection of a path. Only the path's goroutine uses it.
type link interface {
	limits() chainLimits
	// post starts to move a chain.
	post(c *chain) error
	// wait returns how many of the chains in flight have completed, oldest
	// first. That is at least one, unless the link has failed.
	wait(inFlight []chain) (int, error)
	// close returns once the link no longer touches local memory.
	close() error
}

// A path is a route with a goroutine, which connects it, posts chains on it and
// polls them, and connects it again after a failure.
type path struct {
	route
	remote     *Remote
	index      int
	generation uint64 // counts its links
	wake       chan struct{}

	// Only its goroutine changes these, and under remote.mu.
	name     string
	limits   chainLimits
	chains   []chain // in flight, oldest first
	bytes    uint64
	failures int
	down     bool // its last link, or the last attempt at one, failed
	lastErr  error
}

// PathInfo describes one path of a [Remote]: a queue pair, or over TCP one of
// the calls that may be in flight.
type PathInfo struct {
	// Name has the devices and addresses of both ends.
	Name string
	// Device is the local RDMA device.
	Device string
	// Up says that the path is connected, and takes slices.
	Up bool
	// Standby says that it is used only while no other path works.
	Standby bool
	// Bytes counts what it has moved.
	Bytes uint64
	// Failures counts its lost connections and its failed probes. Err is the last.
	Failures int
	Err      error
}

// Paths describes the paths to the owner.
func (r *Remote) Paths() []PathInfo {
	r.mu.Lock()
	defer r.mu.Unlock()
	infos := make([]PathInfo, len(r.paths))
	for i, p := range r.paths {
		infos[i] = PathInfo{
			Name: p.name, Up: slices.Contains(r.up, p), Standby: p.standby,
			Bytes: p.bytes, Failures: p.failures, Err: p.lastErr,
		}
		if p.local != nil {
			infos[i].Device = p.local.address.Device
		}
	}
	return infos
}

func (p *path) run() {
	r := p.remote
	pauses := backoff{longest: r.engine.config.Timeout / 4}
	for p.awaitWanted() {
		before := p.bytes
		p.generation++
		p.serve()
		if p.bytes > before {
			pauses.reset()
		}
		pauses.wait(r.ctx)
	}
}

// awaitWanted returns false once the Remote has ended.
func (p *path) awaitWanted() bool {
	r := p.remote
	for {
		r.mu.Lock()
		wanted, ended := r.wantsLocked(p), r.err != nil
		r.mu.Unlock()
		if wanted || ended {
			return wanted
		}
		<-p.wake
	}
}

func (r *Remote) wantsLocked(p *path) bool {
	if r.err != nil {
		return false
	}
	return !p.standby || !slices.ContainsFunc(r.paths, func(other *path) bool { return !other.standby && !other.down })
}

// serve makes one link, and uses it until it fails or is no longer wanted.
func (p *path) serve() {
	r := p.remote
	dial := dialRDMA
	if r.engine.config.TCP {
		dial = dialTCP
	}
	link, err := dial(p)
	if err != nil {
		p.markDown(0, err)
		return
	}
	p.markUp(link.limits())
	completed, err := p.carry(link)
	err = errors.Join(err, link.close())
	lost := p.markDown(completed, err)

	// The link's reads ended with it. Its writes may still be in the network,
	// and must not land after their batches have returned.
	var reads, writes []chain
	for _, c := range lost {
		if c.batch.Op == Read {
			reads = append(reads, c)
		} else {
			writes = append(writes, c)
		}
	}
	r.giveBack(reads, nil)
	if len(writes) > 0 {
		r.giveBack(writes, p.fence(err))
	} else if err == nil && p.standby {
		_ = p.fence(nil) // only to free the owner's queue pair
	}
}

// carry returns the link's failure, and how many chains completed before it.
func (p *path) carry(link link) (completed int, err error) {
	for {
		fresh, wanted := p.remote.refill(p, completed)
		for i := range fresh {
			if err := link.post(&fresh[i]); err != nil {
				return 0, err
			}
		}
		switch {
		case len(p.chains) > 0:
			if completed, err = link.wait(p.chains); err != nil {
				return completed, err
			}
		case wanted:
			completed = 0
			<-p.wake
		default:
			return 0, nil
		}
	}
}

// fence has the owner destroy its end of a link that failed with cause. If a
// write on that link may still land, the error matches ErrUnreachable.
func (p *path) fence(cause error) error {
	r := p.remote
	r.mu.Lock()
	ended := r.err
	r.mu.Unlock()
	if isFinal(ended) { // the owner has destroyed all its ends
		return ended
	}
	err := r.call(r.ctx, func(ctx context.Context, client *rpc.Client) error {
		_, err := wire.Fence.Call(ctx, client, new(p.id()))
		return err
	})
	if err == nil || isFinal(err) {
		return err
	}
	if !errors.Is(err, ErrUnreachable) {
		err = fmt.Errorf("%w: %w", ErrUnreachable, err)
	}
	return fmt.Errorf("a write may still land: the path %s failed (%w), and then: %w", p.name, cause, err)
}

func (p *path) id() wire.Path {
	return wire.Path{Holder: p.remote.holder, Index: p.index, Generation: p.generation}
}

// connectOwner has the owner make its end of a new link.
func (p *path) connectOwner(request wire.ConnectRequest) (reply *wire.ConnectReply, err error) {
	r := p.remote
	request.Path = p.id()
	err = r.call(r.ctx, func(ctx context.Context, client *rpc.Client) (err error) {
		reply, err = wire.Connect.Call(ctx, client, &request)
		return err
	})
	return reply, err
}

func (p *path) rename(local, owner uverbs.GID) {
	p.remote.mu.Lock()
	defer p.remote.mu.Unlock()
	p.name = p.nameWith(local, owner)
}

func (p *path) markUp(limits chainLimits) {
	r := p.remote
	if p.down {
		r.engine.config.Logger.Info("transfer: a path has recovered", "path", p.name)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	p.limits = limits
	p.down = false
	r.up = append(r.up, p)
	r.up = slices.DeleteFunc(r.up, func(other *path) bool { return !r.wantsLocked(other) })
	r.wakeAllLocked()
}

// markDown takes the path out of use, and returns its chains that didn't complete.
func (p *path) markDown(completed int, cause error) (lost []chain) {
	r := p.remote
	r.mu.Lock()
	news := cause != nil && r.err == nil && slices.Contains(r.up, p)
	r.up = slices.DeleteFunc(r.up, func(other *path) bool { return other == p })
	r.retireLocked(p, completed)
	lost = p.chains
	p.chains = nil
	if cause != nil {
		p.down = true
		p.failures++
		p.lastErr = cause
	}
	r.wakeAllLocked()
	r.mu.Unlock()

	if news {
		r.engine.config.Logger.Warn("transfer: a path has failed", "path", p.name, "err", cause)
	}
	return lost
}
