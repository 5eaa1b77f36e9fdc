package wire

import (
	"encoding/binary"
	"errors"
	"time"
)

// The methods that move data over TCP. A request is a Chain. The bytes of its
// slices follow it in a write, and are the reply to a read.
const (
	ReadMethod  = "transfer1.Read"
	WriteMethod = "transfer1.Write"
)

// The limits of a Chain.
const (
	MaxChainSlices = 1024
	MaxChainBytes  = 512 << 10
)

// A Chain is a list of slices for one connection of a path.
type Chain struct {
	Path   Path
	Slices []Slice
	// Deadline is the owner's [HelloReply.Clock] from which on it refuses a write.
	Deadline time.Duration
}

// A Slice is a range of one of a ticket's parts.
type Slice struct {
	Offset uint64
	Part   uint32
	Length uint32
}

// On the wire the ticket's text follows the header, and the slices follow that.
type chainHeader struct {
	Holder, Generation          uint64
	Deadline                    time.Duration
	Index, TicketLength, Slices uint16
}

var errChain = errors.New("a malformed list of slices")

// Append encodes the chain.
func (c *Chain) Append(data []byte) []byte {
	header := chainHeader{
		Holder: c.Path.ID, Generation: c.Path.Generation, Deadline: c.Deadline, Index: uint16(c.Path.Index),
		TicketLength: uint16(len(c.Path.Ticket)), Slices: uint16(len(c.Slices)),
	}
	// Append fails only for a type whose size isn't fixed.
	data, _ = binary.Append(data, binary.BigEndian, &header)
	data = append(data, c.Path.Ticket...)
	data, _ = binary.Append(data, binary.BigEndian, c.Slices)
	return data
}

// Size returns the bytes in all its slices.
func (c *Chain) Size() (size int) {
	for _, slice := range c.Slices {
		size += int(slice.Length)
	}
	return size
}

// ParseChain reads what Append wrote, and returns what follows it.
func ParseChain(data []byte) (c Chain, rest []byte, err error) {
	var header chainHeader
	n, err := binary.Decode(data, binary.BigEndian, &header)
	if err != nil || header.Slices > MaxChainSlices || int(header.TicketLength) > len(data)-n {
		return Chain{}, nil, errChain
	}
	data = data[n:]
	holder := Holder{Ticket: string(data[:header.TicketLength]), ID: header.Holder}
	data = data[header.TicketLength:]

	c.Path = Path{Holder: holder, Index: int(header.Index), Generation: header.Generation}
	c.Deadline = header.Deadline
	c.Slices = make([]Slice, header.Slices)
	n, err = binary.Decode(data, binary.BigEndian, c.Slices)
	if err != nil || c.Size() > MaxChainBytes {
		return Chain{}, nil, errChain
	}
	return c, data[n:], nil
}
