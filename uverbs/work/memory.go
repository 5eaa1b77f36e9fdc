package work

import "math"

// MaxLength is the size of the longest slice and of the longest message. A
// device may allow less.
const MaxLength = 1 << 31

// outOfRange is the Length of a slice that was cut outside its parent. No post
// accepts it.
const outOfRange = math.MaxUint32

// Local is a slice of this process's registered memory. Take it from a memory
// region, which pairs the address with its key.
type Local struct {
	Addr   uint64
	Length uint32
	Key    uint32
}

// Remote is a slice of a peer's registered memory. The peer takes it from a
// memory region or window, and sends the three numbers here.
type Remote struct {
	Addr   uint64
	Length uint32
	Key    uint32
}

// Slice returns length bytes of l from offset on. If they are not all inside
// l, the result is not Valid, and posting it is an error.
func (l Local) Slice(offset, length int) Local {
	if !l.Valid() || offset < 0 || length < 0 || length > int(l.Length)-offset {
		return Local{Length: outOfRange}
	}
	return Local{Addr: l.Addr + uint64(offset), Length: uint32(length), Key: l.Key}
}

// Valid reports whether l was cut within the bounds of its parent.
func (l Local) Valid() bool { return l.Length <= MaxLength }

// Slice is like [Local.Slice].
func (r Remote) Slice(offset, length int) Remote { return Remote(Local(r).Slice(offset, length)) }

// Valid is like [Local.Valid].
func (r Remote) Valid() bool { return Local(r).Valid() }
