package mlx5test

import (
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

// xrcDomain is a private one: sharing by file is the kernel's own work.
type xrcDomain struct {
	srqs    map[uint32]*srq // by number
	targets int
}

func (c *context) openXRCD(request abi.OpenXRCD) (uint32, error) {
	if int32(request.FD) != -1 {
		return 0, unix.EOPNOTSUPP
	}
	return c.add(&xrcDomain{srqs: map[uint32]*srq{}}), nil
}

func (d *xrcDomain) destroy(*context) error { return unused(len(d.srqs) + d.targets) }

func (c *context) openQP(request abi.OpenQP) (abi.CreateQPResp, error) {
	domain, _ := c.objects[request.PDHandle].(*xrcDomain)
	q := c.card.qps[request.QPN]
	if q == nil || domain == nil || q.domain != domain || request.QPType != abi.QPTXRCTgt {
		return abi.CreateQPResp{}, unix.EINVAL
	}
	q.moreHandles++
	return abi.CreateQPResp{QPHandle: c.add(q)}, nil
}

// chooseSRQ gives a target, for one message, what it lacks of its own.
func (q *qp) chooseSRQ(number uint32) bool {
	s := q.domain.srqs[number]
	if s == nil {
		return false
	}
	q.srq, q.pd = s, s.pd
	q.recvCQ, q.userIndex = s.cq, s.userIndex
	return true
}
