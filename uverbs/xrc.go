package uverbs

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// XRCDomain joins XRC SRQs and the target queue pairs that deliver to them. A
// peer's [XRC] queue pair is connected to one target, and through it reaches
// every SRQ of the domain, in any process of this host. It also reaches the
// memory of those SRQs' PDs.
type XRCDomain struct {
	life    lifetime
	context *Context
	handle  uint32
}

var errNoXRC = fmt.Errorf("the device has no XRC: %w", errors.ErrUnsupported)

// OpenXRCDomain opens the domain that a file stands for, and makes it if there
// is none. All who open the same file on the same device share the domain, so
// the file's permissions guard it. The file may be closed afterwards. A nil
// file gives a private domain.
func (c *Context) OpenXRCDomain(file *os.File) (*XRCDomain, error) {
	domain := &XRCDomain{context: c}
	err := use(func() (err error) {
		if !c.attr.XRC {
			return errNoXRC
		}
		fd := -1
		if file != nil {
			fd = int(file.Fd())
			if fd < 0 {
				return os.ErrClosed
			}
		}
		domain.handle, err = c.kernel.OpenXRCD(fd)
		runtime.KeepAlive(file)
		if err != nil {
			return err
		}
		domain.life.rank, domain.life.release = rankOther, c.destroyer("an XRC domain", abi.ObjectXRCD, domain.handle)
		domain.life.dependOn(&c.life)
		return nil
	}, &c.life)
	if err != nil {
		return nil, c.failure("open an XRC domain", err)
	}
	return domain, nil
}

// CreateQP makes an [XRCTarget] queue pair, in the RESET state. Connect it to a
// peer's XRC queue pair. It has no queues, CQs or PD of its own.
func (d *XRCDomain) CreateQP() (*QP, error) {
	return d.newTarget("create a QP (XRC target)", func(id uint64) (provider.QP, QPState, error) {
		request := ioctl.QPRequest{UserHandle: id, Type: abi.QPTXRCTgt, XRCD: d.handle}
		target, err := d.context.driver.CreateQP(request, nil, nil, nil)
		return target, StateReset, explainRings(err)
	})
}

// OpenQP shares the domain's target queue pair of that number, which another
// process may have made. The queue pair lasts until all have closed it.
func (d *XRCDomain) OpenQP(number uint32) (*QP, error) {
	kernel := d.context.kernel
	return d.newTarget(fmt.Sprintf("open the XRC domain's QP %d", number), func(id uint64) (provider.QP, QPState, error) {
		handle, err := kernel.OpenQP(id, d.handle, number)
		if err != nil {
			return nil, 0, err
		}
		target := &openedTarget{kernel, handle, number}
		now, err := kernel.QueryQP(handle, abi.QPState)
		if err != nil {
			return nil, 0, errors.Join(err, target.Destroy())
		}
		return target, QPState(now.QPState), nil
	})
}

func (d *XRCDomain) newTarget(operation string, create func(id uint64) (provider.QP, QPState, error)) (*QP, error) {
	qp := newQP(d.context)
	qp.config.Type = XRCTarget
	err := use(func() error {
		qp.id = d.context.events.newID()
		target, state, err := create(qp.id)
		if err != nil {
			return err
		}
		qp.driver = target
		qp.start(state, &d.life)
		return nil
	}, &d.life)
	if err != nil {
		return nil, d.context.failure(operation, err)
	}
	return qp, nil
}

// Close closes the domain's SRQs and queue pairs of this Context, and its share
// of the domain.
func (d *XRCDomain) Close() error { return d.life.close() }

// openedTarget is a provider.QP that is only a handle, alike for all drivers.
type openedTarget struct {
	kernel         *ioctl.Device
	handle, number uint32
}

func (t *openedTarget) Handle() uint32 { return t.handle }
func (t *openedTarget) Number() uint32 { return t.number }
func (t *openedTarget) Destroy() error { return t.kernel.Destroy(abi.ObjectQP, t.handle) }

func (t *openedTarget) Modify(request *abi.ModifyQP) error {
	return t.kernel.ModifyQP(request, ioctl.Private{})
}

func (*openedTarget) Cap() abi.QPCap                    { return abi.QPCap{} }
func (*openedTarget) PostSend([]work.Send) (int, error) { return 0, work.ErrQueueFull }
func (*openedTarget) PostRecv([]work.Recv) (int, error) { return 0, work.ErrQueueFull }
func (*openedTarget) Clear() provider.Dropped           { return provider.Dropped{} }
func (*openedTarget) Free() error                       { return nil }
