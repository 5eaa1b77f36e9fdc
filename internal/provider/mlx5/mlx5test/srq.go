package mlx5test

import (
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

type srq struct {
	context    *context
	pd         *pd
	number     uint32
	userHandle uint64
	ring       []byte
	stride     int
	record     *record
	users      int

	// These are an XRC SRQ's.
	domain    *xrcDomain
	cq        *cq
	userIndex uint32

	head, taken uint16
	limit       uint32
}

// createSRQ follows mlx5_ib_create_srq and create_srq_user.
func (c *context) createSRQ(cmd command) error {
	request := input[mlx5abi.CreateSRQ](cmd, abi.AttrUHWIn)
	depth, sges := input[uint32](cmd, abi.AttrCreateSRQMaxWR), input[uint32](cmd, abi.AttrCreateSRQMaxSGE)
	stride := max(32, powerOfTwo((1+sges)*mlx5abi.SegmentSize))
	owner, ok := c.objects[cmd.ref(abi.AttrCreateSRQPDHandle)].(*pd)
	raw := abi.Bytes(&request)
	if !ok || depth >= maxRing || sges > maxRecvWQE/mlx5abi.SegmentSize || !allZero(raw[20:24]) || !allZero(raw[28:]) ||
		stride > maxRecvWQE || request.Flags != 0 { // the last two are this card's own limits
		return unix.EINVAL
	}
	s := &srq{context: c, pd: owner, stride: int(stride), userHandle: input[uint64](cmd, abi.AttrCreateSRQUserHandle)}
	if input[uint64](cmd, abi.AttrCreateSRQType) == abi.SRQTXRC {
		s.domain, _ = c.objects[cmd.ref(abi.AttrCreateSRQXRCDHandle)].(*xrcDomain)
		s.cq, _ = c.objects[cmd.ref(abi.AttrCreateSRQCQHandle)].(*cq)
		s.userIndex = request.UIdx
		if s.domain == nil || s.cq == nil || cmd.Attr(abi.AttrCreateSRQRespSRQNum) == nil {
			return unix.EINVAL
		}
	}
	var err error
	if s.ring, err = pinRing(request.BufAddr, powerOfTwo(depth+1)*stride, false); err != nil {
		return err
	}
	if s.record, err = c.pinRecord(request.DBAddr); err != nil {
		return err
	}
	s.number, c.records[s.record] = c.card.newNumber(), true
	owner.users++
	if s.domain != nil {
		s.domain.srqs[s.number] = s
		s.cq.users++
	}
	cmd.setNew(abi.AttrCreateSRQHandle, c.add(s))
	output(cmd, abi.AttrCreateSRQRespMaxWR, uint32(s.slots()-1))
	output(cmd, abi.AttrCreateSRQRespMaxSGE, sges)
	output(cmd, abi.AttrUHWOut, s.number)
	return nil
}

func (s *srq) slots() int { return len(s.ring) / s.stride }

func (c *context) modifySRQ(request abi.ModifySRQ) error {
	s, ok := c.objects[request.SRQHandle].(*srq)
	if !ok || request.AttrMask != abi.SRQLimit || int(request.SRQLimit) >= s.slots() {
		return unix.EINVAL
	}
	s.limit = request.SRQLimit
	return nil
}

func (c *context) querySRQ(request abi.QuerySRQ) (abi.QuerySRQResp, error) {
	s, ok := c.objects[request.SRQHandle].(*srq)
	if !ok {
		return abi.QuerySRQResp{}, unix.EINVAL
	}
	return abi.QuerySRQResp{MaxWR: uint32(s.slots() - 1), MaxSGE: uint32(s.stride/mlx5abi.SegmentSize - 1), SRQLimit: s.limit}, nil
}

func (s *srq) destroy(c *context) error {
	if s.users == 0 {
		delete(c.records, s.record)
		s.pd.users--
		if s.domain != nil {
			delete(s.domain.srqs, s.number)
			s.cq.users--
		}
	}
	return unused(s.users)
}

func (s *srq) posted() int { return int(uint16(s.record.load(mlx5abi.RecordRecv)) - s.taken) }

// take returns the slot at the head of the list, and its data segments.
func (s *srq) take() (index uint16, list []byte) {
	index = s.head
	slot := s.ring[int(index)*s.stride:][:s.stride]
	next := abi.At[mlx5abi.SRQNextSeg](slot, 0).NextWQEIndex.Get()
	if s.posted() >= s.slots() || int(next) >= s.slots() || next == index {
		s.context.card.fault("SRQ %#x of %d slots has %d posted, and slot %d links to %d", s.number, s.slots(), s.posted(), index, next)
		next = 0
	}
	s.head = next
	s.taken++
	if s.posted() < int(s.limit) {
		s.limit = 0
		s.context.raise(eventSRQLimit, s.userHandle)
	}
	return index, slot[mlx5abi.SegmentSize:]
}
