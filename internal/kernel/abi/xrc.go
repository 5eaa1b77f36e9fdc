package abi

// DeviceXRC is a bit of QueryDeviceResp.DeviceCapFlags.
const DeviceXRC = 1 << 20

// Types of shared receive queue.
const (
	SRQTBasic = 0
	SRQTXRC   = 1
)

// OpenXRCD is the request of CmdOpenXRCD.
type OpenXRCD struct {
	Response uint64
	FD       uint32
	OFlags   uint32
}

// OpenQP is the request of CmdOpenQP. Its PDHandle names an XRC domain.
type OpenQP struct {
	Response   uint64
	UserHandle uint64
	PDHandle   uint32
	QPN        uint32
	QPType     uint8
	_          [7]byte
}

// CreateQPResp answers CmdOpenQP.
type CreateQPResp struct {
	QPHandle uint32
	_        [7]uint32
}
