package ringbuf

import (
	"errors"
	"fmt"
	"io/fs"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A Gap is a run of filler that stands in for data that never came.
type Gap struct {
	Offset int64 `json:"offset"`
	Length int64 `json:"length"`
}

// End returns the offset of the first byte after the gap.
func (g Gap) End() int64 { return g.Offset + g.Length }

// Within returns the part of g that lies in the given range, counted from the
// start of that range, and whether there is any.
func (g Gap) Within(offset, length int64) (Gap, bool) {
	from, to := max(g.Offset, offset), min(g.End(), offset+length)
	return Gap{from - offset, to - from}, from < to
}

// MarkGap records that a part of the oldest open block is filler. Give a
// block's gaps in ascending order. The ring keeps one gap for each 256 bytes of
// a block, but 64 to 2^20; past that, the last grows to cover the rest.
func (w *Writer) MarkGap(g Gap) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch err := w.usable(); {
	case err != nil:
		return err
	case w.opened == w.filled:
		return errors.New("mark a gap: no block is open")
	case g.Offset < 0 || g.Length <= 0 || g.Offset > int64(w.m.blockSize)-g.Length:
		return fmt.Errorf("mark a gap: %d bytes at %d don't lie in a block of %d", g.Length, g.Offset, w.m.blockSize)
	}
	if err := w.gaps.create(w.ring); err != nil {
		return fmt.Errorf("make the gap table of ring %v: %w", w.ring.key, err)
	}
	return w.gaps.row(w.filled).add(w.filled, g)
}

// Gaps returns the gaps that the writer marked in the block from Next, in
// ascending order and counted from the start of its Data.
func (r *Reader) Gaps() ([]Gap, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.usable(); err != nil {
		return nil, err
	}
	if !r.held {
		return nil, errors.New("gaps: no block is held")
	}
	if found, err := r.gaps.find(r.ring); !found {
		return nil, err
	}
	var start int64
	if r.first.known && r.first.block == r.block.Number {
		start = int64(r.first.offset)
	}
	var gaps []Gap
	for _, marked := range r.gaps.row(r.block.Number).of(r.block.Number) {
		if g, ok := marked.Within(start, int64(len(r.block.Data))); ok {
			gaps = append(gaps, g)
		}
	}
	return gaps, nil
}

// A gapTable is a segment beside the ring, with a row for each slot. PSRDADA's
// layout has no room for it. The first writer that marks a gap makes it. A row
// belongs to whoever has its block, so the ring's semaphores guard it too.
type gapTable struct {
	segment  []byte // nil until attached
	rowBytes int
	rows     uint64
}

// gapHead begins the segment. dada_db -d leaves a table behind, so it names the
// ring that it belongs to.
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

// find attaches the ring's table, and reports whether there is one.
func (t *gapTable) find(ring *Ring) (bool, error) {
	if t.segment != nil {
		return true, nil
	}
	id, desc, err := findSegment(ring.key.gaps())
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return false, nil // the ring's own table has the ring's permissions
	}
	if err != nil || desc.Segsz != uint64(gapTableBytes(ring.m)) {
		return false, err
	}
	if err := t.attach(ring, id); err != nil {
		return false, err
	}
	if head := headOf(t.segment); head.magic.Load() != gapMagic || head.ringID.Load() != int64(ring.m.id) {
		return false, t.detach()
	}
	return true, nil
}

func (t *gapTable) attach(ring *Ring, id int) error {
	segment, err := unix.SysvShmAttach(id, 0, 0)
	if err != nil {
		return fmt.Errorf("attach the gap table of ring %v: %w", ring.key, err)
	}
	*t = gapTable{segment, gapRowBytes(ring.m.blockSize), uint64(ring.m.blocks)}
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
	if err := removeGapTable(ring.key); err != nil {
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
// there. It leaves any other segment alone.
func removeGapTable(key Key) error {
	id, desc, err := findSegment(key.gaps())
	if err != nil || desc.Segsz < gapEntryBytes {
		return nil // there is none that we could remove
	}
	segment, err := unix.SysvShmAttach(id, 0, unix.SHM_RDONLY)
	if err != nil {
		return err
	}
	if headOf(segment).magic.Load() == gapMagic {
		err = segmentRemover(id)()
	}
	return errors.Join(err, unix.SysvShmDetach(segment))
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
