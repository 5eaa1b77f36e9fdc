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
	exclusive    = unix.IPC_CREAT | unix.IPC_EXCL
)

// Config describes a new ring. The default sizes are dada_db's.
type Config struct {
	BlockSize  int // bytes in a block; 524288 by default
	Blocks     int // 4 by default
	Readers    int // 1 by default
	HeaderSize int // bytes in each of the header ring's 8 blocks; 4096 by default

	// Permissions say who may use the ring, as for a file: 0o600 by default,
	// 0o660 to add the creator's group, or 0o666 for every user, as dada_db has it.
	// A reader needs the right to write too.
	Permissions fs.FileMode
}

// Create makes a data ring at key and its header ring at key+1, as dada_db
// does, and attaches to them. They last until [Destroy].
// If one of their keys is taken the error matches
// fs.ErrExist. A failure leaves nothing behind.
func Create(key Key, cfg Config) (_ *Ring, err error) {
	var made cleanup
	defer func() {
		if err != nil {
			err = fmt.Errorf("create ring %v: %w", key, errors.Join(err, made.run()))
		}
	}()
	readers := cmp.Or(cfg.Readers, 1)
	permissions := cmp.Or(cfg.Permissions, 0o600)
	if permissions&^0o666 != 0 || permissions&0o600 != 0o600 {
		return nil, fmt.Errorf("permissions %#o are not such as 0600, 0660 or 0666", uint32(permissions))
	}
	flags := exclusive | int(permissions)
	// The header ring is first, so whoever finds the data ring finds both.
	data := geometry{key, cmp.Or(cfg.Blocks, 4), cmp.Or(cfg.BlockSize, 524288), readers}
	header := geometry{key + 1, headerBlocks, cmp.Or(cfg.HeaderSize, 4096), readers}
	if err := cmp.Or(data.check(), header.check()); err != nil {
		return nil, err
	}
	for _, g := range []geometry{header, data} {
		if err := g.create(&made, flags); err != nil {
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

func (g geometry) create(made *cleanup, flags int) error {
	id, err := made.segment(g.key, sharedSize+bytesPerSlot*g.blocks, flags)
	if err != nil {
		return err
	}
	if err := made.sems(g.key.locks(), lockSems, flags, semValues{semWrite: 1, semRead: uint16(g.readers)}); err != nil {
		return err
	}
	for r := range g.readers {
		initial := semValues{semStartAck: maxTransfers, semEndAck: maxTransfers, semAttached: 1}
		if err := made.sems(g.key.reader(r), readerSems, flags, initial); err != nil {
			return err
		}
	}
	for i := range g.blocks {
		if _, err := made.segment(g.key.block(i), g.blockSize, flags); err != nil {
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

func (c *cleanup) segment(key Key, size, flags int) (int, error) {
	id, err := unix.SysvShmGet(key.ipc(), size, flags)
	if err != nil {
		return 0, explainCreate("segment", key, err)
	}
	*c = append(*c, segmentRemover(id))
	return id, nil
}

func (c *cleanup) sems(key Key, count, flags int, initial semValues) error {
	set, err := semGet(key, count, flags)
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
