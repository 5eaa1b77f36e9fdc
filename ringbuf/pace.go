package ringbuf

import "time"

const (
	paceWindow = 64 // blocks between readings of the clock
	fastBlock  = 20 * time.Microsecond
)

// A pace tells when blocks pass so fast that their cost is the system calls.
// Then each side takes the semaphore for its next block in the call that hands
// over the last one. At any slower pace it gains nothing by that, and leaves
// the semaphores just as the C library would, for monitors and successors.
type pace struct {
	blocks uint
	since  time.Time
	fast   bool
}

// step counts a block, and reports whether the pace is fast.
func (p *pace) step() bool {
	p.blocks++
	if p.blocks%paceWindow == 0 {
		now := time.Now()
		p.fast, p.since = now.Sub(p.since) < paceWindow*fastBlock, now
	}
	return p.fast
}
