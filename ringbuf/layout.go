package ringbuf

import (
	"encoding/binary"
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"
)

// maxTransfers is the size of the table of transfers, and so the number that
// a writer may be ahead of a reader.
const maxTransfers = 8

// shared is the fixed part of the sync segment, which other processes change
// under us. Block numbers only grow; a block's slot is its number modulo
// blocks. The transfer tables are indexed by transfer modulo maxTransfers.
//
// Each field has one owner, the writer or one reader, who stores to it before
// the semaphore operation that tells the other side. Only CLEAR comes first,
// and the reader's position after it: recovery relies on that order.
type shared struct {
	locksKey   Key
	readerKeys [MaxReaders]Key
	blocks     uint64
	blockSize  uint64

	opened      atomic.Uint64 // blocks handed to the writer
	filled      atomic.Uint64 // blocks that it has finished
	writerState atomic.Int32
	ended       atomic.Uint64 // transfers that it has ended

	position    [MaxReaders]atomic.Uint64 // the block being read
	readerState [MaxReaders]atomic.Int32
	finished    [MaxReaders]atomic.Uint64 // transfers read to their end
	readers     uint32

	firstBlock [maxTransfers]atomic.Uint64
	firstByte  [maxTransfers]atomic.Uint64
	hasEnd     [maxTransfers]uint8 // for C readers; ended says the same more reliably
	lastBlock  [maxTransfers]atomic.Uint64
	lastSize   [maxTransfers]atomic.Uint64

	gpu int32
}

const (
	sharedSize = int(unsafe.Sizeof(shared{}))

	// After the fixed part come a byte per slot, counting its publications
	// not yet reclaimed, and then each slot's key, unaligned.
	bytesPerSlot = 5

	hostMemory = -1
)

// The states that PSRDADA 1.0 stores, and so do we. Version 1.1 also stores
// others, which recovery judges by the counters instead.
const (
	stateIdle    = 0
	stateWriting = 3
	stateReading = 6
)

// A syncSegment is a view of an attached sync segment. The geometry is copied
// out once it has been checked, so a peer can't change it later.
type syncSegment struct {
	*shared
	segment   []byte
	published []uint8
	blockKeys []byte

	blocks, blockSize, readers int
}

func viewSync(segment []byte, blocks, blockSize, readers int) syncSegment {
	return syncSegment{
		// Segments are page-aligned, outside the Go heap, and hold no pointers.
		shared:    (*shared)(unsafe.Pointer(&segment[:sharedSize][0])),
		segment:   segment,
		published: segment[sharedSize : sharedSize+blocks],
		blockKeys: segment[sharedSize+blocks:],
		blocks:    blocks, blockSize: blockSize, readers: readers,
	}
}

// parseSync checks a sync segment made by anyone. There is no version field:
// only the size tells the layouts apart.
func parseSync(segment []byte) (syncSegment, error) {
	notRing := fmt.Errorf("its segment of %d bytes is not a PSRDADA ring, or is still being created", len(segment))
	if len(segment) < sharedSize-16 {
		return syncSegment{}, notRing
	}
	blocks := binary.NativeEndian.Uint64(segment[unsafe.Offsetof(shared{}.blocks):])
	if blocks == 0 || blocks > MaxBlocks {
		return syncSegment{}, notRing
	}
	const remedy = "make it again with rpctool ring create, or with PSRDADA 1.0 or later"
	switch len(segment) - bytesPerSlot*int(blocks) {
	case sharedSize:
	case sharedSize - 8:
		return syncSegment{}, fmt.Errorf("%w: it has the 520-byte layout of PSRDADA from 2017 to 2020; %s", errors.ErrUnsupported, remedy)
	case sharedSize - 16:
		return syncSegment{}, fmt.Errorf("%w: it has the 512-byte layout of PSRDADA from 2012 to 2017; %s", errors.ErrUnsupported, remedy)
	default:
		return syncSegment{}, notRing
	}
	s := viewSync(segment, int(blocks), 0, 0)
	blockSize, readers := s.shared.blockSize, s.shared.readers
	switch {
	case blockSize == 0 || blockSize > MaxBlockSize || readers > MaxReaders:
		return syncSegment{}, fmt.Errorf("%w: it claims blocks of %d bytes and %d readers", ErrDamaged, blockSize, readers)
	case s.gpu != hostMemory:
		return syncSegment{}, fmt.Errorf("%w: its blocks are in the memory of GPU %d", errors.ErrUnsupported, s.gpu)
	}
	s.blockSize, s.readers = int(blockSize), int(readers)
	return s, nil
}

// initialise fills a new, zeroed segment. The number of blocks goes last,
// since parseSync refuses a segment without it.
func (s *syncSegment) initialise(key Key) {
	s.locksKey = key.locks()
	for r := range s.readerKeys {
		s.readerKeys[r] = key.reader(r)
	}
	for i := range s.blocks {
		binary.NativeEndian.PutUint32(s.blockKeys[4*i:], uint32(key.block(i)))
	}
	for x := range s.hasEnd {
		s.hasEnd[x] = 1
	}
	s.gpu = hostMemory
	s.shared.readers = uint32(s.readers)
	s.shared.blockSize = uint64(s.blockSize)
	atomic.StoreUint64(&s.shared.blocks, uint64(s.blocks))
}

func (s *syncSegment) blockKey(slot int) Key {
	return Key(binary.NativeEndian.Uint32(s.blockKeys[4*slot:]))
}

func (s *syncSegment) slot(block uint64) int { return int(block % uint64(s.blocks)) }
