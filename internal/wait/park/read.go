package park

// When a process is idle the runtime's monitor thread sleeps, and the next
// ordinary system call wakes it. In an exchange of events that is one more
// thread to wake for each, which doubles a round trip. A raw call doesn't wake
// it, but then nothing would preempt the goroutines that the event sets off.
//
// The monitor also wakes for the earliest timer. So while events come in quick
// succession a timer is kept pending, and reads are raw until it is due.

import (
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// rawPeriod is the longest that preemption is put off: two time slices.
const rawPeriod = 20 * time.Millisecond

var (
	epoch = time.Now()
	// rawUntil, counted from epoch, is no later than the alarm.
	rawUntil atomic.Int64

	alarm struct {
		sync.Mutex
		timer     *time.Timer
		lastEvent time.Duration // of those that an ordinary call has read
	}
)

// UseRawReads has events that come in quick succession read without telling the
// scheduler. That delays preemption in the whole process, so it is only for a
// device that is known to gain by it. Call it before the first Read.
func (f *File) UseRawReads() { f.read = readRaw }

func readPlain(fd uintptr, p []byte) (int, error) { return unix.Read(int(fd), p) }

func readRaw(fd uintptr, p []byte) (int, error) {
	now := time.Since(epoch)
	if now >= time.Duration(rawUntil.Load()) {
		n, err := unix.Read(int(fd), p)
		if err == nil {
			noteEvent(now)
		}
		return n, err
	}
	n, _, errno := unix.RawSyscall(unix.SYS_READ, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)))
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// noteEvent starts a period of raw reads, unless the event is a lone one, for
// which the alarm would only be another wake-up.
func noteEvent(now time.Duration) {
	alarm.Lock()
	defer alarm.Unlock()
	lone := now-alarm.lastEvent > 2*rawPeriod
	alarm.lastEvent = now
	if lone {
		return
	}
	if alarm.timer == nil {
		alarm.timer = time.AfterFunc(rawPeriod, func() {})
	} else {
		alarm.timer.Reset(rawPeriod)
	}
	rawUntil.Store(int64(now + rawPeriod))
}
