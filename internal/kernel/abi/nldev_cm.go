package abi

// Attributes of a connection manager id in RDMA netlink.
const (
	NLDevAttrResType    = 26
	NLDevAttrResState   = 27
	NLDevAttrResSrcAddr = 33
)

// CMStateListen is the NLDevAttrResState of a listener. No exported header has it.
const CMStateListen = 8

// The NLDevAttrResType of the kernel's management QP, and the NLDevAttrResState
// of a QP that has failed. No exported header has them.
const (
	NLDevQPTypeGSI    = 1
	NLDevQPStateError = 6
)
