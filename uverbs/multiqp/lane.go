package multiqp

import (
	"errors"
	"slices"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/multiqp/internal/wire"
)

// A lane is one place in the stripe, filled by one queue pair after another.
// Their number so far is its generation. Both ends go through these steps, and
// report each:
//
//  1. A queue pair that fails at either end is destroyed at both.
//  2. The peer's report of that has its final count of chunks received. Only
//     then are the rest sent again, so no chunk comes twice, and no late packet
//     can reach a reused slot.
//  3. After a pause, each end creates a queue pair and connects it to the peer's.
//  4. Each end probes the path with a small packet, and then a full-size one.
//  5. The lane carries chunks.
//
// A new Conn starts at step 4. A failure in any step leads back to step 1.

// rebuildPause keeps a lane that fails at once from spinning.
const rebuildPause = 250 * time.Millisecond

var errFailedAtPeer = errors.New("it failed at the peer's end")

// lane holds what this end knows of a lane, apart from what it reports: that is
// in Conn.state.
type lane struct {
	stats QPStats
	peer  wire.Lane // as last reported
	// unreported are the chunks that were posted here and have yet to appear in
	// a report of the peer, oldest first. Each holds one of its receives.
	unreported []uint64
	postedIn   uint32 // the generation that they were posted in
	sends      int    // chunks that have yet to complete
	probing    bool   // a probe has yet to complete
}

func (c *Conn) worksLocked(i int) bool { return c.state.Lanes[i].Stage == wire.Working }

func (c *Conn) anyWorksLocked() bool {
	return slices.ContainsFunc(c.state.Lanes[:], func(l wire.Lane) bool { return l.Stage == wire.Working })
}

// isCurrentLocked reports whether a generation of a lane is still in use.
func (c *Conn) isCurrentLocked(i int, generation uint32) bool {
	return c.err == nil && c.state.Lanes[i].Generation == generation
}

// peerReachedLocked reports whether the peer's queue pair of this end's
// generation has come to a stage.
func (c *Conn) peerReachedLocked(i int, stage wire.Stage) bool {
	peer := &c.lanes[i].peer
	return peer.Generation == c.state.Lanes[i].Generation && peer.Stage >= stage
}

func (c *Conn) advanceLocked(i int, stage wire.Stage) {
	c.state.Lanes[i].Stage = stage
	c.reportLocked()
}

// failLocked destroys a lane's queue pair, and starts to build the next.
func (c *Conn) failLocked(i int, cause error) {
	c.replaceLocked(i, c.state.Lanes[i].Generation+1, cause)
}

func (c *Conn) replaceLocked(i int, generation uint32, cause error) {
	if c.err != nil {
		return
	}
	l := &c.lanes[i]
	cause = c.explainLocked(i, cause)
	l.stats.Err, l.stats.LastErr = cause, cause
	l.stats.Failures++
	c.lastFailure = cause
	if qp := c.group.qps[i]; qp != nil {
		c.group.qps[i] = nil
		if err := qp.Close(); err != nil {
			c.endLocked(err)
			return
		}
	}
	for slot := range c.outgoing {
		if c.outgoing[slot].lane == l {
			c.outgoing[slot].lane = nil
		}
	}
	l.sends, l.probing = 0, false
	c.state.Lanes[i] = wire.Lane{Generation: generation, Received: c.state.Lanes[i].Received}
	if len(l.unreported) > 0 || !c.anyWorksLocked() {
		c.startOutageLocked()
	}
	c.background.Go(func() { c.rebuild(i, generation) })
	c.reportLocked()
	c.changed.Broadcast()
}

// rebuild runs without the lock, since connecting may wait for ARP.
func (c *Conn) rebuild(i int, generation uint32) {
	select {
	case <-time.After(rebuildPause):
	case <-c.ended:
		return
	}
	qp, err := c.group.createQP()
	if err == nil {
		peer, ok := c.exchangeEndpoints(i, generation, qp)
		if !ok {
			return
		}
		err = c.connect(i, generation, qp, peer)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case !c.isCurrentLocked(i, generation):
	case err != nil:
		c.failLocked(i, err)
	default:
		c.advanceLocked(i, wire.Connected)
		c.probeLocked(i)
	}
}

// exchangeEndpoints puts qp in its lane, reports it, and waits for the peer's.
// If it returns false, the generation is over and qp has been destroyed.
func (c *Conn) exchangeEndpoints(i int, generation uint32, qp *uverbs.QP) (peer wire.Endpoint, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.isCurrentLocked(i, generation) {
		_ = qp.Close() // it was never used, and goes with the device at the latest
		return peer, false
	}
	c.group.qps[i] = qp
	c.state.Lanes[i].Endpoint = c.endpointOf(qp)
	c.advanceLocked(i, wire.Created)
	for c.isCurrentLocked(i, generation) && !c.peerReachedLocked(i, wire.Created) {
		c.changed.Wait()
	}
	return c.lanes[i].peer.Endpoint, c.isCurrentLocked(i, generation)
}

func (c *Conn) endpointOf(qp *uverbs.QP) wire.Endpoint {
	return wire.Endpoint{QPN: qp.Number(), PSN: qp.Endpoint(c.group.address).PSN}
}

// connect makes qp ready to receive chunks from the peer's.
func (c *Conn) connect(i int, generation uint32, qp *uverbs.QP, theirs wire.Endpoint) error {
	g := c.group
	peer := g.peer
	peer.QPN, peer.PSN = theirs.QPN, theirs.PSN
	if err := g.connect(qp, qp.Endpoint(g.address), peer, uverbs.RemoteWrite, g.flowLabel(i, generation)); err != nil {
		return err
	}
	for range c.depth {
		if err := postReceive(qp, i, generation); err != nil {
			return err
		}
	}
	return nil
}
