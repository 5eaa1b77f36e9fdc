package mlx5test

import (
	"math/bits"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

type cq struct {
	context    *context
	number     uint32
	uar        uint32
	userHandle uint64
	channel    *eventFile
	ring       []byte
	record     *record
	users      int

	produced      uint32
	solicitedUpTo uint32 // the value of produced after the last solicited entry
	events        uint32
	armed         bool
	solicitedOnly bool
	overrun       bool
}

func powerOfTwo(atLeast uint32) uint64 { return 1 << bits.Len32(max(atLeast, 1)-1) }

// createCQ follows mlx5_ib_create_cq and create_cq_user.
func (c *context) createCQ(cmd command) error {
	const shortest, knownFlags = 22, 1<<3 - 1
	request, entries := input[mlx5abi.CreateCQ](cmd, abi.AttrUHWIn), input[uint32](cmd, abi.AttrCreateCQCQE)
	wideUAR := cmd.Attr(mlx5abi.AttrCreateCQUARIndex) != nil
	switch {
	case wideUAR && c.card.config.Linux61:
		return unix.EPROTONOSUPPORT
	case entries >= maxCQSlots, input[uint32](cmd, abi.AttrCreateCQCompVector) > 0,
		len(cmd.data(abi.AttrUHWIn)) < shortest, request.Flags&^knownFlags != 0,
		request.CQESize != 64 && request.CQESize != 128, !allZero(abi.Bytes(&request)[26:]):
		return unix.EINVAL
	case request.CQESize != mlx5abi.CQESize, request.CQECompEn != 0, request.Flags&^mlx5abi.CQFlagUARPageIndex != 0:
		return unix.EOPNOTSUPP // this card lacks them
	case len(cmd.data(abi.AttrUHWOut)) < 4:
		return unix.EFAULT
	}
	q := &cq{context: c, userHandle: input[uint64](cmd, abi.AttrCreateCQUserHandle)}
	switch {
	case wideUAR:
		q.uar = input[uint32](cmd, mlx5abi.AttrCreateCQUARIndex)
	case request.Flags&mlx5abi.CQFlagUARPageIndex != 0:
		q.uar = uint32(request.UARPageIndex)
	case c.dynamic:
		return unix.EINVAL
	default:
		q.uar = c.pages[0].firstID
	}
	if !c.owns(q.uar) {
		return unix.EINVAL
	}
	var err error
	if q.ring, err = c.pinCQRing(request.BufAddr, entries); err != nil {
		return err
	}
	if q.record, err = c.pinRecord(request.DBAddr); err != nil {
		return err
	}
	// All CQs share a register, so only the record tells which were armed, and
	// a first arming may leave it zero. This value is a repeat, which is ignored.
	q.record[mlx5abi.RecordArm] = bits.ReverseBytes32(3 << mlx5abi.ArmSequenceShift)
	q.number, q.channel = c.card.newNumber(), c.channels[int(cmd.ref(abi.AttrCreateCQCompChannel))]
	c.records[q.record], c.cqs = true, append(c.cqs, q)
	cmd.setNew(abi.AttrCreateCQHandle, c.add(q))
	output(cmd, abi.AttrCreateCQRespCQE, q.slots()-1)
	output(cmd, abi.AttrUHWOut, q.number)
	return nil
}

func (c *context) pinCQRing(address uint64, entries uint32) ([]byte, error) {
	ring, err := pinRing(address, powerOfTwo(entries+1)*mlx5abi.CQESize, true)
	for slot := range slices.Chunk(ring, mlx5abi.CQESize) {
		if abi.At[mlx5abi.CQE](slot, 0).OpOwn>>4 != mlx5abi.CQEInvalid {
			c.card.fault("a new CQ ring has a slot that looks like a completion")
			break
		}
	}
	return ring, err
}

// resizeCQ follows mlx5_ib_resize_cq and resize_user.
func (c *context) resizeCQ(cmd command, request abi.ResizeCQ) (abi.ResizeCQResp, error) {
	q, ok := c.objects[request.CQHandle].(*cq)
	private := input[mlx5abi.ResizeCQ](cmd, abi.AttrUHWIn)
	if !ok || request.CQE < 1 || request.CQE >= maxCQSlots || !allZero(abi.Bytes(&private)[10:]) || private.CQESize != mlx5abi.CQESize {
		return abi.ResizeCQResp{}, unix.EINVAL
	}
	if slots := uint32(powerOfTwo(request.CQE + 1)); slots != q.slots() {
		if q.unpolled() >= slots {
			return abi.ResizeCQResp{}, unix.EINVAL
		}
		ring, err := c.pinCQRing(private.BufAddr, request.CQE)
		if err != nil {
			return abi.ResizeCQResp{}, err
		}
		q.write(mlx5abi.CQE{OpOwn: mlx5abi.CQEResizeCQ << 4})
		q.ring = ring
	}
	return abi.ResizeCQResp{CQE: q.slots() - 1}, nil
}

func (q *cq) destroy(c *context) error {
	if q.users == 0 {
		delete(c.records, q.record)
		c.cqs = slices.DeleteFunc(c.cqs, func(other *cq) bool { return other == q })
	}
	return unused(q.users)
}

func (q *cq) slots() uint32 { return uint32(len(q.ring) / mlx5abi.CQESize) }

func (q *cq) unpolled() uint32 { return (q.produced - q.record.load(mlx5abi.RecordConsumer)) & mask24 }

// write stores the owner bit last, as the card does.
func (q *cq) write(entry mlx5abi.CQE) {
	if q.unpolled() >= q.slots() && !q.overrun {
		q.overrun = true
		q.context.card.fault("CQ %#x overran its %d slots", q.number, q.slots())
		q.context.raise(eventCQError, q.userHandle)
	}
	if q.overrun {
		return
	}
	const last = mlx5abi.CQESize - 4
	entry.OpOwn |= uint8(q.produced / q.slots() % 2)
	slot := q.ring[q.produced%q.slots()*mlx5abi.CQESize:]
	copy(slot, abi.Bytes(&entry)[:last])
	atomic.StoreUint32(abi.At[uint32](slot, last), *abi.At[uint32](abi.Bytes(&entry), last))
	q.produced++
}

func (q *cq) push(entry mlx5abi.CQE, solicited bool) {
	q.write(entry)
	if kind := entry.OpOwn >> 4; solicited || kind == mlx5abi.CQEReqErr || kind == mlx5abi.CQERespErr {
		q.solicitedUpTo = q.produced
	}
	if q.armed && (!q.solicitedOnly || q.solicitedUpTo == q.produced) {
		q.fire()
	}
}

// readArm ignores a request whose sequence number shows that the last event
// hasn't been read, and answers at once if entries have come since its index.
func (q *cq) readArm() {
	request := q.record.load(mlx5abi.RecordArm)
	if request>>mlx5abi.ArmSequenceShift != q.events%4 {
		return
	}
	q.armed, q.solicitedOnly = true, request&mlx5abi.ArmSolicited != 0
	since := (q.produced - request) & mask24
	if since > 0 && (!q.solicitedOnly || q.produced-q.solicitedUpTo < since) {
		q.fire()
	}
}

func (q *cq) fire() {
	q.armed = false
	q.events++
	q.channel.send(abi.Bytes(&abi.CompEventDesc{CQHandle: q.userHandle}))
}
