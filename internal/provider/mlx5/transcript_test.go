package mlx5_test

// This file reads the oracle's transcripts, which its README describes.

import (
	"encoding/binary"
	"encoding/hex"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
)

// line is the words of a line.
type line []string

func number(text string) uint64 {
	value, err := strconv.ParseUint(text, 0, 64)
	if err != nil {
		panic(err)
	}
	return value
}

func (l line) all(key string) (values []string) {
	for _, word := range l {
		if value, found := strings.CutPrefix(word, key+"="); found {
			values = append(values, value)
		}
	}
	return values
}

func (l line) has(key string) bool { return len(l.all(key)) > 0 }

// getOr returns the number after "key=".
func (l line) getOr(key string, missing uint64) uint64 {
	if values := l.all(key); len(values) > 0 {
		return number(values[0])
	}
	return missing
}

func (l line) get(key string) uint64 { return l.getOr(key, 0) }

func (l line) hex() []byte {
	data, err := hex.DecodeString(strings.Join(l, ""))
	if err != nil {
		panic(err)
	}
	return data
}

// row is bytes at an offset of a ring, a record or a UAR.
type row struct {
	name   string
	offset int
	data   []byte
}

// step is one verbs call and all that came of it.
type step struct {
	lineNumber  int
	call, ret   line
	requests    []line
	completions []line
	commands    []*ioctl.Command // with their outputs
	mmaps       []line
	mem, mmio   []row
	cqes        []row // written after the call
}

type transcript struct {
	steps        []*step
	device, port []byte // libmlx5's probes
}

func parseTranscript(text string) *transcript {
	all := &transcript{}
	var current *step
	var command []line
	for i, text := range strings.Split(text, "\n") {
		words := line(strings.Fields(text))
		if len(words) == 0 {
			continue
		}
		asRow := func() row { return row{words[1], int(number(words[2][1:])), words[3:].hex()} }
		switch words[0] {
		case "call":
			words = words[1:]
			fallthrough
		case "open", "skip":
			current = &step{lineNumber: i + 1, call: words}
			all.steps = append(all.steps, current)
		case "ret":
			current.ret = words[1:]
		case "wr":
			current.requests = append(current.requests, words)
		case "wc":
			current.completions = append(current.completions, words)
		case "mmap":
			current.mmaps = append(current.mmaps, words)
		case "mem":
			current.mem = append(current.mem, asRow())
		case "mmio":
			current.mmio = append(current.mmio, asRow())
		case "cqe":
			current.cqes = append(current.cqes, asRow())
		case "ioctl", "write", "attr", "header", "core-in", "core-out", "driver-in", "driver-out":
			command = append(command, words)
		case "=":
			if words[1] == "ok" {
				all.addCommand(current, command)
			}
			command = nil
		case "##", "data", "munmap", "close":
		default:
			panic("unknown line: " + text)
		}
	}
	return all
}

func (t *transcript) addCommand(to *step, lines []line) {
	var command *ioctl.Command
	if lines[0][0] == "ioctl" {
		command = parseIoctl(lines)
	} else {
		command = parseWrite(lines)
	}
	switch lines[0][len(lines[0])-1] {
	case "EX_QUERY_DEVICE":
		t.device = command.Attr(abi.AttrCoreOut).Data
	case "QUERY_PORT":
		t.port = command.Attr(abi.AttrQueryPortResp).Data
	case "QUERY_GID_ENTRY", "ASYNC_EVENT_ALLOC":
	default:
		to.commands = append(to.commands, command)
	}
}

func parseIoctl(lines []line) *ioctl.Command {
	command := &ioctl.Command{Object: uint16(lines[0].get("object")), Method: uint16(lines[0].get("method"))}
	kinds := map[string]ioctl.Kind{"in": ioctl.KindIn, "out": ioctl.KindOut, "id": ioctl.KindRef, "new-id": ioctl.KindNew}
	for _, words := range lines[1:] {
		attr := ioctl.Attr{ID: uint16(number(words[1])), Kind: kinds[words[3]], Data: words[5:].hex()}
		if attr.Kind >= ioctl.KindRef {
			attr.Value = number(words[4])
		}
		command.Attrs = append(command.Attrs, attr)
	}
	return command
}

// recordedAsyncFD is the oracle's first event descriptor.
const recordedAsyncFD = 200

// parseWrite returns the ioctl that carries the same payload as a write. The
// offsets are those of the structs in rdma/ib_user_verbs.h.
func parseWrite(lines []line) *ioctl.Command {
	parts := map[string][]byte{}
	for _, words := range lines[1:] {
		parts[words[0]] = words[2:].hex()
	}
	request, reply := parts["core-in"], parts["core-out"]
	in := func(id uint16, data []byte) ioctl.Attr { return ioctl.Attr{ID: id, Kind: ioctl.KindIn, Data: data} }
	out := func(id uint16, data []byte) ioctl.Attr { return ioctl.Attr{ID: id, Kind: ioctl.KindOut, Data: data} }
	ref := func(id uint16, at int) ioctl.Attr { return ioctl.Ref(id, binary.NativeEndian.Uint32(request[at:])) }
	created := func() ioctl.Attr {
		return ioctl.Attr{Kind: ioctl.KindNew, Value: uint64(binary.NativeEndian.Uint32(reply))}
	}
	command := &ioctl.Command{}
	is := func(object, method uint16, attrs ...ioctl.Attr) {
		command.Object = object
		command.Method = method
		command.Attrs = attrs
	}
	switch lines[0][2] {
	case "GET_CONTEXT":
		is(abi.ObjectDevice, abi.MethodGetContext,
			out(abi.AttrGetContextNumCompVectors, reply[4:]), out(abi.AttrGetContextCoreSupport, make([]byte, 8)))
	case "QUERY_PORT":
		is(abi.ObjectDevice, abi.MethodQueryPort, out(abi.AttrQueryPortResp, reply))
	case "CREATE_CQ":
		is(abi.ObjectCQ, abi.MethodCQCreate, created(), in(abi.AttrCreateCQUserHandle, request[8:16]),
			in(abi.AttrCreateCQCQE, request[16:20]), in(abi.AttrCreateCQCompVector, request[20:24]),
			ref(abi.AttrCreateCQCompChannel, 24), ioctl.Ref(abi.AttrCreateCQEventFD, recordedAsyncFD),
			out(abi.AttrCreateCQRespCQE, reply[4:8]))
	case "CREATE_SRQ":
		is(abi.ObjectSRQ, abi.MethodSRQCreate, created(), in(abi.AttrCreateSRQUserHandle, request[8:16]),
			ref(abi.AttrCreateSRQPDHandle, 16), in(abi.AttrCreateSRQMaxWR, request[20:24]),
			in(abi.AttrCreateSRQMaxSGE, request[24:28]), in(abi.AttrCreateSRQLimit, request[28:32]),
			ioctl.In(abi.AttrCreateSRQType, uint64(0)), ioctl.Ref(abi.AttrCreateSRQEventFD, recordedAsyncFD),
			out(abi.AttrCreateSRQRespMaxWR, reply[4:8]), out(abi.AttrCreateSRQRespMaxSGE, reply[8:12]))
	case "CREATE_QP":
		signalAll := request[52]
		kind := request[53]
		hasSRQ := request[54]
		is(abi.ObjectQP, abi.MethodQPCreate, created(), in(abi.AttrCreateQPUserHandle, request[8:16]),
			ref(abi.AttrCreateQPPDHandle, 16), ref(abi.AttrCreateQPSendCQHandle, 20), ref(abi.AttrCreateQPRecvCQHandle, 24),
			in(abi.AttrCreateQPCap, request[32:52]), ioctl.In(abi.AttrCreateQPType, uint64(kind)),
			ioctl.Ref(abi.AttrCreateQPEventFD, recordedAsyncFD),
			out(abi.AttrCreateQPRespQPNum, reply[4:8]), out(abi.AttrCreateQPRespCap, reply[8:28]))
		if hasSRQ != 0 {
			command.Attrs = append(command.Attrs, ref(abi.AttrCreateQPSRQHandle, 28))
		}
		if signalAll != 0 {
			command.Attrs = append(command.Attrs, ioctl.In(abi.AttrCreateQPFlags, uint32(abi.QPCreateSQSigAll)))
		}
	case "DESTROY_CQ":
		is(abi.ObjectCQ, abi.MethodCQDestroy, ref(0, 8), out(1, reply))
	case "DESTROY_QP":
		is(abi.ObjectQP, abi.MethodQPDestroy, ref(0, 8), out(1, reply))
	case "DESTROY_SRQ":
		is(abi.ObjectSRQ, abi.MethodSRQDestroy, ref(0, 8), out(1, reply))
	case "DESTROY_AH":
		is(abi.ObjectAH, abi.MethodAHDestroy, ref(0, 0))
	case "DEREG_MR":
		is(abi.ObjectMR, abi.MethodMRDestroy, ref(0, 0))
	case "DEALLOC_PD":
		is(abi.ObjectPD, abi.MethodPDDestroy, ref(0, 0))
	case "EX_DESTROY_FLOW":
		is(abi.ObjectFlow, abi.MethodFlowDestroy, ref(0, 4))
	default:
		is(abi.ObjectDevice, abi.MethodInvokeWrite,
			ioctl.In(abi.AttrWriteCmd, lines[0].get("command")), in(abi.AttrCoreIn, request), out(abi.AttrCoreOut, reply))
	}
	command.Attrs = slices.DeleteFunc(append(command.Attrs, in(abi.AttrUHWIn, parts["driver-in"]), out(abi.AttrUHWOut, parts["driver-out"])),
		func(attr ioctl.Attr) bool { return attr.Kind <= ioctl.KindOut && len(attr.Data) == 0 })
	return command
}
