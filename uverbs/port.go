package uverbs

import (
	"fmt"
	"math/bits"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

// Port is the state of one port of a device.
type Port struct {
	Number int
	State  PortState
	// Ethernet tells a RoCE port from an InfiniBand one.
	Ethernet    bool
	MTU, MaxMTU MTU
	MaxMessage  int
	// Gbps is the link's nominal rate, or 0 if it is unknown.
	Gbps          float64
	GIDTableSize  int
	PKeyTableSize int

	// The rest matter only on InfiniBand.
	LID, ManagerLID uint16
	LMC             uint8
	GRHRequired     bool
}

// PortState is the logical state of a link.
type PortState uint8

// The port states. Only an active port carries traffic.
const (
	PortDown   PortState = 1
	PortInit   PortState = 2 // waiting for a subnet manager
	PortArmed  PortState = 3
	PortActive PortState = 4
)

func (s PortState) String() string {
	return nameOf([]string{PortDown: "down", PortInit: "initializing", PortArmed: "armed", PortActive: "active"}, "port state", int(s))
}

// nameOf is the String method of a small enumeration.
func nameOf(names []string, kind string, value int) string {
	if value < len(names) && names[value] != "" {
		return names[value]
	}
	return kind + " " + strconv.Itoa(value)
}

// MTU is the largest payload of a packet, in bytes: 256, 512, 1024, 2048 or 4096.
type MTU int

// Valid reports whether m is one of the five sizes.
func (m MTU) Valid() bool { return m >= 256 && m <= 4096 && m&(m-1) == 0 }

func (m MTU) code() uint8 {
	if !m.Valid() {
		return 0
	}
	return uint8(bits.Len(uint(m)) - 8)
}

func mtuOfCode(code uint8) MTU {
	if code == 0 {
		return 0
	}
	return 128 << code
}

const linkLayerEthernet = 2

var (
	laneCounts = map[uint8]float64{1: 1, 16: 2, 2: 4, 4: 8, 8: 12}
	laneGbps   = map[uint8]float64{1: 2.5, 2: 5, 4: 10, 8: 10, 16: 14, 32: 25, 64: 50, 128: 100}
)

// Port returns the present state of a port. Ports are numbered from 1.
func (c *Context) Port(number int) (Port, error) {
	var raw abi.QueryPortResp
	err := use(func() (err error) {
		if err := c.checkPort(number); err != nil {
			return err
		}
		raw, err = c.kernel.QueryPort(uint8(number))
		return err
	}, &c.life)
	if err != nil {
		return Port{}, c.failure("query a port", err)
	}
	return Port{
		Number: number, State: PortState(raw.State), Ethernet: raw.LinkLayer == linkLayerEthernet,
		MTU: mtuOfCode(raw.ActiveMTU), MaxMTU: mtuOfCode(raw.MaxMTU), MaxMessage: int(raw.MaxMsgSz),
		Gbps:         laneCounts[raw.ActiveWidth] * laneGbps[raw.ActiveSpeed],
		GIDTableSize: int(raw.GIDTblLen), PKeyTableSize: int(raw.PKeyTblLen),
		LID: raw.LID, ManagerLID: raw.SMLID, LMC: raw.LMC, GRHRequired: raw.Flags&abi.QPFGRHRequired != 0,
	}, nil
}

// PKeys returns a port's partition keys, by index. The kernel offers them only
// in sysfs.
func (c *Context) PKeys(port int) ([]uint16, error) {
	attr, err := c.Port(port)
	if err != nil {
		return nil, err
	}
	folder := filepath.Join(sysfsDevices, c.device.Name, "ports", strconv.Itoa(port), "pkeys")
	keys := make([]uint16, attr.PKeyTableSize)
	for i := range keys {
		text, err := os.ReadFile(filepath.Join(folder, strconv.Itoa(i)))
		if err != nil {
			return nil, c.failure("read the P_Key table", err)
		}
		key, err := strconv.ParseUint(strings.TrimSpace(string(text)), 0, 16)
		if err != nil {
			return nil, c.failure(fmt.Sprintf("read P_Key %d", i), err)
		}
		keys[i] = uint16(key)
	}
	return keys, nil
}
