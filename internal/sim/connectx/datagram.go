package connectx

import (
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

const (
	addressSize  = 48 // of the address vector in a WQE
	grhSize      = 40
	maxGroupSize = 240
)

// address points a datagram where an address vector says.
func (q *qp) address(p *frame.Packet, av []byte) error {
	const useOwnQKey = 1 << 31
	global := ifc.AVGRHGIDFl.Get32(av)
	p.Route = frame.Route{
		DestMAC:     frame.MAC(ifc.AVRMAC.From(av)),
		Destination: frame.GID(ifc.AVRGID.From(av)),
		TOS:         uint8(ifc.AVTClass.Get(av)),
		HopLimit:    uint8(ifc.AVHopLimit.Get(av)),
		FlowLabel:   global & 0xfffff,
		SourcePort:  uint16(ifc.AVUDPSport.Get(av)),
	}
	p.DestQP, p.SourceQP = ifc.AVDQPDCT.Get32(av)&mask24, q.number
	if q.kind == ifc.ServiceQP1 {
		p.SourceQP = gsiQP
	}
	p.QKey = uint32(ifc.AVKey.Get(av) >> 32)
	if p.QKey&useOwnQKey != 0 {
		p.QKey = q.get(ifc.QPCQKey)
	}
	priority := ifc.AVStatRateSL.Get32(av) >> 1 & 7
	return q.card.setSource(&p.Route, global>>20&0xff, priority)
}

func (q *qp) receiveDatagram(p *frame.Packet) {
	if p.Op != frame.SendOnly && p.Op != frame.SendOnlyImm || p.QKey != q.get(ifc.QPCQKey) {
		return
	}
	r := q.takeReceive(q.srq)
	if r == nil {
		return
	}
	// An IPv4 header goes at the end of the room for a GRH.
	if f := r.append(slices.Concat(make([]byte, grhSize-len(p.NetworkHeader)), p.NetworkHeader, p.Payload)); f != nil {
		r.fail(f)
		q.enterError()
		return
	}
	e := completion{kind: ifc.KindRespSend, solicited: p.Solicited}
	switch {
	case p.Op.Is(frame.Imm):
		e.kind = ifc.KindRespSendImm
		e.set(ifc.CQE64Immediate, p.Imm)
	case q.kind == ifc.ServiceQP1:
		e.set(ifc.CQE64PKey, defaultPKey)
	}
	const hasGRH = 1 << 28
	e.set(ifc.CQE64FlagsRQPN, hasGRH|headerType(p)<<24|p.SourceQP&mask24)
	e.setTag(p.Tag)
	r.succeed(&e)
}

func headerType(p *frame.Packet) uint32 {
	switch {
	case p.V1:
		return ifc.HeaderTypeGRH
	case p.IsIPv4():
		return ifc.HeaderTypeIPv4
	}
	return ifc.HeaderTypeIPv6
}

// setTag tells the driver of a VLAN tag that is not in the data.
func (e *completion) setTag(tag frame.Tag) {
	if tag.Present {
		e.set(ifc.CQE64L4L3HdrType, ifc.CQE64L4L3HdrType.Get32(e.bytes[:])|1)
		e.set(ifc.CQE64VLANInfo, uint32(tag.Control))
	}
}

// loopBack gives a multicast packet to the members of its group on the sender's card.
func (q *qp) loopBack(sent *frame.Packet) {
	headers, _ := frame.Parse(sent.Frame())
	if p, ok := headers.RoCE(); ok {
		q.card.rack.later(func() { q.card.receiveMulticast(p, q) })
	}
}

func (c *Card) receiveMulticast(p *frame.Packet, sender *qp) {
	for _, q := range c.groups[p.Destination] {
		if q != sender || q.get(ifc.QPCBlockLBMC) == 0 {
			q.receive(p)
		}
	}
}

func (c *Card) attach(in, _ []byte) error {
	group := frame.GID(ifc.AttachToMCGInMulticastGID.Copy(in))
	q, err := findQueue[*qp](c, numberIn.Get32(in))
	switch {
	case err != nil || slices.Contains(c.groups[group], q):
		return err
	case q.service != frame.UD:
		return refuse(ifc.StatusBadParamErr, "QP %#x is not UD", q.number)
	case len(c.groups[group]) == maxGroupSize:
		return refuse(ifc.StatusLimErr, "the group is full")
	}
	c.groups[group] = append(c.groups[group], q)
	return nil
}

func (c *Card) detach(in, _ []byte) error {
	group := frame.GID(ifc.AttachToMCGInMulticastGID.Copy(in))
	i := slices.Index(c.groups[group], c.qpFor(numberIn.Get32(in)))
	if i < 0 {
		return refuse(ifc.StatusBadResErr, "the QP is not in the group")
	}
	c.groups[group] = slices.Delete(c.groups[group], i, i+1)
	if len(c.groups[group]) == 0 {
		delete(c.groups, group)
	}
	return nil
}
