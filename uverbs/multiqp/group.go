package multiqp

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"time"

	"github.com/goverbs/goverbs/internal/fabric/budget"
	"github.com/goverbs/goverbs/internal/fabric/sideband"
	"github.com/goverbs/goverbs/uverbs"
)

// group is what both protocols stand on: a TCP connection, and the queue pairs
// on their CQ.
type group struct {
	config    Config
	tcp       *net.TCPConn
	device    *uverbs.Context
	address   uverbs.Address
	pd        *uverbs.PD
	cq        *uverbs.CQ
	qps       []*uverbs.QP
	firstFlow uint32
	// peer is what all the peer's queue pairs share: its address, and the MTU in use.
	peer uverbs.Endpoint
}

// slotBits is the room for a slot in a request id. Above it lie the index of the
// queue pair and, in the high half, its generation.
const slotBits = 24

func requestID(qp int, generation uint32, slot int) uint64 {
	return uint64(generation)<<32 | uint64(qp)<<slotBits | uint64(slot)
}

func splitID(id uint64) (qp int, generation uint32, slot int) {
	return int(uint32(id) >> slotBits), uint32(id >> 32), int(id & (1<<slotBits - 1))
}

// flowLabel gives each queue pair its own label, and so on a card its own UDP
// source port. A rebuilt one gets a new label, which may take another route.
func (g *group) flowLabel(qp int, generation uint32) uint32 {
	const labels = 1<<20 - 1 // 0 means none
	return 1 + (g.firstFlow+generation*MaxQPs+uint32(qp))%labels
}

// newGroup takes over tcp, and closes it if it fails.
func newGroup(tcp *net.TCPConn, config Config) (*group, error) {
	g := &group{config: config, tcp: tcp, firstFlow: rand.Uint32N(1 << 20)}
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
	err = budget.Essential(func() (err error) {
		g.cq, err = g.device.CreateCQ(uverbs.CQConfig{Entries: g.config.CQEntries})
		return err
	})
	if err != nil {
		return err
	}
	for range g.config.QPs {
		qp, err := g.createQP()
		if err != nil {
			return err
		}
		g.qps = append(g.qps, qp)
	}
	return nil
}

func (g *group) createQP() (qp *uverbs.QP, err error) {
	err = budget.Essential(func() (err error) {
		qp, err = g.pd.CreateQP(uverbs.QPConfig{SendCQ: g.cq, SendDepth: g.config.Depth, RecvDepth: g.config.Depth, SignalAll: true})
		return err
	})
	return qp, err
}

func (g *group) connect(qp *uverbs.QP, local, peer uverbs.Endpoint, access uverbs.Access, flowLabel uint32) error {
	return qp.Connect(local, peer, uverbs.ConnectConfig{
		Access: access, FlowLabel: flowLabel, TrafficClass: g.config.TOS, SL: g.config.ServiceLevel,
		Timeout:    g.config.ACKTimeout,
		RNRRetries: -1, // A receive is always there first, so RNR would be the peer's bug.
	})
}

// onPath makes an error name both RDMA addresses.
func (g *group) onPath(err error) error { return sideband.OnPath(g.address, g.peer, err) }

func (g *group) talk(ctx context.Context, talk func() error) error {
	return sideband.Talk(ctx, g.tcp, g.config.Timeout, talk)
}

func (g *group) write(message ...byte) error {
	_, err := g.tcp.Write(message)
	return err
}

func (g *group) close() error { return errors.Join(ignoreClosed(g.tcp.Close()), g.device.Close()) }

// hangUp closes the TCP connection once the peer has closed its half. With
// unread bytes, closing would reset it and drop what is still unsent.
func (g *group) hangUp() error {
	const linger = time.Second
	_ = g.tcp.SetReadDeadline(time.Now().Add(linger)) // fails only as the read does
	_, _ = io.Copy(io.Discard, g.tcp)                 // the peer may have gone
	return ignoreClosed(g.tcp.Close())
}

func ignoreClosed(err error) error {
	if errors.Is(err, net.ErrClosed) {
		return nil
	}
	return err
}
