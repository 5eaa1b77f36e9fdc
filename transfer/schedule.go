package transfer

// The way of a batch:
//
//  1. enqueue puts it in its Remote's queue, and wakes a path.
//  2. Each path cuts chains from the queued batches in turn, and posts them.
//  3. A chain that completes is retired. If its path fails, it goes back to its
//     batch for another path, once its bytes can no longer land.
//  4. The batch ends when it has nothing in flight, and either nothing left to
//     post or a reason to stop.

import (
	"errors"
	"fmt"
	"slices"
	"time"
)

func (r *Remote) enqueue(b *Batch) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.err != nil {
		return r.err
	}
	// A region that closes after this check finds the batch, and waits for it.
	for _, region := range b.work.regions {
		if region.closed.Load() {
			return errRegionClosed
		}
	}
	b.work.active = true
	r.batches[b] = struct{}{}
	b.skipEmpty()
	r.settleLocked(b)
	r.wakeBestLocked()
	return nil
}

// settleLocked queues a batch, or ends it, as its state asks.
func (r *Remote) settleLocked(b *Batch) {
	w := &b.work
	if w.cause == nil && b.hasUnposted() {
		r.queue.push(b)
		return
	}
	r.queue.remove(b)
	if w.inFlight > 0 {
		return
	}
	if b.hasUnposted() {
		b.markUnfinished()
	}
	w.active = false
	delete(r.batches, b)
	r.changed.Broadcast()
	w.ended <- struct{}{}
}

// abort makes a batch end as soon as it has nothing in flight.
func (r *Remote) abort(b *Batch, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.abortLocked(b, cause)
}

func (r *Remote) abortLocked(b *Batch, cause error) {
	if b.work.active && b.work.cause == nil {
		b.work.cause = cause
		r.settleLocked(b)
		r.wakeBestLocked()
	}
}

func (r *Remote) abortUsersOf(region *Region) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for b := range r.batches {
		if slices.Contains(b.work.regions, region) {
			r.abortLocked(b, errRegionClosed)
		}
	}
}

func (r *Remote) awaitUsersOf(region *Region) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.usesLocked(region) {
		r.changed.Wait()
	}
}

func (r *Remote) usesLocked(region *Region) bool {
	for b := range r.batches {
		if slices.Contains(b.work.regions, region) {
			return true
		}
	}
	return false
}

// bestPathLocked returns the path that should take the next chain, or nil if
// there is no chain or no room. A path on the memory's NUMA node beats one that
// isn't, and then an idle path beats a busy one. A tie goes to asking.
func (r *Remote) bestPathLocked(asking *path) *path {
	if r.queue.first == nil {
		return nil
	}
	node := r.queue.first.nextNode()
	var best *path
	bestScore := 0
	for _, p := range r.up {
		if len(p.chains) == p.limits.chains {
			continue
		}
		score := 1
		if p.isOn(node) {
			score += 4
		}
		if len(p.chains) == 0 {
			score += 2
		}
		if p == asking {
			score++
		}
		if score > bestScore {
			best, bestScore = p, score
		}
	}
	return best
}

func (r *Remote) wakeBestLocked() {
	if best := r.bestPathLocked(nil); best != nil {
		signal(best.wake)
	}
}

func (r *Remote) wakeAllLocked() {
	for _, p := range r.paths {
		signal(p.wake)
	}
	r.changed.Broadcast()
}

// refill retires a path's oldest chains, which have completed, and returns the
// new ones that it is to post. It also says whether the path is still in use.
func (r *Remote) refill(p *path, completed int) (fresh []chain, wanted bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.retireLocked(p, completed)
	old := len(p.chains)
	for {
		best := r.bestPathLocked(p)
		if best != p {
			if best != nil {
				signal(best.wake)
			}
			// A standby path that was taken out of use comes back only with a new link.
			return p.chains[old:], r.wantsLocked(p) && slices.Contains(r.up, p)
		}
		// The batch goes to the back, so that a small one never waits for the
		// whole of a large one.
		b := r.queue.first
		r.queue.remove(b)
		p.chains = append(p.chains, b.cut(p.limits))
		b.work.inFlight++
		r.settleLocked(b)
	}
}

func (r *Remote) retireLocked(p *path, completed int) {
	for _, c := range p.chains[:completed] {
		p.bytes += uint64(c.bytes)
		w := &c.batch.work
		w.inFlight--
		w.troubled = false
		w.stalls = 0
		r.settleLocked(c.batch)
	}
	p.chains = slices.Delete(p.chains, 0, completed)
}

// giveBack returns chains of a failed path to their batches. With a cause, those
// fail; without one, other paths take the chains.
func (r *Remote) giveBack(chains []chain, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range chains {
		w := &c.batch.work
		w.retries = append(w.retries, c)
		w.inFlight--
		w.troubled = true
		if w.cause == nil {
			w.cause = cause
		} else if errors.Is(cause, ErrUnreachable) && !errors.Is(w.cause, ErrUnreachable) {
			// Whatever stopped the batch, its caller must learn that a write may still land.
			w.cause = fmt.Errorf("%w; %w", w.cause, cause)
		}
		r.settleLocked(c.batch)
	}
	r.wakeBestLocked()
}

// expireBatches fails the batches that no path has served for Config.Timeout. It
// counts ticks, so a pause of this process doesn't count against the owner.
func (r *Remote) expireBatches() {
	const ticks = 8
	ticker := time.NewTicker(r.engine.config.Timeout / ticks)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-r.ctx.Done():
			return
		}
		r.mu.Lock()
		for b := range r.batches {
			if len(r.up) == 0 || b.work.troubled {
				b.work.stalls++
			}
			if b.work.stalls > ticks {
				r.abortLocked(b, r.unreachableLocked())
			}
		}
		r.mu.Unlock()
	}
}

// unreachableLocked gives the last failures of the first few paths.
func (r *Remote) unreachableLocked() error {
	const mostReasons = 4
	var reasons []error
	for _, p := range r.paths {
		if p.lastErr != nil && len(reasons) < mostReasons {
			reasons = append(reasons, fmt.Errorf("%s: %w", p.name, p.lastErr))
		}
	}
	if len(reasons) == 0 {
		return fmt.Errorf("%w: no path was set up within %v", ErrUnreachable, r.engine.config.Timeout)
	}
	return fmt.Errorf("%w by any path:\n%w", ErrUnreachable, errors.Join(reasons...))
}
