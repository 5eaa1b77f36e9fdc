package ioctl

import (
	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/trace"
)

// AllocPD returns the handle of a new protection domain.
func (d *Device) AllocPD(private Private) (uint32, error) {
	return write[uint32](d, "ALLOC_PD", abi.CmdAllocPD, abi.ResponseOnly{}, private)
}

// RegMR registers memory.
func (d *Device) RegMR(request abi.RegMR) (abi.RegMRResp, error) {
	return write[abi.RegMRResp](d, "REG_MR", abi.CmdRegMR, request, Private{})
}

// ReregMR changes a registration.
func (d *Device) ReregMR(request abi.ReregMR) (abi.ReregMRResp, error) {
	return write[abi.ReregMRResp](d, "REREG_MR", abi.CmdReregMR, request, Private{})
}

// RegDMABuf registers part of a dma-buf. The request's Start is the offset in it.
func (d *Device) RegDMABuf(fd int, request abi.RegMR) (abi.RegMRResp, error) {
	var reply abi.RegMRResp
	handle, err := d.Create(abi.ObjectMR, abi.MethodRegDMABufMR, abi.AttrRegDMABufMRHandle, Private{},
		Ref(abi.AttrRegDMABufMRPDHandle, request.PDHandle),
		In(abi.AttrRegDMABufMROffset, request.Start),
		In(abi.AttrRegDMABufMRLength, request.Length),
		In(abi.AttrRegDMABufMRIOVA, request.HCAVA),
		In(abi.AttrRegDMABufMRFD, uint32(fd)),
		In(abi.AttrRegDMABufMRAccessFlags, request.AccessFlags),
		Out(abi.AttrRegDMABufMRRespLKey, &reply.LKey),
		Out(abi.AttrRegDMABufMRRespRKey, &reply.RKey))
	reply.MRHandle = handle
	trace.Command("REG_DMABUF_MR", err, "fd", fd, request, "->", reply)
	return reply, err
}

// AllocMW makes a memory window.
func (d *Device) AllocMW(request abi.AllocMW) (abi.AllocMWResp, error) {
	return write[abi.AllocMWResp](d, "ALLOC_MW", abi.CmdAllocMW, request, Private{})
}
