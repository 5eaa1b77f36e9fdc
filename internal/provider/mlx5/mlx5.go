// Package mlx5 is the provider for NVIDIA ConnectX-4 and later cards. It is
// checked against libmlx5 and on an emulated card, and has not run on a real one.
//
// The rings and their doorbell records are this process's memory, which the
// kernel pins and the card reads and writes by DMA. The doorbells are
// registers in the card's own pages (UARs). Posting and polling make no system
// call.
package mlx5

import (
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5abi"
)

// mask24 covers queue numbers, user indexes and a CQ's consumer index.
const mask24 = 1<<24 - 1

type driver struct {
	device  *ioctl.Device
	limits  mlx5abi.AllocContextResp
	uars    uars
	records records
	qps     qpTable
	regions regions
}

// Open is a provider.Open.
func Open(device *ioctl.Device) (provider.Context, error) {
	total, exclusive := staticRegisters()
	request := mlx5abi.AllocContext{
		TotalNumBFRegs: total, NumLowLatencyBFRegs: exclusive,
		MaxCQEVersion: 1, LibCaps: mlx5abi.LibCap4KUAR | mlx5abi.LibCapDynUAR,
	}
	d := &driver{device: device}
	if err := device.GetContext(ioctl.Private{In: abi.Bytes(&request), Out: abi.Bytes(&d.limits)}); err != nil {
		return nil, err
	}
	d.records.stride = max(int(d.limits.CacheLineSize), mlx5abi.BlockSize)
	if err := d.uars.open(device, &d.limits); err != nil {
		return nil, errors.Join(fmt.Errorf("map the card's doorbell page: %w", err), d.Close())
	}
	return d, nil
}

// hasUserIndexes reports whether a CQE names its queue pair by an index of our
// choosing, rather than by QPN.
func (d *driver) hasUserIndexes() bool { return d.limits.CQEVersion > 0 }

func (d *driver) AllocPD() (uint32, error) {
	var number uint32 // unused, but the kernel insists on reporting it
	return d.device.AllocPD(ioctl.Private{Out: abi.Bytes(&number)})
}

func (d *driver) Features() provider.Features {
	// Only a user index tells which XRC SRQ a CQE is for.
	return provider.Features{Windows: true, WindowBounds: true, XRC: d.hasUserIndexes(), ExactStatuses: true, FatalEvent: true}
}

func (d *driver) Tuning() provider.Tuning {
	return provider.Tuning{Spin: 50 * time.Microsecond, WakeSpin: 50 * time.Microsecond}
}

func (d *driver) Close() error { return errors.Join(d.uars.close(), d.records.close()) }
