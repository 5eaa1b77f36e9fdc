package ringbuf

import (
	"errors"
	"fmt"
	"io/fs"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A gapTable is a segment beside the ring, with a row for each slot. PSRDADA's
// layout has no room for it. The first writer that marks a gap makes it. A row
// belongs to whoever has its block, so the ring's semaphores guard it too.
//
// dada_db -d doesn't know the table, so the last process to need it removes it.
type gapTable struct {
	id       int
	segment  []byte // nil until attached
	rowBytes int
	rows     uint64
}

// gapHead begins the segment. A table can outlast its ring, so it names that.
type gapHead struct {
	magic  atomic.Uint64
	ringID atomic.Int64 // of the sync segment
}

// gapRowHead begins a row.
type gapRowHead struct {
	stamp atomic.Uint64 // one more than the number of the block described
	count atomic.Uint64
}

type gapRow struct {
	*gapRowHead
	gaps []Gap
}

const (
	gapMagic = 0x3170616773626776 // "vgbsgap1"

	// retiredMagic tells those who still have a table attached to look again.
	retiredMagic = 0x3070616773626776 // "vgbsgap0"

	// Heads and gaps are all of this size.
	gapEntryBytes = 16

	// shmNoReserve leaves a segment's pages uncounted until they are used.
	shmNoReserve = 0o10000
)

func gapRowBytes(blockSize int) int {
	return gapEntryBytes * (1 + min(max(blockSize/256, 64), 1<<20))
}

func gapTableBytes(m *mapping) int { return gapEntryBytes + m.blocks*gapRowBytes(m.blockSize) }

func headOf(segment []byte) *gapHead { return (*gapHead)(unsafe.Pointer(&segment[0])) }

func (t *gapTable) attached() bool {
	return t.segment != nil && headOf(t.segment).magic.Load() == gapMagic
}

// find attaches the ring's table, and reports whether there is one.
func (t *gapTable) find(ring *Ring) (bool, error) {
	if t.attached() {
		return true, nil
	}
	if err := t.detach(); err != nil {
		return false, err
	}
	id, desc, err := findSegment(ring.key.gaps())
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return false, nil // the ring's own table has the ring's permissions
	}
	if err != nil || desc.Segsz != uint64(gapTableBytes(ring.m)) {
		return false, ignoreRemoved(err)
	}
	if err := t.attach(ring, id); err != nil {
		return false, ignoreRemoved(err)
	}
	if head := headOf(t.segment); head.magic.Load() != gapMagic || head.ringID.Load() != int64(ring.m.id) {
		return false, t.detach()
	}
	return true, nil
}

// ignoreRemoved passes over a segment that went between two calls.
func ignoreRemoved(err error) error {
	if errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EIDRM) {
		return nil
	}
	return err
}

func (t *gapTable) attach(ring *Ring, id int) error {
	segment, err := unix.SysvShmAttach(id, 0, 0)
	if err != nil {
		return fmt.Errorf("attach the gap table of ring %v: %w", ring.key, err)
	}
	*t = gapTable{id, segment, gapRowBytes(ring.m.blockSize), uint64(ring.m.blocks)}
	return nil
}

// create attaches the ring's table, after making it if there is none.
func (t *gapTable) create(ring *Ring) error {
	if found, err := t.find(ring); found || err != nil {
		return err
	}
	var desc unix.SysvShmDesc
	if _, err := unix.SysvShmCtl(ring.m.id, unix.IPC_STAT, &desc); err != nil {
		return err
	}
	if _, err := removeGapTable(ring.key); err != nil {
		return err
	}
	id, err := unix.SysvShmGet(ring.key.gaps().ipc(), gapTableBytes(ring.m), exclusive|shmNoReserve|0o600)
	if err != nil {
		return explainCreate("segment", ring.key.gaps(), err)
	}
	if err := t.attach(ring, id); err != nil {
		return errors.Join(err, segmentRemover(id)())
	}
	headOf(t.segment).ringID.Store(int64(ring.m.id))
	headOf(t.segment).magic.Store(gapMagic)
	_, err = unix.SysvShmCtl(id, unix.IPC_SET, &desc) // the ring's owner, group and permissions
	return err
}

// removeGapTable removes the table of the ring at key, or of an earlier ring
// there, and reports whether there was one. It leaves any other segment alone.
func removeGapTable(key Key) (found bool, err error) {
	id, desc, err := findSegment(key.gaps())
	if err != nil || desc.Segsz < gapEntryBytes {
		return false, nil // there is none that we could remove
	}
	segment, err := unix.SysvShmAttach(id, 0, unix.SHM_RDONLY)
	if err != nil {
		return false, ignoreRemoved(err)
	}
	magic := headOf(segment).magic.Load()
	found = magic == gapMagic || magic == retiredMagic
	if found {
		err = ignoreRemoved(segmentRemover(id)())
	}
	return found, errors.Join(err, unix.SysvShmDetach(segment))
}

// removeIfRead removes the table once every reader has released every block
// with a mark. The caller holds the writer's lock, so no mark can be added.
func (t *gapTable) removeIfRead(m *mapping) {
	if !t.attached() {
		return
	}
	p := m.progress()
	oldest := p.filled
	for r := range m.readers {
		oldest = min(oldest, p.next(r))
	}
	for slot := range t.rows {
		if stamp := t.row(slot).stamp.Load(); oldest < stamp && stamp <= p.filled {
			return
		}
	}
	headOf(t.segment).magic.Store(retiredMagic)
	if err := segmentRemover(t.id)(); err != nil { // another user's table stays in use
		headOf(t.segment).magic.Store(gapMagic)
	}
}

func (t *gapTable) detach() error {
	segment := t.segment
	if segment == nil {
		return nil
	}
	t.segment = nil
	return unix.SysvShmDetach(segment)
}

func (t *gapTable) row(block uint64) gapRow {
	row := t.segment[gapEntryBytes+int(block%t.rows)*t.rowBytes:][:t.rowBytes]
	gaps := unsafe.Slice((*Gap)(unsafe.Pointer(&row[gapEntryBytes])), len(row)/gapEntryBytes-1)
	return gapRow{(*gapRowHead)(unsafe.Pointer(&row[0])), gaps}
}

// forgetFrom drops the marks of blocks whose numbers will be used again.
func (t *gapTable) forgetFrom(block uint64) {
	if t.segment == nil {
		return
	}
	for slot := range t.rows {
		if row := t.row(slot); row.stamp.Load() > block {
			row.stamp.Store(0)
		}
	}
}

func (r gapRow) of(block uint64) []Gap {
	if r.stamp.Load() != block+1 {
		return nil
	}
	return r.gaps[:min(r.count.Load(), uint64(len(r.gaps)))]
}

func (r gapRow) add(block uint64, g Gap) error {
	n := len(r.of(block))
	if n > 0 {
		last := &r.gaps[n-1]
		if g.Offset < last.End() {
			return fmt.Errorf("mark a gap: byte %d lies before the end of the last gap, at %d", g.Offset, last.End())
		}
		if g.Offset == last.End() || n == len(r.gaps) {
			last.Length = g.End() - last.Offset
			return nil
		}
	}
	r.gaps[n] = g
	r.count.Store(uint64(n + 1))
	r.stamp.Store(block + 1)
	return nil
}
