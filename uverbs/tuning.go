package uverbs

import "time"

// Tuning says how a device is best driven. Code that follows it needs no
// driver's name.
type Tuning struct {
	// Spin is how long [CQ.Wait] polls by default: a few round trips.
	Spin time.Duration
	// WakeSpin outlasts a round trip to a peer that has to be woken first. If
	// two ends poll for less, they keep sleeping once both have slept.
	WakeSpin time.Duration
	// YieldEvery is how long a spin may go without yielding its processor.
	// Zero means a few microseconds.
	YieldEvery time.Duration
	// NoSpinBytes is how many bytes in flight make spinning harmful, because
	// this host's processors move them. Zero means that spinning never is.
	NoSpinBytes int
	// BurstPackets bounds the packets of Reads and Writes that one queue pair
	// should have in flight. Zero means no bound.
	BurstPackets int
	// ChecksumReads is set if the device may report a broken Read as a
	// success, so that what was read deserves a checksum.
	ChecksumReads bool
}

// Tuning returns the provider's advice for the device.
func (c *Context) Tuning() Tuning { return Tuning(c.driver.Tuning()) }
