// Package wire is the stream protocol without the device: the handshake, the
// messages and the flow control. docs/wire/stream-protocol.md specifies them.
package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
)

// Version is the version of the protocol.
const Version = 2

// Limits of a ring's size.
const (
	MinRing = 4 << 10
	MaxRing = 1 << 30
)

const (
	magic     = "GVST"
	ringSize  = 16
	helloSize = 12 + ringSize

	// RefusalHeader is how many bytes of a rejection come before its text.
	RefusalHeader = len(magic) + 1
)

// ErrProtocol is matched by the error for anything that a peer must not send.
var ErrProtocol = errors.New("stream protocol error")

// Ring is memory of one end that the other writes the stream to.
type Ring struct {
	Size uint32
	Key  uint32
	Addr uint64
}

func (r Ring) appendTo(data []byte) []byte {
	data = binary.BigEndian.AppendUint32(data, r.Size)
	data = binary.BigEndian.AppendUint32(data, r.Key)
	return binary.BigEndian.AppendUint64(data, r.Addr)
}

func parseRing(data []byte) Ring {
	return Ring{Size: binary.BigEndian.Uint32(data), Key: binary.BigEndian.Uint32(data[4:]), Addr: binary.BigEndian.Uint64(data[8:])}
}

func checkRingSize(size, limit uint32) error {
	if size < MinRing || size > limit {
		return fmt.Errorf("%w: a ring of %d bytes is outside %d to %d", ErrProtocol, size, MinRing, limit)
	}
	return nil
}

// Hello is the private data of a request and of its answer.
type Hello struct {
	Limit uint32 // the largest ring that its sender wants in either direction
	Ring  Ring   // the first that its sender reads from
}

// Marshal returns h as private data.
func (h Hello) Marshal() []byte {
	data := append([]byte(magic), Version, 0, 0, 0)
	return h.Ring.appendTo(binary.BigEndian.AppendUint32(data, h.Limit))
}

// ParseHello reads private data, which may be padded.
func ParseHello(data []byte) (Hello, error) {
	if len(data) < helloSize || string(data[:len(magic)]) != magic {
		return Hello{}, fmt.Errorf("%w: the other end is not a goverbs stream", ErrProtocol)
	}
	if version := data[len(magic)]; version != Version {
		return Hello{}, fmt.Errorf("%w: version %d was offered, but only %d is known; upgrade the older end", ErrProtocol, version, Version)
	}
	h := Hello{Limit: binary.BigEndian.Uint32(data[8:]), Ring: parseRing(data[12:])}
	if err := checkRingSize(h.Limit, MaxRing); err != nil {
		return Hello{}, err
	}
	if err := checkRingSize(h.Ring.Size, h.Limit); err != nil {
		return Hello{}, err
	}
	return h, nil
}

// Refusal returns the private data of a rejection.
func Refusal(why string) []byte { return append(append([]byte(magic), Version), why...) }

// ParseRefusal returns the text of a rejection, in any version.
func ParseRefusal(data []byte) (why string, ok bool) {
	if len(data) < RefusalHeader || string(data[:len(magic)]) != magic {
		return "", false
	}
	return string(bytes.TrimRight(data[RefusalHeader:], "\x00")), true
}
