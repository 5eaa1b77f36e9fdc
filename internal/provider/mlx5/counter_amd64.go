//go:build !race

package mlx5

import "sync/atomic"

// counter is as in counter.go. An atomic store here is a full barrier, which
// isn't needed: amd64 keeps a plain store behind earlier loads and stores, and
// the compiler doesn't move one.
type counter struct{ value uint32 }

func (c *counter) Load() uint32 { return atomic.LoadUint32(&c.value) }

func (c *counter) Store(value uint32) { c.value = value }
