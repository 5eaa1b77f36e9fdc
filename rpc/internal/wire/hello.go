package wire

import (
	"encoding/binary"
	"fmt"
	"strings"
)

var le = binary.LittleEndian

const (
	magic = "GVRP"
	// Version is that of the protocol.
	Version = 2

	// PreambleSize is the part of a hello or a refusal that every version has.
	PreambleSize = 8
	helloSize    = 36

	// MaxRefusalText is what fits the private data of an RDMA rejection.
	MaxRefusalText = 120
)

// The limits of a hello.
const (
	MinPacketSize   = 64
	MaxPacketSize   = 1 << 20
	MinReceives     = 4
	MaxReceives     = 1<<16 - 1
	MaxCalls        = 1<<16 - 1
	MaxStreams      = 1<<16 - 1
	MaxMessageSize  = 1 << 30
	MinStreamWindow = 4 << 10
)

// A Hello opens a connection, and gives its sender's limits.
type Hello struct {
	PacketSize   int // the longest frame
	Receives     int // RDMA: the peer's first credits
	ReceiveSize  int // RDMA: the longest Send
	Calls        int // in flight at once
	Streams      int // open at once
	MaxMessage   int
	Allowance    int // server: bytes of large requests that need not ask
	StreamWindow int // bytes of each stream that may wait to be read
	WantsSums    bool
}

const helloWantsSums = 1

// Append encodes h.
func (h Hello) Append(b []byte) []byte {
	var flags uint16
	if h.WantsSums {
		flags = helloWantsSums
	}
	b = appendPreamble(b, 0)
	b = le.AppendUint32(b, uint32(h.PacketSize))
	b = le.AppendUint16(b, uint16(h.Receives))
	b = le.AppendUint16(b, uint16(h.ReceiveSize))
	b = le.AppendUint16(b, uint16(h.Calls))
	b = le.AppendUint16(b, uint16(h.Streams))
	b = le.AppendUint32(b, uint32(h.MaxMessage))
	b = le.AppendUint32(b, uint32(h.Allowance))
	b = le.AppendUint32(b, uint32(h.StreamWindow))
	b = le.AppendUint16(b, flags)
	return le.AppendUint16(b, 0)
}

// Refusal encodes a server's answer to a client that it won't accept. Its form
// is the same in every version.
func Refusal(reason string) []byte {
	if len(reason) > MaxRefusalText {
		reason = strings.ToValidUTF8(reason[:MaxRefusalText-len("...")], "") + "..."
	}
	return append(appendPreamble(nil, len(reason)), reason...)
}

func appendPreamble(b []byte, refusalSize int) []byte {
	b = append(b, magic...)
	b = le.AppendUint16(b, Version)
	return le.AppendUint16(b, uint16(refusalSize))
}

// IsRefusal tells whether b begins with a refusal.
func IsRefusal(b []byte) bool {
	return len(b) >= PreambleSize && string(b[:4]) == magic && le.Uint16(b[6:]) > 0
}

// GreetingSize returns how many bytes [ParseHello] needs, given the first
// [PreambleSize] of them.
func GreetingSize(preamble []byte) int {
	switch {
	case IsRefusal(preamble):
		return PreambleSize + int(le.Uint16(preamble[6:]))
	case string(preamble[:4]) == magic && le.Uint16(preamble[4:]) == Version:
		return helloSize
	}
	return PreambleSize
}

// ParseHello decodes a hello, or turns a refusal into an error. The connection
// manager pads both, so further bytes are ignored.
func ParseHello(b []byte) (Hello, error) {
	if len(b) < PreambleSize || string(b[:4]) != magic {
		return Hello{}, Violation("the peer does not speak goverbs RPC")
	}
	if version := le.Uint16(b[4:]); version != Version {
		return Hello{}, Violation("one end speaks version %d of goverbs RPC and the other version %d; upgrade the older", version, Version)
	}
	if IsRefusal(b) {
		text := b[PreambleSize:min(len(b), GreetingSize(b))]
		return Hello{}, fmt.Errorf("the peer refused the connection: %s", Printable(string(text)))
	}
	if len(b) < helloSize {
		return Hello{}, Violation("a hello of %d bytes", len(b))
	}
	h := Hello{
		PacketSize:   int(le.Uint32(b[8:])),
		Receives:     int(le.Uint16(b[12:])),
		ReceiveSize:  int(le.Uint16(b[14:])),
		Calls:        int(le.Uint16(b[16:])),
		Streams:      int(le.Uint16(b[18:])),
		MaxMessage:   int(le.Uint32(b[20:])),
		Allowance:    int(le.Uint32(b[24:])),
		StreamWindow: int(le.Uint32(b[28:])),
		WantsSums:    le.Uint16(b[32:])&helloWantsSums != 0,
	}
	if h.PacketSize < MinPacketSize || h.PacketSize > MaxPacketSize || h.Calls == 0 || h.Streams == 0 ||
		h.MaxMessage == 0 || h.MaxMessage > MaxMessageSize || h.StreamWindow < MinStreamWindow {
		return Hello{}, Violation("a hello with senseless limits: %+v", h)
	}
	return h, nil
}
