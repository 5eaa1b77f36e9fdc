// Package wire holds the formats of package multiqp, as
// docs/wire/multiqp-protocol.md gives them. Everything that it reads is checked.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

// Limits of both protocols.
const (
	MaxQPs          = 16
	MaxDepth        = 4096
	MinChunk        = 256
	MaxChunk        = 8 << 20
	MaxWindow       = 1 << 30
	MaxServiceLevel = 15
	maxQPN          = 1<<24 - 1
)

// Ready is the byte by which an end says that its receives are posted.
const Ready = 'R'

const version = 2

// magic opens a striped connection. As a count of QPs it is far too large, so
// the C programs refuse it.
var magic = [4]byte{'G', 'M', 'Q', 'P'}

// QP is a queue pair in the C programs' exchange.
type QP struct {
	QPN uint32
	LID uint16
	GID [16]byte
}

// AppendQPs appends the opening of the C programs' exchange.
func AppendQPs(b []byte, qps []QP) []byte {
	b, _ = binary.Append(binary.NativeEndian.AppendUint32(b, uint32(len(qps))), binary.NativeEndian, qps) // the size is fixed
	return b
}

// ReadQPs reads the opening of the C programs' exchange, for count queue pairs.
func ReadQPs(r io.Reader, count int) ([]QP, error) {
	var first [4]byte
	if _, err := io.ReadFull(r, first[:]); err != nil {
		return nil, err
	}
	if first == magic {
		return nil, errors.New("the peer wants a striped transfer, and this end the fixed exchange")
	}
	if err := checkCount(binary.NativeEndian.Uint32(first[:]), count, first); err != nil {
		return nil, err
	}
	qps := make([]QP, count)
	if err := binary.Read(r, binary.NativeEndian, qps); err != nil {
		return nil, err
	}
	for _, qp := range qps {
		if err := checkQPN(qp.QPN); err != nil {
			return nil, err
		}
	}
	return qps, nil
}

func notMultiQP(first [4]byte) error {
	return fmt.Errorf("the peer is no multi-QP program: it began with %q", first[:])
}

func checkCount(theirs uint32, ours int, first [4]byte) error {
	switch {
	case theirs < 1 || theirs > MaxQPs:
		return notMultiQP(first)
	case int(theirs) != ours:
		return fmt.Errorf("the peer has %d QPs, and this end %d; the counts must agree", theirs, ours)
	}
	return nil
}

func checkQPN(qpn uint32) error {
	if qpn < 2 || qpn > maxQPN { // 0 and 1 are the fabric's own
		return fmt.Errorf("the peer's handshake is garbled: %d is no QP number", qpn)
	}
	return nil
}

// Hello opens a striped connection, after the magic and the version.
type Hello struct {
	QPs, Depth, MTU, LID uint16
	GID                  [16]byte
	TOS, ServiceLevel    uint8
	// Chunk is the size of a slot, and Slots their number, in the ring that
	// the peer may write to at RingAddr.
	Chunk, Slots uint32
	RingAddr     uint64
	RingKey      uint32
	// Lanes are the queue pairs. Those past QPs are zero.
	Lanes [MaxQPs]Endpoint
}

// An Endpoint is what the peer needs in order to connect to a queue pair.
type Endpoint struct{ QPN, PSN uint32 }

// Append appends the hello.
func (h *Hello) Append(b []byte) []byte {
	b, _ = binary.Append(binary.BigEndian.AppendUint16(append(b, magic[:]...), version), binary.BigEndian, h) // the size is fixed
	return b
}

// ReadHello reads a hello for count queue pairs.
func ReadHello(r io.Reader, count int) (*Hello, error) {
	var first [4]byte
	if _, err := io.ReadFull(r, first[:]); err != nil {
		return nil, err
	}
	if n := binary.NativeEndian.Uint32(first[:]); n >= 1 && n <= MaxQPs {
		return nil, errors.New("the peer wants the fixed exchange, and this end a striped transfer")
	} else if first != magic {
		return nil, notMultiQP(first)
	}
	var theirs uint16
	if err := binary.Read(r, binary.BigEndian, &theirs); err != nil {
		return nil, err
	}
	if theirs != version {
		return nil, fmt.Errorf("the peer speaks version %d of the striped protocol, and this end %d", theirs, version)
	}
	h := new(Hello)
	if err := binary.Read(r, binary.BigEndian, h); err != nil {
		return nil, err
	}
	return h, h.check(count)
}

func (h *Hello) check(count int) error {
	if err := checkCount(uint32(h.QPs), count, magic); err != nil {
		return err
	}
	if h.Depth < 1 || h.Depth > MaxDepth || h.MTU < 256 || h.MTU > 4096 || h.MTU&(h.MTU-1) != 0 ||
		h.Chunk < MinChunk || h.Chunk > MaxChunk || h.Slots < 1 || uint64(h.Slots)*uint64(h.Chunk) > MaxWindow {
		return fmt.Errorf("the peer's handshake is garbled: depth %d, MTU %d, %d chunks of %d bytes", h.Depth, h.MTU, h.Slots, h.Chunk)
	}
	if h.ServiceLevel > MaxServiceLevel {
		return fmt.Errorf("the peer's handshake is garbled: %d is no service level", h.ServiceLevel)
	}
	for _, lane := range h.Lanes[:count] {
		if err := checkQPN(lane.QPN); err != nil {
			return err
		}
	}
	return nil
}

// ReadReady reads the byte Ready.
func ReadReady(r io.Reader) error {
	var b [1]byte
	if _, err := io.ReadFull(r, b[:]); err != nil {
		return err
	}
	if b[0] != Ready {
		return fmt.Errorf("the peer's handshake is garbled: it sent %q in place of %q", b[0], Ready)
	}
	return nil
}
