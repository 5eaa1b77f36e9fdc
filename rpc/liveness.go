package rpc

import (
	"errors"
	"fmt"
	"time"
)

// checksPerTimeout is how finely silence and stalls are measured. Checks are
// counted rather than time, so a process that was itself stopped does not
// blame its peers.
const checksPerTimeout = 4

// minKeepalive leaves time for a client whose callers have just stopped polling
// to notice a ping, which takes it up to twice dozeTime.
const minKeepalive = 100 * time.Millisecond

type liveness struct {
	keepalive  *time.Timer
	heard      bool // since the last check
	silent     int  // checks in a row
	pingQueued bool
	pongQueued bool

	progress *time.Timer // runs only while a transfer depends on the peer
	expected bool
	moved    bool
	stalled  int
}

func (c *conn) keepaliveInterval() time.Duration {
	return time.Duration(c.endpoint.KeepaliveTimeout) / checksPerTimeout
}

// checkSilence pings or gives up on the peer, and frees idle slabs. It takes
// the lock.
func (c *conn) checkSilence() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.err != nil {
		return
	}
	if c.silent++; c.heard {
		c.silent, c.heard = 0, false
	}
	err := errors.Join(c.sources.trim(), c.targets.trim())
	if c.silent == checksPerTimeout {
		err = fmt.Errorf("the peer has been silent for %v (keepalive_timeout_us)", c.endpoint.KeepaliveTimeout)
	}
	if err != nil {
		c.fail(err)
		return
	}
	c.keepalive.Reset(c.keepaliveInterval())
	if c.silent > 0 && !c.pingQueued {
		c.pingQueued = true
		c.control.push(frame{kind: framePing})
		c.send()
	}
}

// expectProgress is called when something begins to wait for the peer.
func (c *conn) expectProgress() {
	if c.expected {
		return
	}
	c.expected = true
	interval := max(time.Millisecond, c.endpoint.stallTimeout/checksPerTimeout)
	if c.progress == nil {
		c.progress = time.AfterFunc(interval, c.checkProgress)
	} else {
		c.progress.Reset(interval)
	}
}

// progressed notes that a transfer has moved. While the peer holds offers, only
// their release counts.
func (c *conn) progressed() { c.moved = c.moved || c.offers.len() == 0 }

// checkProgress takes the lock.
func (c *conn) checkProgress() {
	c.mu.Lock()
	defer c.mu.Unlock()
	waiting := c.err == nil && (c.offers.len() > 0 || c.role.waitsForPeer())
	if c.stalled++; c.moved || !waiting {
		c.stalled = 0
	}
	c.expected, c.moved = false, false
	if c.stalled > checksPerTimeout {
		c.fail(fmt.Errorf("the peer has left a transfer without progress for %v", c.endpoint.stallTimeout))
	} else if waiting {
		c.expectProgress()
	}
}

func (c *conn) stopTimers() {
	c.keepalive.Stop()
	if c.progress != nil {
		c.progress.Stop()
	}
}
