package mlx5test

import (
	"slices"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

func (q *qp) isListening() bool { return q.attr.QPState >= abi.QPSRTR && q.attr.QPState != abi.QPSErr }

// hasReceive reports whether the record counts a receive that is still unused.
func (q *qp) hasReceive() bool {
	if q.srq != nil {
		return q.srq.posted() > 0
	}
	posted, slots := int(uint16(q.record.load(mlx5abi.RecordRecv))-q.recvNext), len(q.recvRing)/q.recvStride
	if posted > slots {
		q.card.fault("QP %#x has %d receives in %d slots", q.number, posted, slots)
		q.recvNext += uint16(posted)
		return false
	}
	return posted > 0
}

func (q *qp) takeReceive() (counter uint16, list []byte) {
	if q.srq != nil {
		return q.srq.take()
	}
	q.recvNext++
	return q.recvNext - 1, q.recvRing[int(q.recvNext-1)*q.recvStride%len(q.recvRing):][:q.recvStride]
}

// receive uses up a receive for a message, and completes it with what describe
// adds. If that fails, so does the queue pair, and the result is the syndrome.
func (q *qp) receive(kind uint8, message buffers, solicited bool, describe func(*mlx5abi.CQE)) outcome {
	counter, list := q.takeReceive()
	into, result := q.scatterList(list, message.length())
	if result != success {
		q.fail()
		q.recvCQ.push(q.failure(mlx5abi.CQERespErr, counter, uint8(result)), true)
		return result
	}
	transfer(into, message)
	entry := q.entry(kind, counter, 0)
	entry.ByteCnt.Set(uint32(message.length()))
	describe(&entry)
	q.recvCQ.push(entry, solicited)
	return success
}

// scatterList resolves as many data segments as length needs.
func (q *qp) scatterList(list []byte, length int) (into buffers, result outcome) {
	owner := q.pd
	if q.srq != nil {
		owner = q.srq.pd
	}
	for segment := range slices.Chunk(list, mlx5abi.SegmentSize) {
		data := abi.At[mlx5abi.DataSeg](segment, 0)
		if length <= 0 || data.LKey.Get() == mlx5abi.InvalidLKey {
			break
		}
		mem, ok := q.card.resolveData(owner, data, localWrite)
		if !ok {
			return nil, mlx5abi.SyndromeLocalProt
		}
		into, length = append(into, mem), length-len(mem)
	}
	if length > 0 {
		return nil, mlx5abi.SyndromeLocalLength
	}
	return into, success
}

func (q *qp) flushReceives() (worked bool) {
	for q.attr.QPState == abi.QPSErr && q.srq == nil && q.hasReceive() {
		counter, _ := q.takeReceive()
		q.recvCQ.push(q.failure(mlx5abi.CQERespErr, counter, mlx5abi.SyndromeFlush), true)
		worked = true
	}
	return worked
}
