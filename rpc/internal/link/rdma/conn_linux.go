package rdma

// Setting a connection up, and closing it.

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/fabric/budget"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/pool"
	"github.com/goverbs/goverbs/rpc/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// A Connection is what a link needs of an [rdmacm.Conn].
type Connection interface {
	Context() *uverbs.Context
	Hold() io.Closer
	Attach(*uverbs.QP) error
	LocalAddr() netip.AddrPort
	RemoteAddr() netip.AddrPort
	MTU() uverbs.MTU
	TOS() uint8
	AfterEnd(func())
	Err() error
	Close() error
}

// Open makes a link whose queue pair the caller connects, for measuring on a
// device that has no connection manager. Call agree with the peer's hello.
func Open(cm Connection, settings link.Settings, client bool, hello *wire.Hello, counters *link.Counters) (l link.Link, agree func(wire.Hello), err error) {
	h := &hub{Sharing: settings.Sharing, client: client}
	c, err := h.open(cm, hello, counters)
	if err != nil {
		return nil, nil, err
	}
	return c, c.agree, nil
}

// A conn is a [link.Link]. Its lock comes after the sink's.
type conn struct {
	cm       Connection
	counters *link.Counters
	domain   *domain
	poller   *poller
	receiver *receiver
	reserved bool // it has its entries of the CQ
	spares   pool.Span
	qp       *uverbs.QP
	number   uint32
	tuning   uverbs.Tuning
	port     link.Port

	receives, peerReceives int

	mu      sync.Mutex
	started bool
	early   []byte // what arrived before Start
	err     error
	sendQueue
}

// open gives a resolved connection its queue pair, and adds its part to hello.
func (h *hub) open(cm Connection, hello *wire.Hello, counters *link.Counters) (*conn, error) {
	c := &conn{cm: cm, counters: counters, tuning: cm.Context().Tuning()}
	if err := c.open(h); err != nil {
		return nil, errors.Join(explainShortage(err), c.free())
	}
	hello.Receives, hello.ReceiveSize = c.receives, h.receiveSize()
	hello.WantsSums = c.tuning.ChecksumReads && !h.client
	return c, nil
}

func (c *conn) open(h *hub) (err error) {
	if c.domain, err = h.holdDomain(c.cm); err != nil {
		return err
	}
	if c.spares, err = c.domain.takeSpares(); err != nil {
		return err
	}
	if c.poller, err = h.holdPoller(c.cm.Context()); err != nil {
		return err
	}
	if c.receiver, err = h.holdReceiver(c.poller, c.domain); err != nil {
		return err
	}
	if c.receives, err = c.receiver.join(); err != nil {
		return err
	}
	if err := c.poller.reserve(ownEntries); err != nil {
		return err
	}
	c.reserved = true
	c.credits = wire.NewCredits(c.receives)
	if err := c.createQP(h); err != nil {
		return err
	}
	c.number = c.qp.Number()
	if err := c.poller.add(c); err != nil {
		return err
	}
	return c.cm.Attach(c.qp)
}

func (c *conn) createQP(h *hub) (err error) {
	limits := c.cm.Context().Attr()
	config := uverbs.QPConfig{SendCQ: c.poller.cq, SRQ: c.receiver.srq, SignalAll: h.SignalAll, InlineSize: min(h.MaxInline, 1024)}
	config.SendDepth, config.SendSGE = affordable(min(max(h.Receives, 8), 256, h.MaxSendWR, limits.MaxQPDepth), min(h.MaxSendSGE, limits.MaxSGE))
	// No device reports its limit on inline data, or on that and the
	// scatter/gather list together, except by refusing.
	for {
		err = budget.Essential(func() error {
			c.qp, err = c.domain.pd.CreateQP(config)
			return err
		})
		if !errors.Is(err, unix.EINVAL) || config.InlineSize == 0 && config.SendSGE == 1 {
			break
		}
		config.InlineSize /= 2
		config.SendSGE = max(1, config.SendSGE/2)
	}
	c.depth = config.SendDepth
	c.inline = config.InlineSize
	c.signalNext = quietSends
	return err
}

// agree takes the peer's hello, once the path is known.
func (c *conn) agree(peer wire.Hello) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.peerReceives = peer.Receives
	c.credits.Grant(peer.Receives)
	c.sendSize = min(c.domain.hub.receiveSize(), peer.ReceiveSize, int(c.cm.MTU()))
	c.maxBulkBytes, c.maxWrite = maxBulkBytes, maxBulkBytes
	if packets := c.tuning.BurstPackets; packets > 0 {
		c.maxBulkBytes = packets * int(c.cm.MTU())
		c.maxWrite = c.maxBulkBytes / writesPerBurst
	}
}

func checkHello(peer wire.Hello) error {
	if peer.Receives < wire.MinReceives || peer.ReceiveSize < wire.MinPacketSize {
		return wire.Violation("a hello with %d receives of %d bytes", peer.Receives, peer.ReceiveSize)
	}
	return nil
}

func (c *conn) Start(sink link.Sink) {
	if inSoftware(c.cm.Context()) {
		c.receiver.slowRetries(c.qp)
	}
	c.port.Init(c.poller.Poller, sink, c.counters)
	for {
		c.mu.Lock()
		early, err := c.early, c.err
		c.early = nil
		c.started = len(early) == 0
		c.mu.Unlock()
		if len(early) > 0 {
			sink.Receive(early)
			continue
		}
		if err != nil {
			sink.Fail(err)
		}
		break
	}
	sink.Resume()
	c.cm.AfterEnd(func() { c.fail(c.cm.Err()) })
}

func (c *conn) fail(err error) {
	if errors.Is(err, rdmacm.ErrDisconnected) {
		err = link.ErrPeerClosed
	}
	c.mu.Lock()
	tell := c.err == nil && c.started
	if c.err == nil {
		c.err = err
	}
	c.mu.Unlock()
	if tell {
		c.port.Sink().Fail(err)
	}
}

func (c *conn) Port() *link.Port { return &c.port }

func (c *conn) Info() link.Info {
	granted, shared := c.qp.Config(), c.receiver.srq.Config()
	return link.Info{
		Local: c.cm.LocalAddr().String(), Remote: c.cm.RemoteAddr().String(),
		Device: c.poller.device.Device().Name, MTU: int(c.cm.MTU()), TOS: c.cm.TOS(),
		Receives: c.receives, PeerReceives: c.peerReceives,
		SendWR: granted.SendDepth, SendSGE: granted.SendSGE, RecvWR: shared.Depth, RecvSGE: shared.SGE,
		MaxInlineData: c.inline, CQEntries: c.poller.cq.Capacity(),
	}
}

// closing bounds the threads that are in the kernel when many links end at once.
var closing = make(chan struct{}, 16)

func (c *conn) Close() error {
	closing <- struct{}{}
	defer func() { <-closing }()
	err := c.cm.Close()
	if err = errors.Join(err, c.free()); err != nil {
		return fmt.Errorf("closing the queue pair: %w", err)
	}
	return nil
}

// free undoes as much of open as was done.
func (c *conn) free() (err error) {
	if c.qp != nil {
		err = c.qp.Close()
		c.poller.remove(c)
		c.mu.Lock()
		c.retireLocked(c.posted)
		c.mu.Unlock()
	}
	if c.reserved {
		c.poller.unreserve(ownEntries)
	}
	if c.receiver != nil {
		err = errors.Join(err, c.receiver.leave())
	}
	if c.poller != nil {
		c.poller.release()
	}
	c.spares.Give()
	if c.domain != nil {
		err = errors.Join(err, c.domain.release())
	}
	return err
}
