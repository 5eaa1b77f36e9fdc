//go:build linux

// Package pci lets Go code be a PCI device of a QEMU guest. It has what every
// device needs: configuration space, MSI-X, access to the guest's memory, and
// the two protocols in which QEMU speaks to a device in another process.
package pci

import (
	"encoding/binary"
	"sync"
)

var le = binary.LittleEndian

// A Device is what lies behind a Function. Its methods are called one at a time.
type Device interface {
	ReadBAR(offset uint64, into []byte)
	WriteBAR(offset uint64, data []byte)
	// Configure is called when the guest has written to the configuration
	// space from VendorOffset on, with all those bytes.
	Configure(vendor [VendorSize]byte)
	Reset()
}

// Identity is what a driver recognises a device by.
type Identity struct {
	Vendor, Device, Subsystem uint16
	Class                     uint32
}

// The shape of every Function.
const (
	BARSize      = 32 << 20 // of BAR 0, the only one
	Vectors      = 16
	VendorOffset = 0xf0
	VendorSize   = configSize - VendorOffset
)

// Offsets in configuration space, and in the BAR.
const (
	configSize = 256

	commandOffset      = 0x04
	statusOffset       = 0x06
	classOffset        = 0x08
	barOffset          = 0x10
	subsystemOffset    = 0x2c
	capabilitiesOffset = 0x34
	msixOffset         = 0x40

	msixTable     = 0x2000
	msixPending   = 0x3000
	msixEntrySize = 16
)

// A Function is one PCI function, as the guest's kernel finds it.
type Function struct {
	Memory

	mu       sync.Mutex
	config   [configSize]byte
	writable [configSize]byte // the bits of config that the guest may change
	table    [Vectors * msixEntrySize]byte
	pending  [Vectors]bool
	// signal interrupts the guest, or returns false if the vector is masked.
	signal func(vector int) bool
}

// NewFunction returns a Function that no guest has yet.
func NewFunction(id Identity) *Function {
	const (
		memoryMasterAndNoINTx = 0x0406
		hasCapabilities       = 0x10
		msixID                = 0x11
	)
	f := &Function{signal: func(int) bool { return false }}
	le.PutUint16(f.config[0:], id.Vendor)
	le.PutUint16(f.config[2:], id.Device)
	le.PutUint16(f.config[statusOffset:], hasCapabilities)
	le.PutUint32(f.config[classOffset:], id.Class<<8)
	le.PutUint16(f.config[subsystemOffset:], id.Vendor)
	le.PutUint16(f.config[subsystemOffset+2:], id.Subsystem)
	f.config[capabilitiesOffset] = msixOffset
	f.config[msixOffset] = msixID
	le.PutUint16(f.config[msixOffset+2:], Vectors-1)
	le.PutUint32(f.config[msixOffset+4:], msixTable)
	le.PutUint32(f.config[msixOffset+8:], msixPending)

	le.PutUint16(f.writable[commandOffset:], memoryMasterAndNoINTx)
	le.PutUint32(f.writable[barOffset:], ^uint32(BARSize-1))
	f.writable[msixOffset+3] = msixEnabled | msixAllMasked
	for i := VendorOffset; i < configSize; i++ {
		f.writable[i] = 0xff
	}
	for vector := range Vectors {
		f.table[vector*msixEntrySize+entryControl] = entryMasked
	}
	return f
}

// The bits that mask interrupts: for the function, and in an entry of the table.
const (
	msixEnabled   = 0x80
	msixAllMasked = 0x40

	entryControl = 12
	entryMasked  = 1
)

// Interrupt raises a vector, now or as soon as the guest unmasks it.
func (f *Function) Interrupt(vector int) {
	if vector < 0 || vector >= Vectors {
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pending[vector] = !f.signal(vector)
}

func (f *Function) raisePendingLocked() {
	for vector, pending := range f.pending {
		if pending {
			f.pending[vector] = !f.signal(vector)
		}
	}
}

// messageLocked returns the write that raises a vector, unless that is masked.
func (f *Function) messageLocked(vector int) (address uint64, data uint32, ok bool) {
	entry := f.table[vector*msixEntrySize:]
	ok = f.config[msixOffset+3]&(msixEnabled|msixAllMasked) == msixEnabled && entry[entryControl]&entryMasked == 0
	return le.Uint64(entry), le.Uint32(entry[8:]), ok
}

func (f *Function) readConfig(offset uint64, into []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	copy(into, f.config[min(offset, configSize):])
}

func (f *Function) writeConfig(device Device, offset uint64, data []byte) {
	if offset >= configSize {
		return
	}
	f.mu.Lock()
	for i, b := range data[:min(len(data), configSize-int(offset))] {
		at := int(offset) + i
		f.config[at] = f.config[at]&^f.writable[at] | b&f.writable[at]
	}
	f.raisePendingLocked()
	vendor := [VendorSize]byte(f.config[VendorOffset:])
	f.mu.Unlock()
	if offset >= VendorOffset {
		device.Configure(vendor)
	}
}

func (f *Function) inTable(offset uint64) bool {
	return offset >= msixTable && offset < msixTable+uint64(len(f.table))
}

func (f *Function) readBAR(device Device, offset uint64, into []byte) {
	if !f.inTable(offset) {
		device.ReadBAR(offset, into)
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	copy(into, f.table[offset-msixTable:])
}

func (f *Function) writeBAR(device Device, offset uint64, data []byte) {
	if !f.inTable(offset) {
		device.WriteBAR(offset, data)
		return
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	copy(f.table[offset-msixTable:], data)
	f.raisePendingLocked()
}
