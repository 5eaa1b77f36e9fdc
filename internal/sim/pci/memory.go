//go:build linux

package pci

import (
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// Memory is the guest's RAM, which QEMU shares as files.
type Memory struct {
	mu      sync.RWMutex
	files   map[uint64][]byte // each mapped whole, by inode
	regions []region
}

type region struct {
	address uint64
	bytes   []byte
}

// DMA returns size bytes at a physical address of the guest, or nil if they
// are not all RAM. They stay valid until Close.
func (m *Memory) DMA(address, size uint64) []byte {
	m.mu.RLock()
	defer m.mu.RUnlock()
	for _, r := range m.regions {
		offset := address - r.address
		if length := uint64(len(r.bytes)); offset < length && size <= length-offset {
			return r.bytes[offset:][:size:size]
		}
	}
	return nil
}

// Close unmaps the RAM.
func (m *Memory) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	var errs []error
	for _, file := range m.files {
		errs = append(errs, unix.Munmap(file))
	}
	m.files, m.regions = nil, nil
	return errors.Join(errs...)
}

// open returns a part of a file as the region at an address.
func (m *Memory) open(fd int, address, offset, size uint64) (region, error) {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return region{}, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.files[stat.Ino] == nil {
		file, err := unix.Mmap(fd, 0, int(stat.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		if err != nil {
			return region{}, fmt.Errorf("map the guest's memory: %w", err)
		}
		if m.files == nil {
			m.files = map[uint64][]byte{}
		}
		m.files[stat.Ino] = file
	}
	file := m.files[stat.Ino]
	if length := uint64(len(file)); offset > length || size > length-offset {
		return region{}, fmt.Errorf("the guest's memory at %#x lies outside its file", address)
	}
	return region{address, file[offset:][:size]}, nil
}

// replace drops the regions that start in a range, and adds others.
func (m *Memory) replace(address, size uint64, regions ...region) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.regions = slices.DeleteFunc(m.regions, func(r region) bool { return r.address-address < size })
	m.regions = append(m.regions, regions...)
}
