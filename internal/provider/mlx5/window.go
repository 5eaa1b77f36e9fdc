package mlx5

// A send ring has room for a full queue of ordinary requests. The WQE that binds
// or invalidates a window may be longer than those, and sizing every ring for
// it would take up to four times the locked memory. So while such a WQE is
// outstanding, posts count blocks as well as requests.

import (
	"slices"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

// The sizes of the two kinds of UMR WQE.
const (
	revokeBlocks = 2
	bindBlocks   = 3
)

// windowRequests tracks a send queue's binds and invalidations. Only the poster
// uses it.
type windowRequests struct {
	active      bool // there is one outstanding, or the next WQE needs a fence
	fenceNext   bool
	outstanding []windowRequest // oldest first
	extraBlocks uint32          // their sum
}

type windowRequest struct {
	ordinal     uint32
	extraBlocks uint32 // beyond those of the longest ordinary request
}

// admit reports whether the ring has room for the request with that ordinal. If
// so, it returns the fence bits that the request needs.
func (s *sendQueue) admit(ordinal, blocks uint32, flags work.Flags) (fence uint64, ok bool) {
	w, retired := &s.windows, s.retired.Load()
	done := 0
	for _, request := range w.outstanding {
		if int32(request.ordinal-retired) > 0 {
			break
		}
		w.extraBlocks -= request.extraBlocks
		done++
	}
	w.outstanding = slices.Delete(w.outstanding, 0, done)

	earlier := (ordinal-1-retired)*s.requestBlocks + w.extraBlocks
	if int(earlier+blocks) > len(s.ring) {
		return 0, false
	}
	if w.fenceNext && flags&work.Fence == 0 {
		fence = words(mlx5abi.CtrlSmallFence, 0)
	}
	return fence, true
}

// noteOrdinary and noteWindow follow the encoding of a request that was admitted.
func (s *sendQueue) noteOrdinary() {
	s.windows.fenceNext = false
	s.windows.active = len(s.windows.outstanding) > 0
}

func (s *sendQueue) noteWindow(ordinal, blocks uint32) {
	w := &s.windows
	w.active, w.fenceNext = true, true
	if blocks > s.requestBlocks {
		w.outstanding = append(w.outstanding, windowRequest{ordinal, blocks - s.requestBlocks})
		w.extraBlocks += blocks - s.requestBlocks
	}
}

// encodeAmongWindows is encode for an invalidation, or for any request while
// s.windows is active.
func (q *qp) encodeAmongWindows(first *block, request *work.Send, ordinal uint32) (size uint32, err error) {
	if request.Op == work.OpInvalidate {
		return q.encodeUMR(&provider.Bind{Flags: request.Flags, OldKey: request.Remote.Key, Type2: true}, ordinal)
	}
	fence, ok := q.send.admit(ordinal, q.send.requestBlocks, request.Flags)
	if !ok {
		return 0, work.ErrQueueFull
	}
	if size, err = q.encode(first, request); err != nil {
		return 0, err
	}
	first[0][1] |= fence
	q.send.noteOrdinary()
	return size, nil
}

// PostBind makes the queue pair a provider.Binder.
func (q *qp) PostBind(request provider.Bind) error {
	s := &q.send
	if _, err := s.fit(1); err != nil {
		return err
	}
	ordinal, first := s.posted.Load()+1, s.next
	size, err := q.encodeUMR(&request, ordinal)
	if err != nil {
		return err
	}
	*s.requestAt(first) = sendRequest{request.ID, ordinal, work.OpBind}
	s.next += size / segmentsPerBlock
	s.posted.Store(ordinal)
	q.ringSend(first, size, true)
	return nil
}

// encodeUMR writes the next WQE, and returns its size in segments. An empty
// range revokes the window.
func (q *qp) encodeUMR(request *provider.Bind, ordinal uint32) (size uint32, err error) {
	s, blocks := &q.send, uint32(bindBlocks)
	if request.Range.Length == 0 {
		blocks = revokeBlocks
	}
	fence, ok := s.admit(ordinal, blocks, request.Flags)
	if !ok {
		return 0, work.ErrQueueFull
	}
	for i := range blocks {
		*s.blockAt(s.next + i) = block{}
	}
	first := s.blockAt(s.next)
	size = blocks * segmentsPerBlock
	first[0] = segment{
		q.controlWord(s.next, mlx5abi.OpUMR, size),
		s.flagWords[request.Flags&controlFlags] | fence | words(0, request.OldKey),
	}
	control := abi.At[mlx5abi.UMRCtrlSeg](abi.SliceBytes(first[1:]), 0)
	key := abi.At[mlx5abi.MkeySeg](abi.Bytes(s.blockAt(s.next+1)), 0)
	if blocks == revokeBlocks {
		setRevoke(control, key, request)
	} else {
		setBind(control, key, request, q.number)
		opened := abi.At[mlx5abi.KLMSeg](abi.Bytes(s.blockAt(s.next+2)), 0)
		opened.ByteCount.Set(request.Range.Length)
		opened.Mkey.Set(request.Range.Key)
		opened.Address.Set(request.Range.Addr)
	}
	s.noteWindow(ordinal, blocks)
	return size, nil
}

func setRevoke(control *mlx5abi.UMRCtrlSeg, key *mlx5abi.MkeySeg, request *provider.Bind) {
	control.Flags = mlx5abi.UMRInline | mlx5abi.UMRTranslationOffset
	mask := uint64(mlx5abi.MaskFree | mlx5abi.MaskKey)
	if request.Type2 {
		control.Flags |= mlx5abi.UMRCheckQPN
		mask |= mlx5abi.MaskQPN
	}
	control.MkeyMask.Set(mask)
	key.Free = mlx5abi.MkeyFree
	key.QPNMkey.Set(mlx5abi.MkeyNoQPN<<8 | request.NewKey&0xff)
}

func setBind(control *mlx5abi.UMRCtrlSeg, key *mlx5abi.MkeySeg, request *provider.Bind, qpn uint32) {
	control.Flags = mlx5abi.UMRInline | mlx5abi.UMRTranslationOffset
	control.KLMOctowords.Set(segmentsPerBlock)
	mask := uint64(mlx5abi.MaskFree | mlx5abi.MaskKey | mlx5abi.MaskLen | mlx5abi.MaskStartAddr |
		mlx5abi.MaskLocalWrite | mlx5abi.MaskRemoteRead | mlx5abi.MaskRemoteWrite | mlx5abi.MaskAtomic)
	owner := uint32(mlx5abi.MkeyNoQPN)
	if request.Type2 {
		control.Flags |= mlx5abi.UMRCheckFree
		mask |= mlx5abi.MaskQPN
		owner = qpn
	}
	control.MkeyMask.Set(mask)
	key.QPNMkey.Set(owner<<8 | request.NewKey&0xff)
	key.StartAddr.Set(request.Range.Addr)
	key.Len.Set(uint64(request.Range.Length))
	if request.Access&abi.AccessRemoteRead != 0 {
		key.AccessFlags |= mlx5abi.MkeyRemoteRead
	}
	if request.Access&abi.AccessRemoteWrite != 0 {
		key.AccessFlags |= mlx5abi.MkeyRemoteWrite
	}
	if request.Access&abi.AccessRemoteAtomic != 0 {
		key.AccessFlags |= mlx5abi.MkeyAtomic
	}
}
