package wire

import (
	"encoding/binary"
	"fmt"
)

// Kind says which request carries a Message.
type Kind uint8

// The kinds of message.
const (
	// Data is an RDMA Write with immediate data.
	Data Kind = iota
	// SilentData is a plain RDMA Write. It needs no receive, so it goes out
	// even if the peer's process is stopped. The next Control counts it.
	SilentData
	// Control is a Send of ControlSize bytes.
	Control
)

// Flags are what a message says besides numbers. Data carries only Blocked.
type Flags uint8

// The flags.
const (
	Finished Flags = 1 << iota // no data follows
	Closed                     // the sender reads no more
	Switched                   // later data goes to the ring that was offered
	Blocked                    // the sender has filled the ring

	endings = Finished | Closed
)

// Message is what one end tells the other.
type Message struct {
	Kind  Kind
	Flags Flags
	// Length counts the stream's bytes that the message carries or, in a
	// Control, that SilentData has carried since the last message.
	Length  uint32
	Credits uint8  // receives that the sender has posted again
	Freed   uint32 // bytes that the sender has read since its last message
	Offer   Ring   // in a Control: a ring to switch to, unless its Size is 0
}

// The immediate data of Data.
const (
	blockedBit  = 1 << 31
	creditShift = 24
	creditMask  = 1<<7 - 1
	maxFreed    = 1<<creditShift - 1
)

// Imm returns the immediate data of a message of the kind Data.
func (m *Message) Imm() uint32 {
	imm := uint32(m.Credits)<<creditShift | m.Freed
	if m.Flags&Blocked != 0 {
		imm |= blockedBit
	}
	return imm
}

// ParseData reads the completion of a Write with immediate data.
func ParseData(length, imm uint32) Message {
	m := Message{Kind: Data, Length: length, Credits: uint8(imm >> creditShift & creditMask), Freed: imm & maxFreed}
	if imm&blockedBit != 0 {
		m.Flags = Blocked
	}
	return m
}

// ControlSize is the size of a Control.
const ControlSize = 12 + ringSize

// AppendControl appends a message of the kind Control.
func (m *Message) AppendControl(data []byte) []byte {
	data = append(data, byte(m.Flags), m.Credits, 0, 0)
	data = binary.BigEndian.AppendUint32(data, m.Freed)
	data = binary.BigEndian.AppendUint32(data, m.Length)
	return m.Offer.appendTo(data)
}

// ParseControl reads what a Send delivered.
func ParseControl(data []byte) (Message, error) {
	if len(data) != ControlSize {
		return Message{}, fmt.Errorf("%w: the peer sent a control message of %d bytes, not %d", ErrProtocol, len(data), ControlSize)
	}
	return Message{
		Kind: Control, Flags: Flags(data[0]), Credits: data[1],
		Freed: binary.BigEndian.Uint32(data[4:]), Length: binary.BigEndian.Uint32(data[8:]), Offer: parseRing(data[12:]),
	}, nil
}
