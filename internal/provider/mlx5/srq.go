package mlx5

// An SRQ's slots form a list, which the card follows as far as the record
// counts. They complete in any order, and each goes back at the tail when its
// CQE is polled. The tail is never posted, so the card never reads a link that
// is still to be written.

import (
	"errors"
	"fmt"
	"sync"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

type srq struct {
	driver         *driver
	handle, number uint32
	// targets is what the CQEs of an XRC SRQ lead to, in place of a queue pair.
	targets *qp
	record  *record
	ring    []segment
	stride  int // segments in a slot: a link, and then the data

	mu         sync.Mutex // several CQs free slots
	slots      []srqSlot
	head, tail uint16
	count      uint16 // of all the requests posted
	room       int
}

type srqSlot struct {
	id     uint64
	next   uint16
	posted bool
}

func (d *driver) CreateSRQ(request ioctl.SRQRequest, completions provider.CQ) (provider.SRQ, error) {
	if most := min(int(d.limits.MaxSRQRecvWR), maxRingSlots) - 1; int(request.MaxWR) > most {
		return nil, tooLarge("shared receives", request.MaxWR, most)
	}
	if most := int(d.limits.MaxRQDescSz)/mlx5abi.SegmentSize - 1; int(request.MaxSGE) > most {
		return nil, tooLarge("slices in a shared receive", request.MaxSGE, most)
	}
	s := &srq{
		driver: d, room: int(request.MaxWR), stride: max(2, powerOfTwo(1+int(request.MaxSGE))),
		slots: make([]srqSlot, powerOfTwo(int(request.MaxWR)+1)),
	}
	var err error
	if s.record, err = d.records.get(); err != nil {
		return nil, err
	}
	if request.XRC {
		s.targets = &qp{kind: abi.QPTXRCTgt, key: d.qps.getIndex(), srq: s, driver: d}
		s.targets.recvCQ, _ = completions.(*cq)
		s.targets.send.requests = make([]sendRequest, 1) // as in mapRings
	}
	if err := s.create(request); err != nil {
		s.giveBack()
		return nil, errors.Join(err, unmapRing(abi.SliceBytes(s.ring)))
	}
	if request.XRC {
		d.qps.add(s.targets)
	}
	return s, nil
}

// giveBack lets other queues have what the card no longer ties to this one.
func (s *srq) giveBack() {
	s.driver.records.put(s.record)
	if s.targets != nil {
		s.driver.qps.putIndex(s.targets.key)
	}
}

func (s *srq) create(request ioctl.SRQRequest) error {
	mem, err := mapRing(len(s.slots) * s.stride * mlx5abi.SegmentSize)
	if err != nil {
		return err
	}
	s.ring = view[segment](mem)
	for slot := 1; slot < len(s.slots); slot++ {
		s.link(uint16(slot))
	}
	// The kernel works out the ring's size from these two.
	request.MaxWR, request.MaxSGE = uint32(len(s.slots)-1), uint32(s.stride-1)
	command := mlx5abi.CreateSRQ{BufAddr: abi.Address(mem), DBAddr: s.record.address()}
	if request.XRC {
		command.UIdx = s.targets.key
	}
	var reply mlx5abi.CreateSRQResp
	s.handle, err = s.driver.device.CreateSRQ(request, ioctl.Private{In: abi.Bytes(&command), Out: abi.Bytes(&reply)})
	s.number = reply.SRQN
	return ringError(err, mem)
}

// link makes slot the tail. The first word of an mlx5abi.SRQNextSeg ends with
// the index.
func (s *srq) link(slot uint16) {
	s.ring[int(s.tail)*s.stride][0] = words(uint32(slot), 0)
	s.slots[s.tail].next = slot
	s.tail = slot
}

func (s *srq) PostRecv(requests []work.Recv) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	var err error
	if len(requests) > s.room {
		requests, err = requests[:s.room], work.ErrQueueFull
	}
	for i := range requests {
		setScatterList(s.scatterList(s.head), requests[i].Local)
		s.takeHeadLocked(requests[i].ID)
	}
	s.announceLocked()
	return len(requests), err
}

func (s *srq) scatterList(slot uint16) []segment { return s.ring[int(slot)*s.stride:][1:s.stride] }

func (s *srq) takeHeadLocked(id uint64) {
	slot := &s.slots[s.head]
	slot.id = id
	slot.posted = true
	s.head = slot.next
	s.room--
	s.count++
}

func (s *srq) announceLocked() {
	storeAfterWrites(&s.record[mlx5abi.RecordRecv], be32(uint32(s.count)))
}

// retire frees a slot, if it was posted.
func (s *srq) retire(slot uint16) (id uint64, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.freeLocked(slot)
}

func (s *srq) freeLocked(slot uint16) (id uint64, ok bool) {
	if int(slot) >= len(s.slots) || !s.slots[slot].posted {
		return 0, false
	}
	s.slots[slot].posted = false
	s.link(slot)
	s.room++
	return s.slots[slot].id, true
}

// postAgain moves a slot's receive to the head, if it was posted.
func (s *srq) postAgain(slot uint16) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	id, ok := s.freeLocked(slot)
	if ok {
		copy(s.scatterList(s.head), s.scatterList(slot))
		s.takeHeadLocked(id)
		s.announceLocked()
	}
	return ok
}

func (s *srq) Handle() uint32 { return s.handle }

func (s *srq) Number() uint32 { return s.number }

func (s *srq) SetLimit(limit int) error {
	return s.driver.device.ModifySRQ(abi.ModifySRQ{SRQHandle: s.handle, AttrMask: abi.SRQLimit, SRQLimit: uint32(limit)}, ioctl.Private{})
}

func (s *srq) Resize(int) error {
	return fmt.Errorf("mlx5 can't resize a shared receive queue: %w", errors.ErrUnsupported)
}

func (s *srq) Close() error {
	err := s.driver.device.Destroy(abi.ObjectSRQ, s.handle)
	if s.targets != nil {
		s.targets.recvCQ.clean(s.targets)
		s.driver.qps.remove(s.targets)
	}
	if err == nil {
		s.giveBack()
	}
	return errors.Join(err, unmapRing(abi.SliceBytes(s.ring)))
}
