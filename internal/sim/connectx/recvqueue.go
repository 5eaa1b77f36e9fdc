package connectx

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// A recvQueue is a ring of receives. It has no doorbell: the card looks at its
// record when a message comes.
type recvQueue struct {
	buffer
	logSize, stride uint64
	record          record
	taken           uint16
}

// newRecvQueue makes the queue that the context of a work queue describes.
func (c *Card) newRecvQueue(wq []byte) (r recvQueue, err error) {
	r.logSize = ifc.WQLogWQSz.Get(wq)
	r.stride = 1 << ifc.WQLogWQStride.Get(wq)
	if err := r.checkShape(); err != nil {
		return r, err
	}
	r.buffer, r.record, err = c.newWorkQueue(wq, r.stride<<r.logSize)
	return r, err
}

func (c *Card) newWorkQueue(wq []byte, size uint64) (buffer, record, error) {
	b, bufferErr := c.newBuffer(ifc.WQPAS.From(wq), ifc.WQLogWQPgSz.Get(wq), ifc.WQPageOffset.Get(wq), size)
	r, recordErr := c.newRecord(ifc.WQDbrAddr.Get(wq))
	return b, r, errors.Join(bufferErr, recordErr)
}

func (r *recvQueue) checkShape() error {
	if r.stride < segmentSize || r.stride > maxReceiveWQE {
		return refuse(ifc.StatusBadParamErr, "a receive of %d bytes is outside %d to %d", r.stride, segmentSize, maxReceiveWQE)
	}
	return checkSize(r.logSize, logMaxQueueSize)
}

func (r *recvQueue) available() uint16 { return uint16(r.record.load(receivesPosted)) - r.taken }

func (r *recvQueue) slot(index uint16) []byte {
	b := make([]byte, r.stride)
	r.read(uint64(index)%(1<<r.logSize)*r.stride, b)
	return b
}

// take returns the next receive, or nil. It is to complete at an endpoint.
func (r *recvQueue) take(at endpoint, a access) *receive {
	if r.available() == 0 {
		return nil
	}
	index := r.taken
	r.taken++
	return &receive{endpoint: at, access: a, index: index, list: parseScatterList(r.slot(index))}
}

func (r *recvQueue) flush(at endpoint) {
	for range r.available() {
		if next := r.take(at, access{}); next != nil {
			next.fail(flushed)
		}
	}
}

// A receive is a WQE that a message has taken.
type receive struct {
	endpoint
	access access
	index  uint16
	list   list
	length uint64 // so far
}

// append places the next part of the message.
func (r *receive) append(data []byte) *fault {
	if room := r.list.length(); r.length+uint64(len(data)) > room {
		return &fault{ifc.SyndromeLocalLengthErr, fmt.Errorf("the message is longer than the receive's %d bytes", room)}
	}
	if err := r.card.scatter(r.list, r.access.with(ifc.MKCLW), r.length, data); err != nil {
		return &fault{ifc.SyndromeLocalProtErr, err}
	}
	r.length += uint64(len(data))
	return nil
}

func (r *receive) succeed(e *completion) {
	e.set(ifc.CQE64ByteCnt, uint32(r.length))
	r.report(e, r.index, 0, nil)
}

func (r *receive) fail(f *fault) { r.report(&completion{kind: ifc.KindRespErr}, r.index, 0, f) }
