//go:build linux

package shmipc

import (
	"context"
	"fmt"
	"math"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// A hostTime is a reading of the host's monotonic clock, in nanoseconds. It
// means the same in every process, and setting the date doesn't change it.
type hostTime int64

const noDeadline hostTime = 0

func deadlineOf(ctx context.Context) hostTime {
	deadline, ok := ctx.Deadline()
	if !ok {
		return noDeadline
	}
	if deadline == deadline.Round(0) { //nolint:staticcheck // only == tells that it has no monotonic reading
		now := time.Now()
		deadline = now.Add(deadline.Sub(now))
	}
	return hostTime(max(deadline.Sub(hostEpoch()), 1))
}

// local converts t by way of the present, so that the result has today's date
// even if the date has been set since the program started.
func (t hostTime) local() time.Time {
	now := time.Now()
	return now.Add(time.Duration(t) - now.Sub(hostEpoch()))
}

// hostEpoch is when the host's monotonic clock read 0. Go doesn't show its own
// readings of that clock, so this takes one between two calls of time.Now. Of
// several tries, the quickest is the most exact.
var hostEpoch = sync.OnceValue(func() (epoch time.Time) {
	quickest := time.Duration(math.MaxInt64)
	for range 8 {
		var reading unix.Timespec
		before := time.Now()
		_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &reading) // every kernel has this clock
		if took := time.Since(before); took < quickest {
			quickest = took
			epoch = before.Add(took/2 - time.Duration(reading.Nano()))
		}
	}
	return epoch.Add(timeNamespaceOffset())
})

// timeNamespaceOffset is how far this process's monotonic clock is ahead of the
// host's. On a kernel without time namespaces the file is missing, and it is 0.
func timeNamespaceOffset() time.Duration {
	var clock string
	var seconds, nanoseconds int64
	offsets, _ := os.ReadFile("/proc/self/timens_offsets")
	_, _ = fmt.Sscan(string(offsets), &clock, &seconds, &nanoseconds) // the monotonic clock comes first
	return time.Duration(seconds)*time.Second + time.Duration(nanoseconds)
}
