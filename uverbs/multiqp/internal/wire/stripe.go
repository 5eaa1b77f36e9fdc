package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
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

// MaxReason is the longest Reason of a Report.
const MaxReason = 1024

// A Report is all that travels over TCP once a striped connection is up: the
// whole state of one end. Its counts only grow, and wrap.
type Report struct {
	// Delivered counts the chunks whose slots are free again.
	Delivered uint64
	// Retired has a bit for each queue pair that this end has destroyed.
	Retired uint16
	// Received counts the chunks that came on each queue pair. Each one's
	// receive has been posted again.
	Received [MaxQPs]uint32
	// Reason, if it is not empty, is why this end gives up.
	Reason string
}

const reportSize = 8 + 2 + 4*MaxQPs + 2

// Append appends the report.
func (r *Report) Append(b []byte) []byte {
	b = binary.BigEndian.AppendUint16(binary.BigEndian.AppendUint64(b, r.Delivered), r.Retired)
	for _, count := range r.Received {
		b = binary.BigEndian.AppendUint32(b, count)
	}
	reason := r.Reason[:min(len(r.Reason), MaxReason)]
	return append(binary.BigEndian.AppendUint16(b, uint16(len(reason))), reason...)
}

// ReadReport reads a report.
func ReadReport(from io.Reader) (r Report, err error) {
	var b [reportSize]byte
	if _, err := io.ReadFull(from, b[:]); err != nil {
		return r, err
	}
	r.Delivered, r.Retired = binary.BigEndian.Uint64(b[:]), binary.BigEndian.Uint16(b[8:])
	for i := range r.Received {
		r.Received[i] = binary.BigEndian.Uint32(b[10+4*i:])
	}
	length := binary.BigEndian.Uint16(b[reportSize-2:])
	if length > MaxReason {
		return r, fmt.Errorf("the peer's report is garbled: it has a reason of %d bytes", length)
	}
	reason := make([]byte, length)
	_, err = io.ReadFull(from, reason)
	r.Reason = string(reason)
	return r, err
}
