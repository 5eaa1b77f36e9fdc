package rpc

import (
	"context"
	"fmt"
)

// A Buffer is memory that is registered with a [Client]'s device. The server
// reads a large request that lies in one from there, and writes a large reply
// straight into a reply slice that lies in one: the client copies neither. Any
// number of calls may use parts of a Buffer, and it stays valid across
// reconnects. The server is able to read and write all of it.
//
// After a call succeeds its memory is the caller's again. After a call fails
// the device may go on using it: call [Buffer.Wait] before changing it.
//
// On transports other than rdma:// a Buffer is ordinary memory.
type Buffer struct{ entry *registration }

const maxBufferSize = 64 << 30

// NewBuffer registers size bytes, which count against the process's limit on
// locked memory but not against the data pool. Registration is slow, so keep
// Buffers for many calls.
func (c *Client) NewBuffer(size int) (*Buffer, error) {
	if size <= 0 || size > maxBufferSize {
		return nil, fmt.Errorf("rpc: a Buffer of %d bytes: the size must be from 1 to %d", size, maxBufferSize)
	}
	// The Go heap, pinned, so that a use after Close can't fault.
	entry, err := c.endpoint.memory.add(make([]byte, size))
	if err != nil {
		return nil, fmt.Errorf("rpc: a Buffer of %d bytes: %w", size, err)
	}
	return &Buffer{entry}, nil
}

// Bytes returns the memory.
func (b *Buffer) Bytes() []byte { return b.entry.bytes }

// Wait blocks until the device and the server are done with the parts of b
// that failed calls were using. A server that makes no progress
// with them for the keepalive timeout loses its connection, which ends the wait.
func (b *Buffer) Wait(ctx context.Context) error {
	for {
		changed := b.entry.changeWhile(func() bool { return len(b.entry.abandoned) > 0 })
		if changed == nil {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Close deregisters the memory, as soon as no call is using it. Closing the
// Client closes its Buffers.
func (b *Buffer) Close() error {
	if pinned := b.entry.close(); pinned {
		go func() { _ = b.entry.free() }() // it fails only on a device that is gone
		return nil
	}
	return b.entry.free()
}
