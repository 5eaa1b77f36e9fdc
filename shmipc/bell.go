//go:build linux

package shmipc

import (
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A bell is a futex with one sleeper. It is 1 while that sleeps or is about to.
//
// The sleeper sets it and then looks for work; a ringer publishes work and then
// looks at it. Go's atomics are sequentially consistent, on arm64 too, so at
// least one of the two sees the other's write.
type bell struct{ armed atomic.Uint32 }

const (
	futexWait   = 0
	futexWakeOp = 5
	// futexSetZero is FUTEX_OP(FUTEX_OP_SET, 0, FUTEX_OP_CMP_EQ, 0).
	futexSetZero = 0

	// longestSleep lets a sleeper notice Close even if its bell is overwritten.
	longestSleep = 500 * time.Millisecond
)

// sleep returns when the bell rings, or sooner. It doesn't sleep if ready.
func (b *bell) sleep(ready func() bool) {
	// A thread in a system call keeps its processor for a while. With only
	// one, nothing else would run the goroutines queued on it.
	if runtime.GOMAXPROCS(0) == 1 {
		runtime.Gosched()
	}
	b.armed.Store(1)
	if !ready() {
		timeout := unix.NsecToTimespec(int64(longestSleep))
		// Every error, like success, means "look again".
		_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(b)), futexWait, 1, uintptr(unsafe.Pointer(&timeout)), 0, 0)
	}
	b.armed.Store(0)
}

func (b *bell) ring() {
	if b.armed.Load() != 0 {
		b.wake()
	}
}

// wake has the kernel both disarm the bell and wake its sleeper. Were those two
// steps, a ringer stopped between them would leave the sleeper deaf to all others.
func (b *bell) wake() {
	// It never blocks, and fails only if the file was truncated.
	_, _, _ = unix.RawSyscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(b)), futexWakeOp, 1, 0, uintptr(unsafe.Pointer(b)), futexSetZero)
}
