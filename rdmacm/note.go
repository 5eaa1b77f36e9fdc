package rdmacm

// A note is a message from this package to the peer, in the last bytes of the
// private data of an accept or a reject: "GVCM", a version, the kind, a value
// and a zero. It is sent only when needed, and other peers take it for padding.
type note struct{ kind, value uint8 }

const (
	noteMTU         = 1 // value is the smaller path MTU, in the kernel's numbering
	noteBacklogFull = 2

	notePrefix = "GVCM\x01"
	noteSize   = 8
)

// withNote pads data to size, with n at its end.
func withNote(data []byte, size int, n note) []byte {
	padded := make([]byte, size-noteSize, size)
	copy(padded, data)
	return append(append(padded, notePrefix...), n.kind, n.value, 0)
}

// takeNote returns the note at the end of data, if any, and zeroes it there.
func takeNote(data []byte) note {
	tail := data[max(len(data)-noteSize, 0):]
	if len(tail) < noteSize || string(tail[:len(notePrefix)]) != notePrefix {
		return note{}
	}
	defer clear(tail)
	return note{kind: tail[len(notePrefix)], value: tail[len(notePrefix)+1]}
}
