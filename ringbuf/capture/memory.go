package capture

import (
	"errors"
	"io"
	"sync"

	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/uverbs"
)

// excessSize is the room for what a packet has beyond its due length. Still
// longer ones are dropped by the device, or end an RC connection.
const excessSize = 64 << 10

// memory is all that is registered on one device.
type memory struct {
	pd     *uverbs.PD
	hold   io.Closer // keeps the device open
	region *Region
	// scratch takes what has no place in the ring. In ModeWrite that is one
	// block; otherwise packets, then prefixes, then the excess.
	scratch *uverbs.MR

	users int
}

// A registry registers the ring with each device that senders reach. The last
// registration outlasts its users, for the next sender.
type registry struct {
	cfg    *Config
	ring   *ringbuf.Ring
	layout layout

	mu      sync.Mutex
	devices map[*uverbs.Context]*memory
}

// acquire returns the memory for a device, until release. It takes over hold.
func (r *registry) acquire(device *uverbs.Context, hold io.Closer) (*memory, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if m := r.devices[device]; m != nil {
		m.users++
		return m, hold.Close()
	}
	for other, m := range r.devices {
		if m.users > 0 {
			continue
		}
		delete(r.devices, other)
		if err := m.close(); err != nil {
			return nil, errors.Join(err, hold.Close())
		}
	}
	pd, err := device.AllocPD()
	if err != nil {
		return nil, errors.Join(err, hold.Close())
	}
	m := &memory{pd: pd, hold: hold, users: 1}
	if err := r.register(m); err != nil {
		return nil, errors.Join(err, m.close())
	}
	r.devices[device] = m
	return m, nil
}

func (r *registry) register(m *memory) (err error) {
	access, size := uverbs.LocalWrite, r.layout.scratchSlots*r.layout.stored+r.layout.depth*r.layout.prefix+excessSize
	if r.cfg.Mode == ModeWrite {
		access, size = access|uverbs.RemoteWrite, r.ring.BlockSize()
	}
	if m.region, err = Register(m.pd, r.ring, access); err == nil && (r.cfg.Mode != ModeWrite || r.cfg.Drop) {
		m.scratch, err = m.pd.Alloc(size, access)
	}
	return err
}

func (r *registry) release(m *memory) {
	r.mu.Lock()
	defer r.mu.Unlock()
	m.users--
}

func (r *registry) close() (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, m := range r.devices {
		err = errors.Join(err, m.close())
	}
	clear(r.devices)
	return err
}

func (m *memory) close() error { return errors.Join(m.pd.Close(), m.hold.Close()) }
