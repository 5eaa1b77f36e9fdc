package uverbs

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/mappings"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Access says what may be done to memory, besides the local device reading it.
type Access uint32

// The access flags. RemoteWrite and RemoteAtomic need LocalWrite too.
const (
	LocalWrite   Access = 1 << 0 // receive or read into it
	RemoteWrite  Access = 1 << 1
	RemoteRead   Access = 1 << 2
	RemoteAtomic Access = 1 << 3
	WindowBind   Access = 1 << 4 // bind memory windows to it
	// OnDemand pages the memory in as the device touches it, and locks none.
	OnDemand Access = 1 << 6
	// RelaxedOrdering lets a card reorder its writes to the memory, which is
	// faster on some hosts. Devices without it ignore the flag.
	RelaxedOrdering Access = 1 << 20

	remoteAccess = RemoteWrite | RemoteRead | RemoteAtomic
)

func (a Access) check() error {
	if unknown := a &^ (LocalWrite | remoteAccess | WindowBind | OnDemand | RelaxedOrdering); unknown != 0 {
		return invalidf("unknown access flags %#x", uint32(unknown))
	}
	if a&(RemoteWrite|RemoteAtomic) != 0 && a&LocalWrite == 0 {
		return invalid("RemoteWrite and RemoteAtomic need LocalWrite too")
	}
	return nil
}

// MR is a memory region: memory that is locked, and known to the device.
type MR struct {
	life   lifetime
	pd     *PD
	handle uint32
	iova   uint64 // the address of its first byte in requests
	length int
	keys   atomic.Uint64 // local, then remote
	mem    atomic.Pointer[[]byte]

	changing sync.Mutex
}

// Alloc maps size bytes of zeroed memory outside the Go heap, and registers
// them. Closing the region unmaps them.
func (pd *PD) Alloc(size int, access Access) (*MR, error) {
	operation := fmt.Sprintf("allocate %d bytes", size)
	if size <= 0 {
		return nil, pd.context.failure(operation, invalid("a region needs at least one byte"))
	}
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, pd.context.failure(operation, err)
	}
	return pd.registerMemory(mem, abi.Address(mem), access, func() error { return unix.Munmap(mem) })
}

// Register registers the caller's memory, which may be mapped or on the Go
// heap, where it is pinned. It must hold no Go pointers, and must stay mapped
// until the region is closed.
func (pd *PD) Register(mem []byte, access Access) (*MR, error) {
	return pd.RegisterAt(mem, abi.Address(mem), access)
}

// RegisterAt is like Register, but requests address the first byte as iova.
// That must have the same offset in a page as mem has. An iova of 0 hides the
// process's addresses from peers.
func (pd *PD) RegisterAt(mem []byte, iova uint64, access Access) (*MR, error) {
	// Pinning also makes the compiler keep mem off the stack, which moves.
	var pinner runtime.Pinner
	if len(mem) > 0 {
		pinner.Pin(&mem[0])
	}
	return pd.registerMemory(mem, iova, access, func() error { pinner.Unpin(); return nil })
}

// registerMemory calls free when the region is closed, or can't be made.
func (pd *PD) registerMemory(mem []byte, iova uint64, access Access, free func() error) (*MR, error) {
	page, start := uint64(os.Getpagesize()), abi.Address(mem)
	mr := &MR{pd: pd, iova: iova, length: len(mem)}
	var locked uint64
	if access&OnDemand == 0 {
		locked = (start%page + uint64(len(mem)) + page - 1) / page * page
	}
	mr.mem.Store(&mem)
	mr.life.free = func() error {
		mr.mem.Store(nil)
		return free()
	}
	if err := mr.create(start, access, pd.context.kernel.RegMR); err != nil {
		err = explainRegistration(err, mem, locked, access)
		return nil, errors.Join(pd.context.failure(fmt.Sprintf("register %d bytes", len(mem)), err), free())
	}
	return mr, nil
}

// RegisterDMABuf registers length bytes from offset on in a dma-buf, such as a
// GPU's memory. Requests address the first of them as iova.
func (pd *PD) RegisterDMABuf(fd int, offset uint64, length int, iova uint64, access Access) (*MR, error) {
	mr := &MR{pd: pd, iova: iova, length: length}
	err := mr.create(offset, access, func(request abi.RegMR) (abi.RegMRResp, error) {
		return pd.context.kernel.RegDMABuf(fd, request)
	})
	if err != nil {
		return nil, pd.context.failure("register a dma-buf", err)
	}
	return mr, nil
}

func (mr *MR) create(start uint64, access Access, register func(abi.RegMR) (abi.RegMRResp, error)) error {
	pd, page := mr.pd, uint64(os.Getpagesize())
	switch most := pd.context.attr.MaxMRSize; {
	case mr.length <= 0:
		return invalid("a region needs at least one byte")
	case uint64(mr.length) > most:
		return invalidf("the device's largest region has %d bytes", most)
	case start%page != mr.iova%page:
		return invalidf("the memory starts %d bytes into a page, but the iova %d", start%page, mr.iova%page)
	}
	if err := access.check(); err != nil {
		return err
	}
	return use(func() error {
		reply, err := register(abi.RegMR{
			Start: start, Length: uint64(mr.length), HCAVA: mr.iova, PDHandle: pd.handle, AccessFlags: uint32(access),
		})
		if err != nil {
			return err
		}
		mr.handle = reply.MRHandle
		mr.setKeys(reply.LKey, reply.RKey)
		mr.life.rank, mr.life.release = rankOther, mr.release
		mr.life.dependOn(&pd.life)
		return nil
	}, &pd.life)
}

func explainRegistration(err error, mem []byte, need uint64, access Access) error {
	var refused invalid
	switch {
	case errors.As(err, &refused):
	case access&OnDemand != 0 && errors.Is(err, unix.EINVAL): // rxe on 6.1
		return fmt.Errorf("on-demand paging: %w (%w)", errors.ErrUnsupported, err)
	case errors.Is(err, unix.EFAULT):
		return fmt.Errorf("%w: %s", err, mappings.WhyNotPinned(abi.Address(mem), uint64(len(mem)), access&(LocalWrite|WindowBind) != 0))
	case errors.Is(err, unix.ENOMEM), errors.Is(err, unix.EPERM):
		return explainMemlock(err, need)
	}
	return err
}

func (mr *MR) release(error) error {
	c := mr.pd.context
	mr.forget()
	err := c.kernel.Destroy(abi.ObjectMR, mr.handle)
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EBUSY) {
		mr.watch()
		return c.failure("deregister memory", fmt.Errorf("it is %w by a bound memory window (%w)", errStillInUse, err))
	}
	return c.failure("deregister memory", err)
}

func (mr *MR) setKeys(local, remote uint32) {
	mr.keys.Store(uint64(local)<<32 | uint64(remote))
	mr.watch()
}

// watch shows the region to a provider that reads registered memory, and forget
// hides it before the kernel may give its key to another.
func (mr *MR) watch() {
	if watcher, ok := mr.pd.context.driver.(provider.RegionWatcher); ok {
		watcher.WatchRegion(mr.Local(0, 0).Key, mr.iova, mr.Bytes())
	}
}

func (mr *MR) forget() {
	if watcher, ok := mr.pd.context.driver.(provider.RegionWatcher); ok {
		watcher.ForgetRegion(mr.Local(0, 0).Key)
	}
}

// Bytes returns the region's memory, or nil for a dma-buf and after Close. If
// the memory came from Alloc, it must not be touched after Close.
func (mr *MR) Bytes() []byte {
	if mem := mr.mem.Load(); mem != nil {
		return *mem
	}
	return nil
}

// Len returns the region's size in bytes.
func (mr *MR) Len() int { return mr.length }

// Local returns length bytes from offset on, for a request of this process. If
// they are not all inside the region, posting the result is an error.
func (mr *MR) Local(offset, length int) work.Local {
	return mr.slice(offset, length, uint32(mr.keys.Load()>>32))
}

// Remote is like Local, for a request of a peer.
func (mr *MR) Remote(offset, length int) work.Remote {
	return work.Remote(mr.slice(offset, length, uint32(mr.keys.Load())))
}

func (mr *MR) slice(offset, length int, key uint32) work.Local {
	if offset < 0 || offset > mr.length {
		offset, length = 0, -1
	}
	rest := work.Local{Addr: mr.iova + uint64(offset), Length: uint32(min(mr.length-offset, work.MaxLength)), Key: key}
	return rest.Slice(0, length)
}

// SetAccess changes what may be done to the region. Its keys may change, so
// take its slices again. Soft-RoCE can do this on 6.12, but not on 6.1.
func (mr *MR) SetAccess(access Access) error {
	c := mr.pd.context
	return c.failure("change a region's access", use(func() error {
		if err := access.check(); err != nil {
			return err
		}
		mr.changing.Lock()
		defer mr.changing.Unlock()
		mr.forget()
		reply, err := c.kernel.ReregMR(abi.ReregMR{MRHandle: mr.handle, Flags: abi.ReregMRChangeAccess, AccessFlags: uint32(access)})
		if err == nil {
			mr.setKeys(reply.LKey, reply.RKey)
		} else {
			mr.watch()
		}
		if errors.Is(err, unix.EFAULT) {
			return explainRegistration(err, mr.Bytes(), 0, access)
		}
		return err
	}, &mr.life))
}

// Close deregisters the memory, and unmaps it if it came from Alloc. A request
// that still names it fails its queue pair. Revoke its windows first: while
// one is bound, Soft-RoCE refuses and the region stays open.
func (mr *MR) Close() error { return mr.life.close() }
