package abi

// The mlx5 driver's own object, its methods and their attributes.
const (
	MLX5ObjectUAR        = 0x1008
	MLX5MethodUARAlloc   = 0x1000
	MLX5MethodUARDestroy = 0x1001

	MLX5AttrUARHandle     = 0x1000 // of both methods
	MLX5AttrUARType       = 0x1001
	MLX5AttrUARMmapOffset = 0x1002
	MLX5AttrUARMmapLength = 0x1003
	MLX5AttrUARPageID     = 0x1004

	// MLX5AttrCreateCQUARIndex carries a page id of more than 16 bits. Linux
	// 6.1 lacks it.
	MLX5AttrCreateCQUARIndex = 0x1002
)

// Values in the mlx5 driver's requests and replies.
const (
	MLX5UARBlueFlame = 0
	MLX5UARNonCached = 1

	MLX5LibCap4KUAR  = 1 << 0
	MLX5LibCapDynUAR = 1 << 1

	MLX5InlineModeNone = 1
	MLX5InlineModeL2   = 2

	MLX5CQFlagUARPageIndex = 1 << 1
	MLX5QPFlagScatterCQE   = 1 << 1
	MLX5QPFlagUARPageIndex = 1 << 10

	// MLX5NoUserIndex is the user index of every queue pair under CQE version 0.
	MLX5NoUserIndex = 0xffffff
)

// MLX5AllocContext is the driver's part of MethodGetContext.
type MLX5AllocContext struct {
	TotalNumBFRegs      uint32
	NumLowLatencyBFRegs uint32
	Flags               uint32
	CompMask            uint32
	MaxCQEVersion       uint8
	_                   [7]byte
	LibCaps             uint64
}

// MLX5AllocContextResp answers MLX5AllocContext.
type MLX5AllocContextResp struct {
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

// MLX5CreateCQ is the driver's part of MethodCQCreate.
type MLX5CreateCQ struct {
	BufAddr, DBAddr uint64
	CQESize         uint32
	CQECompEn       uint8
	_               uint8
	Flags           uint16
	UARPageIndex    uint16
	_               [6]byte
}

// MLX5CreateCQResp answers MLX5CreateCQ.
type MLX5CreateCQResp struct {
	CQN uint32
	_   uint32
}

// MLX5ResizeCQ is the driver's part of CmdResizeCQ.
type MLX5ResizeCQ struct {
	BufAddr uint64
	CQESize uint16
	_       [6]byte
}

// MLX5CreateSRQ is the driver's part of MethodSRQCreate.
type MLX5CreateSRQ struct {
	BufAddr, DBAddr uint64
	Flags           uint32
	_               uint32
	UIdx            uint32
	_               uint32
}

// MLX5CreateSRQResp answers MLX5CreateSRQ.
type MLX5CreateSRQResp struct {
	SRQN uint32
	_    uint32
}

// MLX5CreateQP is the driver's part of MethodQPCreate.
type MLX5CreateQP struct {
	BufAddr, DBAddr uint64
	SQWQECount      uint32 // in blocks
	RQWQECount      uint32
	RQWQEShift      uint32
	Flags           uint32
	UIdx            uint32
	BFRegIndex      uint32 // a page id, under MLX5QPFlagUARPageIndex
	SQBufAddr       uint64 // of a raw packet queue pair only
	_               [8]byte
}

// MLX5CreateQPResp answers MLX5CreateQP.
type MLX5CreateQPResp struct {
	BFRegIndex uint32
	_          [36]byte
}

// MLX5CreateFlow is the driver's part of ExCmdCreateFlow.
type MLX5CreateFlow struct {
	NCountersData uint32
	_             uint32
}

// MLX5CreateAHResp is the driver's part of the reply to CmdCreateAH.
type MLX5CreateAHResp struct {
	ResponseLength uint32
	DMAC           [6]byte
	_              [6]byte
}
