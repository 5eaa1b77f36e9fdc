package multiqp

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"

	"github.com/goverbs/goverbs/internal/fabric/sideband"
	"github.com/goverbs/goverbs/uverbs"
)

// group is what both protocols stand on: a TCP connection, and the queue pairs
// on their CQ. The high half of a work request's id is the index of its queue
// pair.
type group struct {
	config  Config
	tcp     *net.TCPConn
	device  *uverbs.Context
	address uverbs.Address
	pd      *uverbs.PD
	cq      *uverbs.CQ
	qps     []*uverbs.QP
	// firstFlow is the flow label of the first queue pair. The others count on
	// from it, which gives each another UDP source port on a card.
	firstFlow uint32
}

func requestID(qp, slot int) uint64    { return uint64(qp)<<32 | uint64(slot) }
func splitID(id uint64) (qp, slot int) { return int(id >> 32), int(uint32(id)) }

// newGroup takes over tcp, and closes it if it fails.
func newGroup(tcp *net.TCPConn, config Config) (*group, error) {
	const flowLabels = 1 << 20
	g := &group{config: config, tcp: tcp, firstFlow: (1 + rand.Uint32N(flowLabels/MaxQPs-1)) * MaxQPs}
	var err error
	if g.device, g.address, err = sideband.Open(tcp, config.Device); err != nil {
		return nil, errors.Join(err, tcp.Close())
	}
	if err := g.create(); err != nil {
		return nil, errors.Join(err, g.close())
	}
	return g, nil
}

func (g *group) create() (err error) {
	if g.pd, err = g.device.AllocPD(); err != nil {
		return err
	}
	if g.cq, err = g.device.CreateCQ(uverbs.CQConfig{Entries: g.config.CQEntries}); err != nil {
		return err
	}
	for range g.config.QPs {
		qp, err := g.pd.CreateQP(uverbs.QPConfig{SendCQ: g.cq, SendDepth: g.config.Depth, RecvDepth: g.config.Depth, SignalAll: true})
		if err != nil {
			return err
		}
		g.qps = append(g.qps, qp)
	}
	return nil
}

func (g *group) connect(qp int, local, peer uverbs.Endpoint, access uverbs.Access) error {
	// A receive is always there first, so RNR would be the peer's bug: fail on it.
	return g.qps[qp].Connect(local, peer, uverbs.ConnectConfig{
		Access: access, FlowLabel: g.firstFlow + uint32(qp), Timeout: g.config.ACKTimeout, RNRRetries: -1,
	})
}

func (g *group) talk(ctx context.Context, talk func() error) error {
	return sideband.Talk(ctx, g.tcp, g.config.Timeout, talk)
}

func (g *group) write(message ...byte) error {
	_, err := g.tcp.Write(message)
	return err
}

func (g *group) close() error { return errors.Join(ignoreClosed(g.tcp.Close()), g.device.Close()) }

func ignoreClosed(err error) error {
	if errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}
