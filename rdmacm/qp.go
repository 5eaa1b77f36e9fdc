package rdmacm

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/uverbs"
)

// QPAttr returns the arguments of the [uverbs.QP.Modify] that takes the id's
// queue pair to a state. An RC queue pair goes to INIT before Connect, and
// to INIT (again), RTR and RTS on a request or a response.
//
// They are the kernel's values, but for a RNRTimer of 640 µs in place of 655 ms.
// On a request, the two depths and the MTU are the peer's wishes.
func (id *ID) QPAttr(state uverbs.QPState) (uverbs.QPAttr, uverbs.AttrMask, error) {
	if id.space == UDP && state != uverbs.StateInit { // the kernel knows only that step
		mask := uverbs.AttrState
		if state == uverbs.StateRTS {
			mask |= uverbs.AttrSendPSN
		}
		return uverbs.QPAttr{State: state}, mask, nil
	}
	raw, err := id.kernel.QPAttr(uint32(state))
	if err != nil {
		return uverbs.QPAttr{}, 0, explain(stepQPAttr, err)
	}
	const rnrTimer640us, psnMask = 12, 1<<24 - 1
	return uverbs.QPAttr{
		State: state, Access: uverbs.Access(raw.QPAccessFlags) & (uverbs.RemoteWrite | uverbs.RemoteRead | uverbs.RemoteAtomic),
		PKeyIndex: raw.PKeyIndex, Port: int(raw.PortNum), QKey: raw.QKey, Path: pathOf(&raw.AHAttr), MTU: mtuOfCode(uint8(raw.PathMTU)),
		Timeout: raw.Timeout, Retries: raw.RetryCnt, RNRRetries: raw.RNRRetry, RNRTimer: rnrTimer640us,
		RecvPSN: raw.RQPSN & psnMask, SendPSN: raw.SQPSN & psnMask, DestQPN: raw.DestQPNum,
		InitiatorDepth: raw.MaxRdAtomic, ResponderResources: raw.MaxDestRdAtomic,
		AltPath: pathOf(&raw.AltAHAttr), AltPKeyIndex: raw.AltPKeyIndex, AltTimeout: raw.AltTimeout, MigrationState: uint8(raw.PathMigState),
	}, uverbs.AttrMask(raw.QPAttrMask), nil
}

func pathOf(raw *abi.AHAttr) uverbs.Path {
	return uverbs.Path{
		Port: int(raw.PortNum), LID: raw.DLID, SL: raw.SL, SourcePathBits: raw.SrcPathBits, StaticRate: raw.StaticRate,
		Global: raw.IsGlobal != 0, GID: raw.GRH.DGID, SourceGIDIndex: raw.GRH.SGIDIndex,
		FlowLabel: raw.GRH.FlowLabel, HopLimit: raw.GRH.HopLimit, TrafficClass: raw.GRH.TrafficClass,
	}
}

func (s PortSpace) qpType() uverbs.QPType {
	if s == UDP {
		return uverbs.UD
	}
	return uverbs.RC
}

// Attach makes qp the connection's queue pair. It must be made from Context and
// be in RESET: RC in the TCP port space and UD in the UDP one. Afterwards
// receives may be posted to it.
func (c *Conn) Attach(qp *uverbs.QP) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.opError("attach a queue pair to", c.attachLocked(qp))
}

func (c *Conn) attachLocked(qp *uverbs.QP) error {
	if err := c.vacantLocked(); err != nil {
		return err
	}
	want, states := c.config.PortSpace.qpType(), []uverbs.QPState{uverbs.StateInit}
	switch {
	case qp.PD().Context() != c.Context():
		return errors.New("it was not made from this connection's Context")
	case qp.Config().Type != want:
		return fmt.Errorf("it is %s, but the port space needs %s", qp.Config().Type, want)
	case want == uverbs.UD:
		states = append(states, uverbs.StateRTR, uverbs.StateRTS)
	}
	for _, state := range states {
		attr, mask, err := c.id.QPAttr(state)
		if err != nil {
			return blamePeer(err)
		}
		if err := qp.Modify(attr, mask); err != nil {
			return err
		}
	}
	c.qp = qp
	return nil
}

func (c *Conn) vacantLocked() error {
	if err := c.usableLocked(); err != nil || c.qp == nil {
		return err
	}
	return errors.New("it has one already")
}

// CreateQP is like Attach, with a new queue pair in a PD of its own. Both its
// queues complete on a new CQ that has room for them. Close closes all three.
func (c *Conn) CreateQP(config uverbs.QPConfig) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.vacantLocked()
	if err == nil {
		if err = c.createQPLocked(config); err != nil {
			err = errors.Join(err, c.closeOwned())
			c.pd, c.cq = nil, nil
		}
	}
	return c.opError("create a queue pair for", err)
}

func (c *Conn) createQPLocked(config uverbs.QPConfig) (err error) {
	if config.SendCQ != nil || config.RecvCQ != nil || config.SRQ != nil {
		return errors.New("to bring your own CQ or SRQ, make the queue pair yourself and call Attach")
	}
	const defaultDepth = 64
	config.SendDepth, config.RecvDepth = cmp.Or(config.SendDepth, defaultDepth), cmp.Or(config.RecvDepth, defaultDepth)
	if c.pd, err = c.Context().AllocPD(); err != nil {
		return err
	}
	if c.cq, err = c.Context().CreateCQ(uverbs.CQConfig{Entries: max(config.SendDepth, 0) + max(config.RecvDepth, 0)}); err != nil {
		return err
	}
	config.Type, config.SendCQ = c.config.PortSpace.qpType(), c.cq
	qp, err := c.pd.CreateQP(config)
	if err != nil {
		return err
	}
	return c.attachLocked(qp)
}

// closeOwned closes what CreateQP made. The queue pair goes with its PD.
func (c *Conn) closeOwned() (err error) {
	if c.pd != nil {
		err = c.pd.Close()
	}
	if c.cq != nil {
		err = errors.Join(err, c.cq.Close())
	}
	return err
}

// prepare is what Dial and Listener.Accept do before the handshake.
func (c *Conn) prepare() error {
	if err := c.CreateQP(c.config.QP); err != nil || c.config.Prepare == nil {
		return err
	}
	return c.opError("prepare", c.config.Prepare(c))
}

// offer returns what this end would like.
func (c *Conn) offer(qp *uverbs.QP, data []byte) ConnParam {
	limits := c.Context().Attr()
	return ConnParam{
		Data: data, QPN: qp.Number(), SRQ: qp.Config().SRQ != nil, FlowControl: true,
		ResponderResources: uint8(min(c.config.ReadDepth, limits.MaxResponderResources)),
		InitiatorDepth:     uint8(min(c.config.ReadDepth, limits.MaxInitiatorDepth)),
		Retries:            uint8(c.config.Retries), RNRRetries: uint8(c.config.RNRRetries),
	}
}

// terms are what the two ends of an RC connection agreed on.
type terms struct {
	mtu               uverbs.MTU
	lowered           bool // mtu is less than the dialer asked for
	readDepth         int
	tos, serviceLevel uint8
}

// ready takes an RC queue pair to RTS, with an MTU of at most limit if that is valid.
func (c *Conn) ready(qp *uverbs.QP, param ConnParam, limit uverbs.MTU) (terms, error) {
	agreed := terms{readDepth: int(param.InitiatorDepth)}
	// INIT comes again, since only now does the kernel grant remote access.
	for state := uverbs.StateInit; state <= uverbs.StateRTS; state++ {
		attr, mask, err := c.id.QPAttr(state)
		if err != nil {
			return terms{}, blamePeer(err)
		}
		if mask&uverbs.AttrMTU != 0 {
			agreed.lowered = limit.Valid() && limit < attr.MTU
			if agreed.lowered {
				attr.MTU = limit
			}
			agreed.mtu = attr.MTU
		}
		if mask&uverbs.AttrPath != 0 {
			c.config.classify(&attr.Path)
			agreed.tos = attr.Path.TrafficClass
			agreed.serviceLevel = attr.Path.SL
		}
		if param.ResponderResources == 0 {
			attr.Access &= uverbs.RemoteWrite
		}
		attr.ResponderResources = param.ResponderResources
		attr.InitiatorDepth = param.InitiatorDepth
		attr.Retries = param.Retries
		if err := qp.Modify(attr, mask); err != nil {
			return terms{}, err
		}
	}
	return agreed, nil
}
