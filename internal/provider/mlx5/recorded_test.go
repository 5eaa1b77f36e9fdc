package mlx5_test

// This file is the kernel of a replay. It answers as the transcript does, and
// holds each command against libmlx5's. Every difference that it allows is in
// probe or normalize, but for the order in which UARs are freed.

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"math/bits"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

// poison fills a UAR, so that stores of zero show too.
const poison = 0xa5

// shared is a ring or record: the provider's, and libmlx5's as the transcript
// has built it up.
type shared struct{ ours, theirs []byte }

type recordedKernel struct {
	fail   func(format string, args ...any)
	script *transcript
	step   *step

	memory map[string]*shared
	uars   map[string][]byte

	context        mlx5abi.AllocContextResp
	lowLatency     uint32          // the last of the static registers, which are never shared
	sharesRegister map[string]bool // by queue pair

	fds        map[uint64]uint64 // ours to libmlx5's
	writers    []int             // of the event files, the completion channel last
	cqUserData []byte
}

func (k *recordedKernel) Ioctl(ours *ioctl.Command) error {
	if ours.Driver != abi.DriverMLX5 {
		k.fail("a command has the driver id %d", ours.Driver)
	}
	if k.probe(ours) {
		return nil
	}
	if len(k.step.commands) == 0 {
		k.fail("libmlx5 didn't send\n%s", describe(ours))
		return unix.EINVAL
	}
	next := 0
	if (method{ours.Object, ours.Method}) == (method{mlx5abi.ObjectUAR, mlx5abi.MethodUARDestroy}) { // in any order
		next = max(0, slices.IndexFunc(k.step.commands, func(c *ioctl.Command) bool { return describe(c) == describe(ours) }))
	}
	theirs := k.step.commands[next]
	k.step.commands = slices.Delete(k.step.commands, next, next+1)
	sent := &ioctl.Command{Object: ours.Object, Method: ours.Method, Attrs: slices.Clone(ours.Attrs)}
	for i := range sent.Attrs {
		sent.Attrs[i].Data = slices.Clone(sent.Attrs[i].Data)
	}
	if sent.Object == theirs.Object && sent.Method == theirs.Method {
		k.normalize(sent, theirs)
	}
	if describe(sent) != describe(theirs) {
		k.fail("we sent\n%s\nand libmlx5\n%s", describe(sent), describe(theirs))
		return unix.EINVAL
	}
	for i := range ours.Attrs {
		switch attr := &ours.Attrs[i]; attr.Kind {
		case ioctl.KindOut:
			copy(attr.Data, theirs.Attr(attr.ID).Data)
		case ioctl.KindNew:
			attr.Value = theirs.Attr(attr.ID).Value
		default:
		}
	}
	if writeCommand(ours) == abi.CmdCreateCompChannel {
		fd := abi.At[uint32](ours.Attr(abi.AttrCoreOut).Data, 0)
		*fd = uint32(k.newEventFile(uint64(*fd)))
	}
	return nil
}

// describe gives all that a command tells the kernel.
func describe(command *ioctl.Command) string {
	text := fmt.Sprintf("object %#x method %#x", command.Object, command.Method)
	for _, attr := range slices.SortedFunc(slices.Values(command.Attrs), func(a, b ioctl.Attr) int { return cmp.Compare(a.ID, b.ID) }) {
		text += fmt.Sprintf("\n  %#06x %s", attr.ID, [...]string{
			ioctl.KindIn: fmt.Sprintf("in %x", attr.Data), ioctl.KindOut: fmt.Sprintf("out %d", len(attr.Data)),
			ioctl.KindRef: fmt.Sprintf("id %d", attr.Value), ioctl.KindNew: "new",
		}[attr.Kind])
	}
	return text
}

// writeCommand returns the number inside an INVOKE_WRITE, or else 0.
func writeCommand(command *ioctl.Command) uint64 {
	if command.Object != abi.ObjectDevice || command.Method != abi.MethodInvokeWrite {
		return 0
	}
	return binary.NativeEndian.Uint64(command.Attr(abi.AttrWriteCmd).Data)
}

type method struct{ object, id uint16 }

// probe answers the commands that the two libraries send at different times.
func (k *recordedKernel) probe(command *ioctl.Command) bool {
	const roceV2 = 2
	switch called := (method{command.Object, command.Method}); {
	case writeCommand(command) == abi.CmdQueryDevice:
		copy(command.Attr(abi.AttrCoreOut).Data, k.script.device)
	case called == method{abi.ObjectDevice, abi.MethodQueryPort}:
		copy(command.Attr(abi.AttrQueryPortResp).Data, k.script.port)
	case called == method{abi.ObjectDevice, abi.MethodQueryGIDEntry}:
		copy(command.Attr(abi.AttrQueryGIDEntryRespEntry).Data, abi.Bytes(&abi.GIDEntry{PortNum: 1, GIDType: roceV2}))
	case called == method{abi.ObjectAsyncEvent, abi.MethodAsyncEventAlloc}:
		command.Attr(abi.AttrAsyncEventAllocFDHandle).Value = k.newEventFile(recordedAsyncFD)
	default:
		return false
	}
	return true
}

func (k *recordedKernel) newEventFile(recorded uint64) uint64 {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		k.fail("%v", err)
	}
	k.fds[uint64(ends[0])], k.writers = recorded, append(k.writers, ends[1])
	return uint64(ends[0])
}

func in[T any](command *ioctl.Command, id uint16) *T { return abi.At[T](command.Attr(id).Data, 0) }

// normalize prints our pointers and descriptors as the oracle does, takes note
// of the rings, and then evens out ring sizes and scatter-to-CQE.
func (k *recordedKernel) normalize(ours, theirs *ioctl.Command) {
	const opaque = 0xeeeeeeeeeeeeeeee
	mapFD := func(id uint16) { ours.Attr(id).Value = k.fds[ours.Attr(id).Value] }
	switch (method{ours.Object, ours.Method}) {
	case method{abi.ObjectDevice, abi.MethodGetContext}:
		// libmlx5 probes for DEVX by asking for it, and asks again without if refused.
		const devx = 1
		in[mlx5abi.AllocContext](theirs, abi.AttrUHWIn).Flags &^= devx
		k.lowLatency = in[mlx5abi.AllocContext](theirs, abi.AttrUHWIn).NumLowLatencyBFRegs
		k.context = *in[mlx5abi.AllocContextResp](theirs, abi.AttrUHWOut)
	case method{abi.ObjectDevice, abi.MethodInvokeWrite}:
		k.normalizeWrite(ours, opaque)
	case method{abi.ObjectCQ, abi.MethodCQCreate}:
		handle, request := theirs.Attr(abi.AttrCreateCQHandle).Value, in[mlx5abi.CreateCQ](ours, abi.AttrUHWIn)
		k.cqUserData = slices.Clone(ours.Attr(abi.AttrCreateCQUserHandle).Data)
		*in[uint64](ours, abi.AttrCreateCQUserHandle) = opaque
		mapFD(abi.AttrCreateCQCompChannel)
		mapFD(abi.AttrCreateCQEventFD)
		k.watchCQ(handle, &request.BufAddr, *in[uint32](ours, abi.AttrCreateCQCQE))
		k.watch("cq%d.db", handle, takeAddress(&request.DBAddr, handle, roleRecord), 8, 8)
	case method{abi.ObjectSRQ, abi.MethodSRQCreate}:
		handle, request := theirs.Attr(abi.AttrCreateSRQHandle).Value, in[mlx5abi.CreateSRQ](ours, abi.AttrUHWIn)
		*in[uint64](ours, abi.AttrCreateSRQUserHandle) = opaque
		mapFD(abi.AttrCreateSRQEventFD)
		depth, theirDepth := in[uint32](ours, abi.AttrCreateSRQMaxWR), *in[uint32](theirs, abi.AttrCreateSRQMaxWR)
		stride := (*in[uint32](ours, abi.AttrCreateSRQMaxSGE) + 1) * mlx5abi.SegmentSize
		k.watch("srq%d", handle, takeAddress(&request.BufAddr, handle, roleRing), slotsFor(*depth)*stride, slotsFor(theirDepth)*stride)
		k.watch("srq%d.db", handle, takeAddress(&request.DBAddr, handle, roleRecord), 4, 4)
		*depth = theirDepth
	case method{abi.ObjectQP, abi.MethodQPCreate}:
		*in[uint64](ours, abi.AttrCreateQPUserHandle) = opaque
		mapFD(abi.AttrCreateQPEventFD)
		k.normalizeQP(ours, theirs)
	case method{abi.ObjectCQ, abi.MethodCQDestroy}, method{abi.ObjectQP, abi.MethodQPDestroy}, method{abi.ObjectSRQ, abi.MethodSRQDestroy}:
		for name := range k.memory {
			if object, _, _ := strings.Cut(name, "."); number(strings.TrimLeft(object, "cpqrs")) == ours.Attr(0).Value {
				delete(k.memory, name)
			}
		}
	}
}

func (k *recordedKernel) normalizeWrite(ours *ioctl.Command, opaque uint64) {
	if ours.Attr(abi.AttrCoreOut) != nil && writeCommand(ours)&abi.CmdFlagExtended == 0 {
		in[abi.ResponseOnly](ours, abi.AttrCoreIn).Response = opaque
	}
	switch writeCommand(ours) {
	case abi.CmdCreateAH:
		in[abi.CreateAH](ours, abi.AttrCoreIn).UserHandle = opaque
	case abi.CmdResizeCQ:
		request := in[abi.ResizeCQ](ours, abi.AttrCoreIn)
		k.watchCQ(uint64(request.CQHandle), &in[mlx5abi.ResizeCQ](ours, abi.AttrUHWIn).BufAddr, request.CQE)
	}
}

func (k *recordedKernel) normalizeQP(ours, theirs *ioctl.Command) {
	handle := theirs.Attr(abi.AttrCreateQPHandle).Value
	request, theirRequest := in[mlx5abi.CreateQP](ours, abi.AttrUHWIn), in[mlx5abi.CreateQP](theirs, abi.AttrUHWIn)
	recvSize := request.RQWQECount << request.RQWQEShift
	recvRing := takeAddress(&request.BufAddr, handle, roleRing)
	sendRing := cmp.Or(takeAddress(&request.SQBufAddr, handle, roleRawSend), recvRing+uint64(recvSize))
	k.watch("qp%d.rq", handle, recvRing, recvSize, recvSize)
	k.watch("qp%d.sq", handle, sendRing, request.SQWQECount*mlx5abi.BlockSize, theirRequest.SQWQECount*mlx5abi.BlockSize)
	k.watch("qp%d.db", handle, takeAddress(&request.DBAddr, handle, roleRecord), 8, 8)

	index := *in[uint32](theirs, abi.AttrUHWOut)
	register := index/mlx5abi.RegisterSlots*mlx5abi.RegistersPerUAR + index%mlx5abi.RegisterSlots
	k.sharesRegister[fmt.Sprint("qp", handle)] = k.context.TotBFRegs > 0 && register < k.context.TotBFRegs-k.lowLatency

	if request.Flags&mlx5abi.QPFlagScatterCQE != 0 {
		k.fail("we asked for payloads inside CQEs")
	}
	request.Flags |= theirRequest.Flags & mlx5abi.QPFlagScatterCQE
	if *in[uint8](ours, abi.AttrCreateQPType) == abi.QPTXRCTgt { // we spend no ring or BlueFlame register on it
		request.BufAddr, request.BFRegIndex = theirRequest.BufAddr, theirRequest.BFRegIndex
	}
	// The inline room follows from the size of a send ring's slots.
	request.SQWQECount = theirRequest.SQWQECount
	in[abi.QPCap](ours, abi.AttrCreateQPCap).MaxInlineData = in[abi.QPCap](theirs, abi.AttrCreateQPCap).MaxInlineData
}

// slotsFor is how the kernel sizes a CQ or an SRQ.
func slotsFor(entries uint32) uint32 { return 1 << bits.Len32(entries) }

func (k *recordedKernel) watchCQ(handle uint64, address *uint64, entries uint32) {
	size := slotsFor(entries) * mlx5abi.CQESize
	k.watch("cq%d", handle, takeAddress(address, handle, roleRing), size, size)
}

const (
	roleRing = 1 + iota
	roleRawSend
	roleRecord
)

func takeAddress(field *uint64, handle, role uint64) uint64 {
	address := *field
	if address != 0 {
		*field = 0xdd<<32 | handle<<24 | role<<16 | address%uint64(os.Getpagesize())
	}
	return address
}

func (k *recordedKernel) watch(name string, handle, address uint64, ourSize, theirSize uint32) {
	k.memory[fmt.Sprintf(name, handle)] = &shared{unsafe.Slice(*(**byte)(unsafe.Pointer(&address)), ourSize), make([]byte, theirSize)}
}

func (k *recordedKernel) Mmap(offset int64, length, prot int) ([]byte, error) {
	want := k.step.mmaps
	if len(want) == 0 || want[0].get("offset") != uint64(offset) || want[0].get("length") != uint64(length) || want[0].get("prot") != uint64(prot) {
		k.fail("we mapped %d bytes at %#x with protection %d, and libmlx5 %v", length, offset, prot, want)
		return nil, unix.EINVAL
	}
	mem := bytes.Repeat([]byte{poison}, length)
	k.uars[want[0][len(want[0])-1]], k.step.mmaps = mem, want[1:]
	return mem, nil
}

func (k *recordedKernel) Munmap(mem []byte) error {
	for name, uar := range k.uars {
		if &uar[0] == &mem[0] {
			delete(k.uars, name)
			return nil
		}
	}
	return unix.EINVAL
}

func (k *recordedKernel) Close() error {
	for _, fd := range k.writers {
		_ = unix.Close(fd)
	}
	if len(k.uars) > 0 {
		k.fail("%d UARs are still mapped", len(k.uars))
	}
	return nil
}

// takeStores returns what was stored to the UARs, and poisons them again.
func (k *recordedKernel) takeStores() (stores []row) {
	untouched := bytes.Repeat([]byte{poison}, 8)
	for name, uar := range k.uars {
		if bytes.Count(uar, untouched[:1]) == len(uar) {
			continue
		}
		for at := 0; at < len(uar); at += 8 {
			store := row{name: name, offset: at}
			for ; at < len(uar) && !bytes.Equal(uar[at:at+8], untouched); at += 8 {
				store.data = append(store.data, uar[at:at+8]...)
				copy(uar[at:], untouched)
			}
			if store.data != nil {
				stores = append(stores, store)
			}
		}
	}
	return stores
}
