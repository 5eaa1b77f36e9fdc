package rdmatest

import (
	"errors"
	"os"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/transfer"
	"github.com/goverbs/goverbs/transfer/internal/suite"
)

// hostDMABuf returns a dma-buf of ordinary memory, and a mapping of that memory.
func hostDMABuf(t *testing.T, size int) (fd int, mem []byte) {
	const create, closeOnExec = 0x40187542, 1 // UDMABUF_CREATE and its flag
	driver, err := os.OpenFile("/dev/udmabuf", os.O_RDWR, 0)
	if err != nil {
		t.Skip("this kernel makes no dma-buf of ordinary memory:", err)
	}
	defer driver.Close()
	memfd := check.Must(unix.MemfdCreate("dma-buf", unix.MFD_ALLOW_SEALING|unix.MFD_CLOEXEC))
	defer unix.Close(memfd)
	check.OK(t, unix.Ftruncate(memfd, int64(size)))
	check.Must(unix.FcntlInt(uintptr(memfd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK))
	mem = check.Must(unix.Mmap(memfd, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	t.Cleanup(func() { check.OK(t, unix.Munmap(mem)) })
	suite.Scramble(mem)

	request := struct {
		memfd, flags uint32
		offset, size uint64
	}{uint32(memfd), closeOnExec, 0, uint64(size)}
	made, _, errno := unix.Syscall(unix.SYS_IOCTL, driver.Fd(), create, uintptr(unsafe.Pointer(&request)))
	if errno != 0 {
		t.Fatal(errno)
	}
	return int(made), mem
}

func TestDMABufAtBothEnds(t *testing.T) {
	const size, start, length = 16 << 12, 4096 + 100, 30_000
	ends := acrossTheWire(t)
	ownerFD, ownerMem := hostDMABuf(t, size)
	holderFD, holderMem := hostDMABuf(t, size)
	owner, holder := suite.Open(t, ends.Owner), suite.Open(t, ends.Holder)
	owned := check.Must(owner.RegisterDMABuf(ownerFD, start, size-start, suite.ReadWrite))
	local, err := holder.RegisterDMABuf(holderFD, start, size-start, transfer.Local)
	check.OK(t, errors.Join(unix.Close(ownerFD), unix.Close(holderFD)))
	if errors.Is(err, errors.ErrUnsupported) {
		t.Skip("this device takes no dma-buf:", err)
	}
	check.OK(t, err)
	remote := suite.Connect(t, holder, suite.Export(t, owner, suite.ReadWrite, owned.Part(5000, 40_000)).String())

	item := transfer.Item{Local: local, LocalOffset: 7, RemoteOffset: 11, Length: length}
	want := slices.Clone(ownerMem)
	copy(want[start+5000+11:], holderMem[start+7:][:length])
	check.OK(t, remote.Write(t.Context(), item))
	suite.Same(t, "after a write", ownerMem, want)

	want = slices.Clone(holderMem)
	clear(holderMem[start+7:][:length])
	check.OK(t, remote.Read(t.Context(), item))
	suite.Same(t, "after a read", holderMem, want)
}
