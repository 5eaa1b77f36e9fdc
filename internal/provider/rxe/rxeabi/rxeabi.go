// Package rxeabi holds the layouts of Soft-RoCE's replies and rings. Names follow
// the C header, against which the tests hold them.
package rxeabi

// MapInfo says where a ring is mapped from on the command file. It is the
// driver's whole reply for a CQ.
type MapInfo struct {
	Offset uint64
	Size   uint32
	_      uint32
}

// CreateQPResp is the driver's reply for a queue pair.
type CreateQPResp struct{ RQMI, SQMI MapInfo }

// CreateSRQResp is the driver's reply for a shared receive queue.
type CreateSRQResp struct {
	MI     MapInfo
	SRQNum uint32
	_      uint32
}

// ModifySRQ tells the driver where to store the resized ring's MapInfo.
type ModifySRQ struct{ MmapInfoAddr uint64 }

// CreateAHResp is the driver's reply for an address handle.
type CreateAHResp struct {
	AHNum uint32
	_     uint32
}

// Queue starts a ring, and the slots follow it.
type Queue struct {
	Log2ElemSize  uint32
	IndexMask     uint32
	_             [30]uint32
	ProducerIndex uint32
	_             [31]uint32
	ConsumerIndex uint32
	_             [31]uint32
}

// DMA describes a slot's data. SGEs or inline bytes follow it.
type DMA struct {
	Length    uint32
	Resid     uint32
	CurSGE    uint32
	NumSGE    uint32
	SGEOffset uint32
	_         uint32
}

// SGE is one entry of a scatter or gather list.
type SGE struct {
	Addr   uint64
	Length uint32
	LKey   uint32
}

// SendWR is the request in a send slot. WR holds one of RDMA, Atomic,
// UD and Bind.
type SendWR struct {
	WRID      uint64
	_         uint32
	Opcode    uint32
	SendFlags uint32
	Ex        [4]byte // big-endian immediate data, or a key in host order
	WR        [120]byte
}

// SendWQE is a send slot.
type SendWQE struct {
	WR     SendWR
	Status uint32
	State  uint32
	IOVA   uint64
	_      [6]uint32
	DMA    DMA
}

// RecvWQE is a receive slot.
type RecvWQE struct {
	WRID uint64
	_    [2]uint32
	DMA  DMA
}

// RDMA holds the arguments of a read or write.
type RDMA struct {
	RemoteAddr uint64
	RKey       uint32
	_          uint32
}

// Atomic holds the arguments of an atomic.
type Atomic struct {
	RemoteAddr uint64
	CompareAdd uint64
	Swap       uint64
	RKey       uint32
	_          uint32
}

// UD holds the destination of a datagram.
type UD struct {
	RemoteQPN  uint32
	RemoteQKey uint32
	PKeyIndex  uint16
	_          uint16
	AHNum      uint32
	_          [104]byte
}

// Bind holds the arguments of a window bind.
type Bind struct {
	Addr   uint64
	Length uint64
	MRLKey uint32
	MWRKey uint32
	RKey   uint32
	Access uint32
}

// WithInvalidate is the completion flag of a send that revoked a key. rxe
// gives the kernel's own number, which no header for user space has, and which
// libibverbs uses for another flag.
const WithInvalidate = 1 << 2
