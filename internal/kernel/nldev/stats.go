package nldev

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

// A Kind is a kind of object that the kernel keeps track of.
type Kind string

// The kinds of object.
const (
	Context Kind = "context"
	PD      Kind = "PD"
	CQ      Kind = "CQ"
	QP      Kind = "QP"
	SRQ     Kind = "SRQ"
	MR      Kind = "MR"
	CMID    Kind = "CM id"
)

var objectLists = []struct {
	kind           Kind
	command, table uint16
}{
	{Context, abi.NLDevCmdResCtxGet, abi.NLDevAttrResCtx},
	{PD, abi.NLDevCmdResPDGet, abi.NLDevAttrResPD},
	{CQ, abi.NLDevCmdResCQGet, abi.NLDevAttrResCQ},
	{QP, abi.NLDevCmdResQPGet, abi.NLDevAttrResQP},
	{SRQ, abi.NLDevCmdResSRQGet, abi.NLDevAttrResSRQ},
	{MR, abi.NLDevCmdResMRGet, abi.NLDevAttrResMR},
	{CMID, abi.NLDevCmdResCMIDGet, abi.NLDevAttrResCMID},
}

// An Object is something that a process or the kernel holds on a device.
type Object struct {
	Kind   Kind
	PID    int    // 0 for the kernel's, and if the thread that made it has ended
	Module string // of an object of the kernel's
	Bytes  uint64 // of an MR
}

// Objects lists a device's objects, as far as this PID namespace shows them.
func (c *Conn) Objects(index uint32) ([]Object, error) {
	var objects []Object
	processes := map[uint32]int{}
	for _, list := range objectLists {
		err := c.dumpTable(index, list.command, list.table, func(attrs *netlink.AttributeDecoder) {
			object := Object{Kind: list.kind}
			for attrs.Next() {
				switch attrs.Type() {
				case abi.NLDevAttrResPID:
					thread := attrs.Uint32()
					if _, ok := processes[thread]; !ok {
						processes[thread] = processOf(thread)
					}
					object.PID = processes[thread]
				case abi.NLDevAttrResKernName:
					object.Module = attrs.String()
				case abi.NLDevAttrResMRLen:
					object.Bytes = attrs.Uint64()
				}
			}
			objects = append(objects, object)
		})
		if errors.Is(err, unix.EINVAL) && (list.kind == Context || list.kind == SRQ) {
			continue // Linux 5.10 lists neither
		}
		if err != nil {
			return nil, fmt.Errorf("list each %s: %w", list.kind, err)
		}
	}
	return objects, nil
}

// processOf returns a thread's process, or the thread if /proc doesn't tell.
// What the kernel calls an object's PID is the thread that made it.
func processOf(thread uint32) int {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", thread))
	for line := range strings.Lines(string(status)) {
		if text, ok := strings.CutPrefix(line, "Tgid:"); ok {
			if pid, err := strconv.Atoi(strings.TrimSpace(text)); err == nil {
				return pid
			}
		}
	}
	return int(thread)
}

// Counters reads the driver's counters of a port, by name.
func (c *Conn) Counters(index uint32, port int) (map[string]uint64, error) {
	request := netlink.NewAttributeEncoder()
	request.Uint32(abi.NLDevAttrDevIndex, index)
	request.Uint32(abi.NLDevAttrPortIndex, uint32(port))
	counters := map[string]uint64{}
	err := c.execute(abi.NLDevCmdStatGet, 0, request, eachEntry(abi.NLDevAttrStatHWCounters, func(attrs *netlink.AttributeDecoder) {
		var name string
		var value uint64
		for attrs.Next() {
			switch attrs.Type() {
			case abi.NLDevAttrStatHWCounterEntryName:
				name = attrs.String()
			case abi.NLDevAttrStatHWCounterEntryValue:
				value = attrs.Uint64()
			}
		}
		counters[name] = value
	}))
	if err != nil {
		return nil, fmt.Errorf("read the counters of port %d: %w", port, err)
	}
	return counters, nil
}

// dumpTable lists one kind of a device's objects, and hands each to decode.
func (c *Conn) dumpTable(index uint32, command, table uint16, decode func(*netlink.AttributeDecoder)) error {
	request := netlink.NewAttributeEncoder()
	request.Uint32(abi.NLDevAttrDevIndex, index)
	return c.execute(command, netlink.Dump, request, eachEntry(table, decode))
}

// eachEntry returns a decoder of replies that hands each entry of a table to decode.
func eachEntry(table uint16, decode func(*netlink.AttributeDecoder)) func(*netlink.AttributeDecoder) {
	return func(attrs *netlink.AttributeDecoder) {
		for attrs.Next() {
			if attrs.Type() != table {
				continue
			}
			attrs.Nested(func(entries *netlink.AttributeDecoder) error {
				for entries.Next() {
					entries.Nested(func(entry *netlink.AttributeDecoder) error {
						decode(entry)
						return nil
					})
				}
				return nil
			})
		}
	}
}
