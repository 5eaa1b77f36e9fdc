package uverbs

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/memlock"
	"github.com/goverbs/goverbs/internal/provider"
)

// MemlockError is the refusal of a registration, or of a card's CQ, QP or SRQ,
// by the limit on locked memory.
type MemlockError struct {
	Need   uint64 // bytes that the region or the queue's rings would lock
	Locked uint64 // bytes that this process's regions and rings already lock
	Limit  uint64 // RLIMIT_MEMLOCK
	Err    error  // ENOMEM, or EPERM for a limit of 0
}

func (e *MemlockError) Error() string {
	return fmt.Sprintf("cannot lock %d bytes on top of %d, with a memlock limit of %d: raise it with `ulimit -l`, "+
		"LimitMEMLOCK= in a systemd unit or `docker run --ulimit memlock=-1`, or grant CAP_IPC_LOCK: %v",
		e.Need, e.Locked, e.Limit, e.Err)
}

func (e *MemlockError) Unwrap() error { return e.Err }

// explainMemlock returns a MemlockError if the limit can be why the kernel
// refused to lock need bytes, and otherwise err.
func explainMemlock(err error, need uint64) error {
	limit := memlock.Limit()
	overLimit := errors.Is(err, unix.ENOMEM) || errors.Is(err, unix.EPERM) && limit == 0
	if !overLimit || limit == memlock.Unlimited || need == 0 {
		return err
	}
	return &MemlockError{Need: need, Locked: uint64(memlock.Used()), Limit: uint64(limit), Err: err}
}

// explainRings is explainMemlock for a provider's failure to make a queue.
func explainRings(err error) error {
	if rings, ok := errors.AsType[*provider.RingError](err); ok {
		return explainMemlock(err, uint64(rings.Size))
	}
	return err
}
