package mlx5

// A CQ's slot is ours from when the card writes it, with the owner bit of the
// current lap, until the consumer index in the record passes it. readBarrier
// comes between the owner bit and the rest of the entry, and storeAfterReads
// between the entry and the record.

import (
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

// cqRing is a power of two of CQEs. An index counts on past its end.
type cqRing []mlx5abi.CQE

// newCQRing makes a ring for that many completions. It has a slot to spare, for
// the entry with which the card ends a ring that it resizes.
func newCQRing(completions int) (cqRing, error) {
	mem, err := mapRing(cqSlots(completions) * mlx5abi.CQESize)
	ring := view[mlx5abi.CQE](mem)
	for i := range ring {
		ring[i].OpOwn = mlx5abi.CQEInvalid << 4
	}
	return ring, err
}

func cqSlots(completions int) int { return powerOfTwo(max(completions, 1) + 1) }

func (r cqRing) bytes() []byte { return abi.SliceBytes(r) }

func (r cqRing) at(index uint32) *mlx5abi.CQE { return &r[index&uint32(len(r)-1)] }

// owner returns the owner bit that makes an entry at index ours.
func (r cqRing) owner(index uint32) uint8 {
	if index&uint32(len(r)) != 0 {
		return mlx5abi.CQEOwner
	}
	return 0
}

// ready counts the entries from index on that the card has written, up to limit.
func (r cqRing) ready(index uint32, limit int) int {
	for n := range limit {
		at := index + uint32(n)
		// The load is atomic so that it is really made. OpOwn is its last byte.
		opOwn := uint8(atomic.LoadUint32((*uint32)(unsafe.Pointer(&r.at(at).WQECounter))) >> 24)
		if opOwn>>4 == mlx5abi.CQEInvalid || opOwn&mlx5abi.CQEOwner != r.owner(at) {
			return n
		}
	}
	return limit
}

// put copies an entry to index, and makes it ours.
func (r cqRing) put(index uint32, entry mlx5abi.CQE) {
	entry.OpOwn = entry.OpOwn&^mlx5abi.CQEOwner | r.owner(index)
	*r.at(index) = entry
}

type cq struct {
	ring     cqRing
	consumer uint32
	recent   *qp  // that of the last entry, which is likely to be that of the next
	byIndex  bool // CQEs name a queue pair by user index, not by QPN
	record   *record
	driver   *driver

	handle, number uint32
	eventsRead     uint32
}

func (d *driver) CreateCQ(request ioctl.CQRequest) (provider.CQ, error) {
	c := &cq{driver: d, byIndex: d.hasUserIndexes()}
	var err error
	if c.record, err = d.records.get(); err != nil {
		return nil, err
	}
	if c.ring, err = newCQRing(int(request.Entries)); err == nil {
		err = c.create(request)
	}
	if err != nil {
		d.records.put(c.record)
		return nil, errors.Join(err, unmapRing(c.ring.bytes()))
	}
	return c, nil
}

func (c *cq) create(request ioctl.CQRequest) error {
	command := mlx5abi.CreateCQ{BufAddr: abi.Address(c.ring.bytes()), DBAddr: c.record.address(), CQESize: mlx5abi.CQESize}
	var reply mlx5abi.CreateCQResp
	private := ioctl.Private{In: abi.Bytes(&command), Out: abi.Bytes(&reply)}
	switch uars := &c.driver.uars; {
	case uars.common.id > math.MaxUint16:
		private.Attrs = []ioctl.Attr{ioctl.In(mlx5abi.AttrCreateCQUARIndex, uars.common.id)}
	case uars.dynamic:
		command.Flags, command.UARPageIndex = mlx5abi.CQFlagUARPageIndex, uint16(uars.common.id)
	}
	request.Entries = uint32(c.Capacity())
	var err error
	c.handle, err = c.driver.device.CreateCQ(request, private)
	c.number = reply.CQN
	if private.Attrs != nil && errors.Is(err, unix.EPROTONOSUPPORT) {
		return fmt.Errorf("%w: the card has so many doorbell pages in use that ours has an id of more than 16 bits, which needs Linux 6.12", err)
	}
	return ringError(err, c.ring.bytes())
}

func (c *cq) Handle() uint32 { return c.handle }

func (c *cq) Capacity() int { return len(c.ring) - 1 }

// Arm tells the card how many events we have read, by which it tells a new
// request from a repeat of the one that it has already answered.
func (c *cq) Arm(solicitedOnly bool) error {
	request := c.eventsRead%4<<mlx5abi.ArmSequenceShift | c.consumer&mask24
	if solicitedOnly {
		request |= mlx5abi.ArmSolicited
	}
	ringDoorbell(&c.record[mlx5abi.RecordArm], be32(request),
		&c.driver.uars.common.mem[mlx5abi.CQDoorbell], be64(uint64(request)<<32|uint64(c.number)))
	return nil
}

func (c *cq) EventRead() { c.eventsRead++ }

// Resize moves the unpolled entries one place on, since the card has used up
// an index for the entry that ends the old ring.
func (c *cq) Resize(entries int) error {
	if cqSlots(entries) == len(c.ring) {
		return nil
	}
	ring, err := newCQRing(entries)
	if err != nil {
		return err
	}
	command := mlx5abi.ResizeCQ{BufAddr: abi.Address(ring.bytes()), CQESize: mlx5abi.CQESize}
	if err := c.driver.device.ResizeCQ(c.handle, uint32(len(ring)-1), ioctl.Private{In: abi.Bytes(&command)}); err != nil {
		return errors.Join(ringError(err, ring.bytes()), unmapRing(ring.bytes()))
	}
	old := c.ring
	count := old.ready(c.consumer, len(old))
	readBarrier()
	err = errors.New("the card didn't mark the end of the old ring, so completions may be lost")
	for i := range uint32(count) {
		entry := old.at(c.consumer + i)
		if entry.OpOwn>>4 == mlx5abi.CQEResizeCQ {
			err = nil
			break
		}
		ring.put(c.consumer+i+1, *entry)
	}
	c.ring = ring
	c.skip(1)
	return errors.Join(err, unmapRing(old.bytes()))
}

// clean removes the unpolled entries of a queue pair that makes no more, by
// moving older ones up over them. The kernel doesn't do that for us. It
// returns the IDs of the shared receives among them.
func (c *cq) clean(q *qp) (shared []uint64) {
	count := c.ring.ready(c.consumer, len(c.ring))
	readBarrier()
	var removed uint32
	var sharedSlots []uint16
	for index := c.consumer + uint32(count); index != c.consumer; {
		index--
		switch entry := c.ring.at(index); {
		case c.keyOf(entry) == q.key:
			if q.srq != nil && isReceive(entry) {
				sharedSlots = append(sharedSlots, entry.WQECounter.Get())
			}
			removed++
		case removed > 0:
			c.ring.put(index+removed, *entry)
		}
	}
	c.skip(removed)
	for _, slot := range sharedSlots { // only now, as in completeShared
		if id, ok := q.srq.retire(slot); ok {
			shared = append(shared, id)
		}
	}
	c.recent = nil
	return shared
}

// skip gives slots back to the card after entries were moved out of them.
func (c *cq) skip(slots uint32) {
	c.consumer += slots
	readBarrier()
	storeAfterWrites(&c.record[mlx5abi.RecordConsumer], be32(c.consumer&mask24))
}

func (c *cq) Close() error {
	err := c.driver.device.Destroy(abi.ObjectCQ, c.handle)
	if err == nil {
		c.driver.records.put(c.record)
	}
	return errors.Join(err, unmapRing(c.ring.bytes()))
}
