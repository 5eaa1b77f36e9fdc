package mlx5

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/kernel/trace"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

// blueFlameRegisters is how many registers a context takes from the card's
// limited supply, rounded up to whole pages.
const blueFlameRegisters = 16

// register is where a queue pair rings. A BlueFlame register belongs to one
// queue pair, whose send lock guards it, and is written in alternate halves.
// Any other takes only single 8-byte stores, which need no lock.
type register struct {
	mem    []byte // write-only
	half   uint32 // bytes in each half; 0 without BlueFlame
	offset uint32 // of the half to write next
	pageID uint32
}

// nextHalf returns where to ring, and turns to the other half.
func (r *register) nextHalf() *byte {
	at := r.offset
	r.offset ^= r.half
	return &r.mem[at]
}

// uarPage is one system page of UARs.
type uarPage struct {
	mem        []byte
	handle, id uint32 // if dynamic
}

// uars holds the card's doorbell pages. With dynamic UARs we allocate pages and
// tell the kernel which one each queue uses; with static ones it tells us.
type uars struct {
	device  *ioctl.Device
	limits  *mlx5abi.AllocContextResp
	dynamic bool
	common  uarPage // for every CQ and, if dynamic, for queue pairs without BlueFlame

	mu        sync.Mutex
	pages     []uarPage
	allocated int // BlueFlame registers
	free      []register
}

// staticRegisters returns how many registers to ask for in case UARs are
// static, and how many of those the kernel is to give to one queue pair only.
func staticRegisters() (total, exclusive uint32) {
	const shared = 12
	total = uint32(max(blueFlameRegisters, os.Getpagesize()/mlx5abi.UARSize*mlx5abi.RegistersPerUAR))
	return total, total - shared
}

func (u *uars) open(device *ioctl.Device, limits *mlx5abi.AllocContextResp) error {
	u.device = device
	u.limits = limits
	u.dynamic = limits.TotBFRegs == 0
	if u.dynamic {
		var err error
		u.common, err = u.allocPage(mlx5abi.UARNonCached)
		return err
	}
	size := os.Getpagesize()
	for i := range int(limits.TotBFRegs / u.registersPerPage()) {
		mem, err := device.Mmap(int64(i*size), size, unix.PROT_WRITE)
		if err != nil {
			return err
		}
		u.pages = append(u.pages, uarPage{mem: mem})
	}
	u.common = u.pages[0]
	return nil
}

func (u *uars) registersPerPage() uint32 {
	return max(u.limits.NumUARsPerPage, 1) * mlx5abi.RegistersPerUAR
}

func (u *uars) allocPage(kind uint64) (uarPage, error) {
	var page uarPage
	var offset int64
	var length uint32
	var err error
	page.handle, err = u.device.Create(mlx5abi.ObjectUAR, mlx5abi.MethodUARAlloc, mlx5abi.AttrUARHandle, ioctl.Private{},
		ioctl.In(mlx5abi.AttrUARType, kind), ioctl.Out(mlx5abi.AttrUARMmapOffset, &offset),
		ioctl.Out(mlx5abi.AttrUARMmapLength, &length), ioctl.Out(mlx5abi.AttrUARPageID, &page.id))
	trace.Command("UAR_ALLOC", err, "type", kind, "-> handle", page.handle, "page", page.id)
	if err != nil {
		return uarPage{}, err
	}
	if page.mem, err = u.device.Mmap(offset, int(length), unix.PROT_WRITE); err != nil {
		return uarPage{}, errors.Join(err, u.destroy(page))
	}
	u.pages = append(u.pages, page)
	return page, nil
}

func (u *uars) destroy(page uarPage) error {
	err := u.device.Call(mlx5abi.ObjectUAR, mlx5abi.MethodUARDestroy, ioctl.Private{}, ioctl.Ref(mlx5abi.AttrUARHandle, page.handle))
	trace.Command("UAR_DESTROY", err, page.handle)
	return err
}

// registerAt returns the nth register of a page.
func (u *uars) registerAt(page uarPage, n uint32, blueFlame bool) register {
	uar := n / mlx5abi.RegistersPerUAR
	at := uar*mlx5abi.UARSize + mlx5abi.SendDoorbells + n%mlx5abi.RegistersPerUAR*u.limits.BFRegSize
	found := register{mem: page.mem[at:], pageID: page.id + uar}
	if blueFlame {
		found.half = u.limits.BFRegSize / 2
	}
	return found
}

// get chooses a dynamic register: one with BlueFlame while they last.
func (u *uars) get(wantBlueFlame bool) register {
	u.mu.Lock()
	defer u.mu.Unlock()
	if wantBlueFlame && len(u.free) == 0 && u.allocated < blueFlameRegisters && u.limits.BFRegSize > 0 {
		// A card that is out of pages still works, a little slower.
		if page, err := u.allocPage(mlx5abi.UARBlueFlame); err == nil {
			for n := range u.registersPerPage() {
				u.free = append(u.free, u.registerAt(page, n, true))
				u.allocated++
			}
		}
	}
	if !wantBlueFlame || len(u.free) == 0 {
		return u.registerAt(u.common, 0, false)
	}
	got := u.free[0]
	u.free = slices.Delete(u.free, 0, 1)
	return got
}

// static returns the register that the kernel chose for a queue pair.
func (u *uars) static(index uint32) (register, error) {
	slot := index % mlx5abi.RegisterSlots
	n := index/mlx5abi.RegisterSlots*mlx5abi.RegistersPerUAR + slot
	if slot >= mlx5abi.RegistersPerUAR || n >= u.limits.TotBFRegs {
		return register{}, fmt.Errorf("the kernel chose doorbell register %d, which it didn't offer", index)
	}
	_, exclusive := staticRegisters()
	perPage := u.registersPerPage()
	return u.registerAt(u.pages[n/perPage], n%perPage, n >= u.limits.TotBFRegs-exclusive), nil
}

// put takes back a register. It remembers which half comes next.
func (u *uars) put(unused register) {
	if !u.dynamic || unused.half == 0 {
		return
	}
	u.mu.Lock()
	defer u.mu.Unlock()
	u.free = append(u.free, unused)
}

func (u *uars) close() error {
	var err error
	for _, page := range slices.Backward(u.pages) {
		err = errors.Join(err, u.device.Munmap(page.mem))
		if u.dynamic {
			// Closing the file frees the page too, and is all that works once
			// the card is gone.
			_ = u.destroy(page)
		}
	}
	u.pages, u.free = nil, nil
	return err
}
