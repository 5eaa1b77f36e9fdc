package frame

// A Service is a kind of transport: the top three bits of a packet's opcode.
type Service uint8

// The services.
const (
	RC  Service = 0
	UC  Service = 1
	UD  Service = 3
	XRC Service = 5
)

// An Op is the rest of the opcode.
type Op uint8

// The operations, as the InfiniBand specification numbers them.
const (
	SendFirst Op = iota
	SendMiddle
	SendLast
	SendLastImm
	SendOnly
	SendOnlyImm
	WriteFirst
	WriteMiddle
	WriteLast
	WriteLastImm
	WriteOnly
	WriteOnlyImm
	ReadRequest
	ReadFirst
	ReadMiddle
	ReadLast
	ReadOnly
	Ack
	AtomicAck
	CompareSwap
	FetchAdd
	_
	SendLastInvalidate
	SendOnlyInvalidate
)

// Traits say what an operation is, and which headers its packet has.
type Traits uint16

// The traits.
const (
	Send Traits = 1 << iota
	Write
	Read
	Atomic
	Response
	First
	Last
	Imm
	Invalidate
	hasRemote
	hasAck

	Only = First | Last
)

var traits = [32]Traits{
	SendFirst:          Send | First,
	SendMiddle:         Send,
	SendLast:           Send | Last,
	SendLastImm:        Send | Last | Imm,
	SendOnly:           Send | Only,
	SendOnlyImm:        Send | Only | Imm,
	WriteFirst:         Write | First | hasRemote,
	WriteMiddle:        Write,
	WriteLast:          Write | Last,
	WriteLastImm:       Write | Last | Imm,
	WriteOnly:          Write | Only | hasRemote,
	WriteOnlyImm:       Write | Only | Imm | hasRemote,
	ReadRequest:        Read | Only | hasRemote,
	ReadFirst:          Response | Read | First | hasAck,
	ReadMiddle:         Response | Read,
	ReadLast:           Response | Read | Last | hasAck,
	ReadOnly:           Response | Read | Only | hasAck,
	Ack:                Response | hasAck,
	AtomicAck:          Response | Atomic | hasAck,
	CompareSwap:        Atomic | Only,
	FetchAdd:           Atomic | Only,
	SendLastInvalidate: Send | Last | Invalidate,
	SendOnlyInvalidate: Send | Only | Invalidate,
}

// Is reports whether op has any of the traits.
func (op Op) Is(t Traits) bool { return traits[op%32]&t != 0 }

// OpOf returns the operation for one packet of a message, which is a Send, a
// Write or a Read's Response. Only the last packet has Imm or Invalidate.
func OpOf(message Traits, first, last bool) Op {
	if first {
		message |= First
	}
	if last {
		message |= Last
	} else {
		message &^= Imm | Invalidate
	}
	for op, t := range traits {
		if t&^(hasRemote|hasAck) == message {
			return Op(op)
		}
	}
	panic("frame: no operation has these traits")
}

// The syndromes of an acknowledgement.
const (
	Acknowledged      = 0x1f // with no count of credits
	NotReady          = 0x20 // with the code of a delay in the low five bits
	NakSequence       = 0x60
	NakInvalidRequest = 0x61
	NakAccess         = 0x62
	NakOperation      = 0x63
)
