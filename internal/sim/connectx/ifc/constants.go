package ifc

// The commands.
const (
	CmdQueryHCACap            = 0x100
	CmdQueryAdapter           = 0x101
	CmdInitHCA                = 0x102
	CmdTeardownHCA            = 0x103
	CmdEnableHCA              = 0x104
	CmdDisableHCA             = 0x105
	CmdQueryPages             = 0x107
	CmdManagePages            = 0x108
	CmdSetHCACap              = 0x109
	CmdQueryISSI              = 0x10a
	CmdSetISSI                = 0x10b
	CmdCreateMKey             = 0x200
	CmdDestroyMKey            = 0x202
	CmdQuerySpecialContexts   = 0x203
	CmdCreateEQ               = 0x301
	CmdDestroyEQ              = 0x302
	CmdCreateCQ               = 0x400
	CmdDestroyCQ              = 0x401
	CmdModifyCQ               = 0x403
	CmdCreateQP               = 0x500
	CmdDestroyQP              = 0x501
	CmdRst2InitQP             = 0x502
	CmdInit2RTRQP             = 0x503
	CmdRTR2RTSQP              = 0x504
	CmdRTS2RTSQP              = 0x505
	CmdSQErr2RTSQP            = 0x506
	Cmd2ErrQP                 = 0x507
	Cmd2RstQP                 = 0x50a
	CmdQueryQP                = 0x50b
	CmdMADIfc                 = 0x50d
	CmdInit2InitQP            = 0x50e
	CmdCreateXRCSRQ           = 0x705
	CmdDestroyXRCSRQ          = 0x706
	CmdQueryXRCSRQ            = 0x707
	CmdArmXRCSRQ              = 0x708
	CmdQueryVportState        = 0x750
	CmdModifyVportState       = 0x751
	CmdQueryNICVportContext   = 0x754
	CmdModifyNICVportContext  = 0x755
	CmdSetRoCEAddress         = 0x761
	CmdQueryHCAVportPKey      = 0x765
	CmdQueryVportCounter      = 0x770
	CmdAllocQCounter          = 0x771
	CmdDeallocQCounter        = 0x772
	CmdQueryQCounter          = 0x773
	CmdAllocPD                = 0x800
	CmdDeallocPD              = 0x801
	CmdAllocUAR               = 0x802
	CmdDeallocUAR             = 0x803
	CmdAccessReg              = 0x805
	CmdAttachToMCG            = 0x806
	CmdDetachFromMCG          = 0x807
	CmdNOP                    = 0x80d
	CmdAllocXRCD              = 0x80e
	CmdDeallocXRCD            = 0x80f
	CmdAllocTransportDomain   = 0x816
	CmdDeallocTransportDomain = 0x817
	CmdCreateTIR              = 0x900
	CmdModifyTIR              = 0x901
	CmdDestroyTIR             = 0x902
	CmdCreateSQ               = 0x904
	CmdModifySQ               = 0x905
	CmdDestroySQ              = 0x906
	CmdQuerySQ                = 0x907
	CmdCreateRQ               = 0x908
	CmdModifyRQ               = 0x909
	CmdDestroyRQ              = 0x90a
	CmdQueryRQ                = 0x90b
	CmdCreateRMP              = 0x90c
	CmdModifyRMP              = 0x90d
	CmdDestroyRMP             = 0x90e
	CmdQueryRMP               = 0x90f
	CmdCreateTIS              = 0x912
	CmdModifyTIS              = 0x913
	CmdDestroyTIS             = 0x914
	CmdCreateRQT              = 0x916
	CmdModifyRQT              = 0x917
	CmdDestroyRQT             = 0x918
	CmdSetFlowTableRoot       = 0x92f
	CmdCreateFlowTable        = 0x930
	CmdDestroyFlowTable       = 0x931
	CmdCreateFlowGroup        = 0x933
	CmdDestroyFlowGroup       = 0x934
	CmdSetFlowTableEntry      = 0x936
	CmdDeleteFlowTableEntry   = 0x938
	CmdModifyFlowTable        = 0x93c
)

// The statuses of a refused command.
const (
	StatusBadOpErr           = 0x2
	StatusBadParamErr        = 0x3
	StatusBadResErr          = 0x5
	StatusLimErr             = 0x8
	StatusBadResStateErr     = 0x9
	StatusBadQPStateErr      = 0x10
	StatusBadSizeOutsCQEsErr = 0x40
	StatusBadInpLenErr       = 0x50
)

// The kinds of event.
const (
	EventComp            = 0x0
	EventCommEst         = 0x2
	EventCQError         = 0x4
	EventWQCatasError    = 0x5
	EventPortChange      = 0x9
	EventCmd             = 0xa
	EventWQInvalReqError = 0x10
	EventWQAccessError   = 0x11
	EventSRQLastWQE      = 0x13
	EventSRQRQLimit      = 0x14
)

// The opcodes of a send WQE.
const (
	OpcodeNOP          = 0x0
	OpcodeSendInval    = 0x1
	OpcodeRDMAWrite    = 0x8
	OpcodeRDMAWriteImm = 0x9
	OpcodeSend         = 0xa
	OpcodeSendImm      = 0xb
	OpcodeLSO          = 0xe
	OpcodeRDMARead     = 0x10
	OpcodeAtomicCS     = 0x11
	OpcodeAtomicFA     = 0x12
	OpcodeUMR          = 0x25
)

// The syndromes of a failed completion.
const (
	SyndromeLocalLengthErr       = 0x1
	SyndromeLocalQPOpErr         = 0x2
	SyndromeLocalProtErr         = 0x4
	SyndromeWRFlushErr           = 0x5
	SyndromeMWBindErr            = 0x6
	SyndromeBadRespErr           = 0x10
	SyndromeRemoteInvalReqErr    = 0x12
	SyndromeRemoteAccessErr      = 0x13
	SyndromeRemoteOpErr          = 0x14
	SyndromeTransportRetryExcErr = 0x15
	SyndromeRNRRetryExcErr       = 0x16
)

// The kinds of completion.
const (
	KindReq         = 0x0
	KindRespWrImm   = 0x1
	KindRespSend    = 0x2
	KindRespSendImm = 0x3
	KindRespSendInv = 0x4
	KindResizeCQ    = 0x5
	KindReqErr      = 0xd
	KindRespErr     = 0xe
)

// The states of a QP.
const (
	StateRst  = 0x0
	StateInit = 0x1
	StateRTR  = 0x2
	StateRTS  = 0x3
	StateSQEr = 0x4
	StateErr  = 0x6
)

// The types of QP.
const (
	ServiceRC     = 0x0
	ServiceUC     = 0x1
	ServiceUD     = 0x2
	ServiceXRC    = 0x3
	ServiceQP1    = 0x8
	ServiceRegUMR = 0xc
)

// The optional parameters of a transition.
const (
	OptRRE        = 0x2
	OptRAE        = 0x4
	OptRWE        = 0x8
	OptPKeyIndex  = 0x10
	OptQKey       = 0x20
	OptRNRTimeout = 0x40
)

// The fields that a UMR can change.
const (
	MaskLen       = 0x1
	MaskPageSize  = 0x2
	MaskStartAddr = 0x40
	MaskPD        = 0x80
	MaskEnRinval  = 0x100
	MaskKey       = 0x2000
	MaskQPN       = 0x4000
	MaskLR        = 0x20000
	MaskLW        = 0x40000
	MaskRR        = 0x80000
	MaskRW        = 0x100000
	MaskA         = 0x200000
	MaskFree      = 0x20000000
)

// The registers of the port.
const (
	RegPMTU = 0x5003
	RegPTYS = 0x5004
	RegPAOS = 0x5006
)

// The actions of a flow.
const (
	ActionFwdDest = 0x4
)

// The changes of a port.
const (
	PortChangeDown   = 0x1
	PortChangeActive = 0x4
)

// The ways in which a key translates.
const (
	AccessModePA   = 0x0
	AccessModeMTT  = 0x1
	AccessModeKLMs = 0x2
)

// Where a QP has its receives.
const (
	RQTypeNonZeroRQ = 0x0
	RQTypeSRQRQ     = 0x1
)

// The network headers of a datagram.
const (
	HeaderTypeGRH  = 0x0
	HeaderTypeIPv6 = 0x1
	HeaderTypeIPv4 = 0x2
)
