// Package race helps the race detector, and costs nothing without it.
package race

import "sync/atomic"

var order atomic.Uint64

// Release and Acquire show the detector an order that it can't see, because it
// passes through shared memory. Go's sockets do the same.
func Release() {
	if Enabled {
		order.Add(1)
	}
}

// Acquire is the other half of [Release].
func Acquire() {
	if Enabled {
		order.Load()
	}
}
