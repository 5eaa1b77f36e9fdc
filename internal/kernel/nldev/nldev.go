// Package nldev asks the kernel about RDMA devices over netlink.
package nldev

import (
	"errors"
	"fmt"
	"path/filepath"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
)

// ErrNoRDMA means that the kernel has no RDMA subsystem, or hasn't loaded it.
var ErrNoRDMA = errors.New("this kernel has no RDMA support loaded: run `modprobe -a ib_uverbs rdma_ucm` as root, " +
	"and if those modules don't exist, boot a kernel built with CONFIG_INFINIBAND")

// Conn is a netlink socket to the RDMA subsystem.
type Conn struct{ conn *netlink.Conn }

// Dial opens a Conn, or fails with ErrNoRDMA.
func Dial() (*Conn, error) {
	conn, err := Socket()
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return nil, ErrNoRDMA
	}
	if err != nil {
		return nil, fmt.Errorf("open RDMA netlink: %w", err)
	}
	return &Conn{conn}, nil
}

// Socket opens the socket under a Conn. Tests replace it to replay recorded replies.
var Socket = func() (*netlink.Conn, error) { return netlink.Dial(unix.NETLINK_RDMA, nil) }

// Close closes the socket.
func (c *Conn) Close() error { return c.conn.Close() }

// execute sends one command and hands each reply to decode.
func (c *Conn) execute(command uint16, flags netlink.HeaderFlags, request *netlink.AttributeEncoder, decode func(*netlink.AttributeDecoder)) error {
	data, err := request.Encode()
	if err != nil {
		return err
	}
	replies, err := c.conn.Execute(netlink.Message{
		Header: netlink.Header{Type: netlink.HeaderType(abi.NLNLDev<<10 | command), Flags: netlink.Request | flags},
		Data:   data,
	})
	if err != nil {
		return err
	}
	for _, reply := range replies {
		attrs, err := netlink.NewAttributeDecoder(reply.Data)
		if err != nil {
			return err
		}
		decode(attrs)
		if attrs.Err() != nil {
			return attrs.Err()
		}
	}
	return nil
}

// Device is an RDMA device.
type Device struct {
	Index    uint32
	Name     string
	Ports    int
	Firmware string
	NodeGUID uint64
	Protocol string // ib, roce, iw or opa
}

// Devices lists the devices of this network namespace.
func (c *Conn) Devices() ([]Device, error) {
	var devices []Device
	err := c.execute(abi.NLDevCmdGet, netlink.Dump, netlink.NewAttributeEncoder(), func(attrs *netlink.AttributeDecoder) {
		var device Device
		for attrs.Next() {
			switch attrs.Type() {
			case abi.NLDevAttrDevIndex:
				device.Index = attrs.Uint32()
			case abi.NLDevAttrDevName:
				device.Name = attrs.String()
			case abi.NLDevAttrPortIndex:
				device.Ports = int(attrs.Uint32())
			case abi.NLDevAttrFWVersion:
				device.Firmware = attrs.String()
			case abi.NLDevAttrNodeGUID:
				device.NodeGUID = attrs.Uint64()
			case abi.NLDevAttrDevProtocol:
				device.Protocol = attrs.String()
			}
		}
		if device.Name != "" {
			devices = append(devices, device)
		}
	})
	if err != nil {
		return nil, fmt.Errorf("list RDMA devices: %w", err)
	}
	return devices, nil
}

// CharDev is a device node.
type CharDev struct {
	Path   string
	ABI    uint64
	Number uint64 // as in Stat_t.Rdev
	Driver uint32 // of a uverbs node only
}

// Uverbs returns a device's uverbs node.
func (c *Conn) Uverbs(index uint32) (CharDev, error) {
	request := netlink.NewAttributeEncoder()
	request.Uint32(abi.NLDevAttrDevIndex, index)
	return c.charDev(request, "uverbs", "ib_uverbs")
}

// CM returns the connection manager's node.
func (c *Conn) CM() (CharDev, error) {
	return c.charDev(netlink.NewAttributeEncoder(), "rdma_cm", "rdma_ucm")
}

func (c *Conn) charDev(request *netlink.AttributeEncoder, kind, module string) (CharDev, error) {
	request.String(abi.NLDevAttrChardevType, kind)
	var node CharDev
	err := c.execute(abi.NLDevCmdGetChardev, 0, request, func(attrs *netlink.AttributeDecoder) {
		for attrs.Next() {
			switch attrs.Type() {
			case abi.NLDevAttrChardevName:
				node.Path = filepath.Join("/dev/infiniband", attrs.String())
			case abi.NLDevAttrChardevABI:
				node.ABI = attrs.Uint64()
			case abi.NLDevAttrChardev:
				node.Number = attrs.Uint64()
			case abi.NLDevAttrUverbsDriverID:
				node.Driver = attrs.Uint32()
			}
		}
	})
	if err != nil {
		return CharDev{}, fmt.Errorf("find the %s device node (is the module loaded? run `modprobe %s`): %w", kind, module, err)
	}
	return node, nil
}
