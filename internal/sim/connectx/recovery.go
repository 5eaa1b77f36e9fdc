package connectx

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

// This file has what a reliable requester does with answers, and without them.
// After a loss it sends everything again from the oldest packet without one.

var nakSyndromes = map[uint8]uint32{
	frame.NakInvalidRequest: ifc.SyndromeRemoteInvalReqErr,
	frame.NakAccess:         ifc.SyndromeRemoteAccessErr,
	frame.NakOperation:      ifc.SyndromeRemoteOpErr,
}

func (q *qp) receiveResponse(p *frame.Packet) {
	psn := q.unackedPSN + uint64((p.PSN-uint32(q.unackedPSN))&mask24)
	if psn >= q.nextPSN {
		return // It answers what has been answered.
	}
	// Every answer acknowledges the packets before its own.
	acknowledged := psn
	if p.Op == frame.Ack && p.Syndrome <= frame.Acknowledged {
		acknowledged++
	}
	if !q.acknowledge(acknowledged) {
		q.resendOnce(ifc.CounterImpliedNakSeqErr)
		return
	}
	switch {
	case p.Op != frame.Ack:
		q.placeAnswer(p)
	case p.Syndrome <= frame.Acknowledged:
	case p.Syndrome < 2*frame.NotReady:
		q.pause(p.Syndrome - frame.NotReady)
	case p.Syndrome == frame.NakSequence:
		q.resendOnce(ifc.CounterPacketSeqErr)
	case nakSyndromes[p.Syndrome] != 0:
		q.failOldest(&fault{nakSyndromes[p.Syndrome], errors.New("the peer refused it")})
	}
}

// acknowledge advances to a PSN, and reports whether it got there. It can't pass
// a Read or an atomic whose answer was lost.
func (q *qp) acknowledge(psn uint64) bool {
	reached := psn
	for _, r := range q.inFlight {
		if r.first >= psn {
			break
		}
		if r.fetches() {
			reached = max(r.first, q.unackedPSN)
			break
		}
	}
	q.advanceTo(reached)
	return reached == psn
}

// placeAnswer stores what the oldest request fetched.
func (q *qp) placeAnswer(p *frame.Packet) {
	r := q.inFlight[0]
	offset := (q.unackedPSN - r.first) * q.mtu()
	data := p.Payload
	if p.Op == frame.AtomicAck {
		data = binary.LittleEndian.AppendUint64(nil, p.Original)
	}
	if !r.fetches() || !p.Op.Is(r.traits) || uint64(len(data)) != min(q.mtu(), r.length-offset) {
		q.failOldest(&fault{ifc.SyndromeBadRespErr, fmt.Errorf("its answer has operation %d and %d bytes", p.Op, len(data))})
		return
	}
	if err := q.card.scatter(r.list, q.access().with(ifc.MKCLW), offset, data); err != nil {
		q.failOldest(&fault{ifc.SyndromeLocalProtErr, err})
		return
	}
	q.advanceTo(q.unackedPSN + 1)
}

func (q *qp) goBack() {
	q.sendPSN = q.unackedPSN
	q.fetchEnds = nil
	q.resending = true
	q.deadline = time.Time{}
	q.sq.schedule()
}

// resendOnce ignores further news of the same loss.
func (q *qp) resendOnce(counter ifc.Field) {
	if !q.resending {
		q.retry(counter)
	}
}

func (q *qp) retry(counter ifc.Field) {
	q.card.counters[counter]++
	if q.retries == q.get(ifc.QPCRetryCount) {
		q.failOldest(&fault{ifc.SyndromeTransportRetryExcErr, errors.New("the peer doesn't answer")})
		return
	}
	q.retries++
	q.goBack()
}

// rnrDelays are the pauses that an RNR NAK can ask for, in units of 10 µs.
var rnrDelays = [32]int{
	65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192,
	256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
}

func (q *qp) pause(code uint8) {
	const forever = 7
	if q.paused {
		return
	}
	q.card.counters[ifc.CounterRNRNakRetryErr]++
	if limit := q.get(ifc.QPCRNRRetry); limit != forever && q.rnrRetries == limit {
		q.failOldest(&fault{ifc.SyndromeRNRRetryExcErr, errors.New("the peer has no receive")})
		return
	}
	q.rnrRetries++
	q.retries = 0
	q.goBack()
	q.paused = true
	q.setDeadline(time.Duration(rnrDelays[code]) * 10 * time.Microsecond)
}

// minTimeout is the code of the shortest timeout, 67 ms. Real cards have such a floor too.
const minTimeout = 14

func (q *qp) restartTimeout() {
	q.deadline = time.Time{}
	if code := q.get(path(ifc.PathAckTimeout)); code != 0 && q.unackedPSN < q.sendPSN {
		q.setDeadline(4096 * time.Nanosecond << max(code, minTimeout))
	}
}

func (q *qp) setDeadline(after time.Duration) {
	q.deadline = time.Now().Add(after)
	q.card.rack.watched[q] = true
}

func (q *qp) expire() {
	if !q.paused {
		q.retry(ifc.CounterLocalAckTimeoutErr)
		return
	}
	q.paused = false
	q.goBack()
}
