package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
)

// ChunkHeader is the number of bytes before a chunk's data.
const ChunkHeader = 16

const flagLast = 1

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Seal fills in the header of a chunk whose data is in place.
func Seal(chunk []byte, sequence uint64, last bool) {
	var flags uint32
	if last {
		flags = flagLast
	}
	binary.BigEndian.PutUint32(chunk[4:], flags)
	binary.BigEndian.PutUint64(chunk[8:], sequence)
	binary.BigEndian.PutUint32(chunk, crc32.Checksum(chunk[4:], castagnoli))
}

// Unseal checks a chunk, and returns its data and whether it ends its stream.
func Unseal(chunk []byte, sequence uint64) (data []byte, last bool, err error) {
	switch {
	case len(chunk) < ChunkHeader:
		err = errors.New("it is shorter than its header")
	case binary.BigEndian.Uint32(chunk) != crc32.Checksum(chunk[4:], castagnoli):
		err = errors.New("its checksum is wrong")
	case binary.BigEndian.Uint64(chunk[8:]) != sequence:
		err = fmt.Errorf("it calls itself chunk %d", binary.BigEndian.Uint64(chunk[8:]))
	case binary.BigEndian.Uint32(chunk[4:])&^flagLast != 0:
		err = errors.New("it has unknown flags")
	default:
		return chunk[ChunkHeader:], binary.BigEndian.Uint32(chunk[4:]) == flagLast, nil
	}
	return nil, false, fmt.Errorf("chunk %d is corrupt: %w", sequence, err)
}
