package multiqp

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/goverbs/goverbs/uverbs/multiqp/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

// probeRoom follows each ring. A probe is an RDMA Write from one end's to the
// other's, and so takes neither a slot nor a receive.
const probeRoom = 4096

// probeSlot is the slot in a probe's request id.
const probeSlot = 1<<slotBits - 1

// probeLocked sends a lane's next probe, if one is due.
func (c *Conn) probeLocked(i int) {
	own := &c.state.Lanes[i]
	if c.err != nil || c.lanes[i].probing || !c.peerReachedLocked(i, wire.Connected) {
		return
	}
	var size int
	switch own.Stage {
	case wire.Connected:
		size = 1
	case wire.Reached:
		size = int(c.group.peer.MTU)
	default:
		return
	}
	c.lanes[i].probing = true
	_, err := c.group.qps[i].PostSend([]work.Send{{
		ID: requestID(i, own.Generation, probeSlot), Op: work.OpWrite,
		Local:  []work.Local{c.outRegion.Slice(len(c.out)-probeRoom, size)},
		Remote: c.peerIn.Slice(int(c.peerIn.Length)-probeRoom, size),
	}})
	if err != nil {
		c.failLocked(i, err)
	}
}

func (c *Conn) probePassedLocked(i int) {
	l, own := &c.lanes[i], &c.state.Lanes[i]
	l.probing = false
	c.advanceLocked(i, own.Stage+1)
	if own.Stage != wire.Working {
		c.probeLocked(i)
		return
	}
	l.stats.Err = nil
	l.stats.Number, l.stats.FlowLabel = own.QPN, c.group.flowLabel(i, own.Generation)
	if len(c.queue) == 0 && !slices.ContainsFunc(c.lanes, func(l lane) bool { return l.sends > 0 }) {
		c.endOutageLocked()
	}
}

// explainLocked adds to a lane's failure what its probes have shown.
func (c *Conn) explainLocked(i int, cause error) error {
	l := &c.lanes[i]
	stage := c.state.Lanes[i].Stage
	switch {
	case l.probing:
	case stage == wire.Working && errors.Is(cause, errFailedAtPeer):
		stage = l.peer.Stage
	default:
		return cause
	}
	switch stage {
	case wire.Connected:
		return fmt.Errorf("no RDMA packet gets through; check the link, the route, the VLAN and any firewall on UDP port 4791: %w", cause)
	case wire.Reached:
		return fmt.Errorf("small RDMA packets get through, but none of %d bytes; "+
			"raise the MTU of the switches on the way, or lower that of the interfaces: %w", c.group.peer.MTU, cause)
	default:
		return cause
	}
}

// awaitProbes waits until each lane of a new Conn works at both ends or has
// failed, or until the timeout. It returns an error if none works by then.
func (c *Conn) awaitProbes(ctx context.Context) error {
	timeout, late := c.group.config.Timeout, false
	timer := time.AfterFunc(timeout, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		late = true
		c.changed.Broadcast()
	})
	defer timer.Stop()
	stop := context.AfterFunc(ctx, func() { _ = c.end(context.Cause(ctx)) })
	var unusable error
	err := c.await(func() bool {
		working, undecided := c.countProbedLocked()
		switch {
		case len(undecided) > 0 && !late:
			return false
		case working > 0:
		case len(undecided) > 0:
			unusable = c.explainLocked(undecided[0], fmt.Errorf("the probe took over %v: %w", timeout, os.ErrDeadlineExceeded))
		default:
			unusable = c.lastFailure
		}
		return true
	})
	switch {
	case !stop():
		return context.Cause(ctx)
	case unusable != nil:
		return c.group.onPath(unusable)
	}
	return err
}

// countProbedLocked counts the lanes that work at both ends, and lists those
// that neither do nor have failed.
func (c *Conn) countProbedLocked() (working int, undecided []int) {
	for i := range c.lanes {
		if c.worksLocked(i) && c.peerReachedLocked(i, wire.Working) {
			working++
		} else if c.lanes[i].stats.Failures == 0 {
			undecided = append(undecided, i)
		}
	}
	return working, undecided
}
