package connectx

import (
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

func path(f ifc.Field) ifc.Field { return ifc.QPCPrimaryAddressPath.Then(f) }

// A transition is a command that takes a QP from one state to another.
type transition struct {
	from, to uint64
	takes    []ifc.Field
}

var transitions = map[uint64]transition{
	ifc.CmdRst2InitQP: {ifc.StateRst, ifc.StateInit, []ifc.Field{
		ifc.QPCPD, ifc.QPCQKey, ifc.QPCRRE, ifc.QPCRWE, ifc.QPCRAE, path(ifc.PathVHCAPortNum), path(ifc.PathPKeyIndex),
	}},
	ifc.CmdInit2InitQP: {ifc.StateInit, ifc.StateInit, nil},
	ifc.CmdInit2RTRQP: {ifc.StateInit, ifc.StateRTR, []ifc.Field{
		ifc.QPCMTU, ifc.QPCLogMsgMax, ifc.QPCRemoteQPN, ifc.QPCNextRcvPSN, ifc.QPCLogRRAMax, ifc.QPCMinRNRNak,
	}},
	ifc.CmdRTR2RTSQP: {ifc.StateRTR, ifc.StateRTS, []ifc.Field{
		ifc.QPCNextSendPSN, ifc.QPCRetryCount, ifc.QPCRNRRetry, ifc.QPCLogSRAMax, path(ifc.PathAckTimeout),
	}},
	ifc.CmdRTS2RTSQP:   {ifc.StateRTS, ifc.StateRTS, nil},
	ifc.CmdSQErr2RTSQP: {ifc.StateSQEr, ifc.StateRTS, nil},
}

// optional are the fields that any transition takes if its mask says so.
var optional = map[uint64]ifc.Field{
	ifc.OptRRE: ifc.QPCRRE, ifc.OptRAE: ifc.QPCRAE, ifc.OptRWE: ifc.QPCRWE, ifc.OptQKey: ifc.QPCQKey,
	ifc.OptRNRTimeout: ifc.QPCMinRNRNak, ifc.OptPKeyIndex: path(ifc.PathPKeyIndex),
}

func (c *Card) modifyQP(in, _ []byte) error {
	q, err := findQueue[*qp](c, numberIn.Get32(in))
	if err != nil {
		return err
	}
	switch opcode := opcodeIn.Get(in); opcode {
	case ifc.Cmd2RstQP:
		q.stop()
	case ifc.Cmd2ErrQP:
		q.enterError()
	default:
		return q.move(transitions[opcode], ifc.Rst2InitQPInQPC.Copy(in), ifc.Rst2InitQPInOptParamMask.Get(in))
	}
	return nil
}

func (q *qp) move(t transition, given []byte, mask uint64) error {
	if q.state != t.from {
		return refuse(ifc.StatusBadQPStateErr, "QP %#x is in state %d, not %d", q.number, q.state, t.from)
	}
	if t.to == ifc.StateRTR && q.service != frame.UD {
		if err := q.connect(given); err != nil {
			return err
		}
	}
	fields := slices.Clone(t.takes)
	for bit, field := range optional {
		if mask&bit != 0 {
			fields = append(fields, field)
		}
	}
	for _, field := range fields {
		field.Set(q.context, field.Get(given))
	}
	q.state = t.to
	switch {
	case t.to == ifc.StateRTR:
		q.expectedPSN = q.get(ifc.QPCNextRcvPSN)
		if q.kind == ifc.ServiceQP1 {
			q.card.gsi = q
		}
	case t.from == ifc.StateRTR:
		q.startAt(uint64(q.get(ifc.QPCNextSendPSN)))
	}
	if q.sq != nil {
		q.sq.schedule()
	}
	return nil
}

// connect takes the path to the peer.
func (q *qp) connect(given []byte) error {
	const mtu256, mtu4096 = 1, 5
	if mtu := ifc.QPCMTU.Get(given); mtu < mtu256 || mtu > mtu4096 {
		return refuse(ifc.StatusBadParamErr, "there is no MTU with the code %d", mtu)
	}
	p := ifc.QPCPrimaryAddressPath.Copy(given)
	route := frame.Route{
		DestMAC:     frame.MAC(ifc.PathRMAC4732.From(p)),
		Destination: frame.GID(ifc.PathRGIDRIP.From(p)),
		TOS:         uint8(ifc.PathTClass.Get(p)),
		HopLimit:    uint8(ifc.PathHopLimit.Get(p)),
		FlowLabel:   ifc.PathFlowLabel.Get32(p),
		SourcePort:  uint16(ifc.PathUDPSPort.Get(p)),
	}
	if err := q.card.setSource(&route, ifc.PathSrcAddrIndex.Get32(p), ifc.PathEthPrio.Get32(p)); err != nil {
		return refuse(ifc.StatusBadParamErr, "%v", err)
	}
	q.route = route
	copy(ifc.QPCPrimaryAddressPath.From(q.context), p)
	return nil
}

func (c *Card) queryQP(in, out []byte) error {
	q, err := findQueue[*qp](c, numberIn.Get32(in))
	if err != nil {
		return err
	}
	context := ifc.QueryQPOutQPC.From(out)
	copy(context, q.context)
	ifc.QPCState.Set(context, q.state)
	ifc.QPCNextSendPSN.Set(context, q.nextPSN)
	ifc.QPCNextRcvPSN.Set32(context, q.expectedPSN)
	return nil
}
