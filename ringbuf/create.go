package ringbuf

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"

	"golang.org/x/sys/unix"
)

// Limits of a ring. The kernel's own, kernel.shmmni above all, may be lower.
const (
	MaxReaders   = 8
	MaxBlocks    = 32767 // the largest value of a semaphore
	MaxBlockSize = 1 << 40
)

const (
	headerBlocks = 8
	createFlags  = unix.IPC_CREAT | unix.IPC_EXCL | 0o666
)

// Config describes a new ring. The defaults are dada_db's.
type Config struct {
	BlockSize  int // bytes in a block; 524288 by default
	Blocks     int // 4 by default
	Readers    int // 1 by default
	HeaderSize int // bytes in each of the header ring's 8 blocks; 4096 by default
}

// Create makes a data ring at key and its header ring at key+1, as dada_db
// does, and attaches to them. They last until [Destroy], and every user of the
// host may use them. If one of their keys is taken the error matches
// fs.ErrExist. A failure leaves nothing behind.
func Create(key Key, cfg Config) (_ *Ring, err error) {
	var made cleanup
	defer func() {
		if err != nil {
			err = fmt.Errorf("create ring %v: %w", key, errors.Join(err, made.run()))
		}
	}()
	readers := cmp.Or(cfg.Readers, 1)
	// The header ring is first, so whoever finds the data ring finds both.
	data := geometry{key, cmp.Or(cfg.Blocks, 4), cmp.Or(cfg.BlockSize, 524288), readers}
	header := geometry{key + 1, headerBlocks, cmp.Or(cfg.HeaderSize, 4096), readers}
	if err := cmp.Or(data.check(), header.check()); err != nil {
		return nil, err
	}
	for _, g := range []geometry{header, data} {
		if err := g.create(&made); err != nil {
			return nil, err
		}
	}
	return Attach(key)
}

type geometry struct {
	key                        Key
	blocks, blockSize, readers int
}

func (g geometry) check() error {
	switch {
	case g.blocks < 1 || g.blocks > MaxBlocks:
		return fmt.Errorf("%d blocks: a ring has 1 to %d", g.blocks, MaxBlocks)
	case g.blockSize < 1 || g.blockSize > MaxBlockSize:
		return fmt.Errorf("blocks of %d bytes: the size must be from 1 byte to 1 TiB", g.blockSize)
	case g.readers < 1 || g.readers > MaxReaders:
		return fmt.Errorf("%d readers: a ring has 1 to %d", g.readers, MaxReaders)
	case g.key%keyStep == 0 && (g.key == 0 || g.key.block(g.blocks-1) < g.key):
		return errors.New("one of its objects would get the key 0, which is private; choose another key")
	}
	var info unix.Sysinfo_t
	if err := unix.Sysinfo(&info); err != nil {
		return fmt.Errorf("sysinfo: %w", err)
	}
	// Segments get their pages on first use, when it is too late to refuse.
	if have := (info.Totalram + info.Totalswap) * uint64(info.Unit); uint64(g.blocks*g.blockSize) > have {
		return fmt.Errorf("%d blocks of %d bytes exceed this host's %d bytes of memory: %w", g.blocks, g.blockSize, have, unix.ENOMEM)
	}
	return nil
}

func (g geometry) create(made *cleanup) error {
	id, err := made.segment(g.key, sharedSize+bytesPerSlot*g.blocks)
	if err != nil {
		return err
	}
	if err := made.sems(g.key.locks(), lockSems, semValues{semWrite: 1, semRead: uint16(g.readers)}); err != nil {
		return err
	}
	for r := range g.readers {
		initial := semValues{semStartAck: maxTransfers, semEndAck: maxTransfers, semAttached: 1}
		if err := made.sems(g.key.reader(r), readerSems, initial); err != nil {
			return err
		}
	}
	for i := range g.blocks {
		if _, err := made.segment(g.key.block(i), g.blockSize); err != nil {
			return err
		}
	}
	segment, err := unix.SysvShmAttach(id, 0, 0)
	if err != nil {
		return fmt.Errorf("attach segment %v: %w", g.key, err)
	}
	s := viewSync(segment, g.blocks, g.blockSize, g.readers)
	s.initialise(g.key)
	return unix.SysvShmDetach(segment)
}

// A cleanup lists how to remove IPC objects.
type cleanup []func() error

func (c *cleanup) segment(key Key, size int) (int, error) {
	id, err := unix.SysvShmGet(key.ipc(), size, createFlags)
	if err != nil {
		return 0, explainCreate("segment", key, err)
	}
	*c = append(*c, segmentRemover(id))
	return id, nil
}

func (c *cleanup) sems(key Key, count int, initial semValues) error {
	set, err := semGet(key, count, createFlags)
	if err != nil {
		return explainCreate("semaphores", key, err)
	}
	*c = append(*c, set.remove)
	return set.setValues(initial)
}

func (c *cleanup) run() error {
	var first error
	for _, remove := range slices.Backward(*c) {
		first = cmp.Or(first, remove())
	}
	return first
}

func segmentRemover(id int) func() error {
	return func() error {
		_, err := unix.SysvShmCtl(id, unix.IPC_RMID, nil)
		return err
	}
}

func explainCreate(what string, key Key, err error) error {
	remedy := ""
	switch {
	case errors.Is(err, unix.EEXIST):
		remedy = "; destroy the ring that has this key, or choose another (a ring also uses key+1, and both plus multiples of 10000)"
	case errors.Is(err, unix.ENOSPC):
		remedy = "; use fewer blocks, or raise the sysctls kernel.shmmni, kernel.shmall or kernel.sem"
	case errors.Is(err, unix.EINVAL):
		remedy = "; use smaller blocks, or raise the sysctl kernel.shmmax"
	}
	return fmt.Errorf("%s %v: %w%s", what, key, err, remedy)
}

// Destroy removes the ring at key and its header ring, or what a failed
// dada_db left of them. Processes still attached keep their memory, and their
// calls fail with [ErrDestroyed]. If there is no ring the error matches
// fs.ErrNotExist.
func Destroy(key Key) error {
	var found cleanup
	creator, err := found.ring(key, 0)
	if err == nil {
		if _, err = found.ring(key+1, creator); errors.Is(err, fs.ErrNotExist) {
			err = nil
		}
	}
	if err == nil {
		err = found.run()
	}
	if err != nil {
		return fmt.Errorf("destroy ring %v: %w", key, err)
	}
	return nil
}

// ring lists the objects of the ring at key and returns the process that made
// it. What another process made is left alone: the keys of a ring that failed
// halfway may be those of the ring it collided with.
func (c *cleanup) ring(key Key, creator int32) (int32, error) {
	id, desc, err := findSegment(key)
	if err != nil || creator != 0 && desc.Cpid != creator {
		return 0, err
	}
	s, err := attachSync(id)
	if err != nil {
		return 0, err
	}
	*c = append(*c, segmentRemover(id))
	for slot := range s.blocks {
		if id, block, err := findSegment(s.blockKey(slot)); err == nil && block.Cpid == desc.Cpid && block.Segsz == uint64(s.blockSize) {
			*c = append(*c, segmentRemover(id))
		}
	}
	if set, err := findSems(s.locksKey, lockSems); err == nil {
		*c = append(*c, set.remove)
	}
	for _, key := range s.readerKeys[:s.readers] {
		if set, err := findSems(key, readerSems); err == nil {
			*c = append(*c, set.remove)
		}
	}
	return desc.Cpid, unix.SysvShmDetach(s.segment)
}
