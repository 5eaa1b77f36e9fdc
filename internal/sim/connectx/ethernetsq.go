package connectx

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/frame"
)

// The states of Ethernet's queues.
const (
	queueReset = 0
	queueReady = 1
	queueError = 3
)

// checkChange refuses a change of state that Ethernet's queues don't make.
func checkChange(state, to uint64) error {
	if to == queueReset || to == queueError || to == queueReady && state != queueError {
		return nil
	}
	return refuse(ifc.StatusBadResStateErr, "a queue can't go from state %d to %d", state, to)
}

// An ethernetSQ sends frames for the network interface, or for a raw packet QP.
type ethernetSQ struct {
	sendQueue
	pd    uint32
	state uint64
}

func (c *Card) createSQ(in, out []byte) (err error) {
	context := ifc.CreateSQInCtx.From(in)
	wq := ifc.SQCWQ.From(context)
	s := &ethernetSQ{pd: ifc.WQPD.Get32(wq)}
	s.sendQueue = sendQueue{
		endpoint: endpoint{card: c, userIndex: ifc.SQCUserIndex.Get32(context)},
		owner:    s,
		logSize:  ifc.WQLogWQSz.Get(wq),
		uar:      ifc.WQUARPage.Get32(wq),
	}
	s.cq, err = c.cqs.find(ifc.SQCCQN.Get32(context))
	if err := errors.Join(err, checkSize(s.logSize, logMaxQueueSize), c.uars.check(s.uar), c.pds.check(s.pd)); err != nil {
		return err
	}
	if s.buffer, s.record, err = c.newWorkQueue(wq, blockSize<<s.logSize); err == nil {
		s.number, err = c.queues.add(s, out)
	}
	return err
}

func (c *Card) modifySQ(in, _ []byte) error {
	s, err := findQueue[*ethernetSQ](c, numberIn.Get32(in))
	if err != nil {
		return err
	}
	to := ifc.ModifySQInCtx.Then(ifc.SQCState).Get(in)
	if err := checkChange(s.state, to); err != nil {
		return err
	}
	s.state = to
	if to == queueReset {
		s.stop()
	}
	s.schedule()
	return nil
}

func (c *Card) querySQ(in, out []byte) error {
	s, err := findQueue[*ethernetSQ](c, numberIn.Get32(in))
	if err == nil {
		ifc.QuerySQOutSQContext.Then(ifc.SQCState).Set(out, s.state)
	}
	return err
}

func (s *ethernetSQ) sender() *sendQueue { return &s.sendQueue }

func (s *ethernetSQ) uses(c *cq) bool { return s.cq == c }

func (s *ethernetSQ) stop() {
	s.state = queueReset
	s.rewind()
}

func (s *ethernetSQ) abort() {
	if s.state == queueReady {
		s.state = queueError
		s.flush()
	}
}

func (s *ethernetSQ) step() bool {
	if s.state == queueError {
		s.flush()
	}
	if s.state != queueReady {
		return false
	}
	w := s.fetch()
	if w == nil {
		return false
	}
	f := w.fault
	if f == nil && !w.isNOP() {
		f = s.send(w)
	}
	if f != nil {
		s.fail(w, f)
		s.abort()
		return false
	}
	s.succeed(w, 0)
	return true
}

// The Ethernet segment of a WQE ends with the size of an inline header and its
// start, or with a VLAN tag to insert.
const (
	inlineHeaderOffset = 14
	insertVLAN         = 1 << 15
	networkChecksum    = 1 << 6
	transportChecksum  = 1 << 7
	maxLargeSend       = 1 << 18
)

func (s *ethernetSQ) send(w *wqe) *fault {
	header, payload, f := s.gatherFrame(w)
	if f != nil {
		return f
	}
	var frames [][]byte
	if w.opcode() == ifc.OpcodeLSO {
		frames = frame.Segment(header, payload, max(int(ifc.WQEEthSegMSS.Get(w.body())), 64))
	} else {
		frames = [][]byte{append(header, payload...)}
		fillChecksums(frames[0], ifc.WQEEthSegCSFlags.Get(w.body()))
	}
	trailer := ifc.WQEEthSegTrailer.Get(w.body())
	for _, data := range frames {
		if trailer>>16&insertVLAN != 0 {
			data = frame.InsertTag(data, uint16(trailer))
		}
		s.card.transmit(data)
	}
	return nil
}

func (s *ethernetSQ) gatherFrame(w *wqe) (header, payload []byte, f *fault) {
	body := w.body()
	inlineSize := ifc.WQEEthSegTrailer.Get(body) >> 16
	if inlineSize&insertVLAN != 0 {
		inlineSize = 0
	}
	end := inlineHeaderOffset + inlineSize
	if opcode := w.opcode(); opcode != ifc.OpcodeSend && opcode != ifc.OpcodeLSO || end > uint64(len(body)) {
		return nil, nil, &fault{ifc.SyndromeLocalQPOpErr, fmt.Errorf("it has opcode %#x and an inline header of %d bytes", opcode, inlineSize)}
	}
	l, err := parseGatherList(body[alignSegment(end):])
	if err != nil {
		return nil, nil, &fault{ifc.SyndromeLocalQPOpErr, err}
	}
	if l.length() > maxLargeSend {
		return nil, nil, &fault{ifc.SyndromeLocalLengthErr, fmt.Errorf("it has %d bytes", l.length())}
	}
	payload, err = s.card.gather(l, access{pd: s.pd, qp: s.number, right: ifc.MKCLR}, 0, l.length())
	if err != nil {
		return nil, nil, &fault{ifc.SyndromeLocalProtErr, err}
	}
	return append([]byte(nil), body[inlineHeaderOffset:end]...), payload, nil
}

func fillChecksums(data []byte, flags uint64) {
	headers, _ := frame.Parse(data)
	if flags&networkChecksum != 0 {
		headers.SetNetworkChecksum()
	}
	if flags&transportChecksum != 0 {
		headers.SetTransportChecksum()
	}
}
