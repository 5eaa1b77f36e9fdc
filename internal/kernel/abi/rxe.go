package abi

// RXEMapInfo says where a ring is mapped from on the command file. It is the
// driver's whole reply for a CQ.
type RXEMapInfo struct {
	Offset uint64
	Size   uint32
	_      uint32
}

// RXECreateQPResp is the driver's reply for a queue pair.
type RXECreateQPResp struct{ RQMI, SQMI RXEMapInfo }

// RXECreateSRQResp is the driver's reply for a shared receive queue.
type RXECreateSRQResp struct {
	MI     RXEMapInfo
	SRQNum uint32
	_      uint32
}

// RXEModifySRQ tells the driver where to store the resized ring's RXEMapInfo.
type RXEModifySRQ struct{ MmapInfoAddr uint64 }

// RXECreateAHResp is the driver's reply for an address handle.
type RXECreateAHResp struct {
	AHNum uint32
	_     uint32
}

// RXEQueue starts a ring, and the slots follow it.
type RXEQueue struct {
	Log2ElemSize  uint32
	IndexMask     uint32
	_             [30]uint32
	ProducerIndex uint32
	_             [31]uint32
	ConsumerIndex uint32
	_             [31]uint32
}

// RXEDMA describes a slot's data. SGEs or inline bytes follow it.
type RXEDMA struct {
	Length    uint32
	Resid     uint32
	CurSGE    uint32
	NumSGE    uint32
	SGEOffset uint32
	_         uint32
}

// RXESGE is one entry of a scatter or gather list.
type RXESGE struct {
	Addr   uint64
	Length uint32
	LKey   uint32
}

// RXESendWR is the request in a send slot. WR holds one of RXERDMA, RXEAtomic,
// RXEUD and RXEBind.
type RXESendWR struct {
	WRID      uint64
	_         uint32
	Opcode    uint32
	SendFlags uint32
	Ex        [4]byte // big-endian immediate data, or a key in host order
	WR        [120]byte
}

// RXESendWQE is a send slot.
type RXESendWQE struct {
	WR     RXESendWR
	Status uint32
	State  uint32
	IOVA   uint64
	_      [6]uint32
	DMA    RXEDMA
}

// RXERecvWQE is a receive slot.
type RXERecvWQE struct {
	WRID uint64
	_    [2]uint32
	DMA  RXEDMA
}

// RXERDMA holds the arguments of a read or write.
type RXERDMA struct {
	RemoteAddr uint64
	RKey       uint32
	_          uint32
}

// RXEAtomic holds the arguments of an atomic.
type RXEAtomic struct {
	RemoteAddr uint64
	CompareAdd uint64
	Swap       uint64
	RKey       uint32
	_          uint32
}

// RXEUD holds the destination of a datagram.
type RXEUD struct {
	RemoteQPN  uint32
	RemoteQKey uint32
	PKeyIndex  uint16
	_          uint16
	AHNum      uint32
	_          [104]byte
}

// RXEBind holds the arguments of a window bind.
type RXEBind struct {
	Addr   uint64
	Length uint64
	MRLKey uint32
	MWRKey uint32
	RKey   uint32
	Access uint32
}

// RXEWithInvalidate is the completion flag of a send that revoked a key. rxe
// gives the kernel's own number, which no header for user space has, and which
// libibverbs uses for another flag.
const RXEWithInvalidate = 1 << 2
