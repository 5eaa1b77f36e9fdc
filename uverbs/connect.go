package uverbs

import (
	"cmp"
	"math"
	"time"
)

// Endpoint is what one end of a connection tells the other. It can travel as
// JSON.
type Endpoint struct {
	QPN uint32 `json:"qpn"`
	// PSN is the first packet sequence number that this end sends.
	PSN uint32 `json:"psn"`
	GID GID    `json:"gid"`
	LID uint16 `json:"lid"`
	// MTU is the largest that this end takes, or 0 if a peer didn't say.
	MTU MTU `json:"mtu"`
	// ReadDepth is the most reads and atomics in flight, each way, that this
	// end takes. A peer that didn't say is taken to mean 1.
	ReadDepth uint8 `json:"read_depth"`

	// The peer doesn't need these.
	Port      int     `json:"port"`
	GIDType   GIDType `json:"gid_type"`
	Interface int     `json:"-"`
}

// Endpoint describes the queue pair at an address of its device, with a random
// PSN. Change the PSN, or lower the MTU or ReadDepth, before using it if a
// peer's protocol fixes them.
func (qp *QP) Endpoint(address Address) Endpoint {
	attr := &qp.context.attr
	return Endpoint{
		QPN: qp.Number(), PSN: qp.psn, GID: address.GID, LID: address.LID, MTU: address.MTU,
		ReadDepth: uint8(min(attr.MaxInitiatorDepth, attr.MaxResponderResources, math.MaxUint8)),
		Port:      address.Port, GIDType: address.GIDType, Interface: address.Interface,
	}
}

// ConnectConfig holds the settings of [QP.Connect]. The zero value suits most.
type ConnectConfig struct {
	// Access holds the remote operations to serve. The default is all, so that
	// each region's own access decides. LocalWrite alone means none.
	Access Access
	// Timeout is the wait for an acknowledgement, rounded up to 4.096 µs times
	// a power of two. The default is 67 ms.
	Timeout time.Duration
	// Retries is how often a packet is sent again, up to 7, which Soft-RoCE
	// takes for endless. The default is 6; negative means none.
	Retries int
	// RNRRetries is how often a send is tried again while the peer has no
	// receive. The default is 7, which is endless; negative means none.
	RNRRetries int
	// QKey is what datagrams to a UD queue pair must carry.
	QKey      uint32
	PKeyIndex uint16

	// These are as in Path. HopLimit defaults to 64.
	FlowLabel                  uint32
	SL, HopLimit, TrafficClass uint8
}

// Connect takes the queue pair from RESET to RTS, so that it talks to the peer.
// Both ends come to the smaller MTU and read depth. UD and raw packet queue
// pairs have no one peer, and ignore that argument.
//
// Post receives before telling the peer to send. If Connect fails, the queue
// pair is back in RESET.
func (qp *QP) Connect(local, peer Endpoint, config ConnectConfig) error {
	attr, err := qp.connectAttr(local, peer, &config)
	if err != nil {
		return err
	}
	return qp.failure("connect", use(func() error {
		qp.control.Lock()
		defer qp.control.Unlock()
		if qp.state != StateReset {
			return &TransitionError{Type: qp.config.Type, From: qp.state, To: StateRTS, Err: invalid("Connect starts from RESET")}
		}
		for from := StateReset; from < StateRTS; from++ {
			attr.State = from + 1
			if err := qp.modifyLocked(attr, AttrState|transitions[[2]QPState{from, attr.State}][qp.config.Type].required); err != nil {
				_ = qp.modifyLocked(QPAttr{State: StateReset}, AttrState) // the first error is the one to tell
				return err
			}
		}
		return nil
	}, &qp.life))
}

func (qp *QP) connectAttr(local, peer Endpoint, config *ConnectConfig) (QPAttr, error) {
	c := qp.context
	if err := cmp.Or(inRange("Retries", max(config.Retries, 0), 0, 7), inRange("RNRRetries", max(config.RNRRetries, 0), 0, 7)); err != nil {
		return QPAttr{}, qp.failure("connect", err)
	}
	const rnrTimer640us = 12
	depth := min(local.ReadDepth, max(peer.ReadDepth, 1))
	attr := QPAttr{
		Port: local.Port, PKeyIndex: config.PKeyIndex, QKey: config.QKey, SendPSN: local.PSN,
		Access:  cmp.Or(config.Access, remoteAccess) & remoteAccess,
		DestQPN: peer.QPN, RecvPSN: peer.PSN, MTU: min(local.MTU, cmp.Or(peer.MTU, local.MTU)),
		InitiatorDepth: depth, ResponderResources: depth, RNRTimer: rnrTimer640us, Timeout: timeoutExponent(config.Timeout),
		Retries: uint8(max(cmp.Or(config.Retries, 6), 0)), RNRRetries: uint8(max(cmp.Or(config.RNRRetries, 7), 0)),
	}
	if !c.attr.Atomics {
		attr.Access &^= RemoteAtomic
	}
	switch qp.config.Type {
	case RC, XRC, XRCTarget:
	case UC:
		attr.Access &= RemoteWrite
	default:
		return attr, nil
	}
	path, err := c.PathTo(local, peer)
	path.SL = config.SL
	if path.Global {
		path.FlowLabel = config.FlowLabel
		path.TrafficClass = config.TrafficClass
		path.HopLimit = cmp.Or(config.HopLimit, path.HopLimit)
	}
	attr.Path = path
	return attr, err
}

func timeoutExponent(timeout time.Duration) uint8 {
	if timeout <= 0 {
		return 14
	}
	exponent := uint8(1)
	for exponent < 31 && 4096*time.Nanosecond<<exponent < timeout {
		exponent++
	}
	return exponent
}
