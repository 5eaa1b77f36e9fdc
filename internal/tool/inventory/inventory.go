// Package inventory describes this host's RDMA devices whole: what rpctool
// devices prints, and what doctor examines. Its JSON form is rpctool's.
package inventory

import (
	"errors"
	"fmt"
	"strings"

	"github.com/goverbs/goverbs/uverbs"
)

// A Device that can't be opened has an Error, and neither limits nor ports.
type Device struct {
	Name       string  `json:"name"`
	Driver     string  `json:"driver"`
	Supported  bool    `json:"supported"`
	Node       string  `json:"node"`
	Protocol   string  `json:"protocol"`
	Firmware   string  `json:"firmware"`
	GUID       string  `json:"guid"`
	PCIAddress string  `json:"pci_address,omitempty"`
	NUMANode   int     `json:"numa_node"`
	Note       string  `json:"note,omitempty"`
	Error      string  `json:"error,omitempty"`
	Limits     *Limits `json:"limits,omitempty"`
	Ports      []Port  `json:"ports"`

	Err error `json:"-"`
}

// Limits are the most that a device offers.
type Limits struct {
	QPs           int    `json:"qps"`
	QPDepth       int    `json:"qp_depth"`
	SGEs          int    `json:"sges"`
	CQs           int    `json:"cqs"`
	CQEntries     int    `json:"cq_entries"`
	SRQs          int    `json:"srqs"`
	MRs           int    `json:"mrs"`
	MRBytes       uint64 `json:"mr_bytes"`
	MWs           int    `json:"mws"`
	ReadsInFlight int    `json:"reads_in_flight"`
	Atomics       bool   `json:"atomics"`
	XRC           bool   `json:"xrc"`
}

// A Port is one port of a Device.
type Port struct {
	Number     int     `json:"number"`
	State      string  `json:"state"`
	Active     bool    `json:"active"`
	Ethernet   bool    `json:"ethernet"`
	MTU        int     `json:"mtu"`
	MaxMTU     int     `json:"max_mtu"`
	MaxMessage int     `json:"max_message_bytes"`
	Gbps       float64 `json:"gbps"`
	LID        uint16  `json:"lid"`
	GIDs       []GID   `json:"gids"`
}

// A GID is a used slot of a port's table.
type GID struct {
	Index  int        `json:"index"`
	GID    uverbs.GID `json:"gid"`
	Type   string     `json:"type"`
	Netdev string     `json:"netdev"`
	MTU    int        `json:"mtu"`
	// Foreign marks a GID of another network namespace.
	Foreign bool `json:"foreign,omitempty"`
}

// List describes every device. It fails only if the kernel can't list them.
func List() ([]Device, error) {
	listed, err := uverbs.Devices()
	if err != nil {
		return nil, err
	}
	devices := make([]Device, len(listed))
	for i, d := range listed {
		device := &devices[i]
		*device = Device{
			Name: d.Name, Driver: d.Driver, Supported: d.Supported, Node: d.Node, Protocol: d.Protocol,
			Firmware: d.Firmware, GUID: formatGUID(d.NodeGUID), Note: d.Note, Ports: []Port{},
			PCIAddress: d.PCIAddress, NUMANode: d.NUMANode,
		}
		device.Err = device.query(d.Ports)
		if device.Err != nil {
			device.Error = device.Err.Error()
		}
	}
	return devices, nil
}

func formatGUID(guid uint64) string {
	hex := fmt.Sprintf("%016x", guid)
	return strings.Join([]string{hex[:4], hex[4:8], hex[8:12], hex[12:]}, ":")
}

func (d *Device) query(ports int) (err error) {
	c, err := uverbs.Open(d.Name)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, c.Close()) }()
	a := c.Attr()
	d.Limits = &Limits{
		QPs: a.MaxQP, QPDepth: a.MaxQPDepth, SGEs: a.MaxSGE, CQs: a.MaxCQ, CQEntries: a.MaxCQEntries, SRQs: a.MaxSRQ,
		MRs: a.MaxMR, MRBytes: a.MaxMRSize, MWs: a.MaxMW, ReadsInFlight: a.MaxInitiatorDepth, Atomics: a.Atomics, XRC: a.XRC,
	}
	for i := range ports {
		p, err := c.Port(i + 1)
		if err != nil {
			return err
		}
		entries, err := c.GIDs(p.Number)
		if err != nil {
			return err
		}
		port := Port{
			Number: p.Number, State: p.State.String(), Active: p.State == uverbs.PortActive, Ethernet: p.Ethernet,
			MTU: int(p.MTU), MaxMTU: int(p.MaxMTU), MaxMessage: p.MaxMessage, Gbps: p.Gbps, LID: p.LID, GIDs: []GID{},
		}
		for _, e := range entries {
			port.GIDs = append(port.GIDs, GID{
				Index: e.Index, GID: e.GID, Type: e.Type.String(), Netdev: e.InterfaceName, MTU: int(e.MTU), Foreign: e.Foreign,
			})
		}
		d.Ports = append(d.Ports, port)
	}
	return nil
}
