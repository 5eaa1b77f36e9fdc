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
	"github.com/goverbs/goverbs/internal/provider/route"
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

var (
	errQPType = fmt.Errorf("rxe has only RC, UC and UD queue pairs: %w", errors.ErrUnsupported)
	errOldAH  = fmt.Errorf("this kernel's Soft-RoCE doesn't number its address handles, as that of Linux 5.16 does: %w", errors.ErrUnsupported)
)

func (d *driver) AllocPD() (uint32, error) { return d.device.AllocPD(ioctl.Private{}) }

func (d *driver) CreateAH(pd uint32, path abi.AHAttr, _ bool) (handle uint32, encoded route.Route, err error) {
	var reply rxeabi.CreateAHResp
	handle, err = d.device.CreateAH(pd, path, ioctl.Private{Out: abi.Bytes(&reply)})
	if err == nil && reply.AHNum == 0 {
		return 0, encoded, errors.Join(errOldAH, d.device.Destroy(abi.ObjectAH, handle))
	}
	binary.NativeEndian.PutUint32(route.Bytes(&encoded), reply.AHNum)
	return handle, encoded, err
}

func (*driver) Features() provider.Features {
	return provider.Features{Windows: true, Drain: true, RawEventReads: true}
}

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
