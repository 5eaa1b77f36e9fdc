package rxe

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/rxe/rxeabi"
	"github.com/goverbs/goverbs/uverbs/work"
)

var completionSize = len(abi.Bytes(&abi.WC{}))

type completionQueue struct {
	driver               *driver
	handle               uint32
	ring                 ring
	lost                 error // why there is no ring, after a failed Resize
	armAny, armSolicited *ioctl.Command
}

func (d *driver) CreateCQ(request ioctl.CQRequest) (provider.CQ, error) {
	var info rxeabi.MapInfo
	handle, err := d.device.CreateCQ(request, ioctl.Private{Out: abi.Bytes(&info)})
	if err != nil {
		return nil, err
	}
	cq := &completionQueue{
		driver: d, handle: handle,
		armAny: d.device.ArmCommand(handle, false), armSolicited: d.device.ArmCommand(handle, true),
	}
	if cq.ring, err = mapRing(d.device, info, int(request.Entries), completionSize); err != nil {
		return nil, errors.Join(err, cq.Close())
	}
	return cq, nil
}

func (cq *completionQueue) Handle() uint32 { return cq.handle }
func (cq *completionQueue) Capacity() int  { return int(cq.ring.mask) }
func (*completionQueue) EventRead()        {}

func (cq *completionQueue) at(index uint32) *abi.WC { return abi.At[abi.WC](cq.ring.slot(index), 0) }

func (cq *completionQueue) Poll(into []work.Completion) (n, retired int, err error) {
	if cq.lost != nil {
		return 0, 0, cq.lost
	}
	index, end := cq.ring.consumer(), cq.ring.producer()
	if index == end {
		return 0, 0, nil
	}
	for ; index != end && n < len(into) && err == nil; index = cq.ring.next(index) {
		var freed int
		if freed, err = cq.decode(cq.at(index), &into[n]); err == nil {
			n++
			retired += freed
		}
	}
	cq.ring.consumed(index)
	return n, retired, err
}

func (cq *completionQueue) decode(wc *abi.WC, c *work.Completion) (retired int, err error) {
	var request entry
	known, status := false, work.Status(wc.Status)
	place := token(wc.WRID).place()
	switch q := cq.driver.queues.get(token(wc.WRID).queue()); {
	case q == nil:
	case q.srq != nil:
		request, known = q.srq.retire(place)
	default:
		request, known = q.ledger.find(place)
		if !known {
			break
		}
		if status == work.Success && request.op == work.OpRead && q.qp.readFellShort(request.slot) {
			status = work.BadResponse
		}
		retired = q.ledger.retire(place)
		if status != work.Success {
			q.qp.noteFailure()
		}
	}
	if !known {
		return 0, fmt.Errorf("rxe completed a request of QP %d that is not outstanding, with status %q",
			wc.QPNum, status.String())
	}

	*c = work.Completion{ID: request.id, Op: request.op, Status: status, QPN: wc.QPNum}
	if c.Status != work.Success {
		return retired, nil
	}
	c.Length = wc.ByteLen
	if request.op != work.OpRecv {
		return retired, nil
	}
	if wc.Opcode == abi.WCRecvRDMAWithImm {
		c.Op = work.OpRecvWriteImm
	}
	c.Flags = work.CompletionFlags(wc.WCFlags) & work.HasImm
	if wc.SrcQP != 0 { // rxe claims a header for every message, but stores only a datagram's
		c.Flags |= work.HasGRH
	}
	if c.Flags&work.HasImm != 0 {
		c.Imm = binary.BigEndian.Uint32(wc.Ex[:])
	} else if wc.WCFlags&rxeabi.WithInvalidate != 0 {
		c.Flags |= work.HasInvalidate
		c.Imm = binary.NativeEndian.Uint32(wc.Ex[:])
	}
	c.SourceQPN, c.PKeyIndex = wc.SrcQP, wc.PKeyIndex
	return retired, nil
}

// purge removes a queue pair's unpolled completions. It moves the others
// towards the producer, whose side of the ring the kernel may still be writing.
// It returns the IDs of the shared receives among them.
func (cq *completionQueue) purge(qpn uint32) (shared []uint64) {
	if cq.lost != nil {
		return nil
	}
	first, kept := cq.ring.consumer(), cq.ring.producer()
	for index := kept; index != first; {
		index = (index - 1) & cq.ring.mask
		wc := cq.at(index)
		if wc.QPNum != qpn {
			kept = (kept - 1) & cq.ring.mask
			*cq.at(kept) = *wc
		} else if q := cq.driver.queues.get(token(wc.WRID).queue()); q != nil && q.srq != nil {
			if request, known := q.srq.retire(token(wc.WRID).place()); known {
				shared = append(shared, request.id)
			}
		}
	}
	cq.ring.consumed(kept)
	return shared
}

func (cq *completionQueue) Arm(solicitedOnly bool) error {
	if solicitedOnly {
		return cq.driver.device.Ioctl(cq.armSolicited)
	}
	return cq.driver.device.Ioctl(cq.armAny)
}

func (cq *completionQueue) Resize(entries int) error {
	device := cq.driver.device
	var info rxeabi.MapInfo
	if err := device.ResizeCQ(cq.handle, uint32(entries), ioctl.Private{Out: abi.Bytes(&info)}); err != nil {
		return err
	}
	unmapErr := cq.ring.unmap(device)
	cq.ring, cq.lost = mapRing(device, info, entries, completionSize)
	return errors.Join(cq.lost, unmapErr)
}

func (cq *completionQueue) Close() error {
	device := cq.driver.device
	return errors.Join(device.Destroy(abi.ObjectCQ, cq.handle), cq.ring.unmap(device))
}
