package ioctl

import (
	"io/fs"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

// file is the real Kernel. It is a bare descriptor, since the device can't be
// polled and its owner already keeps Close from racing with commands.
type file int

// OpenFile opens a uverbs device node.
func OpenFile(path string) (Kernel, error) {
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return file(fd), nil
}

const (
	headerSize = int(unsafe.Sizeof(abi.IoctlHdr{}))
	attrSize   = int(unsafe.Sizeof(abi.IoctlAttr{}))
)

func (f file) Ioctl(cmd *Command) error {
	if cmd.frame == nil {
		cmd.frame = encode(cmd)
	}
	var errno unix.Errno
	if frame := unsafe.Pointer(&cmd.frame[0]); cmd.Brief {
		_, _, errno = unix.RawSyscall(unix.SYS_IOCTL, uintptr(f), abi.VerbsIoctl, uintptr(frame))
	} else {
		_, _, errno = unix.Syscall(unix.SYS_IOCTL, uintptr(f), abi.VerbsIoctl, uintptr(frame))
	}
	// The frame holds the attributes' addresses as numbers. They can't move,
	// since cmd came through an interface and so is on the heap.
	runtime.KeepAlive(cmd)
	if errno != 0 {
		return errno
	}
	for i := range cmd.Attrs {
		if attr := &cmd.Attrs[i]; attr.Kind == KindNew {
			attr.Value = abi.At[abi.IoctlAttr](abi.SliceBytes(cmd.frame), headerSize+i*attrSize).Data
		}
	}
	return nil
}

func encode(cmd *Command) []uint64 {
	size := headerSize + len(cmd.Attrs)*attrSize
	frame := make([]uint64, size/8)
	raw := abi.SliceBytes(frame)
	*abi.At[abi.IoctlHdr](raw, 0) = abi.IoctlHdr{
		Length: uint16(size), ObjectID: cmd.Object, MethodID: cmd.Method,
		NumAttrs: uint16(len(cmd.Attrs)), DriverID: cmd.Driver,
	}
	for i, attr := range cmd.Attrs {
		slot := abi.At[abi.IoctlAttr](raw, headerSize+i*attrSize)
		*slot = abi.IoctlAttr{AttrID: attr.ID, Len: uint16(len(attr.Data)), Data: attr.Value}
		if !attr.Optional {
			slot.Flags = abi.AttrMandatory
		}
		switch {
		case attr.Kind == KindIn && len(attr.Data) <= 8:
			copy(abi.Bytes(&slot.Data), attr.Data)
		case attr.Kind == KindIn, attr.Kind == KindOut:
			slot.Data = abi.Address(attr.Data)
		}
	}
	return frame
}

func (f file) Mmap(offset int64, length, prot int) ([]byte, error) {
	return unix.Mmap(int(f), offset, length, prot, unix.MAP_SHARED)
}

func (f file) Munmap(mem []byte) error { return unix.Munmap(mem) }

func (f file) Close() error { return unix.Close(int(f)) }
