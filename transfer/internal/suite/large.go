package suite

import (
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/transfer"
)

// PastFourGiB moves bytes at offsets that don't fit 32 bits, at both ends. The
// flags are those of memfd_create, and the test needs 16 MiB of such memory.
func PastFourGiB(t *testing.T, ends Ends, flags int) {
	const low, span = 1 << 32, 300_000
	ownerMem, holderMem := vastMapping(t, flags), vastMapping(t, flags)
	owner, holder := Open(t, ends.Owner), Open(t, ends.Holder)
	owned := check.Must(owner.Register(ownerMem, ReadWrite))
	local := check.Must(holder.Register(holderMem, transfer.Local))
	remote := Connect(t, holder, Export(t, owner, ReadWrite, owned.All()).String())

	Scramble(holderMem[low+77:][:span])
	check.OK(t, remote.Write(t.Context(), transfer.Item{Local: local, LocalOffset: low + 77, RemoteOffset: low - 1000, Length: span}))
	Same(t, "after a write across 4 GiB", ownerMem[low-1000:][:span], holderMem[low+77:][:span])
	Scramble(ownerMem[low+5:][:span])
	check.OK(t, remote.Read(t.Context(), transfer.Item{Local: local, LocalOffset: low - 9, RemoteOffset: low + 5, Length: span}))
	Same(t, "after a read across 4 GiB", holderMem[low-9:][:span], ownerMem[low+5:][:span])
	Same(t, "where 32 bits would wrap to", ownerMem[:span], make([]byte, span))
	Same(t, "where 32 bits would wrap to", holderMem[:span], make([]byte, span))
}

// vastMapping returns over 4 GiB of addresses. One piece of memory is mapped
// again and again below 4 GiB, and another above.
func vastMapping(t *testing.T, flags int) []byte {
	const piece, size, alignment = 4 << 20, 1<<32 + 4<<20, 2 << 20
	fd := check.Must(unix.MemfdCreate("vast", flags|unix.MFD_CLOEXEC))
	defer unix.Close(fd)
	check.OK(t, unix.Ftruncate(fd, 2*piece))
	reserved := check.Must(unix.Mmap(-1, 0, size+alignment, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE))
	t.Cleanup(func() { check.OK(t, unix.Munmap(reserved)) })
	mem := reserved[-uintptr(unsafe.Pointer(&reserved[0]))%alignment:][:size]
	for at := 0; at < size; at += piece {
		_, err := unix.MmapPtr(fd, int64(at>>32)*piece, unsafe.Pointer(&mem[at]), piece, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_FIXED)
		check.OK(t, err)
	}
	return mem
}
