package trace

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"net/netip"
	"reflect"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

var (
	qpStates = []string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"}
	mtus     = []string{"0", "256", "512", "1024", "2048", "4096"}

	// enumerations has the names of a field's values.
	enumerations = map[string][]string{
		"QPState": qpStates, "CurQPState": qpStates,
		"PathMTU": mtus, "ActiveMTU": mtus, "MaxMTU": mtus,
		"Event": {
			"ADDR_RESOLVED", "ADDR_ERROR", "ROUTE_RESOLVED", "ROUTE_ERROR", "CONNECT_REQUEST", "CONNECT_RESPONSE",
			"CONNECT_ERROR", "UNREACHABLE", "REJECTED", "ESTABLISHED", "DISCONNECTED", "DEVICE_REMOVAL",
			"MULTICAST_JOIN", "MULTICAST_ERROR", "ADDR_CHANGE", "TIMEWAIT_EXIT",
		},
	}
	hexSuffixes = []string{"Mask", "Flags", "Key", "GUID", "Start", "VA"}
)

// describe returns the text of a value in a trace. The name of its field, if it
// has one, tells what a number means.
func describe(field string, v reflect.Value) string {
	v = reflect.Indirect(v)
	if !v.IsValid() {
		return "{}"
	}
	switch value := v.Interface().(type) {
	case abi.SockaddrStorage:
		return describeSockaddr(value)
	case abi.CMEvent: // The rest is a union, whose arm the event doesn't tell.
		return fmt.Sprintf("{ID:%d Event:%s Status:%d}", value.ID, describe("Event", reflect.ValueOf(value.Event)), value.Status)
	case abi.CMNotify: // Its Event is one of verbs.
		return fmt.Sprintf("%+v", value)
	case [16]byte:
		return netip.AddrFrom16(value).Unmap().String()
	case [abi.CMMaxPrivateData]byte:
		return fmt.Sprintf("%x", bytes.TrimRight(value[:], "\x00"))
	}
	var parts []string
	switch kind := v.Kind(); {
	case kind == reflect.Struct:
		for i := range v.NumField() {
			// Response says only where the kernel is to put its reply.
			if f := v.Type().Field(i); f.IsExported() && f.Name != "Response" && !v.Field(i).IsZero() {
				parts = append(parts, f.Name+":"+describe(f.Name, v.Field(i)))
			}
		}
		return "{" + strings.Join(parts, " ") + "}"
	case kind != reflect.Array && kind != reflect.Slice:
		return describeScalar(field, v)
	case v.Type().Elem().Kind() == reflect.Uint8:
		return fmt.Sprintf("%x", v)
	}
	for i := range v.Len() {
		parts = append(parts, describe(field, v.Index(i)))
	}
	return "[" + strings.Join(parts, " ") + "]"
}

func describeScalar(field string, v reflect.Value) string {
	if !v.CanUint() {
		return fmt.Sprint(v)
	}
	if names := enumerations[field]; v.Uint() < uint64(len(names)) {
		return names[v.Uint()]
	}
	for _, suffix := range hexSuffixes {
		if strings.HasSuffix(field, suffix) {
			return fmt.Sprintf("%#x", v.Uint())
		}
	}
	return fmt.Sprint(v)
}

func describeSockaddr(raw abi.SockaddrStorage) string {
	ip := netip.AddrFrom16([16]byte(raw[8:]))
	if binary.NativeEndian.Uint16(raw[:]) == unix.AF_INET {
		ip = netip.AddrFrom4([4]byte(raw[4:]))
	}
	return netip.AddrPortFrom(ip, binary.BigEndian.Uint16(raw[2:])).String()
}
