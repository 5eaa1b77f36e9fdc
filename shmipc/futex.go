//go:build linux

package shmipc

import (
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A futex has one sleeper. Its word is 1 while that sleeps or is about to.
//
// The sleeper sets it and then looks for work; a waker publishes work and then
// looks at it. Go's atomics are sequentially consistent, on arm64 too, so at
// least one of the two sees the other's write.
type futex struct{ asleep atomic.Uint32 }

const (
	futexWait   = 0
	futexWakeOp = 5
	// futexSetZero is FUTEX_OP(FUTEX_OP_SET, 0, FUTEX_OP_CMP_EQ, 0).
	futexSetZero = 0

	// longestSleep lets a sleeper notice Close even if its futex is overwritten.
	longestSleep = 500 * time.Millisecond
)

// sleep returns when the futex is woken, or sooner. It doesn't sleep if ready.
func (f *futex) sleep(ready func() bool) {
	// A thread in a system call keeps its processor for a while. With only
	// one, nothing else would run the goroutines queued on it.
	if runtime.GOMAXPROCS(0) == 1 {
		runtime.Gosched()
	}
	f.asleep.Store(1)
	if !ready() {
		timeout := unix.NsecToTimespec(int64(longestSleep))
		// Every error, like success, means "look again".
		_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(f)), futexWait, 1, uintptr(unsafe.Pointer(&timeout)), 0, 0)
	}
	f.asleep.Store(0)
}

// notify wakes the sleeper, if there is one.
func (f *futex) notify() {
	if f.asleep.Load() != 0 {
		f.wake()
	}
}

// wake has the kernel both clear the word and wake the sleeper. Were those two
// steps, a waker stopped between them would keep all others from waking it.
func (f *futex) wake() {
	// It never blocks, and fails only if the file was truncated.
	_, _, _ = unix.RawSyscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(f)), futexWakeOp, 1, 0, uintptr(unsafe.Pointer(f)), futexSetZero)
}
