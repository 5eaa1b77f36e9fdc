package stream

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/rdmacm/stream/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

// start makes a Conn of an established link.
func start(link *link, peer wire.Hello, config *Config) *Conn {
	link.peer = work.Remote{Addr: peer.Addr, Length: peer.Size, Key: peer.Key}
	c := &Conn{link: link, config: config, flow: wire.NewFlow(min(len(link.in), int(peer.Size)))}
	c.readers.L, c.writers.L = &c.mu, &c.mu
	c.mu.Lock()
	defer c.mu.Unlock()
	if config.KeepAlive > 0 {
		c.keepAlive = time.AfterFunc(config.KeepAlive, c.probe)
	}
	c.pumping.Go(c.pump)
	return c
}

// pump takes the completions, so that data and credits move while the program
// neither reads nor writes. It ends with the queue pair or the CQ.
func (c *Conn) pump() {
	cq := c.link.cm.CQ()
	var batch [sendDepth + wire.Receives]work.Completion
	for {
		n, err := cq.Wait(context.Background(), batch[:])
		c.mu.Lock()
		if err = errors.Join(err, c.complete(batch[:n])); err != nil {
			c.fail(err)
		}
		c.flush()
		failed := c.failure != nil
		c.mu.Unlock()
		if failed {
			c.link.hangUp()
			return
		}
	}
}

// The methods below need mu, except for probe and abort.

func (c *Conn) complete(batch []work.Completion) error {
	received := 0
	defer func() {
		if received > 0 {
			c.readers.Broadcast()
		}
		c.writers.Broadcast()
	}()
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
	c.readers.Broadcast()
	c.writers.Broadcast()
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
