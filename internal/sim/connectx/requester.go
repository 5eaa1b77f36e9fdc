package connectx

import (
	"slices"
	"sort"
	"time"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

// A requester is the sending side of a QP. It counts packets in 64 bits, and the
// wire has the low 24. Always, unackedPSN <= sendPSN <= nextPSN.
type requester struct {
	route    frame.Route
	held     *wqe       // fetched, and waiting for those before it
	inFlight []*request // oldest first

	unackedPSN uint64   // the oldest packet without an answer
	sendPSN    uint64   // the next to send, or to send again
	nextPSN    uint64   // the first of the next request
	fetchEnds  []uint64 // where each Read or atomic on the wire ends

	deadline            time.Time // of the answer, or of the pause after an RNR NAK
	paused              bool
	resending           bool // since the last progress
	retries, rnrRetries uint32
}

const (
	window    = 64 // packets on the wire without an answer
	ackEvery  = 16
	readChunk = 32 // packets that one Read request asks for
)

func (q *qp) startAt(psn uint64) {
	q.unackedPSN, q.sendPSN = psn, psn
	q.nextPSN = psn
}

func (q *qp) mtu() uint64 {
	if q.service == frame.UD {
		return maxDatagram
	}
	return 128 << q.get(ifc.QPCMTU)
}

// packets returns how many a message takes.
func (q *qp) packets(length uint64) uint64 { return max(1, (length+q.mtu()-1)/q.mtu()) }

func (q *qp) step() bool {
	switch {
	case q.state == ifc.StateErr || q.state == ifc.StateSQEr:
		q.flushSends()
		return false
	case q.state != ifc.StateRTS || q.paused || q.sendPSN-q.unackedPSN >= window:
		return false
	case q.sendPSN == q.nextPSN:
		return q.startNext()
	}
	return q.sendPacket()
}

// startNext starts the next WQE, if there is one and it need not wait.
func (q *qp) startNext() bool {
	if q.held == nil {
		q.held = q.sq.fetch()
	}
	w := q.held
	if w == nil || w.has(flagFence) && slices.ContainsFunc(q.inFlight, (*request).fetches) {
		return false
	}
	f := w.fault
	if f == nil && !w.isNOP() && w.opcode() != ifc.OpcodeUMR {
		var r *request
		r, f = q.parseRequest(w)
		if f == nil {
			q.held = nil
			r.first = q.nextPSN
			r.end = r.first + q.packets(r.length)
			q.nextPSN = r.end
			q.inFlight = append(q.inFlight, r)
			return true
		}
	}
	// This one ends here and now, and completions keep their order.
	if len(q.inFlight) > 0 {
		return false
	}
	q.held = nil
	if f == nil && !w.isNOP() {
		f = q.modifyKey(w)
	}
	if f != nil {
		q.sq.fail(w, f)
		q.stopSending()
		return false
	}
	q.sq.succeed(w, 0)
	return true
}

// sendPacket sends the packet with sendPSN, unless it has to wait.
func (q *qp) sendPacket() bool {
	position := sort.Search(len(q.inFlight), func(i int) bool { return q.inFlight[i].end > q.sendPSN })
	r := q.inFlight[position]
	p := r.packet
	p.PSN = uint32(q.sendPSN)
	if r.fetches() {
		if !q.prepareFetch(r, &p) {
			return false
		}
	} else if err := q.prepareData(r, &p); err != nil {
		if position == 0 {
			q.failOldest(&fault{ifc.SyndromeLocalProtErr, err})
		}
		return false
	}
	q.card.transmit(p.Frame())
	if q.service == frame.UD && p.DestMAC.IsMulticast() {
		q.loopBack(&p)
	}
	if !q.isReliable() {
		q.advanceTo(q.sendPSN)
	} else if q.deadline.IsZero() {
		q.restartTimeout()
	}
	return true
}

func (q *qp) prepareData(r *request, p *frame.Packet) (err error) {
	offset := (q.sendPSN - r.first) * q.mtu()
	if p.Payload, err = q.card.gather(r.list, q.access(), offset, min(q.mtu(), r.length-offset)); err != nil {
		return err
	}
	q.sendPSN++
	last := q.sendPSN == r.end
	p.Op = frame.OpOf(r.traits, offset == 0, last)
	p.Length = uint32(r.length)
	p.Solicited = last && r.has(flagSolicited)
	p.AckRequest = q.isReliable() && (last || q.sendPSN%ackEvery == 0)
	return nil
}

// prepareFetch makes a Read request or an atomic, if the peer has room for it.
func (q *qp) prepareFetch(r *request, p *frame.Packet) bool {
	q.fetchEnds = slices.DeleteFunc(q.fetchEnds, func(end uint64) bool { return end <= q.unackedPSN })
	if len(q.fetchEnds) >= 1<<q.get(ifc.QPCLogSRAMax) {
		return false
	}
	// Chunks end in the same places when they are asked for again.
	done := q.sendPSN - r.first
	count := min(readChunk-done%readChunk, r.end-q.sendPSN)
	switch r.opcode() {
	case ifc.OpcodeAtomicCS:
		p.Op = frame.CompareSwap
	case ifc.OpcodeAtomicFA:
		p.Op = frame.FetchAdd
	default:
		p.Op = frame.ReadRequest
		p.Addr += done * q.mtu()
		p.Length = uint32(min(count*q.mtu(), r.length-done*q.mtu()))
	}
	p.AckRequest = true
	q.sendPSN += count
	q.fetchEnds = append(q.fetchEnds, q.sendPSN)
	return true
}

// advanceTo completes the requests that end before a PSN.
func (q *qp) advanceTo(psn uint64) {
	if psn <= q.unackedPSN {
		return
	}
	q.unackedPSN = psn
	q.sendPSN = max(q.sendPSN, psn)
	for len(q.inFlight) > 0 && q.inFlight[0].end <= psn {
		q.sq.succeed(q.inFlight[0].wqe, q.inFlight[0].length)
		q.inFlight = q.inFlight[1:]
	}
	q.retries, q.rnrRetries = 0, 0
	q.resending, q.paused = false, false
	q.restartTimeout()
	q.sq.schedule()
}

func (q *qp) failOldest(f *fault) {
	q.sq.fail(q.inFlight[0].wqe, f)
	q.inFlight = q.inFlight[1:]
	q.stopSending()
}

// stopSending follows a failed WQE. An unreliable QP goes on receiving.
func (q *qp) stopSending() {
	if q.isReliable() || q.kind == ifc.ServiceRegUMR {
		q.enterError()
		return
	}
	q.state = ifc.StateSQEr
	q.flushSends()
}

func (q *qp) flushSends() {
	for _, r := range q.inFlight {
		q.sq.fail(r.wqe, flushed)
	}
	if q.held != nil {
		q.sq.fail(q.held, flushed)
	}
	if q.sq != nil {
		q.sq.flush()
	}
	next := q.nextPSN
	q.requester = requester{route: q.route}
	q.startAt(next)
}
