package transfer

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// A Part is a range of a region, for [Engine.Export]. [Region.All] and
// [Region.Part] make one.
type Part struct {
	region         *Region
	offset, length int
}

// All returns the whole region as a part.
func (r *Region) All() Part { return Part{region: r, length: r.size} }

// Part returns length bytes of the region, from offset on.
func (r *Region) Part(offset, length int) Part { return Part{r, offset, length} }

func (p Part) bytes() []byte { return p.region.mem[p.offset:][:p.length] }

// register makes exactly the part's bytes known to a protection domain, in the
// chunks that package wire describes.
func (p Part) register(pd *uverbs.PD, remote Access) ([]*uverbs.MR, error) {
	access := p.region.verbsAccess(remote)
	var chunks []*uverbs.MR
	for at := 0; at < p.length; at += wire.ChunkSize {
		length := min(p.length-at, wire.ChunkSize+wire.MaxSlice)
		chunk, err := lock(func() (*uverbs.MR, error) { return p.registerChunk(pd, at, length, access) })
		if err != nil {
			return nil, errors.Join(p.explain(err), closeChunks(chunks))
		}
		chunks = append(chunks, chunk)
	}
	return chunks, nil
}

func (p Part) registerChunk(pd *uverbs.PD, at, length int, access uverbs.Access) (*uverbs.MR, error) {
	r := p.region
	if r.mem != nil {
		return pd.Register(p.bytes()[at:][:length], access)
	}
	start := r.dmaBuf.offset + uint64(p.offset)
	addr := start % uint64(os.Getpagesize())
	return pd.RegisterDMABuf(r.dmaBuf.fd, start+uint64(at), length, addr+uint64(at), access)
}

func (p Part) explain(err error) error {
	switch {
	case errors.Is(err, unix.EFAULT) && p.region.access&ReadOnly == 0:
		return fmt.Errorf("%w; memory that is only to be read needs the flag ReadOnly", err)
	case p.length > wire.ChunkSize:
		return fmt.Errorf("each device needs %d bytes in all: %w", p.length, err)
	}
	return err
}

func (r *Region) verbsAccess(remote Access) (access uverbs.Access) {
	if r.access&ReadOnly == 0 {
		access |= uverbs.LocalWrite
	}
	if remote&RemoteRead != 0 {
		access |= uverbs.RemoteRead
	}
	if remote&RemoteWrite != 0 {
		access |= uverbs.RemoteWrite
	}
	return access
}

func closeChunks(chunks []*uverbs.MR) (err error) {
	for _, chunk := range chunks {
		err = errors.Join(err, chunk.Close())
	}
	return err
}
