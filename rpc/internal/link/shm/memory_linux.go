package shm

import (
	"errors"
	"fmt"
	"math/bits"
	"net"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/rpc/internal/link"
	"github.com/goverbs/goverbs/rpc/internal/wire"
)

// With these seals neither end can shrink the memory under the other.
const seals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL

// ringSize is the power of two that the settings' receives would fill.
func ringSize(s link.Sharing) int {
	size := min(max(s.Receives*s.MetadataBlockSize, minRingSize), maxRingSize)
	return 1 << (bits.Len(uint(size)) - 1)
}

// offerMemory makes a connection's memory, and sends it with the hello.
func offerMemory(socket *net.UnixConn, hello wire.Hello, ringSize int) ([]byte, error) {
	fd, err := unix.MemfdCreate("goverbs-rpc", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("creating shared memory: %w", err)
	}
	defer unix.Close(fd)
	if err := unix.Ftruncate(fd, int64(flagsSize+2*ringSize)); err != nil {
		return nil, fmt.Errorf("sizing shared memory: %w", err)
	}
	if _, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, seals); err != nil {
		return nil, fmt.Errorf("sealing shared memory: %w", err)
	}
	memory, err := mapMemory(fd)
	if err != nil {
		return nil, err
	}
	// A few bytes to an empty socket can't block.
	if _, _, err := socket.WriteMsgUnix(hello.Append(nil), unix.UnixRights(fd), nil); err != nil {
		return nil, errors.Join(err, unix.Munmap(memory))
	}
	return memory, nil
}

// receiveMemory reads the server's hello, and maps what came with it.
func receiveMemory(socket *net.UnixConn) (wire.Hello, []byte, error) {
	greeting := make([]byte, wire.PreambleSize+wire.MaxRefusalText)
	control := make([]byte, unix.CmsgSpace(4))
	n, controlSize, _, _, err := socket.ReadMsgUnix(greeting, control)
	if err != nil {
		return wire.Hello{}, nil, err
	}
	var fds []int
	if messages, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	for _, fd := range fds {
		defer unix.Close(fd)
	}
	hello, err := wire.ParseHello(greeting[:n])
	if err != nil {
		return hello, nil, err
	}
	if len(fds) != 1 {
		return hello, nil, errors.New("the server's memory did not arrive; this process may be out of descriptors (ulimit -n)")
	}
	memory, err := mapMemory(fds[0])
	return hello, memory, err
}

func mapMemory(fd int) ([]byte, error) {
	var file unix.Stat_t
	if err := unix.Fstat(fd, &file); err != nil {
		return nil, err
	}
	sealed, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	both := int(file.Size) - flagsSize
	if err != nil || sealed&seals != seals || both < 2*minRingSize || both > 2*maxRingSize || both&(both-1) != 0 {
		return nil, wire.Violation("the shared memory is not sealed, or its %d bytes are not two rings", file.Size)
	}
	memory, err := unix.Mmap(fd, 0, int(file.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("mapping shared memory: %w", err)
	}
	return memory, nil
}
