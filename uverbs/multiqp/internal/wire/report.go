package wire

import (
	"encoding/binary"
	"fmt"
	"io"
)

// MaxReason is the longest Reason of a Report.
const MaxReason = 1024

// A Report is all that travels over TCP once a striped connection is up: the
// whole state of one end.
type Report struct {
	// Delivered counts the chunks whose slots are free again.
	Delivered uint64
	Lanes     [MaxQPs]Lane
	// Reason, if it is not empty, is why this end gives up.
	Reason string
}

// A Lane is one end's state of a queue pair and of those that it replaced.
type Lane struct {
	// Received counts the chunks that came in all generations, and wraps. Each
	// one's receive has been posted again.
	Received uint32
	// Generation grows whenever a queue pair is destroyed.
	Generation uint32
	Stage      Stage
	Endpoint   // from Created on
}

// A Stage is how far a generation's queue pair has come.
type Stage uint8

// The stages, in order.
const (
	Absent    Stage = iota
	Created         // it has an Endpoint
	Connected       // its receives are posted
	Reached         // a small probe has passed
	Working         // a full-size probe has passed
)

const (
	laneSize   = 4 + 4 + 1 + 4 + 4
	reportSize = 8 + MaxQPs*laneSize + 2
)

// Append appends the report.
func (r *Report) Append(b []byte) []byte {
	b = binary.BigEndian.AppendUint64(b, r.Delivered)
	for _, lane := range &r.Lanes {
		b = binary.BigEndian.AppendUint32(b, lane.Received)
		b = binary.BigEndian.AppendUint32(b, lane.Generation)
		b = append(b, byte(lane.Stage))
		b = binary.BigEndian.AppendUint32(b, lane.QPN)
		b = binary.BigEndian.AppendUint32(b, lane.PSN)
	}
	reason := r.Reason[:min(len(r.Reason), MaxReason)]
	b = binary.BigEndian.AppendUint16(b, uint16(len(reason)))
	return append(b, reason...)
}

// ReadReport reads a report.
func ReadReport(from io.Reader) (r Report, err error) {
	var b [reportSize]byte
	if _, err := io.ReadFull(from, b[:]); err != nil {
		return r, err
	}
	r.Delivered = binary.BigEndian.Uint64(b[:])
	for i := range r.Lanes {
		if r.Lanes[i], err = parseLane(b[8+i*laneSize:]); err != nil {
			return r, err
		}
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

func parseLane(b []byte) (Lane, error) {
	lane := Lane{
		Received:   binary.BigEndian.Uint32(b),
		Generation: binary.BigEndian.Uint32(b[4:]),
		Stage:      Stage(b[8]),
		Endpoint:   Endpoint{QPN: binary.BigEndian.Uint32(b[9:]), PSN: binary.BigEndian.Uint32(b[13:])},
	}
	if lane.Stage > Working || lane.Stage >= Created && checkQPN(lane.QPN) != nil {
		return lane, fmt.Errorf("the peer's report is garbled: it has QP number %d at stage %d", lane.QPN, lane.Stage)
	}
	return lane, nil
}
