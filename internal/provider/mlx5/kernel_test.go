package mlx5_test

// The stand-in card makes the checks of mlx5_ib in Linux 6.1 and 6.12. These
// tests show that our requests pass them, and that each check would notice a
// wrong one.

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func hasRawPackets(config mlx5test.Config) bool { return !config.InfiniBand && !config.CQEVersion0 }

func TestKernelTakesEveryShape(t *testing.T) {
	onEachCard(t, func(t *testing.T, card mlx5test.Config) {
		h, random := newHost(t, card), rand.New(rand.NewPCG(1, 2))
		oneOf := func(values ...int) int { return values[random.IntN(len(values))] }
		for range 150 {
			cq := h.newCQ(oneOf(64, 127, 128, 129, 5000))
			config := uverbs.QPConfig{
				Type: uverbs.QPType(random.IntN(4)), SendCQ: cq, InlineSize: oneOf(0, 1, 28, 29, 236, 940),
				SendDepth: oneOf(-1, 1, 2, 3, 64, 65, 2048), SendSGE: oneOf(1, 2, 3, 30),
				RecvDepth: oneOf(-1, 1, 2, 3, 64, 65, 2048), RecvSGE: oneOf(1, 2, 3, 30),
			}
			if config.Type == uverbs.RawPacket && (!hasRawPackets(card) || config.SendDepth+config.RecvDepth < 0) {
				config.Type = uverbs.RC
			}
			if config.Type != uverbs.RawPacket && config.Type != uverbs.UC && random.IntN(4) == 0 {
				config.SRQ = check.Must(h.pd.CreateSRQ(uverbs.SRQConfig{Depth: oneOf(1, 2, 3, 4, 63, 64), SGE: oneOf(1, 2, 3, 4, 31)}))
			}
			got := h.connect(config).Config()
			if got.SendDepth < config.SendDepth || config.SendDepth > 0 && (got.SendSGE < config.SendSGE || got.InlineSize < config.InlineSize) ||
				config.SRQ == nil && config.RecvDepth > 0 && (got.RecvDepth < config.RecvDepth || got.RecvSGE < config.RecvSGE) {
				t.Errorf("asked for %+v, and got %+v", config, got)
			}
			check.OK(t, cq.Close())
		}
	})
}

// TestFullQueueOfLargestSends shows that a ring is as large as its queue needs:
// nothing can complete until all are posted.
func TestFullQueueOfLargestSends(t *testing.T) {
	h := newHost(t, mlx5test.Config{})
	data := h.mr.Bytes()
	for i := range 1024 {
		data[i] = byte(i*7 + i>>8)
	}
	for _, depth := range []int{1, 3, 8} {
		for _, inline := range []int{0, 28, 29, 93, 972} {
			for _, slices := range []int{1, 2, 3, 7, 30} {
				cq := h.newCQ(64)
				qp := h.connect(uverbs.QPConfig{SendCQ: cq, SendDepth: depth, RecvDepth: depth, InlineSize: inline, SendSGE: slices, SignalAll: true})
				for round := range 4 {
					request, size := work.Send{Op: work.OpWriteImm}, qp.Config().InlineSize
					if round%2 == 0 {
						request.Inline = data[:size]
					} else {
						for size = range slices {
							request.Local = append(request.Local, h.mr.Local(size, 1))
						}
						size++
					}
					for i := range depth {
						request.Remote = h.mr.Remote(1024*(i+1), size)
						check.Must(qp.PostSend([]work.Send{request}))
					}
					check.Must(qp.PostRecv(make([]work.Recv, depth)))
					h.succeed(cq, 2*depth)
					for i := range depth {
						if !bytes.Equal(data[1024*(i+1):][:size], data[:size]) {
							t.Fatalf("depth %d, %d inline bytes, %d slices: write %d of round %d is wrong", depth, inline, slices, i, round)
						}
					}
					clear(data[1024:])
				}
				check.OK(t, cq.Close())
			}
		}
	}
}

func TestLimitsAreExplained(t *testing.T) {
	h := newHost(t, mlx5test.Config{})
	cq := h.newCQ(8)
	for _, limit := range []struct {
		most, tooMany uverbs.QPConfig
		want          string
	}{
		{uverbs.QPConfig{InlineSize: 972}, uverbs.QPConfig{InlineSize: 973}, "more than the 972"},
		{uverbs.QPConfig{Type: uverbs.UD, InlineSize: 940}, uverbs.QPConfig{Type: uverbs.UD, InlineSize: 941}, "more than the 940"},
		{uverbs.QPConfig{SendDepth: 32768, RecvDepth: 32768}, uverbs.QPConfig{SendDepth: 32768, SendSGE: 3}, "more than the 16384"},
	} {
		limit.most.SendCQ, limit.tooMany.SendCQ = cq, cq
		keep(h.pd.CreateQP(limit.most))(t)
		if _, err := h.pd.CreateQP(limit.tooMany); !errors.Is(err, unix.EINVAL) || !strings.Contains(err.Error(), limit.want) {
			t.Errorf("got %v, want %q", err, limit.want)
		}
	}
	srq := check.Must(h.pd.CreateSRQ(uverbs.SRQConfig{Depth: 4}))
	_, rawErr := h.pd.CreateQP(uverbs.QPConfig{Type: uverbs.RawPacket, SendCQ: cq, SRQ: srq})
	for what, err := range map[string]error{
		"raw packets on an SRQ": rawErr, "resizing an SRQ": srq.Resize(8),
		"draining": h.connect(uverbs.QPConfig{SendCQ: cq}).Modify(uverbs.QPAttr{State: uverbs.StateSQD}, uverbs.AttrState),
	} {
		if !errors.Is(err, errors.ErrUnsupported) {
			t.Errorf("%s gave %v", what, err)
		}
	}
}

// createAll makes one object of each kind, and closes them.
func createAll(card *mlx5test.Card) (err error) {
	device, err := uverbs.Open(card.Name)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, device.Close()) }()
	pd, err := device.AllocPD()
	if err != nil {
		return err
	}
	cq, err := device.CreateCQ(uverbs.CQConfig{})
	if err != nil {
		return err
	}
	_, srqErr := pd.CreateSRQ(uverbs.SRQConfig{})
	_, ahErr := pd.CreateAH(uverbs.Path{Port: 1, Global: true, GID: uverbs.GIDOf(card.Addr), HopLimit: 1})
	qp, err := pd.CreateQP(uverbs.QPConfig{Type: uverbs.RawPacket, SendCQ: cq})
	if err != nil {
		return err
	}
	_, flowErr := qp.CreateFlow(uverbs.FlowRule{Dest: netip.PrefixFrom(card.Addr, 32)})
	return errors.Join(srqErr, ahErr, flowErr, cq.Resize(1000))
}

// A spoiler changes the commands of one kind, and reports whether this was one.
type spoiler func(*ioctl.Command) bool

func inMethod[T any](object, id, attr uint16, change func(*T)) spoiler {
	return func(command *ioctl.Command) bool {
		found := command.Object == object && command.Method == id
		if found {
			change(in[T](command, attr))
		}
		return found
	}
}

func inWrite[T any](number uint64, attr uint16, change func(*T)) spoiler {
	return func(command *ioctl.Command) bool {
		found := writeCommand(command) == number
		if found {
			change(in[T](command, attr))
		}
		return found
	}
}

func inContext(change func(*mlx5abi.AllocContext)) spoiler {
	return inMethod(abi.ObjectDevice, abi.MethodGetContext, abi.AttrUHWIn, change)
}

func inCQ(change func(*mlx5abi.CreateCQ)) spoiler {
	return inMethod(abi.ObjectCQ, abi.MethodCQCreate, abi.AttrUHWIn, change)
}

func inSRQ(change func(*mlx5abi.CreateSRQ)) spoiler {
	return inMethod(abi.ObjectSRQ, abi.MethodSRQCreate, abi.AttrUHWIn, change)
}

func inQP(change func(*mlx5abi.CreateQP)) spoiler {
	return inMethod(abi.ObjectQP, abi.MethodQPCreate, abi.AttrUHWIn, change)
}

func setLastByte[T any](request *T) {
	raw := abi.Bytes(request)
	raw[len(raw)-1] = 1
}

const unmapped = 0x1000

// kernelChecks are named for the function of mlx5_ib that makes them.
var kernelChecks = []struct {
	name  string
	spoil spoiler
	want  unix.Errno
}{
	{"mlx5_ib_alloc_ucontext/flags", inContext(func(r *mlx5abi.AllocContext) { r.Flags = 2 }), unix.EOPNOTSUPP},
	{"mlx5_ib_alloc_ucontext/comp_mask", inContext(func(r *mlx5abi.AllocContext) { r.CompMask = 1 }), unix.EOPNOTSUPP},
	{"mlx5_ib_alloc_ucontext/reserved", inContext(func(r *mlx5abi.AllocContext) { abi.Bytes(r)[17] = 1 }), unix.EOPNOTSUPP},
	{"mlx5_ib_alloc_ucontext/low latency", inContext(func(r *mlx5abi.AllocContext) { r.NumLowLatencyBFRegs = r.TotalNumBFRegs }), unix.EINVAL},
	{"calc_total_bfregs/none", inContext(func(r *mlx5abi.AllocContext) { r.LibCaps, r.TotalNumBFRegs = mlx5abi.LibCap4KUAR, 0 }), unix.EINVAL},
	{"calc_total_bfregs/too many", inContext(func(r *mlx5abi.AllocContext) { r.LibCaps, r.TotalNumBFRegs = mlx5abi.LibCap4KUAR, 514 }), unix.ENOMEM},
	{"UAR_OBJ_ALLOC/type", inMethod(mlx5abi.ObjectUAR, mlx5abi.MethodUARAlloc, mlx5abi.AttrUARType, func(kind *uint64) { *kind = 2 }), unix.EOPNOTSUPP},
	{"mlx5_ib_create_cq/entries", inMethod(abi.ObjectCQ, abi.MethodCQCreate, abi.AttrCreateCQCQE, func(n *uint32) { *n = 1 << 22 }), unix.EINVAL},
	{"create_cq_user/flags", inCQ(func(r *mlx5abi.CreateCQ) { r.Flags |= 8 }), unix.EINVAL},
	{"create_cq_user/entry size", inCQ(func(r *mlx5abi.CreateCQ) { r.CQESize = 32 }), unix.EINVAL},
	{"create_cq_user/reserved", inCQ(setLastByte), unix.EINVAL},
	{"create_cq_user/no UAR", inCQ(func(r *mlx5abi.CreateCQ) { r.Flags = 0 }), unix.EINVAL},
	{"create_cq_user/ring offset", inCQ(func(r *mlx5abi.CreateCQ) { r.BufAddr += 8 }), unix.EINVAL},
	{"create_cq_user/ring", inCQ(func(r *mlx5abi.CreateCQ) { r.BufAddr = unmapped }), unix.EFAULT},
	{"mlx5_ib_db_map_user/record", inCQ(func(r *mlx5abi.CreateCQ) { r.DBAddr = unmapped }), unix.EFAULT},
	{"mlx5_ib_resize_cq/entries", inWrite(abi.CmdResizeCQ, abi.AttrCoreIn, func(r *abi.ResizeCQ) { r.CQE = 0 }), unix.EINVAL},
	{"resize_user/reserved", inWrite(abi.CmdResizeCQ, abi.AttrUHWIn, setLastByte[mlx5abi.ResizeCQ]), unix.EINVAL},
	{"mlx5_ib_create_srq/depth", inMethod(abi.ObjectSRQ, abi.MethodSRQCreate, abi.AttrCreateSRQMaxWR, func(n *uint32) { *n = 1 << 15 }), unix.EINVAL},
	{"mlx5_ib_create_srq/slices", inMethod(abi.ObjectSRQ, abi.MethodSRQCreate, abi.AttrCreateSRQMaxSGE, func(n *uint32) { *n = 33 }), unix.EINVAL},
	{"create_srq_user/reserved", inSRQ(setLastByte), unix.EINVAL},
	{"create_srq_user/ring", inSRQ(func(r *mlx5abi.CreateSRQ) { r.BufAddr = unmapped }), unix.EFAULT},
	{"check_ucmd_data/reserved", inQP(setLastByte), unix.EINVAL},
	{"process_vendor_flags/unknown", inQP(func(r *mlx5abi.CreateQP) { r.Flags |= 1 << 20 }), unix.EINVAL},
	{"get_qp_user_index/none", inQP(func(r *mlx5abi.CreateQP) { r.UIdx = mlx5abi.NoUserIndex }), unix.EINVAL},
	{"set_rq_size/depth", inMethod(abi.ObjectQP, abi.MethodQPCreate, abi.AttrCreateQPCap, func(c *abi.QPCap) { c.MaxRecvWR = 1<<15 + 1 }), unix.EINVAL},
	{"create_user_qp/ring without receives", inMethod(abi.ObjectQP, abi.MethodQPCreate, abi.AttrCreateQPCap, func(c *abi.QPCap) { c.MaxRecvWR = 0 }), unix.EINVAL},
	{"create_user_qp/blocks", inQP(func(r *mlx5abi.CreateQP) { r.SQWQECount = 1 << 16 }), unix.EINVAL},
	{"set_user_buf_size/power of two", inQP(func(r *mlx5abi.CreateQP) { r.SQWQECount-- }), unix.EINVAL},
	{"alloc_bfreg/no UAR", inQP(func(r *mlx5abi.CreateQP) { r.Flags = 0 }), unix.EINVAL},
	{"_create_user_qp/ring", inQP(func(r *mlx5abi.CreateQP) { r.BufAddr = unmapped }), unix.EFAULT},
	{"create_raw_packet_qp_sq/ring", inQP(func(r *mlx5abi.CreateQP) { r.SQBufAddr = unmapped }), unix.EFAULT},
	{"mlx5_ib_create_ah/no GRH", inWrite(abi.CmdCreateAH, abi.AttrCoreIn, func(r *abi.CreateAH) { r.Attr.IsGlobal = 0 }), unix.EINVAL},
	{"mlx5_ib_create_flow/priority", inWrite(abi.CmdFlagExtended|abi.ExCmdCreateFlow, abi.AttrCoreIn, func(r *abi.CreateFlow) { r.FlowAttr.Priority = 16 }), unix.ENOMEM},
	{"mlx5_ib_create_flow/flags", inWrite(abi.CmdFlagExtended|abi.ExCmdCreateFlow, abi.AttrCoreIn, func(r *abi.CreateFlow) { r.FlowAttr.Flags = 1 }), unix.EINVAL},
}

// createSpoiled runs createAll on a card whose commands pass through spoil.
func createSpoiled(t *testing.T, config mlx5test.Config, spoil spoiler) error {
	spoiled := false
	config.Asleep = true
	config.Intercept = func(command *ioctl.Command) error {
		spoiled = spoil(command) || spoiled
		return nil
	}
	err := createAll(mlx5test.Attach(t, config))
	if !spoiled {
		t.Error("no such command was sent")
	}
	return err
}

func TestKernelRefusesSpoiledRequests(t *testing.T) {
	for kernel, config := range map[string]mlx5test.Config{"6.1": {Linux61: true}, "6.12": {}} {
		check.OK(t, createAll(mlx5test.Attach(t, config)))
		for _, c := range kernelChecks {
			t.Run(kernel+"/"+c.name, func(t *testing.T) {
				if err := createSpoiled(t, config, c.spoil); !errors.Is(err, c.want) {
					t.Errorf("got %v, want %v", err, c.want)
				}
			})
		}
	}
}

func TestWhereTheKernelsDiffer(t *testing.T) {
	noSuchRate := inWrite(abi.CmdCreateAH, abi.AttrCoreIn, func(r *abi.CreateAH) { r.Attr.StaticRate = 1 })
	check.OK(t, createSpoiled(t, mlx5test.Config{Linux61: true}, noSuchRate))
	if err := createSpoiled(t, mlx5test.Config{}, noSuchRate); !errors.Is(err, unix.EINVAL) {
		t.Errorf("a bad rate on 6.12 gave %v", err)
	}

	check.OK(t, createAll(mlx5test.Attach(t, mlx5test.Config{FirstUAR: 1 << 16})))
	if err := createAll(mlx5test.Attach(t, mlx5test.Config{Linux61: true, FirstUAR: 1 << 16})); err == nil || !strings.Contains(err.Error(), "16 bits") {
		t.Errorf("a wide page id on 6.1 gave %v", err)
	}
}

// TestAnyCommandMayFail relies on the card to notice what is left behind.
func TestAnyCommandMayFail(t *testing.T) {
	for _, static := range []bool{false, true} {
		for failing := 1; ; failing++ {
			sent, needed := 0, true
			err := createAll(mlx5test.Attach(t, mlx5test.Config{Asleep: true, StaticUARs: static, Intercept: func(command *ioctl.Command) error {
				sent++
				if sent != failing {
					return nil
				}
				// Without a BlueFlame page there are plain doorbells, and closing
				// the device frees every page.
				needed = command.Object != mlx5abi.ObjectUAR ||
					command.Method == mlx5abi.MethodUARAlloc && *in[uint64](command, mlx5abi.AttrUARType) == mlx5abi.UARNonCached
				return unix.ENOMEM
			}}))
			if sent < failing {
				check.OK(t, err)
				break
			}
			if errors.Is(err, unix.ENOMEM) != needed {
				t.Errorf("the failure of command %d of %d gave %v", failing, sent, err)
			}
		}
	}
}
