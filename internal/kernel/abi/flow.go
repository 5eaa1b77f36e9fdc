package abi

// Types of flow specification.
const (
	FlowSpecEth  = 0x20
	FlowSpecIPv4 = 0x30
	FlowSpecUDP  = 0x41
)

// CreateFlow is the request of ExCmdCreateFlow. The specifications follow it.
type CreateFlow struct {
	CompMask uint32
	QPHandle uint32
	FlowAttr FlowAttr
}

// FlowAttr describes a rule. Size counts the bytes of its specifications.
type FlowAttr struct {
	Type       uint32
	Size       uint16
	Priority   uint16
	NumOfSpecs uint8
	_          [2]byte
	Port       uint8
	Flags      uint32
}

// CreateFlowResp answers ExCmdCreateFlow.
type CreateFlowResp struct{ CompMask, FlowHandle uint32 }

// FlowSpec matches the bits of one header that are set in Mask. The filters
// are in network byte order.
type FlowSpec[Filter EthFilter | IPv4Filter | PortFilter] struct {
	Type      uint32
	Size      uint16
	_         uint16
	Val, Mask Filter
}

// EthFilter holds the fields of an Ethernet header.
type EthFilter struct {
	DstMAC, SrcMAC     [6]byte
	EtherType, VLANTag [2]byte
}

// IPv4Filter holds the addresses of an IPv4 header. The kernel's goes on with
// more fields, which may be left off.
type IPv4Filter struct{ SrcIP, DstIP [4]byte }

// PortFilter holds the ports of a TCP or UDP header.
type PortFilter struct{ DstPort, SrcPort [2]byte }
