package mlx5

// These two are as in barrier_arm64.go, but need no instruction here: a plain
// store stays behind earlier loads and stores, also as a device sees them, and
// the compiler doesn't move one.

func storeAfterReads(word *uint32, value uint32) { *word = value }

func storeAfterWrites(word *uint32, value uint32) { *word = value }
