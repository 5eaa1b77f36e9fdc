package pool

import "sync/atomic"

// A Budget bounds a number of bytes. It is safe for concurrent use.
type Budget struct{ used atomic.Int64 }

// Take takes n bytes if that leaves the use within limit.
func (b *Budget) Take(n, limit int) bool {
	for {
		used := b.used.Load()
		if int(used)+n > limit {
			return false
		}
		if b.used.CompareAndSwap(used, used+int64(n)) {
			return true
		}
	}
}

// Give returns n bytes.
func (b *Budget) Give(n int) { b.used.Add(-int64(n)) }

// Used returns the bytes that are taken.
func (b *Budget) Used() int { return int(b.used.Load()) }
