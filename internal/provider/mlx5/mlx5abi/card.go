package mlx5abi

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

// Set changes it.
func (f *BE64) Set(value uint64) { binary.BigEndian.PutUint64(f[:], value) }

// The layout of a UAR, the card's page of doorbell registers.
const (
	UARSize       = 4096
	CQDoorbell    = 0x20
	SendDoorbells = 0x800
	// RegistersPerUAR counts the send registers that programs may use.
	// The kernel numbers them as if there were RegisterSlots.
	RegistersPerUAR = 2
	RegisterSlots   = 4
)

// The words of a doorbell record.
const (
	RecordRecv     = 0 // of a queue pair or an SRQ
	RecordSend     = 1
	RecordConsumer = 0 // of a CQ
	RecordArm      = 1

	ArmSolicited     = 1 << 24
	ArmSequenceShift = 28
)

// Sizes and bits of a work queue entry (WQE).
const (
	BlockSize   = 64 // a send WQE takes whole blocks
	SegmentSize = 16 // and gives its size in these

	CtrlSolicited = 1 << 1
	CtrlSignaled  = 2 << 2
	CtrlFence     = 4 << 5

	InlineSeg   = 1 << 31 // in DataSeg.ByteCount
	ExtendedAV  = 1 << 31 // in AV.DQPDCT
	AVHasGRH    = 1 << 30 // in AV.GRHGIDFl
	InvalidLKey = 0x100   // ends a short receive list

	EthChecksums    = 1<<6 | 1<<7 // in EthSeg.CSFlags
	EthInlineHeader = 18          // the bytes that InlineModeL2 wants in the WQE
)

// Opcodes of send WQEs.
const (
	OpSendInval    = 0x01
	OpRDMAWrite    = 0x08
	OpRDMAWriteImm = 0x09
	OpSend         = 0x0a
	OpSendImm      = 0x0b
	OpRDMARead     = 0x10
	OpAtomicCS     = 0x11
	OpAtomicFA     = 0x12
)

// CtrlSeg starts a send WQE.
type CtrlSeg struct {
	OpmodIdxOpcode BE32 // 8, 16 and 8 bits
	QPNDS          BE32 // 24 bits, and the size in segments
	_              [3]byte
	FmCeSe         uint8
	Imm            BE32
}

// RaddrSeg names remote memory.
type RaddrSeg struct {
	RAddr BE64
	RKey  BE32
	_     [4]byte
}

// AtomicSeg holds the arguments of an atomic.
type AtomicSeg struct{ SwapAdd, Compare BE64 }

// DataSeg names local memory. A ByteCount of 0 means 2 GiB.
type DataSeg struct {
	ByteCount, LKey BE32
	Addr            BE64
}

// AV is the address vector of a UD send.
type AV struct {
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

// EthSeg follows the control segment of a raw packet. Without an inline
// header it ends before InlineHdr.
type EthSeg struct {
	_              [4]byte
	CSFlags        uint8
	_              [7]byte
	InlineHdrSz    BE16
	InlineHdrStart [2]byte
	InlineHdr      [16]byte
}

// SRQNextSeg starts a slot of an SRQ, and links it to the next.
type SRQNextSeg struct {
	_            [2]byte
	NextWQEIndex BE16
	_            [12]byte
}

// Kinds of completion queue entry (CQE), the high half of CQE.OpOwn.
const (
	CQEReq         = 0
	CQERespWrImm   = 1
	CQERespSend    = 2
	CQERespSendImm = 3
	CQERespSendInv = 4
	CQEResizeCQ    = 5
	CQEReqErr      = 13
	CQERespErr     = 14
	CQEInvalid     = 15
)

// The size and bits of a CQE.
const (
	CQESize   = 64
	CQEOwner  = 1 << 0 // in OpOwn
	CQEL3OK   = 1 << 1 // in HdsIPExt
	CQEL4OK   = 1 << 2
	CQEL3IPv4 = 2 // in bits 2 and 3 of L4HdrTypeEtc
)

// Syndromes of a failed CQE.
const (
	SyndromeLocalLength    = 0x01
	SyndromeLocalQPOp      = 0x02
	SyndromeLocalProt      = 0x04
	SyndromeFlush          = 0x05
	SyndromeMWBind         = 0x06
	SyndromeBadResp        = 0x10
	SyndromeLocalAccess    = 0x11
	SyndromeRemoteInvalReq = 0x12
	SyndromeRemoteAccess   = 0x13
	SyndromeRemoteOp       = 0x14
	SyndromeRetryExc       = 0x15
	SyndromeRNRRetryExc    = 0x16
	SyndromeRemoteAborted  = 0x22

	// VendorSyndromePageFault goes with SyndromeRemoteAborted, when a
	// shared receive names on-demand memory that isn't present.
	VendorSyndromePageFault = 0x93
)

// CQE is a CQE.
type CQE struct {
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

// ErrCQE holds what a failed CQE adds to CQE.
type ErrCQE struct {
	_             [54]byte
	VendorErrSynd uint8
	Syndrome      uint8
	_             [8]byte
}
