package stream

// Whoever has to wait takes the completions itself, so that no message pays
// for waking a second goroutine. One polls at a time, and the others wait for
// it. The pump stands in when nobody has waited for a while, so that data and
// credits also move while the program neither reads nor writes.
//
// The methods here need mu, except for pump, probe and abort.

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/rdmacm/stream/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

// napTime is how long the pump leaves the polling to a program that did some.
const napTime = 10 * time.Millisecond

// start makes a Conn of an established link.
func start(link *link, peer wire.Hello, config *Config) *Conn {
	link.peer = work.Remote{Addr: peer.Addr, Length: peer.Size, Key: peer.Key}
	c := &Conn{link: link, config: config, flow: wire.NewFlow(min(len(link.in), int(peer.Size))), rouse: make(chan struct{}, 1)}
	c.changed.L = &c.mu
	c.mu.Lock()
	defer c.mu.Unlock()
	if config.KeepAlive > 0 {
		c.keepAlive = time.AfterFunc(config.KeepAlive, c.probe)
	}
	c.pumping.Go(c.pump)
	return c
}

// await returns when something may have changed.
func (c *Conn) await() {
	c.waits++
	if c.polling {
		c.changed.Wait()
	} else {
		c.poll()
	}
	c.waits++
}

// wake makes everyone who waits look again.
func (c *Conn) wake() {
	c.changed.Broadcast()
	if c.polling && c.pollContext != nil {
		c.interrupt()
		c.pollContext = nil
	}
}

func (c *Conn) poll() {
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
	c.polled(n, err)
}

func (c *Conn) polled(n int, err error) {
	if err = errors.Join(err, c.complete(c.batch[:n])); err != nil {
		c.fail(err)
	}
	c.flush()
	c.changed.Broadcast()
}

// handOver sees to it that what a call leaves unsent doesn't wait out a nap.
func (c *Conn) handOver() {
	if c.polling || c.failure != nil || c.flow.Drained() {
		return
	}
	if c.polled(c.link.cq.Poll(c.batch[:])); !c.flow.Drained() {
		c.rousePump()
	}
}

func (c *Conn) rousePump() {
	select {
	case c.rouse <- struct{}{}:
	default:
	}
}

func (c *Conn) pump() {
	defer c.link.hangUp()
	nap := time.NewTimer(napTime)
	defer nap.Stop()
	c.mu.Lock()
	defer c.mu.Unlock()
	for seen := uint64(0); c.failure == nil; {
		switch quiet := c.waits == seen; {
		case !c.polling && (quiet || !c.flow.Drained()):
			c.poll()
		case quiet: // a long wait, during which idling must cost nothing
			c.changed.Wait()
		default:
			seen = c.waits
			c.mu.Unlock()
			nap.Reset(napTime)
			select {
			case <-nap.C:
			case <-c.rouse:
			}
			c.mu.Lock()
		}
	}
}

func (c *Conn) complete(batch []work.Completion) error {
	received := 0
	for i := range batch {
		switch done := &batch[i]; {
		case done.Status == work.Flushed:
			return c.link.flushed()
		case done.Status != work.Success:
			return done.Err()
		case done.Op == work.OpRecv:
			return fmt.Errorf("%w: the peer used a Send", wire.ErrProtocol)
		case done.Op == work.OpRecvWriteImm:
			if err := c.flow.Receive(done.Length, done.Imm); err != nil {
				return err
			}
			received++
		default:
			c.sending--
			c.flow.Delivered(int(done.ID))
		}
	}
	if received == 0 {
		return nil
	}
	_, err := c.link.qp.PostRecv(receives[:received])
	return err
}

// flush sends what the flow control allows.
func (c *Conn) flush() {
	for c.failure == nil && c.sending < sendDepth {
		m, ok := c.flow.Next()
		if !ok {
			return
		}
		c.posted(c.link.send(m))
	}
}

func (c *Conn) posted(err error) {
	if c.sending++; err != nil {
		c.fail(err)
	}
}

func (c *Conn) fail(why error) {
	if c.failure == nil {
		c.failure = fmt.Errorf("%w: %w", syscall.ECONNRESET, why)
	}
	c.wake()
	c.rousePump()
}

func (c *Conn) probe() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed || c.failure != nil {
		return
	}
	if c.sending == 0 { // otherwise those requests are the probe
		c.posted(c.link.probe())
	}
	c.keepAlive.Reset(c.config.KeepAlive)
}

// abort closes without the word that would make it a clean end for the peer.
func (c *Conn) abort() {
	c.mu.Lock()
	c.fail(syscall.ECONNABORTED)
	c.mu.Unlock()
	_ = c.Close() // nothing was written
}
