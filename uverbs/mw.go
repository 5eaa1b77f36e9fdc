package uverbs

import (
	"errors"
	"fmt"
	"sync"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// MWType says how a memory window is revoked.
type MWType uint8

// The window types.
const (
	// MWType1 is open to every queue pair of its PD. Binding it again moves
	// it, and binding it to an empty range revokes it.
	MWType1 MWType = 1
	// MWType2 is open only to the queue pair that bound it, and is closed with
	// that. It must be revoked before it is bound again: here by
	// work.OpInvalidate, or from the peer by work.OpSendInvalidate.
	MWType2 MWType = 2
)

// MW is a memory window: remote access to part of a region, granted and
// revoked on the data path. See [DeviceAttr] for devices, such as Soft-RoCE, that
// don't check a window's bounds.
type MW struct {
	life lifetime
	pd   *PD
	kind MWType

	mu  sync.Mutex
	key uint32
}

// AllocMW makes an unbound memory window.
func (pd *PD) AllocMW(kind MWType) (*MW, error) {
	c, mw := pd.context, &MW{pd: pd, kind: kind}
	err := use(func() error {
		if c.attr.MaxMW == 0 {
			return errors.ErrUnsupported
		}
		if err := inRange("the window type", int(kind), 1, 2); err != nil {
			return err
		}
		reply, err := c.kernel.AllocMW(abi.AllocMW{PDHandle: pd.handle, MWType: uint8(kind)})
		if err != nil {
			return err
		}
		mw.key = reply.RKey
		mw.life.rank, mw.life.release = rankWindow, c.destroyer("a memory window", abi.ObjectMW, reply.MWHandle)
		mw.life.dependOn(&pd.life)
		return nil
	}, &pd.life)
	if err != nil {
		return nil, c.failure("allocate a memory window", err)
	}
	return mw, nil
}

// Close revokes and frees the window.
func (mw *MW) Close() error { return mw.life.close() }

// Bind is a request to bind a memory window. It takes a slot of a send queue,
// or on mlx5 up to three, and completes as work.OpBind.
type Bind struct {
	ID    uint64
	Flags work.Flags
	// Range is what the window opens, in a region with WindowBind access.
	Range work.Local
	// Access holds the remote access flags to grant.
	Access Access
}

// PostBind posts a request to bind mw, and returns the slice to give the peer.
// That is valid for requests posted after this one. If the bind completes with
// an error, close the window.
func (qp *QP) PostBind(mw *MW, request Bind) (work.Remote, error) {
	var remote work.Remote
	err := use(func() error {
		if err := qp.checkBind(mw, request); err != nil {
			return err
		}
		mw.mu.Lock()
		defer mw.mu.Unlock()
		key := mw.key&^0xff | (mw.key+1)&0xff // only the low byte is ours to choose
		if err := qp.postBind(provider.Bind{
			ID: request.ID, Flags: request.Flags, Range: request.Range, OldKey: mw.key, NewKey: key, Access: uint32(request.Access),
			Type2: mw.kind == MWType2,
		}); err != nil {
			return err
		}
		mw.key = key
		remote = work.Remote{Addr: request.Range.Addr, Length: request.Range.Length, Key: key}
		if mw.kind == MWType2 { // the kernel must not lose the queue pair first
			mw.life.dependOn(&mw.pd.life, &qp.life)
		}
		return nil
	}, &qp.life, &mw.life)
	return remote, qp.failure("bind a window through", err)
}

func (qp *QP) checkBind(mw *MW, request Bind) error {
	var problem string
	switch {
	case qp.config.Type != RC && qp.config.Type != UC:
		problem = "only RC and UC queue pairs bind windows"
	case mw.pd != qp.pd:
		problem = "the window belongs to another PD"
	case !request.Range.Valid():
		problem = "the range was cut outside its region"
	case mw.kind == MWType2 && request.Range.Length == 0:
		problem = "a type 2 window is revoked by an invalidation, not by an empty range"
	case request.Access&^remoteAccess != 0:
		problem = "a window takes only remote access flags"
	case request.Flags&^sendFlags != 0:
		problem = "unknown flags"
	default:
		return nil
	}
	return fmt.Errorf("%w: %s", work.ErrInvalid, problem)
}

func (qp *QP) postBind(request provider.Bind) error {
	binder, ok := qp.driver.(provider.Binder)
	if !ok {
		return errors.ErrUnsupported
	}
	qp.send.mu.Lock()
	defer qp.send.mu.Unlock()
	if qp.send.refusal != nil {
		return qp.send.refusal
	}
	if qp.send.cq.reserve(1) == 0 {
		return work.ErrCQFull
	}
	err := binder.PostBind(request)
	if errors.Is(err, work.ErrQueueFull) {
		qp.send.cq.room.Add(1)
	}
	return err
}
