//go:build !amd64 || race

package mlx5

import "sync/atomic"

// counter has one writer at a time. A Load that sees a Store also sees all that
// came before it.
type counter = atomic.Uint32
