// Package rxe is the provider for Soft-RoCE. The kernel allocates the rings,
// which are mapped here, and the doorbell is a system call.
package rxe

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/rxe/rxeabi"
)

type driver struct {
	device *ioctl.Device
	queues queueTable
}

// Open is a provider.Open.
func Open(device *ioctl.Device) (provider.Context, error) {
	if err := device.GetContext(ioctl.Private{}); err != nil {
		return nil, err
	}
	return &driver{device: device}, nil
}

var errQPType = fmt.Errorf("rxe has only RC, UC and UD queue pairs: %w", errors.ErrUnsupported)

func (d *driver) AllocPD() (uint32, error) { return d.device.AllocPD(ioctl.Private{}) }

func (d *driver) CreateAH(pd uint32, path abi.AHAttr, _ bool) (handle uint32, route [48]byte, err error) {
	var reply rxeabi.CreateAHResp
	handle, err = d.device.CreateAH(pd, path, ioctl.Private{Out: abi.Bytes(&reply)})
	binary.NativeEndian.PutUint32(route[:], reply.AHNum)
	return handle, route, err
}

func (*driver) Windows() bool { return true }

// Tuning holds under emulation too.
func (*driver) Tuning() provider.Tuning {
	return provider.Tuning{
		Spin:     400 * time.Microsecond,
		WakeSpin: 2 * time.Millisecond,
		// A yield wakes another thread, which takes a processor from the peer
		// or the kernel. This outlasts a round trip to a peer that is polling.
		YieldEvery:  125 * time.Microsecond,
		NoSpinBytes: 128 << 10,
		// The kernel drops what overflows its input queue.
		BurstPackets:  64,
		ChecksumReads: true,
	}
}

func (*driver) Close() error { return nil }
