package mlx5

import (
	"errors"
	"fmt"
	"math/bits"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider"
)

// mapRing returns zeroed, page-aligned memory outside the Go heap, or nil for
// a size of 0. It is populated because the kernel pins what the card only
// reads without asking to write it.
func mapRing(size int) ([]byte, error) {
	if size == 0 {
		return nil, nil
	}
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
	if err != nil {
		return nil, fmt.Errorf("map a ring of %d bytes: %w", size, err)
	}
	return mem, nil
}

func unmapRing(mem []byte) error {
	if mem == nil {
		return nil
	}
	return unix.Munmap(mem)
}

// ringError tells uverbs the size of the rings that the kernel refused to pin.
func ringError(err error, rings ...[]byte) error {
	if err == nil {
		return nil
	}
	size := 0
	for _, ring := range rings {
		size += roundUp(len(ring), os.Getpagesize())
	}
	// A queue without rings still has a doorbell record.
	return &provider.RingError{Size: max(size, os.Getpagesize()), Err: err}
}

// view returns mapped memory as a slice of T, which must hold no pointers.
func view[T any](mem []byte) []T {
	var zero T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(mem))), uintptr(len(mem))/unsafe.Sizeof(zero))
}

func powerOfTwo(atLeast int) int { return 1 << bits.Len(uint(max(atLeast, 1)-1)) }

func roundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// be32 and be64 give the value whose bytes in memory are big-endian. Both
// supported architectures are little-endian.
func be32(value uint32) uint32 { return bits.ReverseBytes32(value) }
func be64(value uint64) uint64 { return bits.ReverseBytes64(value) }

// record is a doorbell record: two counters that the card reads from host memory.
type record [2]uint32

func (r *record) address() uint64 { return abi.Address(abi.Bytes(r)) }

// records hands out doorbell records, a cache line each. Its pages stay mapped
// until the device closes, because the kernel knows a pinned page by its
// address and would mistake a new mapping there for the old one.
type records struct {
	mu     sync.Mutex
	stride int
	pages  [][]byte
	free   []*record
}

func (r *records) get() (*record, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.free) == 0 {
		page, err := mapRing(os.Getpagesize())
		if err != nil {
			return nil, err
		}
		r.pages = append(r.pages, page)
		for at := len(page) - r.stride; at >= 0; at -= r.stride {
			r.free = append(r.free, abi.At[record](page, at))
		}
	}
	last := len(r.free) - 1
	got := r.free[last]
	r.free = r.free[:last]
	*got = record{}
	return got, nil
}

// put takes back a record that the card no longer reads.
func (r *records) put(unused *record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.free = append(r.free, unused)
}

func (r *records) close() error {
	var err error
	for _, page := range r.pages {
		err = errors.Join(err, unmapRing(page))
	}
	r.pages, r.free = nil, nil
	return err
}
