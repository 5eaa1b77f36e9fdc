package rpc

// Noticing a peer that is silent, or that leaves a transfer without progress.
// Checks are counted rather than time, so a process that was itself stopped
// does not blame its peers.

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

const (
	checksPerTimeout = 8
	// minKeepalive leaves time for a client whose callers have just stopped
	// polling to notice a ping.
	minKeepalive = 100 * time.Millisecond
	// timeToAnswer outlasts all of a device's attempts to send a packet again.
	timeToAnswer = 2500 * time.Millisecond

	// One timer checks this many connections, since waking up costs more than
	// the checks do.
	keepaliveBatchSize = 256
	// A batch pauses after so many pings. More at once could use up a peer's
	// shared receives.
	pingsAtOnce = 32
	// pausesPerInterval keeps a batch's pauses short beside its interval.
	pausesPerInterval = 64

	tickInterval = 100 * time.Millisecond
)

type liveness struct {
	started   bool
	keepalive *keepaliveBatch
	heard     bool // anything, since the last check
	worked    bool // more than keepalives, since the last check
	silent    int  // checks in a row

	ticker     *time.Timer // runs only while something is under way
	ticking    bool
	progressed bool // since the last tick
	carried    int  // bytes of large messages, either way, since a server last looked
	stalled    time.Duration
}

// checksBeforePing is as late as leaves the peer time to answer. A server is
// one check earlier, so that it is the one to ping, many clients at a time.
func checksBeforePing(timeout Duration, server bool) int {
	interval := time.Duration(timeout) / checksPerTimeout
	toAnswer := max(2, int((timeToAnswer+interval-1)/interval))
	if server {
		toAnswer++
	}
	return max(2, checksPerTimeout-toAnswer)
}

type keepaliveBatch struct {
	interval time.Duration
	timer    *time.Timer
	conns    []*conn
}

// keepalives has the batches of the whole process.
var keepalives struct {
	sync.Mutex
	batches []*keepaliveBatch
}

func joinKeepalive(c *conn) *keepaliveBatch {
	interval := time.Duration(c.endpoint.KeepaliveTimeout) / checksPerTimeout
	c.heard = true // the first check may come at once
	keepalives.Lock()
	defer keepalives.Unlock()
	for _, b := range keepalives.batches {
		if b.interval == interval && len(b.conns) < keepaliveBatchSize {
			b.conns = append(b.conns, c)
			return b
		}
	}
	b := &keepaliveBatch{interval: interval, conns: []*conn{c}}
	b.timer = time.AfterFunc(interval/2+rand.N(interval/2), b.check)
	keepalives.batches = append(keepalives.batches, b)
	return b
}

func (b *keepaliveBatch) leave(c *conn) {
	keepalives.Lock()
	defer keepalives.Unlock()
	b.conns = slices.DeleteFunc(b.conns, func(other *conn) bool { return other == c })
	if len(b.conns) == 0 {
		b.timer.Stop()
		keepalives.batches = slices.DeleteFunc(keepalives.batches, func(other *keepaliveBatch) bool { return other == b })
	}
}

func (b *keepaliveBatch) check() {
	keepalives.Lock()
	conns := slices.Clone(b.conns)
	keepalives.Unlock()
	pings := 0
	for _, c := range conns {
		if pings == pingsAtOnce {
			time.Sleep(b.interval / pausesPerInterval)
			pings = 0
		}
		pinged := c.checkSilence()
		if pinged {
			pings++
		}
	}
	keepalives.Lock()
	defer keepalives.Unlock()
	if len(b.conns) > 0 {
		b.timer.Reset(b.interval)
	}
}

// checkSilence pings or gives up on the peer, and frees an idle connection's memory.
func (c *conn) checkSilence() (pinged bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return false
	}
	c.silent++
	if c.heard {
		c.silent = 0
	}
	if !c.worked {
		c.trimLocked()
	}
	c.heard, c.worked = false, false
	switch c.silent {
	case checksPerTimeout:
		c.failLocked(fmt.Errorf("the peer has been silent for %v (keepalive_timeout_us)", c.endpoint.KeepaliveTimeout))
	case c.endpoint.pingAfter:
		c.signalLocked(wire.Signal{Kind: wire.KindPing})
		c.sendLocked()
		return true
	}
	return false
}

func (c *conn) trimLocked() {
	if len(c.out) == 0 && cap(c.out) > 4*wire.HeaderSize {
		c.out = nil
	}
	c.outbounds.Trim()
	c.decoder.Trim()
	c.link.Idle()
	c.role.trimLocked()
}

// tickSoonLocked is called when something gets under way that might not end.
func (c *conn) tickSoonLocked() {
	if c.ticking {
		return
	}
	c.ticking = true
	if c.ticker == nil {
		c.ticker = time.AfterFunc(tickInterval, c.tick)
	} else {
		c.ticker.Reset(tickInterval)
	}
}

func (c *conn) tick() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ticking = false
	if c.err != nil {
		return
	}
	underWay, waitsForPeer := c.role.tickLocked()
	c.stalled += tickInterval
	if c.progressed || !waitsForPeer && !c.full {
		c.stalled = 0
	}
	c.progressed = false
	switch {
	case c.stalled > c.endpoint.stallTimeout:
		c.failLocked(fmt.Errorf("the peer has left a transfer without progress for %v", c.endpoint.stallTimeout))
	case underWay || waitsForPeer || c.full:
		c.tickSoonLocked()
	}
}
