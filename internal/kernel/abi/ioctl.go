package abi

// VerbsIoctl is the one request number of a uverbs device.
const VerbsIoctl = 0xc0181b01

// IoctlHdr starts a request, and NumAttrs of IoctlAttr follow it.
type IoctlHdr struct {
	Length   uint16
	ObjectID uint16
	MethodID uint16
	NumAttrs uint16
	_        uint64
	DriverID uint32
	_        uint32
}

// IoctlAttr is one argument. Data holds a handle, an input of up to 8 bytes,
// or the address of a longer input or of any output.
type IoctlAttr struct {
	AttrID uint16
	Len    uint16
	Flags  uint16
	_      uint16
	Data   uint64
}

// AttrMandatory makes a kernel that doesn't know the attribute refuse.
const AttrMandatory = 1

// Kernel driver ids.
const (
	DriverMLX5 = 1
	DriverRXE  = 14
)

// Objects.
const (
	ObjectDevice     = 0
	ObjectPD         = 1
	ObjectCQ         = 3
	ObjectQP         = 4
	ObjectSRQ        = 5
	ObjectAH         = 6
	ObjectMR         = 7
	ObjectMW         = 8
	ObjectFlow       = 9
	ObjectXRCD       = 10
	ObjectAsyncEvent = 16
)

// Methods, each of the object in its name; the first five of ObjectDevice.
const (
	MethodInvokeWrite     = 0
	MethodQueryPort       = 2
	MethodGetContext      = 3
	MethodQueryGIDTable   = 5
	MethodQueryGIDEntry   = 6
	MethodPDDestroy       = 0
	MethodCQCreate        = 0
	MethodCQDestroy       = 1
	MethodQPCreate        = 0
	MethodQPDestroy       = 1
	MethodSRQCreate       = 0
	MethodSRQDestroy      = 1
	MethodAHDestroy       = 0
	MethodMRDestroy       = 1
	MethodRegDMABufMR     = 4
	MethodMWDestroy       = 0
	MethodFlowDestroy     = 0
	MethodXRCDDestroy     = 0
	MethodAsyncEventAlloc = 0
)

// Attributes, by method.
const (
	AttrUHWIn  = 0x1000 // the driver's own request, in any method
	AttrUHWOut = 0x1001 // the driver's own reply

	AttrCoreIn   = 0
	AttrCoreOut  = 1
	AttrWriteCmd = 2

	AttrQueryPortPortNum = 0
	AttrQueryPortResp    = 1

	AttrGetContextNumCompVectors = 0
	AttrGetContextCoreSupport    = 1

	AttrQueryGIDTableEntrySize      = 0
	AttrQueryGIDTableRespEntries    = 2
	AttrQueryGIDTableRespNumEntries = 3

	AttrQueryGIDEntryPort      = 0
	AttrQueryGIDEntryGIDIndex  = 1
	AttrQueryGIDEntryFlags     = 2
	AttrQueryGIDEntryRespEntry = 3

	AttrAsyncEventAllocFDHandle = 0

	// Every destroy method numbers these two alike.
	AttrDestroyCQHandle = 0
	AttrDestroyCQResp   = 1

	AttrCreateCQHandle      = 0
	AttrCreateCQCQE         = 1
	AttrCreateCQUserHandle  = 2
	AttrCreateCQCompChannel = 3
	AttrCreateCQCompVector  = 4
	AttrCreateCQRespCQE     = 6
	AttrCreateCQEventFD     = 7

	AttrCreateQPHandle       = 0
	AttrCreateQPXRCDHandle   = 1
	AttrCreateQPPDHandle     = 2
	AttrCreateQPSRQHandle    = 3
	AttrCreateQPSendCQHandle = 4
	AttrCreateQPRecvCQHandle = 5
	AttrCreateQPUserHandle   = 7
	AttrCreateQPCap          = 8
	AttrCreateQPType         = 9
	AttrCreateQPFlags        = 10
	AttrCreateQPEventFD      = 12
	AttrCreateQPRespCap      = 13
	AttrCreateQPRespQPNum    = 14

	AttrCreateSRQHandle     = 0
	AttrCreateSRQPDHandle   = 1
	AttrCreateSRQXRCDHandle = 2
	AttrCreateSRQCQHandle   = 3
	AttrCreateSRQUserHandle = 4
	AttrCreateSRQMaxWR      = 5
	AttrCreateSRQMaxSGE     = 6
	AttrCreateSRQLimit      = 7
	AttrCreateSRQType       = 9
	AttrCreateSRQEventFD    = 10
	AttrCreateSRQRespMaxWR  = 11
	AttrCreateSRQRespMaxSGE = 12
	AttrCreateSRQRespSRQNum = 13

	AttrRegDMABufMRHandle      = 0
	AttrRegDMABufMRPDHandle    = 1
	AttrRegDMABufMROffset      = 2
	AttrRegDMABufMRLength      = 3
	AttrRegDMABufMRIOVA        = 4
	AttrRegDMABufMRFD          = 5
	AttrRegDMABufMRAccessFlags = 6
	AttrRegDMABufMRRespLKey    = 7
	AttrRegDMABufMRRespRKey    = 8
)

// Commands of the old write interface, which MethodInvokeWrite carries.
const (
	CmdQueryDevice       = 1
	CmdAllocPD           = 3
	CmdCreateAH          = 5
	CmdRegMR             = 9
	CmdReregMR           = 11
	CmdAllocMW           = 14
	CmdCreateCompChannel = 17
	CmdResizeCQ          = 19
	CmdReqNotifyCQ       = 23
	CmdQueryQP           = 25
	CmdModifyQP          = 26
	CmdPostSend          = 28
	CmdAttachMcast       = 30
	CmdDetachMcast       = 31
	CmdModifySRQ         = 33
	CmdQuerySRQ          = 34
	CmdOpenXRCD          = 37
	CmdOpenQP            = 40

	CmdFlagExtended = 0x80000000
	ExCmdCreateFlow = 50
)
