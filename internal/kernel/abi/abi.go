// Package abi holds the layouts and numbers of the kernel's RDMA interfaces.
//
// Every struct spells out its padding and is in host byte order. Names follow
// the C headers, against which the tests hold each size, offset and number.
package abi

import "unsafe"

// Bytes returns the memory of *v, which must hold no pointers.
func Bytes[T any](v *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(v)), unsafe.Sizeof(*v))
}

// SliceBytes returns the memory of the elements of s, which must hold no
// pointers.
func SliceBytes[T any](s []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), uintptr(len(s))*unsafe.Sizeof(s[0]))
}

// At returns the T that starts at mem[offset], and panics unless it lies
// wholly inside mem. T must hold no pointers, and the offset must be aligned
// for it.
func At[T any](mem []byte, offset int) *T {
	var zero T
	_ = mem[offset+int(unsafe.Sizeof(zero))-1]
	return (*T)(unsafe.Pointer(&mem[offset]))
}

// Address returns where mem starts, for handing to the kernel. The number
// keeps nothing alive, so mem must be mapped memory, or on the heap and
// referenced for as long as the kernel uses it.
func Address(mem []byte) uint64 {
	return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(mem))))
}

// NoEscape returns s while hiding it from escape analysis. A slice passed to
// an interface method otherwise moves to the heap, which would cost callers of
// the data path an allocation for each literal. The callee must keep nothing
// that s points to.
//
//go:nosplit
//go:nocheckptr
func NoEscape[T any](s []T) []T {
	// Nothing between these two lines can move the stack: nosplit functions
	// don't grow it, and an asynchronous preemption doesn't shrink it.
	hidden := uintptr(unsafe.Pointer(unsafe.SliceData(s)))
	return unsafe.Slice(*(**T)(unsafe.Pointer(&hidden)), len(s))
}
