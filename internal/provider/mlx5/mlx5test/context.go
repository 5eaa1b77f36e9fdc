package mlx5test

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/kernel/abi"
	"github.com/goverbs/goverbs/internal/kernel/ioctl"
)

// context is one opening of the device, and an ioctl.Kernel.
type context struct {
	card    *Card
	objects map[uint32]object
	lowest  uint32 // no handle below it is free
	records map[*record]bool
	cqs     []*cq

	userIndexes bool
	doorbells

	async    *eventFile
	channels map[int]*eventFile // by the reader's descriptor
}

// object is what a handle names. The kernel refuses to destroy one that is in use.
type object interface{ destroy(*context) error }

func (c *Card) open() (ioctl.Kernel, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	opened := &context{card: c, objects: map[uint32]object{}, records: map[*record]bool{}, channels: map[int]*eventFile{}}
	c.contexts[opened] = struct{}{}
	return opened, nil
}

// add gives an object the lowest free handle, as the kernel does.
func (c *context) add(o object) uint32 {
	for c.objects[c.lowest] != nil {
		c.lowest++
	}
	c.objects[c.lowest] = o
	return c.lowest
}

func (c *context) destroy(handle uint32) error {
	o := c.objects[handle]
	if o == nil {
		return unix.ENOENT
	}
	if err := o.destroy(c); err != nil {
		return err
	}
	delete(c.objects, handle)
	c.lowest = min(c.lowest, handle)
	return nil
}

func (c *context) dropObjects() {
	for len(c.objects) > 0 {
		for handle, o := range c.objects {
			if q, ok := o.(*qp); ok {
				q.groups = nil
			}
			_ = c.destroy(handle) // one that is in use goes in a later round
		}
	}
	c.async.close()
	for _, channel := range c.channels {
		channel.close()
	}
}

func (c *context) Close() error {
	c.card.mu.Lock()
	defer c.card.mu.Unlock()
	if c.card.config.Intercept == nil && len(c.objects) > 0 {
		c.card.fault("a context was closed with %d objects left", len(c.objects))
	}
	if slices.ContainsFunc(c.pages, func(page *uarPage) bool { return page.mem != nil }) {
		c.card.fault("a context was closed with a doorbell page still mapped")
	}
	c.dropObjects()
	delete(c.card.contexts, c)
	return nil
}

// eventFile is the writing end of a pipe that stands for an event file.
type eventFile struct{ fd int }

func newEventFile() (file *eventFile, reader int, err error) {
	var ends [2]int
	err = unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK)
	return &eventFile{ends[1]}, ends[0], err
}

func (f *eventFile) send(event []byte) {
	if f != nil && f.fd >= 0 {
		_, _ = unix.Write(f.fd, event) // the reader may be gone
	}
}

func (f *eventFile) close() {
	if f != nil && f.fd >= 0 {
		_ = unix.Close(f.fd)
		f.fd = -1
	}
}

func (c *context) createChannel(abi.ResponseOnly) (uint32, error) {
	file, reader, err := newEventFile()
	if err == nil {
		c.channels[reader].close() // its reader has gone, or the number would differ
		c.channels[reader] = file
	}
	return uint32(reader), err
}

// The async events that the card raises.
const (
	eventCQError        = 0
	eventInvalidRequest = 2
	eventAccessError    = 3
	eventDeviceFatal    = 8
	eventSRQLimit       = 15
	eventLastWQEReached = 16
)

func (c *context) raise(kind uint32, userHandle uint64) {
	c.async.send(abi.Bytes(&abi.AsyncEventDesc{Element: userHandle, EventType: kind}))
}
