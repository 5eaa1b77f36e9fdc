package connectx

import (
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

// steering leads a frame from the root table, through the first flow of each
// table that matches it, to the TIRs that name receive queues.
type steering struct {
	tables table[*flowTable]
	root   uint32
}

// A match has a frame's outer headers, or a mask or a value for them.
type match [64]byte

type flow struct {
	index        uint32
	mask, value  match
	unmatchable  bool // it asks for more than outer headers
	destinations []destination
}

type destination struct{ kind, number uint32 }

// The kinds of destination.
const (
	toTable = 1
	toTIR   = 2
)

const maxTableDepth = 64

func (c *Card) steer(data []byte, h *frame.Headers) {
	key := matchOf(h)
	// Tables could lead in a circle.
	pending := []destination{{toTable, c.steering.root}}
	for steps := 0; len(pending) > 0 && steps < maxTableDepth; steps++ {
		next := pending[0]
		pending = pending[1:]
		if t := c.steering.tables.items[next.number]; next.kind == toTable && t != nil {
			pending = append(pending, t.lookUp(&key)...)
		}
		if t := c.tirs.items[next.number]; next.kind == toTIR && t != nil {
			if r, err := findQueue[*ethernetRQ](c, t.queue()); err == nil {
				r.receive(data, h)
			}
		}
	}
}

func (t *flowTable) lookUp(key *match) []destination {
	if i := slices.IndexFunc(t.flows, func(f *flow) bool { return f.matches(key) }); i >= 0 {
		return t.flows[i].destinations
	}
	return t.onMiss
}

func (f *flow) matches(key *match) bool {
	for i, mask := range f.mask {
		if (key[i]^f.value[i])&mask != 0 {
			return false
		}
	}
	return !f.unmatchable
}

func matchOf(h *frame.Headers) (key match) {
	m := key[:]
	copy(ifc.MatchSMAC4716.From(m), h.SourceMAC[:])
	copy(ifc.MatchDMAC4716.From(m), h.DestMAC[:])
	ifc.MatchEtherType.Set(m, uint64(h.EtherType))
	if h.Tag.Present {
		ifc.MatchCVLANTag.Set(m, 1)
		be.PutUint16(ifc.MatchFirstPrio.From(m), h.Tag.Control)
	}
	ifc.MatchIPVersion.Set(m, uint64(h.IPVersion))
	ifc.MatchIPProtocol.Set(m, uint64(h.Protocol))
	ifc.MatchIPDSCP.Set(m, uint64(h.TOS>>2))
	ifc.MatchIPECN.Set(m, uint64(h.TOS))
	ifc.MatchTTLHopLimit.Set(m, uint64(h.HopLimit))
	if h.Fragment {
		ifc.MatchFrag.Set(m, 1)
	}
	// An IPv4 address goes at the end of the room for an IPv6 one.
	copy(ifc.MatchSrcIPv4SrcIPv6.From(m)[16-len(h.Source):], h.Source)
	copy(ifc.MatchDstIPv4DstIPv6.From(m)[16-len(h.Destination):], h.Destination)
	switch {
	case h.Transport == nil:
	case h.Protocol == frame.TCP:
		copy(ifc.MatchTCPSport.From(m), h.Transport[:4])
	default:
		copy(ifc.MatchUDPSport.From(m), h.Transport[:4])
	}
	return key
}

// A tir names one receive queue, or a table of them.
type tir struct {
	direct uint32
	table  *rqt
}

// An rqt is a table of receive queues. The card doesn't hash, so only the first counts.
type rqt struct{ first uint32 }

func (t *tir) queue() uint32 {
	if t.table != nil {
		return t.table.first
	}
	return t.direct
}

func (c *Card) createTIR(in, out []byte) (err error) {
	context := ifc.CreateTIRInCtx.From(in)
	t := &tir{direct: ifc.TIRCInlineRQN.Get32(context)}
	if ifc.TIRCDispType.IsSet(context) {
		t.table, err = c.rqts.find(ifc.TIRCIndirectTable.Get32(context))
	} else {
		_, err = findQueue[*ethernetRQ](c, t.direct)
	}
	if err == nil {
		_, err = c.tirs.add(t, out)
	}
	return err
}

var firstOfRQT = ifc.RQTCRQNum.Then(ifc.RQNumRQNum)

func (c *Card) createRQT(in, out []byte) error {
	_, err := c.rqts.add(&rqt{ifc.CreateRQTInRQTContext.Then(firstOfRQT).Get32(in)}, out)
	return err
}

func (c *Card) modifyRQT(in, _ []byte) error {
	t, err := c.rqts.find(numberIn.Get32(in))
	if err == nil {
		t.first = ifc.ModifyRQTInCtx.Then(firstOfRQT).Get32(in)
	}
	return err
}
