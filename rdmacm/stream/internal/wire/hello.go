// Package wire is the stream protocol without the device: the handshake and
// the flow control. docs/stream.md specifies both.
package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
)

// Version is the version of the protocol.
const Version = 1

// Limits of a ring's size.
const (
	MinRing = 4 << 10
	MaxRing = 1 << 30
)

const (
	magic     = "GVST"
	helloSize = 24
)

// ErrProtocol is matched by the error for anything that a peer must not send.
var ErrProtocol = errors.New("stream protocol error")

// Hello describes the ring that its sender reads from.
type Hello struct {
	Size uint32
	Key  uint32
	Addr uint64
}

// Marshal returns h as private data.
func (h Hello) Marshal() []byte {
	data := append([]byte(magic), Version, 0, 0, 0)
	data = binary.BigEndian.AppendUint32(data, h.Size)
	data = binary.BigEndian.AppendUint32(data, h.Key)
	return binary.BigEndian.AppendUint64(data, h.Addr)
}

// ParseHello reads private data, which may be padded.
func ParseHello(data []byte) (Hello, error) {
	if len(data) < helloSize || string(data[:len(magic)]) != magic {
		return Hello{}, fmt.Errorf("%w: the other end is not a goverbs stream", ErrProtocol)
	}
	if version := data[len(magic)]; version != Version {
		return Hello{}, fmt.Errorf("%w: version %d was offered, but only %d is known", ErrProtocol, version, Version)
	}
	h := Hello{Size: binary.BigEndian.Uint32(data[8:]), Key: binary.BigEndian.Uint32(data[12:]), Addr: binary.BigEndian.Uint64(data[16:])}
	if h.Size < MinRing || h.Size > MaxRing {
		return Hello{}, fmt.Errorf("%w: a ring of %d bytes is outside %d to %d", ErrProtocol, h.Size, MinRing, MaxRing)
	}
	return h, nil
}

// Refusal returns the private data of a rejection, cut to size.
func Refusal(why string, size int) []byte {
	data := append(append([]byte(magic), Version), why...)
	return data[:min(len(data), size)]
}

// ParseRefusal returns the text of a rejection, in any version.
func ParseRefusal(data []byte) (why string, ok bool) {
	if len(data) <= len(magic) || string(data[:len(magic)]) != magic {
		return "", false
	}
	return string(bytes.TrimRight(data[len(magic)+1:], "\x00")), true
}
