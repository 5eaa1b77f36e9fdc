package connectx

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// A queue is a queue pair, or one of Ethernet's queues.
type queue interface {
	uses(*cq) bool
	// abort puts it in the error state, for a cause that no WQE can report.
	abort()
	// stop puts it in the reset state, in which it touches no memory.
	stop()
}

func findQueue[Q queue](c *Card, number uint32) (Q, error) {
	q, ok := c.queues.items[number].(Q)
	if !ok {
		return q, refuse(ifc.StatusBadResErr, "there is no queue %#x of that kind", number)
	}
	return q, nil
}

func destroyQueue[Q queue](c *Card, in, _ []byte) error {
	q, err := findQueue[Q](c, numberIn.Get32(in))
	if err != nil {
		return err
	}
	q.stop()
	return c.queues.remove(in)
}

// A fault is why a WQE fails.
type fault struct {
	syndrome uint32
	reason   error
}

var flushed = &fault{syndrome: ifc.SyndromeWRFlushErr}

// An endpoint is what the send and the receive side of a queue both have.
type endpoint struct {
	card              *Card
	number, userIndex uint32
	cq                *cq
}

// report completes the WQE at an index, with a fault or without.
func (p *endpoint) report(e *completion, index uint16, opcode uint32, f *fault) {
	e.set(ifc.CQE64SRQN, p.userIndex)
	e.set(ifc.CQE64SopDropQPN, opcode<<24|p.number)
	e.set(ifc.CQE64WQECounter, uint32(index))
	if f != nil {
		e.set(ifc.ErrCQESyndrome, f.syndrome)
	}
	if f != nil && f != flushed {
		p.card.logf("queue %#x: WQE %d fails with syndrome %#x: %v", p.number, index, f.syndrome, f.reason)
	}
	p.cq.post(e)
}

const blockSize = 64 // a send WQE takes whole blocks

// A sendQueue is a ring of WQEs, which its owner runs when the doorbell rings.
type sendQueue struct {
	endpoint
	buffer
	offset, logSize uint64 // of the ring in the buffer
	record          record
	uar             uint32
	owner           interface {
		queue
		// step does a little work, and reports whether there may be more.
		step() bool
	}

	fetched, posted uint16 // counts of blocks
	rung            uint16 // the WQE that the last doorbell named
	latest          *wqe
	scheduled       bool
}

// A wqe is a copy of a send queue's entry.
type wqe struct {
	index uint16
	bytes []byte
	fault *fault // if its control segment is wrong
}

// The flags of a WQE.
const (
	flagSolicited = 1 << 1
	flagSignaled  = 1 << 3
	flagFence     = 1 << 7
)

func (w *wqe) opcode() uint32       { return ifc.WQECtrlSegOpmodIdxOpcode.Get32(w.bytes) & 0xff }
func (w *wqe) isNOP() bool          { return w.opcode() == ifc.OpcodeNOP }
func (w *wqe) has(flag uint64) bool { return ifc.WQECtrlSegFmCeSe.Get(w.bytes)&flag != 0 }
func (w *wqe) body() []byte         { return w.bytes[segmentSize:] }

func (s *sendQueue) ring(index uint16) {
	s.rung = index
	s.posted = uint16(s.record.load(sendsPosted))
	s.schedule()
}

// schedule lets the owner take steps, in turn with all other work.
func (s *sendQueue) schedule() {
	if !s.scheduled {
		s.scheduled = true
		s.card.rack.later(s.takeStep)
	}
}

func (s *sendQueue) takeStep() {
	s.scheduled = false
	if s.owner.step() {
		s.schedule()
	}
}

func (s *sendQueue) rewind() {
	s.fetched, s.posted = 0, 0
	s.latest = nil
}

// fetch returns the next WQE, or nil.
func (s *sendQueue) fetch() *wqe {
	waiting := int(s.posted - s.fetched)
	if waiting == 0 {
		return nil
	}
	w := &wqe{index: s.fetched}
	w.bytes = s.appendBlock(nil)
	header := ifc.WQECtrlSegQPNDS.Get32(w.bytes)
	size := int(header&0x3f) * segmentSize
	for len(w.bytes) < min(size, waiting*blockSize) {
		w.bytes = s.appendBlock(w.bytes)
	}
	var err error
	switch index := uint16(ifc.WQECtrlSegOpmodIdxOpcode.Get(w.bytes) >> 8); {
	case waiting > 1<<s.logSize:
		err = fmt.Errorf("the doorbell record counts %d blocks in a ring of %d", waiting, 1<<s.logSize)
		s.fetched = s.posted
	case size == 0 || size > len(w.bytes):
		err = errors.New("its size is zero, or more than was posted")
	case index != w.index || header>>8 != s.number:
		err = fmt.Errorf("it calls itself WQE %d of queue %#x", index, header>>8)
	default:
		w.bytes = w.bytes[:size]
	}
	if err != nil {
		w.fault = &fault{ifc.SyndromeLocalQPOpErr, err}
	}
	s.latest = w
	return w
}

func (s *sendQueue) appendBlock(b []byte) []byte {
	var block [blockSize]byte
	s.read(s.offset+uint64(s.fetched)%(1<<s.logSize)*blockSize, block[:])
	s.fetched++
	return append(b, block[:]...)
}

func (s *sendQueue) complete(w *wqe, length uint64) {
	e := completion{kind: ifc.KindReq}
	e.set(ifc.CQE64ByteCnt, uint32(length))
	s.report(&e, w.index, w.opcode(), nil)
}

func (s *sendQueue) succeed(w *wqe, length uint64) {
	if w.has(flagSignaled) {
		s.complete(w, length)
	}
}

func (s *sendQueue) fail(w *wqe, f *fault) {
	s.report(&completion{kind: ifc.KindReqErr}, w.index, w.opcode(), f)
}

func (s *sendQueue) flush() {
	for w := s.fetch(); w != nil; w = s.fetch() {
		s.fail(w, flushed)
	}
}
