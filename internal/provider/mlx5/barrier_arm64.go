package mlx5

// storeAfterReads stores a record word once earlier reads are done, so the card
// can't overwrite a CQE that is still being read.
//
//go:noescape
func storeAfterReads(word *uint32, value uint32)

// storeAfterWrites stores a record word once earlier writes are visible to the
// card.
//
//go:noescape
func storeAfterWrites(word *uint32, value uint32)
