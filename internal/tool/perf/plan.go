// Package perf measures the bandwidth or latency of one verb between a client,
// which posts it, and a server.
package perf

import (
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/uverbs/work"
)

// A Verb is the operation to measure.
type Verb string

// The verbs. Atomic is fetch-and-add.
const (
	Send   Verb = "send"
	Write  Verb = "write"
	Read   Verb = "read"
	Atomic Verb = "atomic"
)

var ops = map[Verb]work.Op{Send: work.OpSend, Write: work.OpWrite, Read: work.OpRead, Atomic: work.OpFetchAdd}

// AtomicSize is the only size that an atomic has.
const AtomicSize = 8

const (
	maxSize     = 1 << 30
	maxQPs      = 1024
	maxInFlight = 16384
)

// Plan is what to measure. The client's plan is the one that counts.
type Plan struct {
	Verb Verb `json:"verb"`
	// Latency times one operation after the other, from its post to its
	// completion, and ignores Depth.
	Latency bool `json:"latency"`
	Size    int  `json:"size"`
	QPs     int  `json:"qps"`
	// Depth is the number of operations in flight on each queue pair.
	Depth int `json:"depth"`
	// Iters is the number of operations, or 0 to post them for Duration.
	Iters    int           `json:"iters"`
	Duration time.Duration `json:"duration_ns"`
	// TOS is the client's type-of-service byte, and that of a server with none of its own.
	TOS uint8 `json:"tos,omitempty"`
}

// Check refuses a plan that is out of bounds.
func (p Plan) Check() error {
	switch _, known := ops[p.Verb]; {
	case !known:
		return fmt.Errorf("the verb is %q; it must be send, write, read or atomic", p.Verb)
	case p.Verb == Atomic && p.Size != AtomicSize:
		return fmt.Errorf("the size is %d, but an atomic has %d bytes", p.Size, AtomicSize)
	case p.Size < 1 || p.Size > maxSize:
		return fmt.Errorf("the size is %d; it must be from 1 byte to 1 GiB", p.Size)
	case p.QPs < 1 || p.QPs > maxQPs:
		return fmt.Errorf("the number of QPs is %d; it must be from 1 to %d", p.QPs, maxQPs)
	case p.Depth < 1 || p.Depth > maxInFlight/p.QPs:
		return fmt.Errorf("the depth is %d; with %d QPs it must be from 1 to %d", p.Depth, p.QPs, maxInFlight/p.QPs)
	case p.Iters < 0 || p.Iters == 0 && p.Duration <= 0:
		return errors.New("the count or the duration must be positive")
	}
	return nil
}
