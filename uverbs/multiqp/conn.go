package multiqp

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/goverbs/goverbs/uverbs/work"
)

// A Conn carries streams, one after the other in each direction, striped over
// its queue pairs. It is safe for concurrent use.
//
// The chunks of a failed queue pair are sent again on the others, and it is
// rebuilt. If none works for [Config.OutageTimeout], the Conn ends. So does any
// other failure of Send or Receive, a context's end included. The peer is told why.
type Conn struct {
	group *group
	// The ends have agreed on these.
	depth, chunk, slots int

	// Chunk n travels from slot n%slots of out to the same slot of the peer's
	// in. Both are on the Go heap, so that Close can't pull them from under a
	// caller's Read or Write.
	out, in   []byte
	outRegion work.Local
	peerIn    work.Remote

	sendTurn, receiveTurn sync.Mutex
	background            sync.WaitGroup
	ended                 chan struct{}

	mu          sync.Mutex // guards the rest, and group.qps
	changed     sync.Cond
	err         error // why the Conn has ended
	lanes       []lane
	lastFailure error       // of any lane
	outage      *time.Timer // set during one
	sender
	receiver
}

// Dial connects to the Listener at a TCP address, and probes the RDMA path. The
// context covers only that.
func Dial(ctx context.Context, address string, config Config) (*Conn, error) {
	g, err := dial(ctx, address, config)
	if err != nil {
		return nil, failure("dial", err)
	}
	c, err := newConn(ctx, g, false)
	return c, failure("dial", err)
}

// Accept waits for the next client that calls Dial.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	g, err := l.accept(ctx)
	if err != nil {
		return nil, failure("accept", err)
	}
	c, err := newConn(ctx, g, true)
	return c, failure("accept", err)
}

func (c *Conn) slot(sequence uint64) int { return int(sequence % uint64(c.slots)) }

// transfer runs Send or Receive, and ends the Conn if that fails or ctx ends.
func (c *Conn) transfer(ctx context.Context, turn *sync.Mutex, run func() error) error {
	if ctx.Err() != nil {
		return c.end(context.Cause(ctx))
	}
	defer context.AfterFunc(ctx, func() { _ = c.end(context.Cause(ctx)) })()
	turn.Lock()
	defer turn.Unlock()
	if err := run(); err != nil {
		_ = c.end(err)
		return err
	}
	return nil
}

// await waits until ready, which runs under the lock, returns true.
func (c *Conn) await(ready func() bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for !ready() {
		if c.err != nil {
			return c.err
		}
		c.changed.Wait()
	}
	return nil
}

// end ends the Conn, and returns the first cause of that.
func (c *Conn) end(cause error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.endLocked(cause)
	return c.err
}

func (c *Conn) endLocked(cause error) {
	if c.err != nil {
		return
	}
	c.err = cause
	close(c.ended)
	c.endOutageLocked()
	if !errors.Is(cause, net.ErrClosed) {
		c.state.Reason = cause.Error()
		c.reportLocked()
	}
	_ = c.group.tcp.CloseWrite()                     // the peer may have gone
	_ = c.group.tcp.SetReadDeadline(time.Unix(1, 0)) // ends handleReports
	c.changed.Broadcast()
}

// RemoteAddr returns the peer's TCP address.
func (c *Conn) RemoteAddr() net.Addr { return c.group.tcp.RemoteAddr() }

// Close ends the Conn and frees all that it holds. A Send or Receive that is
// under way fails, once its own Read or Write has returned. Close waits up to
// a second for the peer to hear of the end.
func (c *Conn) Close() error {
	c.mu.Lock()
	c.endLocked(net.ErrClosed)
	c.err = net.ErrClosed
	c.mu.Unlock()
	err := c.group.device.Close()
	c.background.Wait()
	return failure("close", errors.Join(err, c.group.hangUp()))
}
