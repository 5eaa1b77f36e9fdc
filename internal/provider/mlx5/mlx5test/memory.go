package mlx5test

import (
	"math/bits"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

// memoryAt is the card's DMA: it reaches this process's memory by address alone.
//
//go:nocheckptr
func memoryAt(address, size uint64) []byte {
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&address)), size)
}

// canPopulate reports whether the kernel has MADV_POPULATE_READ, as from 5.14 on.
var canPopulate = sync.OnceValue(func() bool {
	// Not unix.Madvise, whose address for no bytes is not aligned to a page.
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, 0, 0, unix.MADV_POPULATE_READ)
	return errno == 0
})

// pin fails as ib_umem_get does unless the memory is mapped, and writable if
// the card is to write it.
func pin(address, size uint64, write bool) ([]byte, error) {
	if size == 0 || address+size < address {
		return nil, unix.EINVAL
	}
	advice, offset := uintptr(unix.MADV_POPULATE_READ), address%uint64(os.Getpagesize())
	if write {
		advice = unix.MADV_POPULATE_WRITE
	}
	if !canPopulate() {
		advice = unix.MADV_NORMAL // shows only that it is mapped
	}
	if _, _, errno := unix.Syscall(unix.SYS_MADVISE, uintptr(address-offset), uintptr(size+offset), advice); errno != 0 {
		return nil, unix.EFAULT
	}
	return memoryAt(address, size), nil
}

// pinRing adds that the card takes a ring's offset in 64ths of a page.
func pinRing(address, size uint64, write bool) ([]byte, error) {
	if address%uint64(os.Getpagesize()/64) != 0 {
		return nil, unix.EINVAL
	}
	return pin(address, size, write)
}

// record is a doorbell record.
type record [2]uint32

func (r *record) load(word int) uint32 { return bits.ReverseBytes32(atomic.LoadUint32(&r[word])) }

// pinRecord also checks that the record is clear and belongs to one queue.
func (c *context) pinRecord(address uint64) (*record, error) {
	mem, err := pin(address, 8, false)
	if err != nil {
		return nil, err
	}
	if address%8 != 0 {
		return nil, unix.EINVAL
	}
	found := abi.At[record](mem, 0)
	if *found != (record{}) || c.records[found] {
		c.card.fault("a new queue has a doorbell record that is in use, or not clear: %#x", *found)
	}
	return found, nil
}

// buffers is a scatter or gather list.
type buffers [][]byte

func (s buffers) length() (total int) {
	for _, part := range s {
		total += len(part)
	}
	return total
}

// transfer copies all of from, which must fit.
func transfer(into, from buffers) {
	var room []byte
	for _, part := range from {
		for len(part) > 0 {
			for len(room) == 0 {
				room, into = into[0], into[1:]
			}
			n := min(len(room), len(part))
			move(room[:n], part[:n])
			room, part = room[n:], part[n:]
		}
	}
}

// move is copy, hidden from the race detector as DMA is: doorbells and CQEs
// order it, through memory that the detector doesn't follow.
//
//go:norace
//go:nocheckptr
func move(into, from []byte) {
	const chunk = 64
	for ; len(from) >= chunk; into, from = into[chunk:], from[chunk:] {
		*(*[chunk]byte)(into) = *(*[chunk]byte)(from)
	}
	for i := 0; i < len(from); i++ { //nolint:intrange,staticcheck // copy is watched, and a range loop could become one
		into[i] = from[i]
	}
}

// The access flags of regions and queue pairs.
const (
	localWrite   = 1 << 0
	remoteWrite  = 1 << 1
	remoteRead   = 1 << 2
	remoteAtomic = 1 << 3
	windowBind   = 1 << 4
	onDemand     = 1 << 6
)

type pd struct{ users int }

type region struct {
	pd     *pd
	key    uint32
	iova   uint64
	mem    []byte
	access uint32
}

// resolve returns registered memory, if the key grants that access to it.
func (c *Card) resolve(owner *pd, key uint32, address uint64, length int, access uint32) ([]byte, bool) {
	r := c.regions[key]
	if r == nil || r.pd != owner || r.access&access != access {
		return nil, false
	}
	offset := address - r.iova
	if offset > uint64(len(r.mem)) || uint64(length) > uint64(len(r.mem))-offset {
		return nil, false
	}
	return r.mem[offset:][:length], true
}

// resolveData is resolve for a data segment.
func (c *Card) resolveData(owner *pd, data *mlx5abi.DataSeg, access uint32) ([]byte, bool) {
	length := int(data.ByteCount.Get())
	if length == 0 {
		length = 1 << 31
	}
	return c.resolve(owner, data.LKey.Get(), data.Addr.Get(), length, access)
}

func (c *context) regMR(request abi.RegMR) (abi.RegMRResp, error) {
	owner, ok := c.objects[request.PDHandle].(*pd)
	page := uint64(os.Getpagesize())
	switch {
	case !ok, request.Start%page != request.HCAVA%page:
		return abi.RegMRResp{}, unix.EINVAL
	case request.AccessFlags&onDemand != 0:
		return abi.RegMRResp{}, unix.EOPNOTSUPP
	}
	mem, err := pin(request.Start, request.Length, request.AccessFlags&localWrite != 0)
	if err != nil {
		return abi.RegMRResp{}, err
	}
	r := &region{pd: owner, key: c.card.newNumber() << 8, iova: request.HCAVA, mem: mem, access: request.AccessFlags}
	c.card.regions[r.key] = r
	owner.users++
	return abi.RegMRResp{MRHandle: c.add(r), LKey: r.key, RKey: r.key}, nil
}

// reregMR gives the region a new key, as mlx5_ib may.
func (c *context) reregMR(request abi.ReregMR) (abi.ReregMRResp, error) {
	r, ok := c.objects[request.MRHandle].(*region)
	if !ok || request.Flags != abi.ReregMRChangeAccess {
		return abi.ReregMRResp{}, unix.EINVAL
	}
	delete(c.card.regions, r.key)
	r.key, r.access = c.card.newNumber()<<8, request.AccessFlags
	c.card.regions[r.key] = r
	return abi.ReregMRResp{LKey: r.key, RKey: r.key}, nil
}

func (r *region) destroy(c *context) error {
	delete(c.card.regions, r.key)
	r.pd.users--
	return nil
}

func (p *pd) destroy(*context) error { return unused(p.users) }

func unused(users int) error {
	if users > 0 {
		return unix.EBUSY
	}
	return nil
}
