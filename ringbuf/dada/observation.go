package dada

import (
	"fmt"

	"github.com/goverbs/goverbs/ringbuf"
)

func headerRing(ring *ringbuf.Ring) (*ringbuf.Ring, error) {
	if ring.Headers() == nil {
		return nil, fmt.Errorf("ring %v has no header ring at %v; make both with rpctool ring create or dada_db", ring.Key(), ring.Key()+1)
	}
	return ring.Headers(), nil
}

// inStep reports whether block n of the header ring is the header of transfer
// n, as far as the writers' counts show. Writers leave the header ring's one
// transfer open or end it with each header, but some end it with an empty block.
func inStep(headers, data ringbuf.Status) bool {
	h := headers.Writer
	return (h.Transfers == 0 || h.Transfers == h.Written) && h.Written-data.Writer.Transfers <= 1
}

func statuses(ring *ringbuf.Ring) (headers, data ringbuf.Status, err error) {
	if headers, err = ring.Headers().Status(); err == nil {
		data, err = ring.Status()
	}
	return headers, data, err
}

// blockAt returns the memory that holds, or held, the block with this number.
func blockAt(ring *ringbuf.Ring, number uint64) []byte {
	return ring.Memory()[int(number%uint64(ring.Blocks()))*ring.Stride():][:ring.BlockSize()]
}
