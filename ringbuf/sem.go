package ringbuf

import (
	"context"
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The semaphores of a ring's set of locks.
const (
	semWrite = iota
	semRead
	lockSems
)

// The semaphores of each reader's set.
const (
	semStartAck = iota // transfers that may yet be started
	semEndAck          // transfers that may yet be ended
	semFull            // blocks published and not yet opened
	semClear           // blocks released and not yet reclaimed; not the free space
	semAttached        // 1 while the slot is vacant
	readerSems
)

// From linux/sem.h; the same on every architecture.
const (
	semUndo    = 0x1000
	semGetPID  = 11
	semGetAll  = 13
	semGetNCnt = 14
	semSetAll  = 17
)

// sleepSlice bounds one sleep on a semaphore, which nothing but a signal can
// interrupt, and so how late a wait notices its context or Close.
const sleepSlice = 50 * time.Millisecond

// A semSet is the id of a System V semaphore set.
type semSet int

// semOp is struct sembuf.
type semOp struct {
	sem   uint16
	delta int16
	flags int16
}

type semValues [readerSems]uint16

func semGet(key Key, count, flags int) (semSet, error) {
	id, _, errno := unix.Syscall(unix.SYS_SEMGET, uintptr(key.ipc()), uintptr(count), uintptr(flags))
	if errno != 0 {
		return 0, errno
	}
	return semSet(id), nil
}

// findSems opens a set of exactly count semaphores. The kernel also accepts a
// larger one, which would overrun the buffer in values.
func findSems(key Key, count int) (semSet, error) {
	set, err := semGet(key, count, 0)
	if err != nil {
		return 0, fmt.Errorf("semaphores %v: %w", key, err)
	}
	if _, err := semGet(key, count+1, 0); err == nil {
		return 0, fmt.Errorf("%w: semaphores %v belong to something else", ErrDamaged, key)
	}
	return set, nil
}

// try applies op if it can be done at once. It never sleeps, so it need not
// tell the scheduler.
func (s semSet) try(op semOp) (bool, error) {
	op.flags |= unix.IPC_NOWAIT
	_, _, errno := unix.RawSyscall(unix.SYS_SEMOP, uintptr(s), uintptr(unsafe.Pointer(&op)), 1)
	return semResult(errno)
}

// trade gives one semaphore and, if it may and can, takes another in the same
// call. It reports whether it took.
func (s semSet) trade(give, take uint16, mayTake bool) (bool, error) {
	if mayTake {
		ops := [...]semOp{{take, -1, unix.IPC_NOWAIT}, {give, 1, unix.IPC_NOWAIT}}
		_, _, errno := unix.RawSyscall(unix.SYS_SEMOP, uintptr(s), uintptr(unsafe.Pointer(&ops)), uintptr(len(ops)))
		if done, err := semResult(errno); done || err != nil {
			return done, err
		}
	}
	return false, s.add(int(give), 1)
}

// add changes a semaphore by an amount that is known to be possible.
func (s semSet) add(sem, delta int) error {
	if delta == 0 { // to the kernel, that means "wait for zero"
		return nil
	}
	return s.must(semOp{sem: uint16(sem), delta: int16(delta)})
}

func (s semSet) must(op semOp) error {
	done, err := s.try(op)
	if err == nil && !done {
		return fmt.Errorf("%w: a semaphore changed unexpectedly", ErrDamaged)
	}
	return err
}

// sleep applies ops together, waiting for at most one slice.
func (s semSet) sleep(ctx context.Context, ops ...semOp) (bool, error) {
	slice := sleepSlice
	if deadline, ok := ctx.Deadline(); ok {
		slice = max(min(slice, time.Until(deadline)), 100*time.Microsecond)
	}
	timeout := unix.NsecToTimespec(int64(slice))
	_, _, errno := unix.Syscall6(unix.SYS_SEMTIMEDOP, uintptr(s), uintptr(unsafe.Pointer(&ops[0])),
		uintptr(len(ops)), uintptr(unsafe.Pointer(&timeout)), 0, 0)
	return semResult(errno)
}

func semResult(errno unix.Errno) (bool, error) {
	switch errno {
	case 0:
		return true, nil
	case unix.EAGAIN, unix.EINTR:
		return false, nil
	case unix.EIDRM, unix.EINVAL:
		return false, ErrDestroyed
	}
	return false, fmt.Errorf("semop: %w", errno)
}

func (s semSet) values() (semValues, error) {
	var v semValues
	err := s.all(semGetAll, &v)
	return v, err
}

func (s semSet) setValues(v semValues) error { return s.all(semSetAll, &v) }

func (s semSet) all(command uintptr, v *semValues) error {
	_, _, errno := unix.Syscall6(unix.SYS_SEMCTL, uintptr(s), 0, command, uintptr(unsafe.Pointer(v)), 0, 0)
	_, err := semResult(errno)
	return err
}

// hasSleeper reports whether some process is waiting to take sem.
func (s semSet) hasSleeper(sem int) bool { return s.query(semGetNCnt, sem) > 0 }

// lastUser is the process that last changed sem, or 0 if that can't be seen.
func (s semSet) lastUser(sem int) int { return s.query(semGetPID, sem) }

func (s semSet) query(command uintptr, sem int) int {
	n, _, errno := unix.Syscall6(unix.SYS_SEMCTL, uintptr(s), uintptr(sem), command, 0, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}

func (s semSet) remove() error {
	if _, _, errno := unix.Syscall6(unix.SYS_SEMCTL, uintptr(s), 0, unix.IPC_RMID, 0, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// lockOp takes a lock that the kernel gives back if this process dies.
func lockOp(sem uint16) semOp { return semOp{sem, -1, semUndo} }

// unlock gives back a lock. One whose ring is gone needs no giving back.
func (s semSet) unlock(sem uint16) error {
	return ignoreDestroyed(s.must(semOp{sem, 1, semUndo}))
}

func ignoreDestroyed(err error) error {
	if errors.Is(err, ErrDestroyed) {
		return nil
	}
	return err
}
