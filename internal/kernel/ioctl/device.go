package ioctl

import (
	"errors"
	"math"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/trace"
)

// Device encodes the commands that all drivers share. They fail with a bare
// syscall.Errno, which the caller explains.
type Device struct {
	Kernel
	Driver uint32
	// CompVectors is set by GetContext, and EventFD by AllocEventFile.
	CompVectors int
	EventFD     int
}

// Private is the driver's own part of a request and of its reply. Either may
// be empty.
type Private struct {
	In, Out []byte
	Attrs   []Attr // that the driver adds to the method
}

// In returns an input attribute.
func In[T any](id uint16, value T) Attr { return Attr{ID: id, Kind: KindIn, Data: abi.Bytes(&value)} }

// Out returns an attribute that the kernel writes to *value.
func Out[T any](id uint16, value *T) Attr { return Attr{ID: id, Kind: KindOut, Data: abi.Bytes(value)} }

// Ref returns an attribute that names an object or a file.
func Ref(id uint16, handle uint32) Attr { return Attr{ID: id, Kind: KindRef, Value: uint64(handle)} }

func (d *Device) command(object, method uint16, private Private, attrs ...Attr) *Command {
	if len(private.In) > 0 {
		attrs = append(attrs, Attr{ID: abi.AttrUHWIn, Kind: KindIn, Data: private.In})
	}
	if len(private.Out) > 0 {
		attrs = append(attrs, Attr{ID: abi.AttrUHWOut, Kind: KindOut, Data: private.Out})
	}
	return &Command{Object: object, Method: method, Driver: d.Driver, Attrs: append(attrs, private.Attrs...)}
}

// Call runs a method.
func (d *Device) Call(object, method uint16, private Private, attrs ...Attr) error {
	return d.Ioctl(d.command(object, method, private, attrs...))
}

// Create runs a method that makes an object, and returns the handle or file
// descriptor that it stores in the attribute handleID.
func (d *Device) Create(object, method, handleID uint16, private Private, attrs ...Attr) (uint32, error) {
	cmd := d.command(object, method, private, append([]Attr{{ID: handleID, Kind: KindNew}}, attrs...)...)
	err := d.Ioctl(cmd)
	return uint32(cmd.Attrs[0].Value), err
}

// writeCommand wraps a command of the old write interface.
func (d *Device) writeCommand(number uint64, in, out []byte, private Private) *Command {
	attrs := []Attr{In(abi.AttrWriteCmd, number), {ID: abi.AttrCoreIn, Kind: KindIn, Data: in}}
	if len(out) > 0 {
		attrs = append(attrs, Attr{ID: abi.AttrCoreOut, Kind: KindOut, Data: out})
	}
	return d.command(abi.ObjectDevice, abi.MethodInvokeWrite, private, attrs...)
}

func write[Reply, Request any](d *Device, name string, number uint64, request Request, private Private) (Reply, error) {
	var reply Reply
	err := d.Ioctl(d.writeCommand(number, abi.Bytes(&request), abi.Bytes(&reply), private))
	trace.Command(name, err, request, "->", reply)
	return reply, err
}

func writeNoReply[Request any](d *Device, name string, number uint64, request Request, private Private) error {
	err := d.Ioctl(d.writeCommand(number, abi.Bytes(&request), nil, private))
	trace.Command(name, err, request)
	return err
}

// GetContext must be the first command.
func (d *Device) GetContext(private Private) error {
	var vectors uint32
	var support uint64
	err := d.Call(abi.ObjectDevice, abi.MethodGetContext, private,
		Out(abi.AttrGetContextNumCompVectors, &vectors), Out(abi.AttrGetContextCoreSupport, &support))
	trace.Command("GET_CONTEXT", err, "driver", d.Driver, "-> vectors", vectors)
	d.CompVectors = int(vectors)
	return err
}

// AllocEventFile makes the file that reports async events. The caller closes
// EventFD, after the last create command.
func (d *Device) AllocEventFile() error {
	fd, err := d.Create(abi.ObjectAsyncEvent, abi.MethodAsyncEventAlloc, abi.AttrAsyncEventAllocFDHandle, Private{})
	trace.Command("ASYNC_EVENT_ALLOC", err, "-> fd", fd)
	d.EventFD = int(fd)
	return err
}

// QueryDevice returns the device's limits.
func (d *Device) QueryDevice() (abi.QueryDeviceResp, error) {
	return write[abi.QueryDeviceResp](d, "QUERY_DEVICE", abi.CmdQueryDevice, abi.ResponseOnly{}, Private{})
}

// QueryPort returns a port's state.
func (d *Device) QueryPort(port uint8) (abi.QueryPortResp, error) {
	var reply abi.QueryPortRespEx
	err := d.Call(abi.ObjectDevice, abi.MethodQueryPort, Private{},
		In(abi.AttrQueryPortPortNum, uint64(port)), Out(abi.AttrQueryPortResp, &reply))
	trace.Command("QUERY_PORT", err, port, "->", reply.LegacyResp)
	return reply.LegacyResp, err
}

// QueryGID returns one slot of a GID table, or ENODATA for an empty one.
func (d *Device) QueryGID(port, index uint32) (abi.GIDEntry, error) {
	var entry abi.GIDEntry
	err := d.Call(abi.ObjectDevice, abi.MethodQueryGIDEntry, Private{},
		In(abi.AttrQueryGIDEntryPort, uint64(port)), In(abi.AttrQueryGIDEntryGIDIndex, uint64(index)),
		In(abi.AttrQueryGIDEntryFlags, uint32(0)), Out(abi.AttrQueryGIDEntryRespEntry, &entry))
	trace.Command("QUERY_GID_ENTRY", err, port, index, "->", entry)
	return entry, err
}

// QueryGIDs returns the used slots of the GID tables of all ports.
func (d *Device) QueryGIDs() ([]abi.GIDEntry, error) {
	entrySize := len(abi.Bytes(&abi.GIDEntry{}))
	most := math.MaxUint16 / entrySize // an attribute's length has 16 bits
	entries, err := d.queryGIDs(64, entrySize)
	if errors.Is(err, unix.EINVAL) { // the kernel's word for too many entries
		entries, err = d.queryGIDs(most, entrySize)
	}
	return entries, err
}

func (d *Device) queryGIDs(room, entrySize int) ([]abi.GIDEntry, error) {
	entries := make([]abi.GIDEntry, room)
	var count uint64
	err := d.Call(abi.ObjectDevice, abi.MethodQueryGIDTable, Private{},
		In(abi.AttrQueryGIDTableEntrySize, uint64(entrySize)),
		Attr{ID: abi.AttrQueryGIDTableRespEntries, Kind: KindOut, Data: abi.SliceBytes(entries)},
		Out(abi.AttrQueryGIDTableRespNumEntries, &count))
	entries = entries[:min(count, uint64(room))]
	trace.Command("QUERY_GID_TABLE", err, "->", entries)
	return entries, err
}

var destroyers = map[uint16]struct {
	name      string
	method    uint16
	replySize int // counts of reported events, which only libibverbs needs
}{
	abi.ObjectPD:   {"PD_DESTROY", abi.MethodPDDestroy, 0},
	abi.ObjectCQ:   {"CQ_DESTROY", abi.MethodCQDestroy, len(abi.Bytes(&abi.DestroyCQResp{}))},
	abi.ObjectQP:   {"QP_DESTROY", abi.MethodQPDestroy, 4},
	abi.ObjectSRQ:  {"SRQ_DESTROY", abi.MethodSRQDestroy, 4},
	abi.ObjectAH:   {"AH_DESTROY", abi.MethodAHDestroy, 0},
	abi.ObjectMR:   {"MR_DESTROY", abi.MethodMRDestroy, 0},
	abi.ObjectMW:   {"MW_DESTROY", abi.MethodMWDestroy, 0},
	abi.ObjectFlow: {"FLOW_DESTROY", abi.MethodFlowDestroy, 0},
	abi.ObjectXRCD: {"XRCD_DESTROY", abi.MethodXRCDDestroy, 0},
}

// Destroy ends an object. The kernel reuses its handle at once.
func (d *Device) Destroy(object uint16, handle uint32) error {
	how := destroyers[object]
	attrs := []Attr{Ref(abi.AttrDestroyCQHandle, handle)}
	if how.replySize > 0 {
		attrs = append(attrs, Attr{ID: abi.AttrDestroyCQResp, Kind: KindOut, Data: make([]byte, how.replySize)})
	}
	err := d.Call(object, how.method, Private{}, attrs...)
	trace.Command(how.name, err, handle)
	return err
}
