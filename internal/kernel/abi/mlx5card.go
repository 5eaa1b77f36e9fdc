package abi

import "encoding/binary"

// This file holds what an mlx5 card reads and writes, which is big-endian.

// BE16 is a big-endian field.
type BE16 [2]byte

// Get returns the field's value.
func (f *BE16) Get() uint16 { return binary.BigEndian.Uint16(f[:]) }

// Set changes it.
func (f *BE16) Set(value uint16) { binary.BigEndian.PutUint16(f[:], value) }

// BE32 is a big-endian field.
type BE32 [4]byte

// Get returns the field's value.
func (f *BE32) Get() uint32 { return binary.BigEndian.Uint32(f[:]) }

// Set changes it.
func (f *BE32) Set(value uint32) { binary.BigEndian.PutUint32(f[:], value) }

// BE64 is a big-endian field.
type BE64 [8]byte

// Get returns the field's value.
func (f *BE64) Get() uint64 { return binary.BigEndian.Uint64(f[:]) }

// The layout of a UAR, the card's page of doorbell registers.
const (
	MLX5UARSize       = 4096
	MLX5CQDoorbell    = 0x20
	MLX5SendDoorbells = 0x800
	// MLX5RegistersPerUAR counts the send registers that programs may use.
	// The kernel numbers them as if there were MLX5RegisterSlots.
	MLX5RegistersPerUAR = 2
	MLX5RegisterSlots   = 4
)

// The words of a doorbell record.
const (
	MLX5RecordRecv     = 0 // of a queue pair or an SRQ
	MLX5RecordSend     = 1
	MLX5RecordConsumer = 0 // of a CQ
	MLX5RecordArm      = 1

	MLX5ArmSolicited     = 1 << 24
	MLX5ArmSequenceShift = 28
)

// Sizes and bits of a work queue entry (WQE).
const (
	MLX5BlockSize   = 64 // a send WQE takes whole blocks
	MLX5SegmentSize = 16 // and gives its size in these

	MLX5CtrlSolicited = 1 << 1
	MLX5CtrlSignaled  = 2 << 2
	MLX5CtrlFence     = 4 << 5

	MLX5InlineSeg   = 1 << 31 // in MLX5DataSeg.ByteCount
	MLX5ExtendedAV  = 1 << 31 // in MLX5AV.DQPDCT
	MLX5AVHasGRH    = 1 << 30 // in MLX5AV.GRHGIDFl
	MLX5InvalidLKey = 0x100   // ends a short receive list

	MLX5EthChecksums    = 1<<6 | 1<<7 // in MLX5EthSeg.CSFlags
	MLX5EthInlineHeader = 18          // the bytes that MLX5InlineModeL2 wants in the WQE
)

// Opcodes of send WQEs.
const (
	MLX5OpSendInval    = 0x01
	MLX5OpRDMAWrite    = 0x08
	MLX5OpRDMAWriteImm = 0x09
	MLX5OpSend         = 0x0a
	MLX5OpSendImm      = 0x0b
	MLX5OpRDMARead     = 0x10
	MLX5OpAtomicCS     = 0x11
	MLX5OpAtomicFA     = 0x12
)

// MLX5CtrlSeg starts a send WQE.
type MLX5CtrlSeg struct {
	OpmodIdxOpcode BE32 // 8, 16 and 8 bits
	QPNDS          BE32 // 24 bits, and the size in segments
	_              [3]byte
	FmCeSe         uint8
	Imm            BE32
}

// MLX5RaddrSeg names remote memory.
type MLX5RaddrSeg struct {
	RAddr BE64
	RKey  BE32
	_     [4]byte
}

// MLX5AtomicSeg holds the arguments of an atomic.
type MLX5AtomicSeg struct{ SwapAdd, Compare BE64 }

// MLX5DataSeg names local memory. A ByteCount of 0 means 2 GiB.
type MLX5DataSeg struct {
	ByteCount, LKey BE32
	Addr            BE64
}

// MLX5AV is the address vector of a UD send.
type MLX5AV struct {
	Key        [2]BE32 // the first is the Q_Key
	DQPDCT     BE32
	StatRateSL uint8
	FlMLID     uint8
	RLID       BE16 // on RoCE v2, the UDP source port
	_          [4]byte
	RMAC       [6]byte
	TClass     uint8
	HopLimit   uint8
	GRHGIDFl   BE32
	RGID       [16]byte
}

// MLX5EthSeg follows the control segment of a raw packet. Without an inline
// header it ends before InlineHdr.
type MLX5EthSeg struct {
	_              [4]byte
	CSFlags        uint8
	_              [7]byte
	InlineHdrSz    BE16
	InlineHdrStart [2]byte
	InlineHdr      [16]byte
}

// MLX5SRQNextSeg starts a slot of an SRQ, and links it to the next.
type MLX5SRQNextSeg struct {
	_            [2]byte
	NextWQEIndex BE16
	_            [12]byte
}

// Kinds of completion queue entry (CQE), the high half of MLX5CQE.OpOwn.
const (
	MLX5CQEReq         = 0
	MLX5CQERespWrImm   = 1
	MLX5CQERespSend    = 2
	MLX5CQERespSendImm = 3
	MLX5CQERespSendInv = 4
	MLX5CQEResizeCQ    = 5
	MLX5CQEReqErr      = 13
	MLX5CQERespErr     = 14
	MLX5CQEInvalid     = 15
)

// The size and bits of a CQE.
const (
	MLX5CQESize      = 64
	MLX5CQEOwner     = 1 << 0 // in OpOwn
	MLX5CQEScatter32 = 1 << 2
	MLX5CQEL3OK      = 1 << 1 // in HdsIPExt
	MLX5CQEL4OK      = 1 << 2
	MLX5CQEL3IPv4    = 2 // in bits 2 and 3 of L4HdrTypeEtc
)

// Syndromes of a failed CQE.
const (
	MLX5SyndromeLocalLength    = 0x01
	MLX5SyndromeLocalQPOp      = 0x02
	MLX5SyndromeLocalProt      = 0x04
	MLX5SyndromeFlush          = 0x05
	MLX5SyndromeMWBind         = 0x06
	MLX5SyndromeBadResp        = 0x10
	MLX5SyndromeLocalAccess    = 0x11
	MLX5SyndromeRemoteInvalReq = 0x12
	MLX5SyndromeRemoteAccess   = 0x13
	MLX5SyndromeRemoteOp       = 0x14
	MLX5SyndromeRetryExc       = 0x15
	MLX5SyndromeRNRRetryExc    = 0x16
	MLX5SyndromeRemoteAborted  = 0x22

	// MLX5VendorSyndromePageFault goes with MLX5SyndromeRemoteAborted, when a
	// shared receive names on-demand memory that isn't present.
	MLX5VendorSyndromePageFault = 0x93
)

// MLX5CQE is a CQE.
type MLX5CQE struct {
	_            [17]byte
	MLPath       uint8
	_            [4]byte
	SLID         BE16
	FlagsRQPN    BE32 // 2 bits unused, 2 for the GRH, 4 for the SL, and the sender
	HdsIPExt     uint8
	L4HdrTypeEtc uint8
	_            [2]byte
	SRQNUIdx     BE32
	ImmInvalPKey BE32
	_            [4]byte
	ByteCnt      BE32
	_            [8]byte
	SopDropQPN   BE32 // a send's opcode, and the QPN
	WQECounter   BE16
	_            uint8
	OpOwn        uint8
}

// MLX5ErrCQE holds what a failed CQE adds to MLX5CQE.
type MLX5ErrCQE struct {
	_             [54]byte
	VendorErrSynd uint8
	Syndrome      uint8
	_             [8]byte
}
