package multiqp

import (
	"cmp"
	"context"
	"errors"

	"github.com/goverbs/goverbs/internal/fabric/budget"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/multiqp/internal/wire"
	"github.com/goverbs/goverbs/uverbs/work"
)

const defaultWindow = 2 << 20

// newConn takes over g, and closes it if it fails.
func newConn(ctx context.Context, g *group, server bool) (*Conn, error) {
	c := &Conn{group: g, lanes: make([]lane, len(g.qps)), ended: make(chan struct{})}
	c.changed.L = &c.mu
	if err := g.talk(ctx, func() error { return c.handshake(server) }); err != nil {
		return nil, errors.Join(err, g.close())
	}
	c.outgoing, c.arrived = make([]outgoing, c.slots), make([]arrival, c.slots)
	c.mu.Lock()
	for i := range c.lanes {
		c.probeLocked(i)
	}
	c.mu.Unlock()
	c.background.Go(c.handleCompletions)
	c.background.Go(c.handleReports)
	if err := c.awaitProbes(ctx); err != nil {
		_ = c.end(err) // gives the peer the reason
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *Conn) handshake(server bool) error {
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
	if server {
		g.config.TOS = cmp.Or(g.config.TOS, theirs.TOS)
		g.config.ServiceLevel = cmp.Or(g.config.ServiceLevel, theirs.ServiceLevel)
	}
	g.peer = uverbs.Endpoint{GID: theirs.GID, LID: theirs.LID, MTU: uverbs.MTU(min(ours.MTU, theirs.MTU))}
	c.depth = int(min(ours.Depth, theirs.Depth))
	c.chunk = int(min(ours.Chunk, theirs.Chunk))
	c.slots = int(min(ours.Slots*ours.Chunk, theirs.Slots*theirs.Chunk)) / c.chunk
	c.peerIn = work.Remote{Addr: theirs.RingAddr, Length: theirs.Slots*theirs.Chunk + probeRoom, Key: theirs.RingKey}
	for i, qp := range g.qps {
		if err := c.connect(i, 0, qp, theirs.Lanes[i]); err != nil {
			return err
		}
		c.state.Lanes[i] = wire.Lane{Stage: wire.Connected, Endpoint: ours.Lanes[i]}
		c.lanes[i].peer = wire.Lane{Stage: wire.Connected, Endpoint: theirs.Lanes[i]}
		c.lanes[i].stats = QPStats{Number: qp.Number(), FlowLabel: g.flowLabel(i, 0)}
	}
	if err := g.write(wire.Ready); err != nil {
		return err
	}
	return wire.ReadReady(g.tcp)
}

// hello makes the two rings, and describes this end.
func (c *Conn) hello() (*wire.Hello, error) {
	g := c.group
	ring, err := c.makeRings()
	if err != nil {
		return nil, err
	}
	hello := &wire.Hello{
		QPs: uint16(len(g.qps)), Depth: uint16(g.config.Depth), MTU: uint16(g.address.MTU), LID: g.address.LID, GID: g.address.GID,
		TOS: g.config.TOS, ServiceLevel: g.config.ServiceLevel,
		Chunk: uint32(g.config.ChunkSize), Slots: (ring.Length - probeRoom) / uint32(g.config.ChunkSize),
		RingAddr: ring.Addr, RingKey: ring.Key,
	}
	for i, qp := range g.qps {
		hello.Lanes[i] = c.endpointOf(qp)
	}
	return hello, nil
}

// makeRings returns the inward ring. A Window that the user set is essential
// memory. The default one is halved, down to two chunks, until the process has
// that much to spare.
func (c *Conn) makeRings() (ring work.Remote, err error) {
	config := &c.group.config
	slots := max(cmp.Or(config.Window, defaultWindow)/config.ChunkSize, 1)
	register := func() (err error) {
		ring, err = c.registerRings(slots*config.ChunkSize + probeRoom)
		return err
	}
	if config.Window == 0 {
		for ; slots > 2; slots /= 2 {
			err := budget.Spare(2*(slots*config.ChunkSize+probeRoom), register)
			_, overLimit := errors.AsType[*uverbs.MemlockError](err)
			if !overLimit && !errors.Is(err, budget.ErrNoSpare) {
				return ring, err
			}
		}
		slots = 2
	}
	err = budget.Essential(register)
	return ring, err
}

func (c *Conn) registerRings(size int) (work.Remote, error) {
	c.out, c.in = make([]byte, size), make([]byte, size)
	out, err := c.group.pd.Register(c.out, 0)
	if err != nil {
		return work.Remote{}, err
	}
	in, err := c.group.pd.Register(c.in, uverbs.LocalWrite|uverbs.RemoteWrite)
	if err != nil {
		return work.Remote{}, errors.Join(err, out.Close())
	}
	c.outRegion = out.Local(0, size)
	return in.Remote(0, size), nil
}
