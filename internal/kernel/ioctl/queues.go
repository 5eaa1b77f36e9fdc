package ioctl

import (
	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/trace"
)

// CreateCompChannel returns the file descriptor of a new completion channel.
func (d *Device) CreateCompChannel() (int, error) {
	fd, err := write[uint32](d, "CREATE_COMP_CHANNEL", abi.CmdCreateCompChannel, abi.ResponseOnly{}, Private{})
	return int(fd), err
}

// CQRequest describes a new completion queue.
type CQRequest struct {
	UserHandle uint64 // comes back in events
	Entries    uint32
	ChannelFD  int
	Vector     uint32
}

// CreateCQ returns the handle of a new completion queue.
func (d *Device) CreateCQ(request CQRequest, private Private) (uint32, error) {
	var entries uint32
	handle, err := d.Create(abi.ObjectCQ, abi.MethodCQCreate, abi.AttrCreateCQHandle, private,
		Out(abi.AttrCreateCQRespCQE, &entries),
		In(abi.AttrCreateCQCQE, request.Entries),
		In(abi.AttrCreateCQUserHandle, request.UserHandle),
		Ref(abi.AttrCreateCQCompChannel, uint32(request.ChannelFD)),
		In(abi.AttrCreateCQCompVector, request.Vector),
		Ref(abi.AttrCreateCQEventFD, uint32(d.EventFD)))
	trace.Command("CQ_CREATE", err, request, "-> handle", handle, "entries", entries)
	return handle, err
}

// ResizeCQ gives a completion queue a new ring.
func (d *Device) ResizeCQ(handle, entries uint32, private Private) error {
	_, err := write[abi.ResizeCQResp](d, "RESIZE_CQ", abi.CmdResizeCQ, abi.ResizeCQ{CQHandle: handle, CQE: entries}, private)
	return err
}

// ArmCommand returns a command that arms a completion queue. Ioctl runs it
// again and again without allocating, one call at a time.
func (d *Device) ArmCommand(handle uint32, solicitedOnly bool) *Command {
	request := &abi.ReqNotifyCQ{CQHandle: handle}
	if solicitedOnly {
		request.SolicitedOnly = 1
	}
	cmd := d.writeCommand(abi.CmdReqNotifyCQ, abi.Bytes(request), nil, Private{})
	cmd.Brief = true
	return cmd
}

// DoorbellCommand is like ArmCommand, for a post of no requests.
func (d *Device) DoorbellCommand(handle uint32) *Command {
	request := &abi.PostSend{QPHandle: handle, WQESize: abi.SendWRSize}
	return d.writeCommand(abi.CmdPostSend, abi.Bytes(request), make([]byte, 4), Private{})
}

// QPRequest describes a new queue pair.
type QPRequest struct {
	UserHandle         uint64
	Type               uint8
	PD, SendCQ, RecvCQ uint32
	SRQ                uint32
	XRCD               uint32 // of an XRC target, in place of the PD and CQs
	HasSRQ, SignalAll  bool
	Cap                abi.QPCap
}

// QPReply is what the kernel says of a new queue pair.
type QPReply struct {
	Handle, QPN uint32
	Cap         abi.QPCap
}

// CreateQP makes a queue pair.
func (d *Device) CreateQP(request QPRequest, private Private) (QPReply, error) {
	var reply QPReply
	attrs := []Attr{
		In(abi.AttrCreateQPType, uint64(request.Type)),
		In(abi.AttrCreateQPUserHandle, request.UserHandle),
		In(abi.AttrCreateQPCap, request.Cap),
		Ref(abi.AttrCreateQPEventFD, uint32(d.EventFD)),
		Out(abi.AttrCreateQPRespCap, &reply.Cap),
		Out(abi.AttrCreateQPRespQPNum, &reply.QPN),
	}
	pd, sendCQ := Ref(abi.AttrCreateQPPDHandle, request.PD), Ref(abi.AttrCreateQPSendCQHandle, request.SendCQ)
	switch request.Type {
	case abi.QPTXRCTgt:
		attrs = append(attrs, Ref(abi.AttrCreateQPXRCDHandle, request.XRCD))
	case abi.QPTXRCIni:
		attrs = append(attrs, pd, sendCQ)
	default:
		attrs = append(attrs, pd, sendCQ, Ref(abi.AttrCreateQPRecvCQHandle, request.RecvCQ))
	}
	if request.HasSRQ {
		attrs = append(attrs, Ref(abi.AttrCreateQPSRQHandle, request.SRQ))
	}
	if request.SignalAll {
		attrs = append(attrs, In(abi.AttrCreateQPFlags, uint32(abi.QPCreateSQSigAll)))
	}
	handle, err := d.Create(abi.ObjectQP, abi.MethodQPCreate, abi.AttrCreateQPHandle, private, attrs...)
	reply.Handle = handle
	trace.Command("QP_CREATE", err, request, "->", reply)
	return reply, err
}

// ModifyQP changes a queue pair's state or attributes.
func (d *Device) ModifyQP(request *abi.ModifyQP, private Private) error {
	return writeNoReply(d, "MODIFY_QP", abi.CmdModifyQP, *request, private)
}

// QueryQP returns at least the attributes in mask.
func (d *Device) QueryQP(handle, mask uint32) (abi.QueryQPResp, error) {
	return write[abi.QueryQPResp](d, "QUERY_QP", abi.CmdQueryQP, abi.QueryQP{QPHandle: handle, AttrMask: mask}, Private{})
}

// SRQRequest describes a new shared receive queue.
type SRQRequest struct {
	UserHandle    uint64
	PD            uint32
	MaxWR, MaxSGE uint32
	XRC           bool
	XRCD, CQ      uint32 // of an XRC SRQ
}

// CreateSRQ returns the handle of a new shared receive queue.
func (d *Device) CreateSRQ(request SRQRequest, private Private) (uint32, error) {
	var maxWR, maxSGE, number uint32 // the kernel insists on reporting them
	attrs := []Attr{
		Ref(abi.AttrCreateSRQPDHandle, request.PD),
		In(abi.AttrCreateSRQUserHandle, request.UserHandle),
		In(abi.AttrCreateSRQMaxWR, request.MaxWR),
		In(abi.AttrCreateSRQMaxSGE, request.MaxSGE),
		In(abi.AttrCreateSRQLimit, uint32(0)),
		Ref(abi.AttrCreateSRQEventFD, uint32(d.EventFD)),
		Out(abi.AttrCreateSRQRespMaxWR, &maxWR),
		Out(abi.AttrCreateSRQRespMaxSGE, &maxSGE),
	}
	kind := uint64(abi.SRQTBasic)
	if request.XRC {
		kind = abi.SRQTXRC
		attrs = append(attrs, Ref(abi.AttrCreateSRQXRCDHandle, request.XRCD), Ref(abi.AttrCreateSRQCQHandle, request.CQ),
			Out(abi.AttrCreateSRQRespSRQNum, &number))
	}
	attrs = append(attrs, In(abi.AttrCreateSRQType, kind))
	handle, err := d.Create(abi.ObjectSRQ, abi.MethodSRQCreate, abi.AttrCreateSRQHandle, private, attrs...)
	trace.Command("SRQ_CREATE", err, request, "-> handle", handle)
	return handle, err
}

// ModifySRQ changes a shared receive queue's limit or size.
func (d *Device) ModifySRQ(request abi.ModifySRQ, private Private) error {
	return writeNoReply(d, "MODIFY_SRQ", abi.CmdModifySRQ, request, private)
}

// QuerySRQ returns a shared receive queue's size and limit.
func (d *Device) QuerySRQ(handle uint32) (abi.QuerySRQResp, error) {
	return write[abi.QuerySRQResp](d, "QUERY_SRQ", abi.CmdQuerySRQ, abi.QuerySRQ{SRQHandle: handle}, Private{})
}
