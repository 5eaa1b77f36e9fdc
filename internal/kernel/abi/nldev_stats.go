package abi

// RDMA netlink commands that list objects and read counters.
const (
	NLDevCmdResQPGet   = 10
	NLDevCmdResCMIDGet = 11
	NLDevCmdResCQGet   = 12
	NLDevCmdResMRGet   = 13
	NLDevCmdResPDGet   = 14
	NLDevCmdStatGet    = 17
	NLDevCmdResCtxGet  = 22
	NLDevCmdResSRQGet  = 23
)

// Their attributes.
const (
	NLDevAttrResQP                   = 19
	NLDevAttrResPID                  = 28
	NLDevAttrResKernName             = 29
	NLDevAttrResCMID                 = 30
	NLDevAttrResCQ                   = 35
	NLDevAttrResMR                   = 40
	NLDevAttrResMRLen                = 45
	NLDevAttrResPD                   = 46
	NLDevAttrStatHWCounters          = 80
	NLDevAttrStatHWCounterEntryName  = 82
	NLDevAttrStatHWCounterEntryValue = 83
	NLDevAttrResCtx                  = 86
	NLDevAttrResSRQ                  = 88
)
