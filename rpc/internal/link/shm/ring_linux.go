package shm

// A connection's memory has a page of flags, and a ring for each direction.
//
// A ring holds records: an 8-byte length and that many bytes, padded to a cache
// line. The reader polls the place of the next length, which is 0 until the
// record is whole. So the writer zeroes the length after a record first, then
// copies the bytes, and stores the record's own length last.
//
// The peer can change any of it at any time, so each number is read once and
// checked.

import (
	"sync/atomic"
	"unsafe"

	"github.com/goverbs/goverbs/rpc/internal/wire"
)

const (
	flagsSize  = 4096
	lengthSize = 8
	lineSize   = 64

	minRingSize = 4 << 10
	maxRingSize = 16 << 20
)

// ringFlags has each word in a cache line, and the line's neighbour, of its own.
type ringFlags struct {
	read         atomic.Uint64 // bytes that the reader is done with
	_            [120]byte
	readerAsleep atomic.Uint32 // it needs a byte on the socket to look again
	_            [124]byte
	writerWaits  atomic.Uint32 // for room
	_            [124]byte
}

// A ring is one end's view of one direction.
type ring struct {
	flags    *ringFlags
	data     []byte // a power of two of bytes
	position uint64 // of the next record
	read     uint64 // the writer's copy of flags.read
}

// ringsOf returns the ring to the server and the ring to the client.
func ringsOf(memory []byte) (toServer, toClient ring) {
	flags := (*[2]ringFlags)(unsafe.Pointer(&memory[0])) // atomics need a typed view of the mapping
	size := (len(memory) - flagsSize) / 2
	return ring{flags: &flags[0], data: memory[flagsSize:][:size]}, ring{flags: &flags[1], data: memory[flagsSize+size:]}
}

func (r *ring) offset(position uint64) int { return int(position) & (len(r.data) - 1) }

func (r *ring) lengthAt(position uint64) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&r.data[r.offset(position)]))
}

func recordSize(length int) uint64 { return uint64(lengthSize+length+lineSize-1) &^ (lineSize - 1) }

// room returns the length of the longest record that may be written now.
func (r *ring) room() int {
	used := min(r.position-r.read, uint64(len(r.data)))
	free := len(r.data) - int(used) - lineSize // the next length needs a line
	return min(free, len(r.data)-r.offset(r.position), len(r.data)/4) - lengthSize
}

// write adds one record with as much of first and second as fits.
func (r *ring) write(first, second []byte) int {
	size := len(first) + len(second)
	if r.room() < size {
		r.read = r.flags.read.Load() &^ (lineSize - 1)
	}
	length := min(size, r.room())
	if length <= 0 {
		return 0
	}
	next := r.position + recordSize(length)
	clear(r.data[r.offset(next):][:lengthSize])
	record := r.data[r.offset(r.position)+lengthSize:][:length]
	n := copy(record, first)
	copy(record[n:], second)
	r.lengthAt(r.position).Store(uint64(length))
	r.position = next
	return length
}

// next returns the bytes of the next record, or nil. Call done after them.
func (r *ring) next() ([]byte, error) {
	length := r.lengthAt(r.position).Load()
	if length == 0 {
		return nil, nil
	}
	rest := r.data[r.offset(r.position)+lengthSize:]
	if length > uint64(len(rest)) {
		return nil, wire.Violation("a record of %d bytes in shared memory, where %d remain", length, len(rest))
	}
	r.position += recordSize(int(length))
	return rest[:length], nil
}

// done gives the records that were read back to the writer, and tells whether
// that waits for them.
func (r *ring) done() (awaited bool) {
	r.flags.read.Store(r.position)
	return r.flags.writerWaits.Load() != 0 && r.flags.writerWaits.Swap(0) != 0
}
