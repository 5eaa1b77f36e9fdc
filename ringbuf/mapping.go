package ringbuf

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// shmRemap lets shmat replace an existing mapping.
const shmRemap = 0o40000

// A mapping is one ring's objects, attached to this process.
type mapping struct {
	syncSegment
	id     int // of the sync segment
	locks  semSet
	sems   []semSet // by reader
	memory []byte   // all blocks, a stride apart
	stride int
}

// missingRingError matches fs.ErrNotExist, without ENOENT's talk of files.
type missingRingError struct{}

func (missingRingError) Error() string {
	return "no ring has this key; make one with rpctool ring create or dada_db"
}
func (missingRingError) Is(target error) bool { return target == fs.ErrNotExist }

func findSegment(key Key) (id int, desc unix.SysvShmDesc, err error) {
	if key == unix.IPC_PRIVATE {
		return 0, desc, missingRingError{}
	}
	if id, err = unix.SysvShmGet(key.ipc(), 0, 0); err == nil {
		_, err = unix.SysvShmCtl(id, unix.IPC_STAT, &desc)
	}
	if errors.Is(err, unix.ENOENT) {
		err = missingRingError{}
	}
	if errors.Is(err, unix.EACCES) {
		err = fmt.Errorf("%w: it is another user's, who can share it with rpctool ring create --share", err)
	}
	return id, desc, err
}

func attachSync(id int) (syncSegment, error) {
	segment, err := unix.SysvShmAttach(id, 0, 0)
	if err != nil {
		return syncSegment{}, err
	}
	s, err := parseSync(segment)
	if err != nil {
		return syncSegment{}, errors.Join(err, unix.SysvShmDetach(segment))
	}
	return s, nil
}

func mapRing(key Key) (*mapping, error) {
	id, _, err := findSegment(key)
	if err != nil {
		return nil, err
	}
	m := &mapping{id: id}
	if m.syncSegment, err = attachSync(id); err != nil {
		return nil, err
	}
	if err = m.findSems(); err == nil {
		err = m.mapBlocks()
	}
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%w: some of its segments or semaphores are missing", ErrDamaged)
	}
	if err != nil {
		return nil, errors.Join(err, m.unmap())
	}
	return m, nil
}

func (m *mapping) findSems() (err error) {
	if m.locks, err = findSems(m.locksKey, lockSems); err != nil {
		return err
	}
	m.sems = make([]semSet, m.readers)
	for r := range m.sems {
		if m.sems[r], err = findSems(m.readerKeys[r], readerSems); err != nil {
			return err
		}
	}
	return nil
}

// mapBlocks reserves one range and attaches each block's segment inside it,
// so that a device can register the whole ring at once.
func (m *mapping) mapBlocks() (err error) {
	page := os.Getpagesize()
	m.stride = (m.blockSize + page - 1) / page * page
	m.memory, err = unix.Mmap(-1, 0, m.blocks*m.stride, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return fmt.Errorf("reserve addresses for %d blocks of %d bytes: %w", m.blocks, m.blockSize, err)
	}
	for slot := range m.blocks {
		id, desc, err := findSegment(m.blockKey(slot))
		if err != nil {
			return fmt.Errorf("block %d: %w", slot, err)
		}
		// A larger segment would replace whatever lies beyond its place.
		if desc.Segsz != uint64(m.blockSize) {
			return fmt.Errorf("%w: block %d has %d bytes instead of %d", ErrDamaged, slot, desc.Segsz, m.blockSize)
		}
		place := uintptr(unsafe.Pointer(&m.memory[slot*m.stride]))
		if _, err := unix.SysvShmAttach(id, place, shmRemap); err != nil {
			return fmt.Errorf("attach block %d: %w", slot, err)
		}
	}
	return nil
}

func (m *mapping) unmap() error {
	err := unix.SysvShmDetach(m.segment)
	if m.memory != nil {
		err = errors.Join(err, unix.Munmap(m.memory))
	}
	return err
}

func (m *mapping) block(number uint64) Block {
	slot := m.slot(number)
	start := slot * m.stride
	return Block{Data: m.memory[start : start+m.blockSize : start+m.blockSize], Number: number, Slot: slot}
}
