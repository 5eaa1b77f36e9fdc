package connectx

import (
	"encoding/binary"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

// This file has the responder's side of Reads and atomics.

// maxAnswers bounds the packets that one Read request is answered with. Only a
// peer of another make asks for more, and it asks again for the rest.
const maxAnswers = 1024

func (q *qp) serveRead(p *frame.Packet) *rejection {
	_, a, rejected := q.destination(p)
	if rejected != nil {
		return rejected
	}
	a.right = ifc.MKCRR
	source := segment{key: p.RKey, addr: p.Addr, length: uint64(p.Length)}
	if source.length > 1<<logMaxMessage {
		return invalid("a Read asks for %d bytes", source.length)
	}
	if rejected := q.authorizeRemote(source, ifc.QPCRRE, a); rejected != nil {
		return rejected
	}
	count := q.packets(source.length)
	for i := range min(count, maxAnswers) {
		offset := i * q.mtu()
		data, err := q.card.gather(list{source}, a, offset, min(q.mtu(), source.length-offset))
		if err != nil {
			return &rejection{frame.NakAccess, err}
		}
		op := frame.OpOf(frame.Response|frame.Read, i == 0, i == count-1)
		q.answer(frame.Packet{Op: op, PSN: p.PSN + uint32(i), Syndrome: frame.Acknowledged, Payload: data})
	}
	return nil
}

type atomicResult struct {
	psn      uint32
	original uint64
}

// serveAtomic is atomic among the card's operations, but not with the guest's CPUs.
func (q *qp) serveAtomic(p *frame.Packet) *rejection {
	_, a, rejected := q.destination(p)
	if rejected != nil {
		return rejected
	}
	if p.Addr%atomicSize != 0 {
		return invalid("an atomic's address %#x is not aligned", p.Addr)
	}
	a.right = ifc.MKCA
	target := segment{key: p.RKey, addr: p.Addr, length: atomicSize}
	if rejected := q.authorizeRemote(target, ifc.QPCRAE, a); rejected != nil {
		return rejected
	}
	old, err := q.card.gather(list{target}, a, 0, atomicSize)
	if err != nil {
		return &rejection{frame.NakAccess, err}
	}
	original := binary.LittleEndian.Uint64(old)
	value := p.SwapAdd
	if p.Op == frame.FetchAdd {
		value += original
	}
	if p.Op == frame.FetchAdd || original == p.Compare {
		if err := q.card.scatter(list{target}, a, 0, binary.LittleEndian.AppendUint64(nil, value)); err != nil {
			return &rejection{frame.NakAccess, err}
		}
	}
	if len(q.atomics) == 1<<logMaxReads {
		q.atomics = q.atomics[1:]
	}
	q.atomics = append(q.atomics, atomicResult{p.PSN, original})
	q.repeatAtomic(p)
	return nil
}

func (q *qp) repeatAtomic(p *frame.Packet) {
	for i := len(q.atomics) - 1; i >= 0; i-- {
		if q.atomics[i].psn == p.PSN {
			q.answer(frame.Packet{Op: frame.AtomicAck, PSN: p.PSN, Syndrome: frame.Acknowledged, Original: q.atomics[i].original})
			return
		}
	}
}
