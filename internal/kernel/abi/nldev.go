package abi

// NLNLDev is the RDMA netlink client for devices. A message's type is
// NLNLDev<<10 | command.
const NLNLDev = 5

// RDMA netlink commands.
const (
	NLDevCmdGet        = 1
	NLDevCmdGetChardev = 15
)

// RDMA netlink attributes.
const (
	NLDevAttrDevIndex       = 1
	NLDevAttrDevName        = 2
	NLDevAttrPortIndex      = 3
	NLDevAttrFWVersion      = 5
	NLDevAttrNodeGUID       = 6
	NLDevAttrDevProtocol    = 67
	NLDevAttrChardevType    = 69
	NLDevAttrChardevName    = 70
	NLDevAttrChardevABI     = 71
	NLDevAttrChardev        = 72
	NLDevAttrUverbsDriverID = 73
)
