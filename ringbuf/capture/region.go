package capture

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A Region is a ring's blocks, registered with a device. Use it to write a
// receiver of your own.
type Region struct {
	mrs                      []*uverbs.MR
	perMR, stride, blockSize int
}

// Register registers all of a ring's blocks: as one memory region, or as few
// as the device's limit allows. Close the Region before the ring.
func Register(pd *uverbs.PD, ring *ringbuf.Ring, access uverbs.Access) (*Region, error) {
	return register(pd, ring, access, pd.Context().Attr().MaxMRSize)
}

func register(pd *uverbs.PD, ring *ringbuf.Ring, access uverbs.Access, limit uint64) (*Region, error) {
	memory := ring.Memory()
	r := &Region{stride: ring.Stride(), blockSize: ring.BlockSize()}
	r.perMR = int(min(limit, uint64(len(memory)))) / r.stride
	switch {
	case memory == nil:
		return nil, fmt.Errorf("register ring %v: %w", ring.Key(), net.ErrClosed)
	case r.perMR == 0:
		return nil, fmt.Errorf("register ring %v: its blocks of %d bytes exceed the device's limit of %d", ring.Key(), r.blockSize, limit)
	}
	for part := range slices.Chunk(memory, r.perMR*r.stride) {
		mr, err := pd.Register(part, access)
		if err != nil {
			return nil, fmt.Errorf("register ring %v: %w", ring.Key(), errors.Join(err, r.Close()))
		}
		r.mrs = append(r.mrs, mr)
	}
	return r, nil
}

// Local returns a part of the block in a slot, for a request of this process.
// If it is not all inside the block, posting the result is an error.
func (r *Region) Local(slot, offset, length int) work.Local {
	mr, start := r.find(slot, offset, length)
	return mr.Local(start, length)
}

// Remote is like Local, for a request of a peer.
func (r *Region) Remote(slot, offset, length int) work.Remote {
	mr, start := r.find(slot, offset, length)
	return mr.Remote(start, length)
}

func (r *Region) find(slot, offset, length int) (mr *uverbs.MR, start int) {
	if slot < 0 || slot/r.perMR >= len(r.mrs) || offset < 0 || offset > r.blockSize-length {
		return r.mrs[0], -1
	}
	return r.mrs[slot/r.perMR], slot%r.perMR*r.stride + offset
}

// Close deregisters the blocks.
func (r *Region) Close() (err error) {
	for _, mr := range r.mrs {
		err = errors.Join(err, mr.Close())
	}
	return err
}
