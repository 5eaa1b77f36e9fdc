package transfer

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

const unknownNode = -1

// nodeOf returns the NUMA node of the first page of mem. A container may forbid
// the question, and then all devices count as near.
func nodeOf(mem []byte) int {
	const nodeOfAddress = 1 | 2 // MPOL_F_NODE and MPOL_F_ADDR
	if len(mem) == 0 {
		return unknownNode
	}
	var node int32
	_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&node)), 0, 0, uintptr(unsafe.Pointer(&mem[0])), nodeOfAddress, 0)
	if errno != 0 {
		return unknownNode
	}
	return int(node)
}
