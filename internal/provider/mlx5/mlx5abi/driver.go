// Package mlx5abi holds the layouts and numbers of the mlx5 driver and its cards.
// Names follow the C headers, against which the tests hold them.
package mlx5abi

// The mlx5 driver's own object, its methods and their attributes.
const (
	ObjectUAR        = 0x1008
	MethodUARAlloc   = 0x1000
	MethodUARDestroy = 0x1001

	AttrUARHandle     = 0x1000 // of both methods
	AttrUARType       = 0x1001
	AttrUARMmapOffset = 0x1002
	AttrUARMmapLength = 0x1003
	AttrUARPageID     = 0x1004

	// AttrCreateCQUARIndex carries a page id of more than 16 bits. Linux
	// 6.1 lacks it.
	AttrCreateCQUARIndex = 0x1002
)

// Values in the mlx5 driver's requests and replies.
const (
	UARBlueFlame = 0
	UARNonCached = 1

	LibCap4KUAR  = 1 << 0
	LibCapDynUAR = 1 << 1

	InlineModeNone = 1
	InlineModeL2   = 2

	CQFlagUARPageIndex = 1 << 1
	QPFlagScatterCQE   = 1 << 1
	QPFlagUARPageIndex = 1 << 10

	// NoUserIndex is the user index of every queue pair under CQE version 0.
	NoUserIndex = 0xffffff
)

// AllocContext is the driver's part of MethodGetContext.
type AllocContext struct {
	TotalNumBFRegs      uint32
	NumLowLatencyBFRegs uint32
	Flags               uint32
	CompMask            uint32
	MaxCQEVersion       uint8
	_                   [7]byte
	LibCaps             uint64
}

// AllocContextResp answers AllocContext.
type AllocContextResp struct {
	QPTabSize      uint32
	BFRegSize      uint32 // 0 without write combining
	TotBFRegs      uint32 // 0 if UARs are dynamic
	CacheLineSize  uint32
	MaxSQDescSz    uint16
	MaxRQDescSz    uint16
	MaxSendWQEBB   uint32
	MaxRecvWR      uint32
	MaxSRQRecvWR   uint32
	NumPorts       uint16
	_              [6]byte
	ResponseLength uint32
	CQEVersion     uint8
	CmdsSuppUHW    uint8
	EthMinInline   uint8
	_              [9]byte
	LogUARSize     uint32
	NumUARsPerPage uint32
	_              [8]byte
}

// CreateCQ is the driver's part of MethodCQCreate.
type CreateCQ struct {
	BufAddr, DBAddr uint64
	CQESize         uint32
	CQECompEn       uint8
	_               uint8
	Flags           uint16
	UARPageIndex    uint16
	_               [6]byte
}

// CreateCQResp answers CreateCQ.
type CreateCQResp struct {
	CQN uint32
	_   uint32
}

// ResizeCQ is the driver's part of CmdResizeCQ.
type ResizeCQ struct {
	BufAddr uint64
	CQESize uint16
	_       [6]byte
}

// CreateSRQ is the driver's part of MethodSRQCreate.
type CreateSRQ struct {
	BufAddr, DBAddr uint64
	Flags           uint32
	_               uint32
	UIdx            uint32
	_               uint32
}

// CreateSRQResp answers CreateSRQ.
type CreateSRQResp struct {
	SRQN uint32
	_    uint32
}

// CreateQP is the driver's part of MethodQPCreate.
type CreateQP struct {
	BufAddr, DBAddr uint64
	SQWQECount      uint32 // in blocks
	RQWQECount      uint32
	RQWQEShift      uint32
	Flags           uint32
	UIdx            uint32
	BFRegIndex      uint32 // a page id, under QPFlagUARPageIndex
	SQBufAddr       uint64 // of a raw packet queue pair only
	_               [8]byte
}

// CreateQPResp answers CreateQP.
type CreateQPResp struct {
	BFRegIndex uint32
	_          [36]byte
}

// CreateFlow is the driver's part of ExCmdCreateFlow.
type CreateFlow struct {
	NCountersData uint32
	_             uint32
}

// CreateAHResp is the driver's part of the reply to CmdCreateAH.
type CreateAHResp struct {
	ResponseLength uint32
	DMAC           [6]byte
	_              [6]byte
}
