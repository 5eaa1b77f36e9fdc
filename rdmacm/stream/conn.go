package stream

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/rdmacm/stream/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Addr is the address of a Conn or a Listener.
type Addr struct{ AddrPort netip.AddrPort }

// String returns the address as "host:port".
func (a Addr) String() string { return a.AddrPort.String() }

// Network returns "rdma".
func (Addr) Network() string { return network }

const network = "rdma"

// Conn is a byte stream over an RC queue pair. It is a [net.Conn].
type Conn struct {
	link   *link
	config *Config

	// Each is held for a whole call, and lets its holder copy to or from a
	// buffer without mu. Close takes both before it unmaps the buffers.
	readTurn, writeTurn sync.Mutex

	mu              sync.Mutex
	readBy, writeBy deadline
	flow            wire.Flow
	sending         int   // requests on the send queue
	failure         error // why the link has stopped
	closed          bool
	keepAlive       *time.Timer
	spare           spare

	// Who waits, and how: see poll.go.
	changed     sync.Cond
	polling     bool // someone is waiting on the CQ, and owns batch
	batch       [sendDepth + wire.Receives]work.Completion
	pollContext context.Context
	interrupt   context.CancelFunc
	waits       uint64        // counts the starts and ends of the program's waits
	resume      chan struct{} // ends a pause of the background poller

	background sync.WaitGroup
	closing    sync.Once
}

var _ net.Conn = (*Conn)(nil)

// Read returns [io.EOF] after the peer's CloseWrite or Close. If the connection
// ends without either, it returns what has arrived and then an error.
func (c *Conn) Read(p []byte) (int, error) {
	c.readTurn.Lock()
	defer c.readTurn.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.handOverLocked()
	for n := 0; ; {
		data := c.flow.In.Readable()
		switch {
		case n > 0 && (n == len(p) || len(data) == 0 || c.closed):
			return n, nil
		case c.closed:
			return 0, c.opError("read", net.ErrClosed)
		case n == 0 && c.readBy.expired:
			return 0, c.opError("read", os.ErrDeadlineExceeded)
		case len(p) == 0:
			return 0, nil
		case len(data) > 0:
			copied := c.copyLocked(p[n:], data)
			c.flow.In.Consumed(copied)
			c.flushLocked()
			n += copied
		case c.flow.PeerFinished():
			return 0, io.EOF
		case c.failure != nil:
			return 0, c.opError("read", c.failure)
		default:
			c.waitLocked()
		}
	}
}

// Write returns once all of p is on its way. It waits while the peer's buffer is full.
func (c *Conn) Write(p []byte) (int, error) {
	c.writeTurn.Lock()
	defer c.writeTurn.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.handOverLocked()
	for n := 0; ; {
		if err := c.writeErrorLocked(); err != nil {
			return n, c.opError("write", err)
		}
		if len(p) == 0 {
			return 0, nil
		}
		var room []byte
		if c.stagingReadyLocked(len(p) - n) {
			room = c.flow.Out.Reserve(len(p) - n)
		}
		if len(room) == 0 {
			if c.failure == nil {
				c.waitLocked()
			}
			continue
		}
		copied := c.copyLocked(room, p[n:])
		if c.flow.Finished() {
			copied = 0 // it happened during the copy, and nothing may follow the end
		}
		c.flow.Out.Wrote(copied)
		c.flushLocked()
		n += copied
		if n == len(p) {
			return n, nil
		}
	}
}

func (c *Conn) writeErrorLocked() error {
	switch {
	case c.closed:
		return net.ErrClosed
	case c.writeBy.expired:
		return os.ErrDeadlineExceeded
	case c.flow.Finished():
		return fmt.Errorf("after CloseWrite: %w", syscall.EPIPE)
	case c.flow.PeerClosed():
		return fmt.Errorf("the peer has closed the connection: %w", syscall.EPIPE)
	}
	return c.failure
}

// copyLocked lets go of mu meanwhile.
func (c *Conn) copyLocked(to, from []byte) int {
	c.mu.Unlock()
	defer c.mu.Lock()
	return copy(to, from)
}

// CloseWrite ends this direction: the peer reads what was written, and then
// [io.EOF]. The other direction goes on.
func (c *Conn) CloseWrite() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.closed:
		return c.opError("close", net.ErrClosed)
	case c.failure != nil && !c.flow.PeerClosed():
		return c.opError("close", c.failure)
	}
	c.flow.Finish()
	c.flushLocked()
	c.wakeLocked()
	c.handOverLocked()
	return nil
}

// Close wakes Read and Write, and waits until the peer's device has what was
// written, for Config.Linger at most. That doesn't depend on the peer's program
// reading. It fails if the peer may have missed data that it still wanted.
func (c *Conn) Close() error {
	var err error
	c.closing.Do(func() {
		err = c.linger()
		c.readTurn.Lock()
		defer c.readTurn.Unlock()
		c.writeTurn.Lock()
		defer c.writeTurn.Unlock()
		err = errors.Join(err, c.link.cm.Close())
		c.background.Wait()
	})
	return c.opError("close", err)
}

func (c *Conn) linger() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	if c.keepAlive != nil {
		c.keepAlive.Stop()
	}
	c.readBy.setLocked(c, time.Time{})
	c.writeBy.setLocked(c, time.Now().Add(c.config.Linger))
	defer c.writeBy.setLocked(c, time.Time{})
	c.wakeLocked()
	c.flow.Close()
	c.flushLocked()
	for c.failure == nil && (!c.flow.Drained() || c.sending > 0) {
		if c.writeBy.expired {
			c.failLocked(os.ErrDeadlineExceeded)
			break
		}
		c.waitLocked()
	}
	c.failLocked(net.ErrClosed)
	if n := c.flow.Out.Undelivered(); n > 0 && !c.flow.PeerClosed() {
		return fmt.Errorf("the last %d bytes may not have arrived: %w", n, c.failure)
	}
	return nil
}

// LocalAddr returns an [Addr].
func (c *Conn) LocalAddr() net.Addr { return Addr{c.link.cm.LocalAddr()} }

// RemoteAddr returns an [Addr].
func (c *Conn) RemoteAddr() net.Addr { return Addr{c.link.cm.RemoteAddr()} }

// SetDeadline is as in [net.Conn].
func (c *Conn) SetDeadline(t time.Time) error { return c.setDeadline(t, &c.readBy, &c.writeBy) }

// SetReadDeadline is as in [net.Conn].
func (c *Conn) SetReadDeadline(t time.Time) error { return c.setDeadline(t, &c.readBy) }

// SetWriteDeadline is as in [net.Conn].
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.setDeadline(t, &c.writeBy) }

func (c *Conn) setDeadline(t time.Time, deadlines ...*deadline) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return c.opError("set", net.ErrClosed)
	}
	for _, d := range deadlines {
		d.setLocked(c, t)
	}
	return nil
}

func (c *Conn) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	return &net.OpError{Op: op, Net: network, Source: c.LocalAddr(), Addr: c.RemoteAddr(), Err: err}
}
