// Package ioctl sends commands to a uverbs device.
//
// Everything goes by ioctl, because a write is tied to the credentials of the
// thread that opened the file and stops working after Setuid.
package ioctl

import (
	"slices"
	"sync"
)

// Kernel is an open uverbs device. It is the seam at which tests replace the
// kernel.
type Kernel interface {
	// Ioctl runs the command and fills in its outputs. It fails with a bare
	// syscall.Errno.
	Ioctl(cmd *Command) error
	// Mmap maps device memory, shared.
	Mmap(offset int64, length, prot int) ([]byte, error)
	Munmap(mem []byte) error
	Close() error
}

// Command is one ioctl.
type Command struct {
	Object, Method uint16
	Driver         uint32
	Attrs          []Attr
	// Brief promises that the kernel neither sleeps nor works for long. The
	// scheduler is then not told of the call, which can cost it a thread's wake-up.
	Brief bool

	frame []uint64 // the encoding, kept so that a doorbell can be rung again
}

// Kind is how an attribute travels.
type Kind uint8

// The kinds of attribute. For the last two, Value is a handle or a file
// descriptor.
const (
	KindIn  Kind = iota // the kernel reads Data
	KindOut             // the kernel writes Data
	KindRef             // Value names an object
	KindNew             // the kernel stores a new object's name in Value
)

// Attr is one argument of a Command.
type Attr struct {
	ID       uint16
	Kind     Kind
	Optional bool // a kernel that doesn't know it may ignore it
	Data     []byte
	Value    uint64
}

// Attr returns the attribute with that id, or nil.
func (c *Command) Attr(id uint16) *Attr {
	for i := range c.Attrs {
		if c.Attrs[i].ID == id {
			return &c.Attrs[i]
		}
	}
	return nil
}

// StandIn is a device that a test provides in place of the kernel's.
type StandIn struct {
	Name   string
	Driver uint32
	Open   func() (Kernel, error)
}

var standIns struct {
	sync.Mutex
	list []*StandIn
}

// Attach adds a device to those that this process finds, until detach is called.
func Attach(device StandIn) (detach func()) {
	standIns.Lock()
	defer standIns.Unlock()
	standIns.list = append(standIns.list, &device)
	return func() {
		standIns.Lock()
		defer standIns.Unlock()
		standIns.list = slices.DeleteFunc(standIns.list, func(s *StandIn) bool { return s == &device })
	}
}

// StandIns returns the attached devices.
func StandIns() []*StandIn {
	standIns.Lock()
	defer standIns.Unlock()
	return slices.Clone(standIns.list)
}
