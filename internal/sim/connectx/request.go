package connectx

import (
	"errors"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

// A request is a WQE that goes on the wire.
type request struct {
	*wqe
	traits     frame.Traits
	packet     frame.Packet // what all its packets share
	list       list
	length     uint64
	first, end uint64 // its PSNs
}

// fetches reports whether the request completes with an answer, rather than an acknowledgement.
func (r *request) fetches() bool { return r.traits&(frame.Read|frame.Atomic) != 0 }

var requestTraits = map[uint32]frame.Traits{
	ifc.OpcodeSend:         frame.Send,
	ifc.OpcodeSendImm:      frame.Send | frame.Imm,
	ifc.OpcodeSendInval:    frame.Send | frame.Invalidate,
	ifc.OpcodeRDMAWrite:    frame.Write,
	ifc.OpcodeRDMAWriteImm: frame.Write | frame.Imm,
	ifc.OpcodeRDMARead:     frame.Read,
	ifc.OpcodeAtomicCS:     frame.Atomic,
	ifc.OpcodeAtomicFA:     frame.Atomic,
}

// forbidden is what each service can't do.
var forbidden = map[frame.Service]frame.Traits{
	frame.UC: frame.Read | frame.Atomic | frame.Invalidate,
	frame.UD: frame.Read | frame.Atomic | frame.Invalidate | frame.Write,
}

const (
	atomicSize  = 8
	maxDatagram = 4096
)

func (q *qp) parseRequest(w *wqe) (*request, *fault) {
	r := &request{wqe: w, traits: requestTraits[w.opcode()]}
	rest, err := q.parseHeaders(r)
	if err == nil {
		r.list, err = parseGatherList(rest)
	}
	if err == nil && r.fetches() && slices.ContainsFunc(r.list, func(s segment) bool { return s.inline != nil }) {
		err = errors.New("a Read or an atomic has inline data")
	}
	if err != nil {
		return nil, &fault{ifc.SyndromeLocalQPOpErr, err}
	}
	r.length = r.list.length()
	if r.length > 1<<logMaxMessage || q.service == frame.UD && r.length > maxDatagram || r.traits == frame.Atomic && r.length != atomicSize {
		return nil, &fault{ifc.SyndromeLocalLengthErr, fmt.Errorf("it can't have %d bytes", r.length)}
	}
	a := q.access()
	if r.fetches() {
		a.right = ifc.MKCLW
	}
	if err := q.card.authorizeList(r.list, a); err != nil {
		return nil, &fault{ifc.SyndromeLocalProtErr, err}
	}
	return r, nil
}

// parseHeaders reads the segments before the data, and returns those after.
func (q *qp) parseHeaders(r *request) (rest []byte, err error) {
	if r.traits == 0 || r.traits&forbidden[q.service] != 0 {
		return nil, fmt.Errorf("this type of QP has no opcode %#x", r.opcode())
	}
	rest = r.body()
	next := func(size int) []byte {
		if len(rest) < size {
			err = errors.New("the WQE is too short for its opcode")
			return make([]byte, size)
		}
		taken := rest[:size]
		rest = rest[size:]
		return taken
	}
	p := &r.packet
	*p = frame.Packet{Route: q.route, Service: q.service, DestQP: q.get(ifc.QPCRemoteQPN), Imm: ifc.WQECtrlSegImm.Get32(r.bytes)}
	if q.service == frame.UD {
		if err := q.address(p, next(addressSize)); err != nil {
			return nil, err
		}
	}
	if q.service == frame.XRC {
		p.SRQ = ifc.WQEXRCSegXRCSRQN.Get32(next(segmentSize))
	}
	if r.traits&frame.Send == 0 {
		remote := next(segmentSize)
		p.Addr, p.RKey = ifc.WQERAddrSegRAddr.Get(remote), ifc.WQERAddrSegRKey.Get32(remote)
	}
	if r.traits == frame.Atomic {
		operands := next(segmentSize)
		p.SwapAdd, p.Compare = ifc.WQEAtomicSegSwapAdd.Get(operands), ifc.WQEAtomicSegCompare.Get(operands)
	}
	return rest, err
}
