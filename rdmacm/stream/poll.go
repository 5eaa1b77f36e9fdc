package stream

// A Read or Write that has to wait polls the CQ itself, so that no message pays
// for waking a second goroutine. One polls at a time, and the others wait for
// it. A background poller stands in when nobody has waited for a while, so that
// data and credits also move while the program neither reads nor writes.

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/fabric/flush"
	"github.com/goverbs/goverbs/rdmacm/stream/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

// pollerPause is how long the background poller leaves the CQ to a program
// that has just polled it.
const pollerPause = 10 * time.Millisecond

// start makes a Conn of an established link.
func start(link *link, config *Config) *Conn {
	c := &Conn{link: link, config: config, resume: make(chan struct{}, 1)}
	c.flow = wire.NewFlow(link.stageIn(link.local, controlArea), link.ring.Bytes(), link.limit, link.peer)
	c.changed.L = &c.mu
	c.mu.Lock()
	defer c.mu.Unlock()
	if config.KeepAlive > 0 {
		c.keepAlive = time.AfterFunc(config.KeepAlive, c.probe)
	}
	c.background.Go(func() {
		c.pollInBackground()
		c.link.disconnect()
		c.releaseSpare()
	})
	return c
}

// waitLocked returns when something may have changed. It lets go of mu meanwhile.
func (c *Conn) waitLocked() {
	c.waits++
	if c.polling {
		c.changed.Wait()
	} else {
		c.pollLocked()
	}
	c.waits++
}

// wakeLocked makes everyone who waits look again.
func (c *Conn) wakeLocked() {
	c.changed.Broadcast()
	if c.polling && c.pollContext != nil {
		c.interrupt()
		c.pollContext = nil
	}
}

// pollLocked waits for completions and handles them. It lets go of mu meanwhile.
func (c *Conn) pollLocked() {
	if c.pollContext == nil {
		c.pollContext, c.interrupt = context.WithCancel(context.Background())
	}
	ctx := c.pollContext
	c.polling = true
	c.mu.Unlock()
	n, err := c.link.cq.Wait(ctx, c.batch[:])
	c.mu.Lock()
	c.polling = false
	if errors.Is(err, context.Canceled) {
		err = nil
	}
	c.handleBatchLocked(n, err)
}

func (c *Conn) handleBatchLocked(n int, pollErr error) {
	if err := errors.Join(pollErr, c.completeLocked(c.batch[:n])); err != nil {
		c.failLocked(err)
	}
	c.resizeLocked()
	c.flushLocked()
	c.changed.Broadcast()
}

// handOverLocked ends a call. If that leaves something unsent, the background
// poller takes over without its pause.
func (c *Conn) handOverLocked() {
	if c.polling || c.failure != nil || c.flow.Drained() {
		return
	}
	c.handleBatchLocked(c.link.cq.Poll(c.batch[:]))
	if !c.flow.Drained() {
		c.resumePoller()
	}
}

func (c *Conn) resumePoller() {
	select {
	case c.resume <- struct{}{}:
	default:
	}
}

func (c *Conn) pollInBackground() {
	pause := time.NewTimer(pollerPause)
	defer pause.Stop()
	c.mu.Lock()
	defer c.mu.Unlock()
	for seen := uint64(0); c.failure == nil; {
		switch quiet := c.waits == seen; {
		case !c.polling && (quiet || !c.flow.Drained()):
			c.pollLocked()
		case quiet: // the program is in a long wait, which must cost no timer
			c.changed.Wait()
		default:
			seen = c.waits
			c.mu.Unlock()
			pause.Reset(pollerPause)
			select {
			case <-pause.C:
			case <-c.resume:
			}
			c.mu.Lock()
		}
	}
}

func (c *Conn) completeLocked(batch []work.Completion) error {
	for i := range batch {
		switch done := &batch[i]; {
		case done.Status != work.Success:
			return flush.Cause(c.link.cm, done)
		case done.Op.IsRecv():
			m, err := c.link.parse(done)
			if err != nil {
				return err
			}
			if err := c.flow.Receive(m); err != nil {
				return err
			}
			c.link.reuse(done.ID)
		default:
			c.sending--
			c.flow.Out.Delivered(int(done.ID))
		}
	}
	return c.link.postReceives()
}

// flushLocked sends what the flow control allows.
func (c *Conn) flushLocked() {
	for c.failure == nil && c.sending < sendDepth {
		m, data, ok := c.flow.Next()
		if !ok {
			return
		}
		c.postedLocked(c.link.send(&m, data))
	}
}

func (c *Conn) postedLocked(err error) {
	c.sending++
	if err != nil {
		c.failLocked(err)
	}
}

func (c *Conn) failLocked(why error) {
	if c.failure == nil {
		c.failure = fmt.Errorf("%w: %w", syscall.ECONNRESET, why)
	}
	c.wakeLocked()
	c.resumePoller()
}

func (c *Conn) probe() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || c.failure != nil {
		return
	}
	if c.sending == 0 { // otherwise those requests are the probe
		c.postedLocked(c.link.probe())
	}
	c.keepAlive.Reset(c.config.KeepAlive)
}

// abort closes the connection so that the peer reads a reset, not io.EOF.
func (c *Conn) abort() {
	c.mu.Lock()
	c.failLocked(syscall.ECONNABORTED)
	c.mu.Unlock()
	_ = c.Close() // nothing was written
}
