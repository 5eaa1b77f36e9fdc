package mlx5test

import (
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

// window is a memory window. Its context is what UMRs have written.
type window struct {
	pd     *pd
	index  uint32 // the upper 24 bits of its keys
	type2  bool
	key    mlx5abi.MkeySeg
	opened mlx5abi.KLMSeg
}

// umr is the body of a WQE that binds or revokes a window.
type umr struct {
	control mlx5abi.UMRCtrlSeg
	key     mlx5abi.MkeySeg
	opened  mlx5abi.KLMSeg
}

func (c *context) allocMW(request abi.AllocMW) (abi.AllocMWResp, error) {
	owner, ok := c.objects[request.PDHandle].(*pd)
	if !ok || request.MWType != 1 && request.MWType != 2 {
		return abi.AllocMWResp{}, unix.EINVAL
	}
	w := &window{pd: owner, index: c.card.newNumber(), type2: request.MWType == 2, key: mlx5abi.MkeySeg{Free: mlx5abi.MkeyFree}}
	c.card.windows[w.index] = w
	owner.users++
	return abi.AllocMWResp{MWHandle: c.add(w), RKey: w.index << 8}, nil
}

func (w *window) destroy(c *context) error {
	delete(c.card.windows, w.index)
	w.pd.users--
	return nil
}

func (w *window) isBound() bool { return w.key.Free == 0 }

// openTo reports whether the window is bound under that key, for that queue pair.
func (w *window) openTo(q *qp, key uint32) bool {
	owner := w.key.QPNMkey.Get()
	return w.isBound() && w.pd == q.pd && uint8(owner) == uint8(key) && (!w.type2 || owner>>8 == q.number)
}

func (u *umr) decode(rest []byte) bool {
	return next(&rest, &u.control) && next(&rest, &u.key) &&
		u.control.Flags&mlx5abi.UMRInline != 0 && len(rest) == int(u.control.KLMOctowords.Get())*mlx5abi.SegmentSize &&
		(len(rest) == 0 || next(&rest, &u.opened))
}

func (q *qp) runUMR(request *wqe) outcome {
	u, w := &request.umr, q.card.windows[request.imm>>8]
	switch {
	case w == nil, w.pd != q.pd,
		u.control.Flags&mlx5abi.UMRCheckFree != 0 && w.isBound(),
		u.control.Flags&mlx5abi.UMRCheckQPN != 0 && (!w.type2 || !w.openTo(q, request.imm)):
		return mlx5abi.SyndromeMWBind
	}
	w.key, w.opened = u.key, u.opened
	return success
}

// invalidate is the responder's part of a send that revokes a key.
func (q *qp) invalidate(key uint32) bool {
	w := q.card.windows[key>>8]
	if w == nil || !w.type2 || !w.openTo(q, key) {
		return false
	}
	w.key.Free = mlx5abi.MkeyFree
	return true
}

var windowRights = map[uint32]uint8{
	remoteRead: mlx5abi.MkeyRemoteRead, remoteWrite: mlx5abi.MkeyRemoteWrite, remoteAtomic: mlx5abi.MkeyAtomic,
}

// resolveRemote is Card.resolve for a key that may be a window's.
func (q *qp) resolveRemote(key uint32, address uint64, length int, access uint32) ([]byte, bool) {
	w := q.card.windows[key>>8]
	if w == nil {
		return q.card.resolve(q.pd, key, address, length, access)
	}
	offset, size := address-w.key.StartAddr.Get(), min(w.key.Len.Get(), uint64(w.opened.ByteCount.Get()))
	if !w.openTo(q, key) || w.key.AccessFlags&windowRights[access] == 0 || offset > size || uint64(length) > size-offset {
		return nil, false
	}
	return q.card.resolve(q.pd, w.opened.Mkey.Get(), w.opened.Address.Get()+offset, length, windowBind)
}
