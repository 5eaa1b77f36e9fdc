package wire

import "math/bits"

// The limits of chunks.
const (
	MaxChunkSize = 256 << 10
	MaxChunks    = 256 // Offers, or Rooms, that are outstanding
)

const (
	chunkSummed   = 1
	chunkNoMemory = 2
	sumSize       = 8
)

// A Chunk is memory of the client for the next Size bytes of a payload: an
// Offer for the server to Read, or a Room for it to Write.
type Chunk struct {
	Kind    Kind
	ID      ID
	Size    int
	Address uint64
	Key     uint32

	NoMemory bool // Room: the client has none, so the bytes must come as Data
	Summed   bool // Offer: Sum is its [Checksum]
	Sum      uint64
}

// Chunk decodes an Offer or a Room.
func (f *Frame) Chunk() Chunk {
	c := Chunk{
		Kind: f.Kind(), ID: f.ID(),
		Key: f.header.at8(), Size: int(f.header.at12()), Address: f.header.at16,
		NoMemory: f.header.flags()&chunkNoMemory != 0, Summed: len(f.Body) == sumSize,
	}
	if c.Summed {
		c.Sum = le.Uint64(f.Body)
	}
	return c
}

// Append encodes c.
func (c Chunk) Append(b []byte) []byte {
	var flags uint8
	if c.NoMemory {
		flags |= chunkNoMemory
	}
	if c.Summed {
		flags |= chunkSummed
	}
	b = newHeader(c.Kind, flags, 0, c.ID, c.Key, uint32(c.Size), c.Address).append(b)
	if c.Summed {
		b = le.AppendUint64(b, c.Sum)
	}
	return b
}

// A Piece is the next Size bytes of a message. Those of Data follow it.
type Piece struct {
	Kind Kind
	ID   ID
	Size int
}

// Piece decodes a Data or a Written.
func (f *Frame) Piece() Piece {
	return Piece{Kind: f.Kind(), ID: f.ID(), Size: int(f.header.at12())}
}

// Append encodes the header.
func (p Piece) Append(b []byte) []byte {
	return newHeader(p.Kind, 0, 0, p.ID, 0, uint32(p.Size), 0).append(b)
}

// Checksum guards against a device that reports a broken Read as a success.
// It is no CRC because emulators run those instructions a bit at a time.
func Checksum(b []byte) uint64 {
	mix := func(sum, word uint64) uint64 { return bits.RotateLeft64(sum^word, 29) * 0x9e3779b97f4a7c15 }
	sum := uint64(len(b))
	for ; len(b) >= 32; b = b[32:] {
		sum = mix(mix(mix(mix(sum, le.Uint64(b)), le.Uint64(b[8:])), le.Uint64(b[16:])), le.Uint64(b[24:]))
	}
	for _, last := range b {
		sum = mix(sum, uint64(last))
	}
	return sum
}
