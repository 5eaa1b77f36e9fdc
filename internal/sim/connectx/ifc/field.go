// Package ifc has the layouts of what an mlx5 card and its driver exchange.
// They are those of the kernel's include/linux/mlx5, and a test holds them to it.
// Nothing here comes from our own provider, so that a misreading in one shows
// in the other.
package ifc

// A Field is a big-endian run of bits in a structure. A structure that is too
// short reads as zeros and takes no writes, so no length can cause a panic.
type Field struct{ offset, width int }

// Get returns the value of a field that spans at most eight bytes.
func (f Field) Get(b []byte) uint64 {
	end := f.offset + f.width
	if end > 8*len(b) {
		return 0
	}
	var value uint64
	for _, octet := range b[f.offset/8 : (end+7)/8] {
		value = value<<8 | uint64(octet)
	}
	return value >> (-end & 7) & f.mask()
}

// Get32 is Get for a field of at most 32 bits.
func (f Field) Get32(b []byte) uint32 { return uint32(f.Get(b)) }

// IsSet reports whether the field is not zero.
func (f Field) IsSet(b []byte) bool { return f.Get(b) != 0 }

// Set changes the field.
func (f Field) Set(b []byte, value uint64) {
	end := f.offset + f.width
	if end > 8*len(b) {
		return
	}
	mask := f.mask() << (-end & 7)
	value = value << (-end & 7) & mask
	for i := (end - 1) / 8; i >= f.offset/8; i-- {
		b[i] = b[i]&^byte(mask) | byte(value)
		mask >>= 8
		value >>= 8
	}
}

// Set32 is Set for a field of at most 32 bits.
func (f Field) Set32(b []byte, value uint32) { f.Set(b, uint64(value)) }

func (f Field) mask() uint64 { return 1<<f.width - 1 }

// From returns the bytes from the field's start to the structure's end.
func (f Field) From(b []byte) []byte { return b[min(f.offset/8, len(b)):] }

// Copy returns a copy of the field's bytes, at their full length.
func (f Field) Copy(b []byte) []byte {
	whole := make([]byte, f.width/8)
	copy(whole, f.From(b))
	return whole
}

// Then returns the field inner of the structure that f holds.
func (f Field) Then(inner Field) Field { return Field{f.offset + inner.offset, inner.width} }

// A source says where the kernel's headers have a Field.
type source struct {
	structure, member string
	field             Field
}

var sources []source

// bits declares a member of a structure of mlx5_ifc.h, which counts in bits.
func bits(structure, member string, offset, width int) Field {
	sources = append(sources, source{"mlx5_ifc_" + structure + "_bits", member, Field{offset, width}})
	return Field{offset, width}
}

// bytes declares a member of an ordinary C structure.
func bytes(structure, member string, offset, size int) Field {
	sources = append(sources, source{structure, member, Field{8 * offset, 8 * size}})
	return Field{8 * offset, 8 * size}
}
