package mlx5test

import (
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

// command reads and answers an ioctl.
type command struct{ *ioctl.Command }

func (c command) data(id uint16) []byte {
	if attr := c.Attr(id); attr != nil {
		return attr.Data
	}
	return nil
}

// ref returns the handle in an attribute, or one that names nothing.
func (c command) ref(id uint16) uint32 {
	if attr := c.Attr(id); attr != nil {
		return uint32(attr.Value)
	}
	return 1<<32 - 1
}

func (c command) setNew(id uint16, handle uint32) { c.Attr(id).Value = uint64(handle) }

// input returns an attribute, padded with zeros if it is short or missing.
func input[T any](c command, id uint16) (value T) {
	copy(abi.Bytes(&value), c.data(id))
	return value
}

func output[T any](c command, id uint16, value T) { copy(c.data(id), abi.Bytes(&value)) }

// serve runs a command of the write interface.
func serve[Request, Reply any](c command, run func(Request) (Reply, error)) error {
	var request Request
	var reply Reply
	if len(c.data(abi.AttrCoreIn)) < len(abi.Bytes(&request)) || len(c.data(abi.AttrCoreOut)) < len(abi.Bytes(&reply)) {
		return unix.ENOSPC
	}
	reply, err := run(input[Request](c, abi.AttrCoreIn))
	if err == nil {
		output(c, abi.AttrCoreOut, reply)
	}
	return err
}

// serveNoReply is serve for a command that has no reply.
func serveNoReply[Request any](c command, run func(Request) error) error {
	return serve(c, func(request Request) (struct{}, error) { return struct{}{}, run(request) })
}

func (c *context) Ioctl(raw *ioctl.Command) error {
	if intercept := c.card.config.Intercept; intercept != nil {
		if err := intercept(raw); err != nil {
			return err
		}
	}
	c.card.mu.Lock()
	defer c.card.mu.Unlock()
	switch {
	case c.card.removed:
		return unix.EIO
	case raw.Driver != abi.DriverMLX5:
		return unix.EINVAL
	}
	c.card.step() // a real card would have seen the earlier doorbells by now
	return c.runMethod(command{raw})
}

func (c *context) runMethod(cmd command) error {
	type method struct{ object, id uint16 }
	switch (method{cmd.Object, cmd.Method}) {
	case method{abi.ObjectDevice, abi.MethodInvokeWrite}:
		return c.runWrite(cmd)
	case method{abi.ObjectDevice, abi.MethodGetContext}:
		return c.getContext(cmd)
	case method{abi.ObjectDevice, abi.MethodQueryPort}:
		output(cmd, abi.AttrQueryPortResp, c.card.port())
	case method{abi.ObjectDevice, abi.MethodQueryGIDEntry}:
		if input[uint64](cmd, abi.AttrQueryGIDEntryGIDIndex) != 0 {
			return unix.ENODATA
		}
		output(cmd, abi.AttrQueryGIDEntryRespEntry, c.card.gidEntry())
	case method{abi.ObjectDevice, abi.MethodQueryGIDTable}:
		output(cmd, abi.AttrQueryGIDTableRespEntries, c.card.gidEntry())
		output(cmd, abi.AttrQueryGIDTableRespNumEntries, uint64(1))
	case method{abi.ObjectAsyncEvent, abi.MethodAsyncEventAlloc}:
		file, reader, err := newEventFile()
		if err != nil {
			return err
		}
		c.async = file
		cmd.setNew(abi.AttrAsyncEventAllocFDHandle, uint32(reader))
	case method{mlx5abi.ObjectUAR, mlx5abi.MethodUARAlloc}:
		return c.allocUAR(cmd)
	case method{mlx5abi.ObjectUAR, mlx5abi.MethodUARDestroy}:
		return c.destroy(cmd.ref(mlx5abi.AttrUARHandle))
	case method{abi.ObjectCQ, abi.MethodCQCreate}:
		return c.createCQ(cmd)
	case method{abi.ObjectSRQ, abi.MethodSRQCreate}:
		return c.createSRQ(cmd)
	case method{abi.ObjectQP, abi.MethodQPCreate}:
		return c.createQP(cmd)
	case method{abi.ObjectPD, abi.MethodPDDestroy}, method{abi.ObjectCQ, abi.MethodCQDestroy},
		method{abi.ObjectQP, abi.MethodQPDestroy}, method{abi.ObjectSRQ, abi.MethodSRQDestroy},
		method{abi.ObjectAH, abi.MethodAHDestroy}, method{abi.ObjectMR, abi.MethodMRDestroy},
		method{abi.ObjectFlow, abi.MethodFlowDestroy}, method{abi.ObjectMW, abi.MethodMWDestroy},
		method{abi.ObjectXRCD, abi.MethodXRCDDestroy}:
		return c.destroy(cmd.ref(abi.AttrDestroyCQHandle))
	default:
		return unix.EPROTONOSUPPORT
	}
	return nil
}

func (c *context) runWrite(cmd command) error {
	switch input[uint64](cmd, abi.AttrWriteCmd) {
	case abi.CmdQueryDevice:
		return serve(cmd, func(abi.ResponseOnly) (abi.QueryDeviceResp, error) { return deviceLimits, nil })
	case abi.CmdAllocPD:
		if len(cmd.data(abi.AttrUHWOut)) < 4 {
			return unix.EFAULT
		}
		return serve(cmd, func(abi.ResponseOnly) (uint32, error) { return c.add(&pd{}), nil })
	case abi.CmdRegMR:
		return serve(cmd, c.regMR)
	case abi.CmdReregMR:
		return serve(cmd, c.reregMR)
	case abi.CmdAllocMW:
		return serve(cmd, c.allocMW)
	case abi.CmdOpenXRCD:
		return serve(cmd, c.openXRCD)
	case abi.CmdOpenQP:
		return serve(cmd, c.openQP)
	case abi.CmdCreateCompChannel:
		return serve(cmd, c.createChannel)
	case abi.CmdResizeCQ:
		return serve(cmd, func(request abi.ResizeCQ) (abi.ResizeCQResp, error) { return c.resizeCQ(cmd, request) })
	case abi.CmdCreateAH:
		return serve(cmd, func(request abi.CreateAH) (uint32, error) { return c.createAH(cmd, request) })
	case abi.CmdModifyQP:
		return serveNoReply(cmd, c.modifyQP)
	case abi.CmdQueryQP:
		return serve(cmd, c.queryQP)
	case abi.CmdModifySRQ:
		return serveNoReply(cmd, c.modifySRQ)
	case abi.CmdQuerySRQ:
		return serve(cmd, c.querySRQ)
	case abi.CmdAttachMcast:
		return serveNoReply(cmd, func(request abi.Mcast) error { return c.setMember(request, true) })
	case abi.CmdDetachMcast:
		return serveNoReply(cmd, func(request abi.Mcast) error { return c.setMember(request, false) })
	case abi.CmdFlagExtended | abi.ExCmdCreateFlow:
		return serve(cmd, func(request abi.CreateFlow) (abi.CreateFlowResp, error) { return c.createFlow(cmd, request) })
	}
	return unix.EOPNOTSUPP
}

var deviceLimits = abi.QueryDeviceResp{
	VendorID: 0x2c9, VendorPartID: 0x1017, PhysPortCnt: 1, MaxMRSize: 1<<64 - 1, MaxPKeys: pkeys, DeviceCapFlags: abi.DeviceXRC,
	MaxQP: 1 << 18, MaxQPWR: maxRing, MaxSGE: 30, MaxSGERd: 30, MaxCQ: 1 << 24, MaxCQE: maxCQSlots - 1,
	MaxMR: 1 << 24, MaxMW: 1 << 24, MaxPD: 1 << 23, MaxAH: 1<<31 - 1, MaxMcastGrp: 1 << 21,
	MaxQPRdAtom: maxReads, MaxQPInitRdAtom: maxReads, AtomicCap: 1,
	MaxSRQ: 1 << 23, MaxSRQWR: maxRing - 1, MaxSRQSGE: 31,
}

func (c *Card) port() abi.QueryPortResp {
	const active, mtu1024, mtu4096, infiniBand, ethernet = 4, 3, 5, 1, 2
	port := abi.QueryPortResp{
		State: active, MaxMsgSz: maxMessage, MaxMTU: mtu4096, ActiveMTU: mtu1024, GIDTblLen: 8, PKeyTblLen: 1,
		ActiveWidth: 2, ActiveSpeed: 32, LinkLayer: ethernet, Flags: abi.QPFGRHRequired,
	}
	if c.config.InfiniBand {
		port.LinkLayer = infiniBand
		port.Flags = 0
		port.LID = lid
	}
	return port
}

func (c *Card) gidEntry() abi.GIDEntry {
	const roceV2 = 2
	entry := abi.GIDEntry{GID: c.gid(), PortNum: 1}
	if !c.config.InfiniBand {
		entry.GIDType = roceV2
	}
	return entry
}
