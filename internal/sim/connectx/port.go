package connectx

import (
	"bytes"
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

// Sizes of frames.
const (
	fcsSize    = 4
	tagSize    = 4
	defaultMTU = 1500 + frame.EthernetSize + tagSize + fcsSize
	maxMTU     = 10000
)

// transmit sends a frame, which it keeps.
func (c *Card) transmit(data []byte) {
	if len(data) < frame.EthernetSize || len(data)+fcsSize > c.mtu {
		return
	}
	to := frame.MAC(data)
	if c.owns(to) {
		c.rack.later(func() { c.dispatch(data) })
		return
	}
	if !c.cableCarries(data) {
		return
	}
	for _, other := range c.rack.cards {
		if !c.switches.UseCable && other.owns(to) {
			c.rack.later(func() { other.arrive(data) })
			return
		}
	}
	c.Cable(data)
}

func (c *Card) owns(mac frame.MAC) bool {
	if mac == c.MAC {
		return true
	}
	for _, entry := range c.gids {
		if entry.mac == mac {
			return true
		}
	}
	return false
}

func (c *Card) cableCarries(data []byte) bool {
	mtu := int(c.switches.CableMTU)
	return !c.switches.Unplugged && (mtu == 0 || len(data) <= mtu+frame.EthernetSize+tagSize)
}

// Receive gives the card a frame from its cable, which it keeps.
func (c *Card) Receive(data []byte) { c.rack.do(func() { c.arrive(data) }) }

func (c *Card) arrive(data []byte) {
	if c.cableCarries(data) && len(data)+fcsSize <= c.mtu {
		c.dispatch(data)
	}
}

// dispatch hands a frame to a queue pair if it is RoCE, and else to the flow tables.
func (c *Card) dispatch(data []byte) {
	headers, ok := frame.Parse(data)
	if !ok {
		return
	}
	packet, isRoCE := headers.RoCE()
	switch {
	case !isRoCE:
		c.steer(data, &headers)
	case packet.DestMAC.IsMulticast():
		c.receiveMulticast(packet, nil)
	case c.isAddressedBy(packet):
		if q := c.qpFor(packet.DestQP); q != nil {
			q.receive(packet)
		}
	}
}

// The versions of RoCE, as the GID table numbers them.
const (
	roceV1 = 0
	roceV2 = 2
)

type gidEntry struct {
	gid frame.GID
	mac frame.MAC
	tag frame.Tag
	v1  bool
}

func (c *Card) isAddressedBy(p *frame.Packet) bool {
	for _, entry := range c.gids {
		if entry.gid == p.Destination && entry.mac == p.DestMAC && entry.v1 == p.V1 && entry.tag.VLAN() == p.Tag.VLAN() {
			return true
		}
	}
	return false
}

// setSource completes a route with an entry of the GID table.
func (c *Card) setSource(route *frame.Route, index, priority uint32) error {
	entry, ok := c.gids[index]
	if !ok {
		return fmt.Errorf("entry %d of the GID table is empty", index)
	}
	route.Source, route.SourceMAC = entry.gid, entry.mac
	route.V1, route.Tag = entry.v1, entry.tag
	if route.Tag.Present {
		route.Tag.Control |= uint16(priority) << 13
	}
	return nil
}

func (c *Card) setGID(in, _ []byte) error {
	index := ifc.SetRoCEAddressInRoCEAddressIndex.Get32(in)
	if index >= gidTableSize {
		return refuse(ifc.StatusBadParamErr, "the GID table has no entry %d", index)
	}
	address := ifc.SetRoCEAddressInRoCEAddress.Copy(in)
	entry := gidEntry{
		gid: frame.GID(ifc.RoCEAddrLayoutSourceL3Address.From(address)),
		mac: frame.MAC(ifc.RoCEAddrLayoutSourceMAC4732.From(address)),
		v1:  ifc.RoCEAddrLayoutRoCEVersion.Get(address) == roceV1,
	}
	if ifc.RoCEAddrLayoutVLANValid.IsSet(address) {
		entry.tag = frame.Tag{Present: true, Control: uint16(ifc.RoCEAddrLayoutVLANID.Get(address))}
	}
	c.gids[index] = entry
	if entry.gid == (frame.GID{}) {
		delete(c.gids, index)
	}
	return nil
}

const defaultPKey = 0xffff

func queryPKey(_ *Card, _, out []byte) error {
	ifc.QueryHCAVportPKeyOutPKey.Then(ifc.PKeyPKey).Set(out, defaultPKey)
	return nil
}

func (c *Card) queryVport(_, out []byte) error {
	context := ifc.QueryNICVportContextOutNICVportContext.From(out)
	copy(ifc.NICVportContextPermanentAddress.Then(ifc.MACAddressLayoutMACAddr4732).From(context), c.MAC[:])
	guid := be.Uint64(bytes.Join([][]byte{c.MAC[:3], c.MAC[3:]}, []byte{3, 0}))
	ifc.NICVportContextSystemImageGUID.Set(context, guid)
	ifc.NICVportContextNodeGUID.Set(context, guid)
	ifc.NICVportContextPortGUID.Set(context, guid)
	ifc.NICVportContextMTU.Set(context, uint64(c.mtu))
	return nil
}

func (c *Card) queryLink(_, out []byte) error {
	ifc.QueryVportStateOutAdminState.Set(out, 1)
	if !c.switches.Unplugged {
		ifc.QueryVportStateOutState.Set(out, 1)
	}
	return nil
}

func (c *Card) announceLink() {
	var change uint64 = ifc.PortChangeActive
	if c.switches.Unplugged {
		change = ifc.PortChangeDown
	}
	const port = 1
	c.event(ifc.EventPortChange, change, func(data []byte) { ifc.EQEPortStatePort.Set(data, port<<4) })
}

// accessRegister knows the port's MTU, speed and state. Any other register
// reads back what the driver sent.
func (c *Card) accessRegister(in, out []byte) error {
	const write, up, down, speed100G = 0, 1, 2, 1 << 20
	register := ifc.AccessRegisterOutRegisterData.From(out)
	copy(register, ifc.AccessRegisterInRegisterData.From(in))
	switch ifc.AccessRegisterInRegisterID.Get(in) {
	case ifc.RegPMTU:
		if modifierIn.Get(in) == write {
			mtu := ifc.PMTURegAdminMTU.Get(register)
			if mtu > maxMTU {
				return refuse(ifc.StatusBadParamErr, "an MTU of %d is over %d", mtu, maxMTU)
			}
			c.mtu = int(mtu)
		}
		ifc.PMTURegMaxMTU.Set(register, maxMTU)
		ifc.PMTURegAdminMTU.Set(register, uint64(c.mtu))
		ifc.PMTURegOperMTU.Set(register, uint64(c.mtu))
	case ifc.RegPTYS:
		ifc.PTYSRegEthProtoCapability.Set(register, speed100G)
		ifc.PTYSRegEthProtoAdmin.Set(register, speed100G)
		ifc.PTYSRegEthProtoOper.Set(register, speed100G)
	case ifc.RegPAOS:
		ifc.PAOSRegAdminStatus.Set(register, up)
		ifc.PAOSRegOperStatus.Set(register, up)
		if c.switches.Unplugged {
			ifc.PAOSRegOperStatus.Set(register, down)
		}
	}
	return nil
}

// queryCounters gives every counter set the counts of the whole card.
func (c *Card) queryCounters(in, out []byte) error {
	for field, count := range c.counters {
		field.Set32(out, count)
	}
	return c.counterSets.check(ifc.QueryQCounterInCounterSetID.Get32(in))
}
