package rpc

import (
	"errors"
	"fmt"
)

// A Region is a program's own memory, registered with a [Server]'s devices. A
// large reply or stream message that lies in one is sent from there, and a
// request that [Place] puts in one lands there: the server copies neither. No
// client is given a key to it.
//
// On transports other than rdma:// a Region is ordinary memory.
type Region struct{ entry *registration }

// Register makes a Region of memory, such as a cache, an arena or a mapped
// file. It must hold no Go pointers, and must stay mapped until the Region is
// closed. It counts against the limit on locked memory, once for each device.
//
// A device that has no connection yet registers the memory at its first. If it
// then can't, a warning is logged, and what it sends from there is copied.
func (s *Server) Register(memory []byte) (*Region, error) {
	if len(memory) == 0 {
		return nil, errors.New("rpc: a Region needs at least one byte")
	}
	entry, err := s.endpoint.memory.add(memory)
	if err != nil {
		return nil, fmt.Errorf("rpc: a Region of %d bytes: %w", len(memory), err)
	}
	return &Region{entry}, nil
}

// Close waits until no device is using the memory, and deregisters it. Replies
// that are still to be sent from it are copied, so wait for their
// [Request.AfterReply] before unmapping it. Closing the Server closes its Regions.
func (r *Region) Close() error {
	r.entry.close()
	return r.entry.free()
}
