package multiqp

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/multiqp/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A Conn carries streams, one after the other in each direction, striped over
// its queue pairs. It is safe for concurrent use.
//
// The chunks of a failed queue pair are sent again on the others. Any other
// failure of Send or Receive, a context's end included, ends the Conn, and the
// peer is told why.
type Conn struct {
	group *group
	// The ends have agreed on these.
	mtu                 uverbs.MTU
	depth, chunk, slots int

	// Chunk n travels from slot n%slots of out to the same slot of the peer's
	// in. Both are on the Go heap, so that Close can't pull them from under a
	// caller's Read or Write.
	out, in   []byte
	outRegion work.Local
	peerIn    work.Remote

	sendTurn, receiveTurn sync.Mutex
	background            sync.WaitGroup

	mu      sync.Mutex // guards the rest
	changed sync.Cond
	err     error // why the Conn has ended
	lanes   []lane
	sender
	receiver
}

// lane is the state of one queue pair.
type lane struct {
	stats QPStats
	// unreported are the chunks that were posted here and have yet to appear in
	// a report of the peer, oldest first. Each holds one of its receives.
	unreported []uint64
	reported   uint32 // how many have appeared
	sends      int    // those that have yet to complete
}

// Stats describe a Conn and count its work.
type Stats struct {
	Address uverbs.Address // this end's
	MTU     uverbs.MTU     // the smaller of the two ports'
	// Resent is the number of chunks that were taken over from failed queue pairs.
	Resent uint64
	QPs    []QPStats
}

// QPStats describe one queue pair. The bytes are those of the streams.
type QPStats struct {
	Number, FlowLabel        uint32
	BytesSent, BytesReceived uint64
	// Err is why it failed, or nil while it works.
	Err error
}

// Dial connects to the Listener at a TCP address. The context covers only that.
func Dial(ctx context.Context, address string, config Config) (*Conn, error) {
	g, err := dial(ctx, address, config)
	if err != nil {
		return nil, failure("dial", err)
	}
	c, err := newConn(ctx, g)
	return c, failure("dial", err)
}

// Accept waits for the next client that calls Dial.
func (l *Listener) Accept(ctx context.Context) (*Conn, error) {
	g, err := l.accept(ctx)
	if err != nil {
		return nil, failure("accept", err)
	}
	c, err := newConn(ctx, g)
	return c, failure("accept", err)
}

// newConn takes over g, and closes it if it fails.
func newConn(ctx context.Context, g *group) (*Conn, error) {
	c := &Conn{group: g, lanes: make([]lane, len(g.qps))}
	c.changed.L = &c.mu
	if err := g.talk(ctx, c.handshake); err != nil {
		return nil, errors.Join(err, g.close())
	}
	c.outgoing, c.arrived = make([]outgoing, c.slots), make([]arrival, c.slots)
	c.background.Go(c.handleCompletions)
	c.background.Go(c.handleReports)
	return c, nil
}

func (c *Conn) handshake() error {
	g := c.group
	ours, err := c.hello()
	if err != nil {
		return err
	}
	if err := g.write(ours.Append(nil)...); err != nil {
		return err
	}
	theirs, err := wire.ReadHello(g.tcp, len(g.qps))
	if err != nil {
		return err
	}
	c.mtu, c.depth = uverbs.MTU(min(ours.MTU, theirs.MTU)), int(min(ours.Depth, theirs.Depth))
	c.chunk = int(min(ours.Chunk, theirs.Chunk))
	c.slots = int(min(ours.Slots*ours.Chunk, theirs.Slots*theirs.Chunk)) / c.chunk
	c.peerIn = work.Remote{Addr: theirs.RingAddr, Length: theirs.Slots * theirs.Chunk, Key: theirs.RingKey}
	for i, qp := range g.qps {
		peer := uverbs.Endpoint{QPN: theirs.Lanes[i].QPN, PSN: theirs.Lanes[i].PSN, GID: theirs.GID, LID: theirs.LID, MTU: c.mtu}
		if err := g.connect(i, qp.Endpoint(g.address), peer, uverbs.RemoteWrite); err != nil {
			return err
		}
		for range c.depth {
			if err := c.postReceive(i); err != nil {
				return err
			}
		}
		c.lanes[i].stats = QPStats{Number: qp.Number(), FlowLabel: g.firstFlow + uint32(i)}
	}
	if err := g.write(wire.Ready); err != nil {
		return err
	}
	return wire.ReadReady(g.tcp)
}

// hello makes the two rings, and describes this end.
func (c *Conn) hello() (*wire.Hello, error) {
	g := c.group
	slots := g.config.Window / g.config.ChunkSize
	size := slots * g.config.ChunkSize
	c.out, c.in = make([]byte, size), make([]byte, size)
	out, err := g.pd.Register(c.out, 0)
	if err != nil {
		return nil, err
	}
	in, err := g.pd.Register(c.in, uverbs.LocalWrite|uverbs.RemoteWrite)
	if err != nil {
		return nil, err
	}
	c.outRegion = out.Local(0, size)
	ring := in.Remote(0, size)
	hello := &wire.Hello{
		QPs: uint16(len(g.qps)), Depth: uint16(g.config.Depth), MTU: uint16(g.address.MTU), LID: g.address.LID, GID: g.address.GID,
		Chunk: uint32(g.config.ChunkSize), Slots: uint32(slots), RingAddr: ring.Addr, RingKey: ring.Key,
	}
	for i, qp := range g.qps {
		hello.Lanes[i].QPN, hello.Lanes[i].PSN = qp.Number(), qp.Endpoint(g.address).PSN
	}
	return hello, nil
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
	if !errors.Is(cause, net.ErrClosed) {
		c.state.Reason = cause.Error()
		c.reportLocked()
	}
	_ = c.group.tcp.CloseWrite()                     // the peer may have gone
	_ = c.group.tcp.SetReadDeadline(time.Unix(1, 0)) // ends handleReports
	c.changed.Broadcast()
}

// Stats returns the counters so far.
func (c *Conn) Stats() Stats {
	c.mu.Lock()
	defer c.mu.Unlock()
	stats := Stats{Address: c.group.address, MTU: c.mtu, Resent: c.resent}
	for i := range c.lanes {
		stats.QPs = append(stats.QPs, c.lanes[i].stats)
	}
	return stats
}

// RemoteAddr returns the peer's TCP address.
func (c *Conn) RemoteAddr() net.Addr { return c.group.tcp.RemoteAddr() }

// Close ends the Conn and frees all that it holds. A Send or Receive that is
// under way fails, once its own Read or Write has returned.
func (c *Conn) Close() error {
	c.mu.Lock()
	c.endLocked(net.ErrClosed)
	c.err = net.ErrClosed
	c.mu.Unlock()
	err := c.group.close()
	c.background.Wait()
	return failure("close", err)
}
