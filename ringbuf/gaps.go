package ringbuf

import (
	"errors"
	"fmt"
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

// closeGaps lets go of a reader's table, which it may be the last to need.
func (r *Reader) closeGaps() error {
	if r.gaps.segment == nil {
		return nil
	}
	locked, err := r.m.locks.try(lockOp(semWrite))
	if locked {
		r.gaps.removeIfRead(r.m)
		err = r.m.locks.unlock(semWrite)
	}
	return errors.Join(ignoreDestroyed(err), r.gaps.detach())
}
