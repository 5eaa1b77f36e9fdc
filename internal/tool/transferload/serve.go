// Package transferload is the work of `rpctool transfer`: a region to serve, and
// batches that measure and verify it.
package transferload

import (
	"context"

	"github.com/goverbs/goverbs/transfer"
)

// Export returns a read-write ticket for a new region that holds the pattern.
func Export(engine *transfer.Engine, size int) (*transfer.Ticket, error) {
	const access = transfer.RemoteRead | transfer.RemoteWrite
	region, err := engine.Alloc(size, access)
	if err != nil {
		return nil, err
	}
	// Memory that can't be locked is refused before it has been filled.
	ticket, err := engine.Export(access, region.All())
	if err == nil {
		stamp(0).fill(region.Bytes(), 0)
	}
	return ticket, err
}

// Serve discards notifications until ctx ends, or holders can no longer connect.
func Serve(ctx context.Context, ticket *transfer.Ticket) error {
	for {
		_, err := ticket.Receive(ctx)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
	}
}
