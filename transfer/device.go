package transfer

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/fabric/budget"
	"github.com/goverbs/goverbs/transfer/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// A device is a port's open RDMA device.
type device struct {
	*uverbs.Context
	// pd has the memory and the queue pairs of this engine's own batches. It
	// allows no remote access. Each ticket has another.
	pd *uverbs.PD
	// probe is the source of probes, and then their target. The two are apart
	// so that one owner's bytes never go to another.
	probe *uverbs.MR
	// idleCQ serves the queue pairs of tickets, which post nothing.
	idleCQ *uverbs.CQ
	// complete is set once all the engine's regions are registered here.
	complete atomic.Bool
}

func openDevice(name string) (*device, error) {
	context, err := uverbs.Open(name)
	if err != nil {
		return nil, err
	}
	d := &device{Context: context}
	if err := d.setUp(); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *device) setUp() (err error) {
	if d.pd, err = d.AllocPD(); err != nil {
		return err
	}
	if d.probe, err = lock(func() (*uverbs.MR, error) { return d.pd.Alloc(2*wire.ProbeSize, uverbs.LocalWrite) }); err != nil {
		return err
	}
	d.idleCQ, err = lock(func() (*uverbs.CQ, error) { return d.CreateCQ(uverbs.CQConfig{Entries: 1}) })
	return err
}

// lock makes something that takes locked memory from the process's budget.
func lock[T any](create func() (T, error)) (made T, err error) {
	err = budget.Essential(func() error {
		made, err = create()
		return err
	})
	return made, err
}

func (p *port) closeDevice() error {
	if d := p.device.Swap(nil); d != nil {
		return d.Close()
	}
	return nil
}

// onEachDevice calls use for each port whose device is there. It fails if none is.
func (e *Engine) onEachDevice(use func(*port, *device) error) error {
	missing := 0
	for _, p := range e.ports {
		err := uverbs.ErrDeviceRemoved
		if d := p.device.Load(); d != nil {
			err = use(p, d)
		}
		if errors.Is(err, uverbs.ErrDeviceRemoved) || errors.Is(err, net.ErrClosed) {
			missing++
		} else if err != nil {
			return e.explainMemlock(err)
		}
	}
	if missing > 0 && missing == len(e.ports) {
		return uverbs.ErrDeviceRemoved
	}
	return nil
}

// explainMemlock says why memory that fits the limit once may still be refused.
func (e *Engine) explainMemlock(err error) error {
	ports := 0
	for _, p := range e.ports {
		if p.device.Load() != nil {
			ports++
		}
	}
	if _, short := errors.AsType[*uverbs.MemlockError](err); !short || ports < 2 {
		return err
	}
	return fmt.Errorf("%w\nThe memory counts once for each of the %d ports in use; naming fewer devices needs less", err, ports)
}

// watchDevice opens a port's device again after each removal or reset.
func (e *Engine) watchDevice(p *port) {
	log := e.config.Logger.With("device", p.address.Device)
	for {
		_, err := p.device.Load().NextEvent(e.watching)
		if e.watching.Err() != nil {
			return
		}
		if err == nil {
			continue
		}
		log.Warn("transfer: a device is gone", "err", errors.Join(err, p.closeDevice()))
		for pauses := (backoff{longest: e.config.Timeout / 4}); err != nil; {
			if !pauses.wait(e.watching) {
				return
			}
			err = e.reopen(p)
			if _, short := errors.AsType[*uverbs.MemlockError](err); short {
				log.Warn("transfer: a device is back, but can't be used", "err", err)
			}
		}
		log.Info("transfer: a device is back")
	}
}

func (e *Engine) reopen(p *port) error {
	d, err := openDevice(p.address.Device)
	if err != nil {
		return err
	}
	return e.attach(p, d)
}

// attach gives a port its device, and registers the engine's memory there.
func (e *Engine) attach(p *port, d *device) error {
	// What is registered from now on finds the device by itself.
	p.device.Store(d)
	if err := e.restore(p, d); err != nil {
		return errors.Join(err, p.closeDevice())
	}
	d.complete.Store(true)
	return nil
}

func (e *Engine) restore(p *port, d *device) error {
	e.mu.Lock()
	regions := slices.Collect(maps.Keys(e.regions))
	tickets := slices.Collect(maps.Values(e.tickets))
	e.mu.Unlock()
	for _, region := range regions {
		if err := region.restore(p, d); err != nil {
			return err
		}
	}
	for _, ticket := range tickets {
		if err := ticket.restore(p, d); err != nil {
			return err
		}
	}
	return nil
}
