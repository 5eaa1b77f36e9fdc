package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
)

// QPType is the transport of a queue pair.
type QPType uint8

// The queue pair types.
const (
	RC        QPType = iota // reliable and connected: every operation
	UC                      // unreliable and connected: sends and writes
	UD                      // datagrams of up to one MTU, to any peer
	RawPacket               // whole Ethernet frames; needs a card and CAP_NET_RAW
	XRC                     // like RC, but only sends, to any SRQ of the peer's XRCDomain
	XRCTarget               // the peer of an XRC queue pair; see XRCDomain.CreateQP
)

func (t QPType) String() string {
	return nameOf([]string{"RC", "UC", "UD", "raw packet", "XRC", "XRC target"}, "QP type", int(t))
}

var kernelQPTypes = [...]uint8{RC: abi.QPTRC, UC: abi.QPTUC, UD: abi.QPTUD, RawPacket: abi.QPTRawPacket, XRC: abi.QPTXRCIni}

// QPConfig describes a queue pair.
type QPConfig struct {
	Type QPType
	// SendCQ is required. RecvCQ defaults to it.
	SendCQ, RecvCQ *CQ
	// SRQ, if set, replaces the receive queue.
	SRQ *SRQ
	// SendDepth and RecvDepth are the numbers of outstanding requests. The
	// default is 64; negative means that the queue isn't used.
	SendDepth, RecvDepth int
	// SendSGE and RecvSGE are the longest Local lists. The default is 1.
	SendSGE, RecvSGE int
	// InlineSize is the longest Inline.
	InlineSize int
	// SignalAll makes every send work.Signaled.
	SignalAll bool
}

// QP is a queue pair: a send queue and a receive queue.
type QP struct {
	send, recv workQueue
	driver     provider.QP
	rules      sendRules // guarded by send.mu

	droppedReceives []uint64 // guarded by recv.mu

	life    lifetime
	context *Context
	pd      *PD      // nil for an XRC target
	config  QPConfig // as granted
	id      uint64
	psn     uint32

	control sync.Mutex // guards the rest, and comes before the queues' locks
	state   QPState    // the last that was set or seen; the device may have failed since
	groups  map[multicastGroup]struct{}
}

// workQueue guards one of the driver's queues. The order of locks is send
// queue, receive queue, then the CQs by id.
type workQueue struct {
	mu      sync.Mutex
	refusal error    // why nothing may be posted
	cq      *CQ      // nil for an XRC target
	_       [32]byte // keeps a sender and a receiver off each other's cache line
}

// CreateQP makes a queue pair, in the RESET state.
func (pd *PD) CreateQP(config QPConfig) (*QP, error) {
	qp := newQP(pd.context)
	qp.pd = pd
	err := qp.configure(config)
	if err == nil {
		parents := []*lifetime{&pd.life, &qp.send.cq.life, &qp.recv.cq.life}
		if config.SRQ != nil {
			parents = append(parents, &config.SRQ.life)
		}
		err = use(func() error { return qp.create(parents) }, parents...)
	}
	if err != nil {
		return nil, pd.context.failure(fmt.Sprintf("create a QP (%s)", config.Type), err)
	}
	return qp, nil
}

func newQP(c *Context) *QP {
	return &QP{context: c, psn: rand.Uint32N(max24Bits + 1)} // tells one connection from the last, and is no secret
}

// queueSize applies the defaults to one queue's depth and list length.
func queueSize(depth, sge int) (int, int) {
	if depth < 0 {
		return 0, 0
	}
	return cmp.Or(depth, 64), cmp.Or(sge, 1)
}

func (qp *QP) configure(config QPConfig) error {
	c := qp.context
	switch {
	case config.Type == XRCTarget:
		return invalid("XRCDomain.CreateQP makes those")
	case config.Type > XRCTarget:
		return errors.ErrUnsupported
	case config.Type == XRC && !c.attr.XRC:
		return errNoXRC
	case config.SendCQ == nil:
		return invalid("SendCQ is required")
	case config.Type == XRC && config.SRQ != nil:
		return invalid("it only sends, and so takes no SRQ")
	case config.SRQ != nil && config.SRQ.xrcCQ != nil:
		return invalid("an XRC SRQ is fed only by its domain's targets")
	case config.Type == XRC:
		config.RecvCQ, config.RecvDepth = nil, -1
	}
	config.RecvCQ = cmp.Or(config.RecvCQ, config.SendCQ)
	if config.SRQ != nil {
		if err := c.owns("SRQ", config.SRQ.pd.context); err != nil {
			return err
		}
		config.RecvDepth = -1
	}
	config.SendDepth, config.SendSGE = queueSize(config.SendDepth, config.SendSGE)
	config.RecvDepth, config.RecvSGE = queueSize(config.RecvDepth, config.RecvSGE)
	qp.config = config
	qp.send.cq = config.SendCQ
	qp.recv.cq = config.RecvCQ
	return cmp.Or(
		c.owns("SendCQ", config.SendCQ.context), c.owns("RecvCQ", config.RecvCQ.context),
		inRange("SendDepth", config.SendDepth, 0, c.attr.MaxQPDepth), inRange("RecvDepth", config.RecvDepth, 0, c.attr.MaxQPDepth),
		inRange("SendSGE", config.SendSGE, 0, c.attr.MaxSGE), inRange("RecvSGE", config.RecvSGE, 0, c.attr.MaxSGE),
		inRange("InlineSize", config.InlineSize, 0, 1<<16))
}

func (qp *QP) create(parents []*lifetime) (err error) {
	c, config := qp.context, &qp.config
	qp.id = c.events.newID()
	request := ioctl.QPRequest{
		UserHandle: qp.id, Type: kernelQPTypes[config.Type], PD: qp.pd.handle, SignalAll: config.SignalAll,
		SendCQ: config.SendCQ.driver.Handle(), RecvCQ: config.RecvCQ.driver.Handle(),
		Cap: abi.QPCap{
			MaxSendWR: uint32(config.SendDepth), MaxRecvWR: uint32(config.RecvDepth),
			MaxSendSGE: uint32(config.SendSGE), MaxRecvSGE: uint32(config.RecvSGE), MaxInlineData: uint32(config.InlineSize),
		},
	}
	var shared provider.SRQ
	if config.SRQ != nil {
		if err := config.SRQ.attach(config.RecvCQ); err != nil {
			return err
		}
		shared = config.SRQ.driver
		request.SRQ, request.HasSRQ = shared.Handle(), true
	}
	if qp.driver, err = c.driver.CreateQP(request, config.SendCQ.driver, config.RecvCQ.driver, shared); err != nil {
		if config.SRQ != nil {
			config.SRQ.detach(config.RecvCQ)
		}
		return explainCreateQP(err, config)
	}
	c.closingQPs.waitFor(qp.Number())
	granted := qp.driver.Cap()
	config.SendDepth = int(granted.MaxSendWR)
	config.SendSGE = int(granted.MaxSendSGE)
	config.InlineSize = int(granted.MaxInlineData)
	if config.SRQ == nil {
		config.RecvDepth, config.RecvSGE = int(granted.MaxRecvWR), int(granted.MaxRecvSGE)
	}
	qp.rules = newSendRules(c, config)
	qp.start(StateReset, parents...)
	return nil
}

// start makes a queue pair that the driver has created ready for use.
func (qp *QP) start(state QPState, parents ...*lifetime) {
	qp.setStateLocked(state) // nobody else has it yet
	qp.life.rank, qp.life.release = rankQP, qp.release
	qp.context.events.register(qp.id, Event{QP: qp})
	qp.life.dependOn(parents...)
}

func explainCreateQP(err error, config *QPConfig) error {
	if errors.Is(err, unix.EPERM) && config.Type == RawPacket {
		return fmt.Errorf("%w: raw packets need CAP_NET_RAW", err)
	}
	return explainRings(err)
}

// lockQueues stops all posting and, with polling set, all polling too.
func (qp *QP) lockQueues(polling bool) (unlock func()) {
	locks := []*sync.Mutex{&qp.send.mu, &qp.recv.mu}
	switch sends, recvs := qp.send.cq, qp.recv.cq; {
	case !polling, sends == nil:
	case sends == recvs:
		locks = append(locks, &sends.mu)
	case sends.id < recvs.id:
		locks = append(locks, &sends.mu, &recvs.mu)
	default:
		locks = append(locks, &recvs.mu, &sends.mu)
	}
	for _, lock := range locks {
		lock.Lock()
	}
	return func() {
		for _, lock := range locks {
			lock.Unlock()
		}
	}
}

// setStateLocked needs the locks of both queues.
func (qp *QP) setStateLocked(state QPState) {
	qp.state = state
	qp.send.refusal = nil
	qp.recv.refusal = nil
	if state < StateRTS {
		qp.send.refusal = fmt.Errorf("%w: it is in %s, and sends need RTS", ErrState, state)
	}
	switch {
	case qp.config.Type == XRCTarget:
		qp.send.refusal = invalid("an XRC target doesn't send")
		qp.recv.refusal = invalid("it receives through its domain's SRQs, so post there")
	case qp.config.Type == XRC:
		qp.recv.refusal = invalid("an XRC queue pair only sends")
	case qp.config.SRQ != nil:
		qp.recv.refusal = invalid("it receives through an SRQ, so post there")
	case state == StateReset:
		qp.recv.refusal = fmt.Errorf("%w: it is in RESET, and receives need INIT or later", ErrState)
	}
}

func (qp *QP) failure(verb string, err error) error {
	if err == nil {
		return nil
	}
	return qp.context.failure(fmt.Sprintf("%s QP %d", verb, qp.Number()), err)
}

// Number returns the QP number, by which peers and completions name it.
func (qp *QP) Number() uint32 { return qp.driver.Number() }

// PD returns the queue pair's protection domain, or nil for an XRC target.
func (qp *QP) PD() *PD { return qp.pd }

// Config returns the settings in effect. The sizes are what the device granted,
// which may be more than was asked for; an unused queue has a depth of 0.
func (qp *QP) Config() QPConfig { return qp.config }
