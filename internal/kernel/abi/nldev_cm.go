package abi

// Attributes of a connection manager id in RDMA netlink.
const (
	NLDevAttrResState   = 27
	NLDevAttrResSrcAddr = 33
)

// CMStateListen is the NLDevAttrResState of a listener. No exported header has it.
const CMStateListen = 8
