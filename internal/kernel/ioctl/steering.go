package ioctl

import (
	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/trace"
)

// CreateAH returns the handle of a new address handle.
func (d *Device) CreateAH(pd uint32, attr abi.AHAttr, private Private) (uint32, error) {
	return write[uint32](d, "CREATE_AH", abi.CmdCreateAH, abi.CreateAH{PDHandle: pd, Attr: attr}, private)
}

// AttachMcast makes a queue pair receive a multicast group's messages.
func (d *Device) AttachMcast(request abi.Mcast) error {
	return writeNoReply(d, "ATTACH_MCAST", abi.CmdAttachMcast, request, Private{})
}

// DetachMcast undoes AttachMcast.
func (d *Device) DetachMcast(request abi.Mcast) error {
	return writeNoReply(d, "DETACH_MCAST", abi.CmdDetachMcast, request, Private{})
}

// CreateFlow returns the handle of a new flow rule. Each of specs is the bytes
// of an abi.FlowSpec.
func (d *Device) CreateFlow(request abi.CreateFlow, specs [][]byte, private Private) (uint32, error) {
	var body []byte
	for _, spec := range specs {
		body = append(body, spec...)
	}
	request.FlowAttr.NumOfSpecs, request.FlowAttr.Size = uint8(len(specs)), uint16(len(body))
	var reply abi.CreateFlowResp
	err := d.Ioctl(d.writeCommand(abi.CmdFlagExtended|abi.ExCmdCreateFlow,
		append(abi.Bytes(&request), body...), abi.Bytes(&reply), private))
	trace.Command("CREATE_FLOW", err, request, specs, "->", reply)
	return reply.FlowHandle, err
}
