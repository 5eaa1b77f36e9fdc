package mlx5test

import (
	"math/bits"
	"os"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

// doorbells holds a context's UARs.
type doorbells struct {
	dynamic bool
	pages   []*uarPage
	// In static mode: the queue pairs on each register, and where the
	// registers start that have only one.
	registerUsers  []int
	firstExclusive int
}

// uarPage is a system page of UARs, whose ids count up from firstID.
type uarPage struct {
	firstID uint32
	offset  int64
	mem     []byte // while it is mapped
}

func uarsPerPage() int { return os.Getpagesize() / mlx5abi.UARSize }

func allZero(reserved []byte) bool {
	return !slices.ContainsFunc(reserved, func(b byte) bool { return b != 0 })
}

// getContext follows mlx5_ib_alloc_ucontext and calc_total_bfregs.
func (c *context) getContext(cmd command) error {
	const shortest, mostRegisters = 16, 512
	config, request := &c.card.config, input[mlx5abi.AllocContext](cmd, abi.AttrUHWIn)
	total := (request.TotalNumBFRegs + 1) &^ 1
	c.dynamic = request.LibCaps&mlx5abi.LibCapDynUAR != 0 && !config.StaticUARs
	switch {
	case len(cmd.data(abi.AttrUHWIn)) < shortest:
		return unix.EINVAL
	case request.Flags != 0, request.CompMask != 0, !allZero(abi.Bytes(&request)[17:24]):
		return unix.EOPNOTSUPP
	case request.NumLowLatencyBFRegs > total-1, !c.dynamic && total == 0:
		return unix.EINVAL
	case !c.dynamic && total > mostRegisters:
		return unix.ENOMEM
	case request.LibCaps&mlx5abi.LibCap4KUAR == 0:
		c.card.fault("the context doesn't take 4 KiB UARs, which is all that this card has")
	}
	c.userIndexes = request.MaxCQEVersion > 0 && !config.CQEVersion0
	reply := mlx5abi.AllocContextResp{
		QPTabSize: 1 << 18, CacheLineSize: 64, MaxSQDescSz: maxSendWQE, MaxRQDescSz: maxRecvWQE, NumPorts: 1,
		MaxSendWQEBB: maxRing, MaxRecvWR: maxRing, MaxSRQRecvWR: maxRing, LogUARSize: 12, NumUARsPerPage: uint32(uarsPerPage()),
	}
	if !config.NoWriteCombining {
		reply.BFRegSize = registerSize
	}
	if c.userIndexes {
		reply.CQEVersion = 1
	}
	switch {
	case config.InfiniBand:
	case config.InlineHeaders:
		reply.EthMinInline = mlx5abi.InlineModeL2
	default:
		reply.EthMinInline = mlx5abi.InlineModeNone
	}
	for !c.dynamic && reply.TotBFRegs < total {
		c.addPage(int64(len(c.pages) * os.Getpagesize()))
		reply.TotBFRegs += uint32(uarsPerPage() * mlx5abi.RegistersPerUAR)
	}
	c.registerUsers, c.firstExclusive = make([]int, reply.TotBFRegs), int(reply.TotBFRegs)-int(request.NumLowLatencyBFRegs)
	output(cmd, abi.AttrUHWOut, reply)
	output(cmd, abi.AttrGetContextNumCompVectors, uint32(1))
	return nil
}

func (c *context) addPage(offset int64) *uarPage {
	page := &uarPage{firstID: c.card.nextUAR, offset: offset}
	c.card.nextUAR += uint32(uarsPerPage())
	c.pages = append(c.pages, page)
	return page
}

func (c *context) allocUAR(cmd command) error {
	kind := input[uint64](cmd, mlx5abi.AttrUARType)
	switch {
	case len(cmd.data(mlx5abi.AttrUARType)) != 8:
		return unix.EINVAL
	case kind > mlx5abi.UARNonCached, kind == mlx5abi.UARBlueFlame && c.card.config.NoWriteCombining:
		return unix.EOPNOTSUPP
	}
	page := c.addPage(int64((0x900 + len(c.pages)) * os.Getpagesize()))
	cmd.setNew(mlx5abi.AttrUARHandle, c.add(page))
	output(cmd, mlx5abi.AttrUARMmapOffset, page.offset)
	output(cmd, mlx5abi.AttrUARMmapLength, uint32(os.Getpagesize()))
	output(cmd, mlx5abi.AttrUARPageID, page.firstID)
	return nil
}

func (*uarPage) destroy(*context) error { return nil }

// owns is the firmware's check of a UAR that a queue names.
func (d *doorbells) owns(id uint32) bool {
	return slices.ContainsFunc(d.pages, func(page *uarPage) bool { return id-page.firstID < uint32(uarsPerPage()) })
}

// chooseRegister follows alloc_bfreg: an exclusive register, or else the least
// used of the shared ones.
func (d *doorbells) chooseRegister() int {
	if free := slices.Index(d.registerUsers[d.firstExclusive:], 0); free >= 0 {
		return d.firstExclusive + free
	}
	if d.firstExclusive <= 1 {
		return 0
	}
	shared := d.registerUsers[1:d.firstExclusive]
	return 1 + slices.Index(shared, slices.Min(shared))
}

func (c *context) Mmap(offset int64, length, _ int) ([]byte, error) {
	c.card.mu.Lock()
	defer c.card.mu.Unlock()
	at := slices.IndexFunc(c.pages, func(page *uarPage) bool { return page.offset == offset })
	if at < 0 || length != os.Getpagesize() {
		return nil, unix.EINVAL
	}
	var err error
	c.pages[at].mem, err = unix.Mmap(-1, 0, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	return c.pages[at].mem, err
}

func (c *context) Munmap(mem []byte) error {
	c.card.mu.Lock()
	defer c.card.mu.Unlock()
	for _, page := range c.pages {
		if abi.Address(page.mem) == abi.Address(mem) {
			page.mem = nil
		}
	}
	return unix.Munmap(mem)
}

// answerDoorbells takes what was stored to the registers. One store may have
// hidden another, so every queue on a UAR that rang has its record read.
func (c *context) answerDoorbells() (rang bool) {
	for _, page := range c.pages {
		for at := 0; at < len(page.mem); at += mlx5abi.UARSize {
			id, uar := page.firstID+uint32(at/mlx5abi.UARSize), page.mem[at:]
			if doorbell := take(uar, mlx5abi.CQDoorbell); doorbell != 0 {
				c.armCQs(id, uint32(doorbell))
				rang = true
			}
			for half := range 2 * mlx5abi.RegistersPerUAR {
				if doorbell := take(uar, mlx5abi.SendDoorbells+half*registerSize/2); doorbell != 0 {
					c.wakeQPs(id, uint32(doorbell)>>8)
					rang = true
				}
			}
		}
	}
	return rang
}

func take(uar []byte, offset int) uint64 {
	register := abi.At[uint64](uar, offset)
	if atomic.LoadUint64(register) == 0 {
		return 0
	}
	return bits.ReverseBytes64(atomic.SwapUint64(register, 0))
}

func (c *context) armCQs(uar, named uint32) {
	known := c.card.removed
	for _, q := range c.cqs {
		if q.uar == uar {
			q.readArm()
			known = known || q.number == named
		}
	}
	if !known {
		c.card.fault("UAR %d got a doorbell for CQ %#x, which doesn't use it", uar, named)
	}
}

func (c *context) wakeQPs(uar, named uint32) {
	if q := c.card.qps[named]; !c.card.removed && (q == nil || q.uar != uar) {
		c.card.fault("UAR %d got a doorbell for QP %#x, which doesn't use it", uar, named)
	}
	for _, q := range c.card.qps {
		if q.uar == uar {
			q.sendEnd = uint16(q.record.load(mlx5abi.RecordSend))
		}
	}
}
