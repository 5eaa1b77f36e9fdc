package mlx5

// These are in assembly because Go has no barrier that orders memory against a
// device, and no store of a promised width that doesn't also read its target.
// The runtime never preempts assembly, so the stores of one call and the fence
// that flushes them run on one thread. Each architecture adds storeAfterReads
// and storeAfterWrites.
//
// A register is write-only: Go code may hold its address but never follow it.

// readBarrier keeps later reads behind earlier ones: a CQE's body behind its
// owner bit.
func readBarrier()

// ringDoorbell is storeAfterWrites, followed by one 8-byte store to a register.
//
//go:noescape
func ringDoorbell(word *uint32, value uint32, register *byte, doorbell uint64)

// ringBlueFlame is like ringDoorbell, but stores a whole WQE, which saves the
// card from fetching it. The WQE is size bytes, a positive number of blocks,
// from ring[offset&mask] on, and may wrap.
//
//go:noescape
func ringBlueFlame(word *uint32, value uint32, register *byte, ring *block, offset, mask, size uintptr)

// ringBlock is ringBlueFlame for a WQE of one block.
//
//go:noescape
func ringBlock(word *uint32, value uint32, register *byte, wqe *block)
