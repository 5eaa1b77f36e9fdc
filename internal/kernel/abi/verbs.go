package abi

// Queue pair types.
const (
	QPTRC        = 2
	QPTUC        = 3
	QPTUD        = 4
	QPTRawPacket = 8
	QPTXRCIni    = 9
	QPTXRCTgt    = 10
)

// Queue pair states.
const (
	QPSReset = iota
	QPSInit
	QPSRTR
	QPSRTS
	QPSSQD
	QPSSQE
	QPSErr
)

// Bits of requests and replies.
const (
	QPState             = 1 << 0 // in ModifyQP.AttrMask
	QPCreateSQSigAll    = 1 << 12
	SRQMaxWR            = 1 << 0 // in ModifySRQ.AttrMask
	SRQLimit            = 1 << 1
	ReregMRChangeAccess = 1 << 2
	QPFGRHRequired      = 1 << 0 // in QueryPortResp.Flags
	SendInline          = 1 << 3
)

// Remote access flags.
const (
	AccessRemoteWrite  = 1 << 1
	AccessRemoteRead   = 1 << 2
	AccessRemoteAtomic = 1 << 3
)

// Opcodes of send requests.
const (
	WRRDMAWrite = iota
	WRRDMAWriteWithImm
	WRSend
	WRSendWithImm
	WRRDMARead
	WRAtomicCmpAndSwp
	WRAtomicFetchAndAdd
	WRLocalInv
	WRBindMW
	WRSendWithInv
)

// WCRecvRDMAWithImm is the opcode of a receive that a write completed.
const WCRecvRDMAWithImm = 129

// ResponseOnly is the request of the commands that take no arguments.
type ResponseOnly struct{ Response uint64 }

// QueryDeviceResp answers CmdQueryDevice.
type QueryDeviceResp struct {
	FWVer                 uint64
	NodeGUID              [8]byte
	SysImageGUID          [8]byte
	MaxMRSize             uint64
	PageSizeCap           uint64
	VendorID              uint32
	VendorPartID          uint32
	HWVer                 uint32
	MaxQP                 uint32
	MaxQPWR               uint32
	DeviceCapFlags        uint32
	MaxSGE                uint32
	MaxSGERd              uint32
	MaxCQ                 uint32
	MaxCQE                uint32
	MaxMR                 uint32
	MaxPD                 uint32
	MaxQPRdAtom           uint32
	_                     [2]uint32
	MaxQPInitRdAtom       uint32
	_                     uint32
	AtomicCap             uint32
	_                     [2]uint32
	MaxMW                 uint32
	_                     [2]uint32
	MaxMcastGrp           uint32
	MaxMcastQPAttach      uint32
	MaxTotalMcastQPAttach uint32
	MaxAH                 uint32
	_                     [2]uint32
	MaxSRQ                uint32
	MaxSRQWR              uint32
	MaxSRQSGE             uint32
	MaxPKeys              uint16
	LocalCAAckDelay       uint8
	PhysPortCnt           uint8
	_                     [4]byte
}

// QueryPortResp answers MethodQueryPort.
type QueryPortResp struct {
	PortCapFlags  uint32
	MaxMsgSz      uint32
	BadPKeyCntr   uint32
	QKeyViolCntr  uint32
	GIDTblLen     uint32
	PKeyTblLen    uint16
	LID           uint16
	SMLID         uint16
	State         uint8
	MaxMTU        uint8
	ActiveMTU     uint8
	LMC           uint8
	MaxVLNum      uint8
	SMSL          uint8
	SubnetTimeout uint8
	InitTypeReply uint8
	ActiveWidth   uint8
	ActiveSpeed   uint8
	PhysState     uint8
	LinkLayer     uint8
	Flags         uint8
	_             uint8
}

// QueryPortRespEx is the whole reply of MethodQueryPort.
type QueryPortRespEx struct {
	LegacyResp    QueryPortResp
	PortCapFlags2 uint16
	_             [6]byte
}

// GIDEntry is one used slot of a GID table.
type GIDEntry struct {
	GID           [16]byte
	GIDIndex      uint32
	PortNum       uint32
	GIDType       uint32
	NetdevIfindex uint32
}

// RegMR is the request of CmdRegMR.
type RegMR struct {
	Response    uint64
	Start       uint64
	Length      uint64
	HCAVA       uint64
	PDHandle    uint32
	AccessFlags uint32
}

// RegMRResp answers CmdRegMR.
type RegMRResp struct{ MRHandle, LKey, RKey uint32 }

// ReregMR is the request of CmdReregMR.
type ReregMR struct {
	Response    uint64
	MRHandle    uint32
	Flags       uint32
	Start       uint64
	Length      uint64
	HCAVA       uint64
	PDHandle    uint32
	AccessFlags uint32
}

// ReregMRResp answers CmdReregMR.
type ReregMRResp struct{ LKey, RKey uint32 }

// AllocMW is the request of CmdAllocMW.
type AllocMW struct {
	Response uint64
	PDHandle uint32
	MWType   uint8
	_        [3]byte
}

// AllocMWResp answers CmdAllocMW.
type AllocMWResp struct{ MWHandle, RKey uint32 }

// ResizeCQ is the request of CmdResizeCQ.
type ResizeCQ struct {
	Response uint64
	CQHandle uint32
	CQE      uint32
}

// ResizeCQResp answers CmdResizeCQ.
type ResizeCQResp struct {
	CQE uint32
	_   uint32
}

// ReqNotifyCQ is the request of CmdReqNotifyCQ.
type ReqNotifyCQ struct{ CQHandle, SolicitedOnly uint32 }

// DestroyCQResp answers MethodCQDestroy.
type DestroyCQResp struct{ CompEventsReported, AsyncEventsReported uint32 }

// CompEventDesc is what a read of a completion channel gives.
type CompEventDesc struct{ CQHandle uint64 }

// AsyncEventDesc is what a read of an async event file gives. Element is the
// object's user handle, or a port number.
type AsyncEventDesc struct {
	Element   uint64
	EventType uint32
	_         uint32
}

// WC is a completion.
type WC struct {
	WRID         uint64
	Status       uint32
	Opcode       uint32
	VendorErr    uint32
	ByteLen      uint32
	Ex           [4]byte // big-endian immediate data, or a key in host order
	QPNum        uint32
	SrcQP        uint32
	WCFlags      uint32
	PKeyIndex    uint16
	SLID         uint16
	SL           uint8
	DLIDPathBits uint8
	PortNum      uint8
	_            uint8
}

// GlobalRoute is the routed part of an AHAttr.
type GlobalRoute struct {
	DGID         [16]byte
	FlowLabel    uint32
	SGIDIndex    uint8
	HopLimit     uint8
	TrafficClass uint8
	_            uint8
}

// AHAttr is a path, as CmdCreateAH and the connection manager lay it out.
type AHAttr struct {
	GRH         GlobalRoute
	DLID        uint16
	SL          uint8
	SrcPathBits uint8
	StaticRate  uint8
	IsGlobal    uint8
	PortNum     uint8
	_           uint8
}

// CreateAH is the request of CmdCreateAH.
type CreateAH struct {
	Response   uint64
	UserHandle uint64
	PDHandle   uint32
	_          uint32
	Attr       AHAttr
}

// Mcast is the request of CmdAttachMcast and CmdDetachMcast.
type Mcast struct {
	GID      [16]byte
	QPHandle uint32
	MLID     uint16
	_        uint16
}

// ModifySRQ is the request of CmdModifySRQ.
type ModifySRQ struct{ SRQHandle, AttrMask, MaxWR, SRQLimit uint32 }

// QuerySRQ is the request of CmdQuerySRQ.
type QuerySRQ struct {
	Response  uint64
	SRQHandle uint32
	_         uint32
}

// QuerySRQResp answers CmdQuerySRQ.
type QuerySRQResp struct {
	MaxWR, MaxSGE, SRQLimit uint32
	_                       uint32
}
