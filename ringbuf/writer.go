package ringbuf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/goverbs/goverbs/internal/wait/spin"
)

// A Writer is a ring's one producer. It opens blocks with Next, as many at a
// time as the ring has, and publishes them in the same order.
type Writer struct {
	member
	repairs []string
	spinner spin.Waiter

	// opening admits one call that may wait. mu guards the rest and the
	// writer's shared fields, and is free during a wait so that Commit works.
	opening sync.Mutex
	mu      sync.Mutex
	waiting bool // for a semaphore, with mu free

	opened, filled uint64 // our copies of the shared counters
	inTransfer     bool
	paused         bool
	pausedAt       uint64
	pace           pace
}

// LockWriter waits until the ring has no writer and becomes it. If the last
// one left a transfer open, this one continues it: see [Writer.InTransfer].
func (r *Ring) LockWriter(ctx context.Context) (*Writer, error) {
	w := new(Writer)
	if err := w.join(r); err != nil {
		return nil, err
	}
	err := w.take(ctx, w.m.locks, lockOp(semWrite))
	if err == nil {
		if err = w.recover(ctx); err == nil {
			_, err = w.gaps.find(r)
		}
		if err == nil {
			w.gaps.forgetFrom(w.filled)
			return w, nil
		}
		err = errors.Join(err, w.m.locks.unlock(semWrite))
	}
	return nil, fmt.Errorf("lock ring %v for writing: %w", r.key, errors.Join(err, r.leave()))
}

// Repairs describes what LockWriter mended after a killed process.
func (w *Writer) Repairs() []string { return w.repairs }

// InTransfer reports whether a transfer has started and not yet ended.
func (w *Writer) InTransfer() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.inTransfer
}

// TransferSize returns the bytes in a transfer that has ended, counting
// transfers from 0, and whether the ring still records it. It records the last 8.
func (w *Writer) TransferSize(transfer uint64) (int64, bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.usable() != nil {
		return 0, false
	}
	p, x := w.m.progress(), transfer%maxTransfers
	if transfer >= p.ended || !p.knowsStart(transfer) {
		return 0, false
	}
	size := int64((p.lastBlock[x]-p.firstBlock[x])*uint64(w.m.blockSize) + w.m.lastSize[x].Load() - w.m.firstByte[x].Load())
	return size, size >= 0
}

// Next waits for a free block and opens it. Outside a transfer it starts one,
// unless the Writer is paused. The block holds old data.
func (w *Writer) Next(ctx context.Context) (Block, error) { return w.next(ctx, true) }

// TryNext is like Next, but returns [ErrFull] instead of waiting for a reader,
// or when all blocks are open.
func (w *Writer) TryNext() (Block, error) { return w.next(context.Background(), false) }

func (w *Writer) next(ctx context.Context, wait bool) (Block, error) {
	w.lock()
	defer w.unlock()
	if err := w.mayWait(ctx); err != nil {
		return Block{}, err
	}
	if w.opened-w.filled >= uint64(w.m.blocks) {
		if !wait {
			return Block{}, ErrFull
		}
		return Block{}, fmt.Errorf("all %d blocks are open: commit one first", w.m.blocks)
	}
	if err := w.openLocked(ctx, wait); err != nil {
		return Block{}, err
	}
	return w.m.block(w.opened - 1), nil
}

func (w *Writer) lock()   { w.opening.Lock(); w.mu.Lock() }
func (w *Writer) unlock() { w.mu.Unlock(); w.opening.Unlock() }

func (w *Writer) openLocked(ctx context.Context, wait bool) error {
	if err := w.reclaimLocked(ctx, w.opened, wait); err != nil {
		return err
	}
	if !w.inTransfer && !w.paused {
		if err := w.takeFromAllLocked(ctx, semStartAck, wait); err != nil {
			return err
		}
		w.startLocked(w.filled, 0)
	}
	w.opened++
	w.m.opened.Store(w.opened)
	return nil
}

// reclaimLocked waits until every reader has released what is in block's slot.
func (w *Writer) reclaimLocked(ctx context.Context, block uint64, wait bool) error {
	for slot := w.m.slot(block); w.m.published[slot] > 0; w.m.published[slot]-- {
		if err := w.takeFromAllLocked(ctx, semClear, wait); err != nil {
			return err
		}
	}
	return nil
}

// takeFromAllLocked takes sem from every reader in turn, or from none.
func (w *Writer) takeFromAllLocked(ctx context.Context, sem int, wait bool) error {
	for r := range w.m.sems {
		if err := w.takeFromLocked(ctx, r, sem, wait); err != nil {
			return cmp.Or(giveBack(w.m.sems[:r], sem), err)
		}
	}
	return nil
}

func (w *Writer) takeFromLocked(ctx context.Context, r, sem int, wait bool) error {
	m, op := w.m, semOp{sem: uint16(sem), delta: -1}
	if wait && sem == semClear {
		// Watching the reader's position costs less than asking the kernel,
		// and spares the reader from waking us.
		opened, blocks := w.opened, uint64(m.blocks)
		released := func() bool {
			return m.position[r].Load()+blocks > opened || m.readerState[r].Load() != stateReading
		}
		if !released() {
			w.beginWait()
			w.spinner.Until(released)
			w.endWait()
		}
	}
	if done, err := m.sems[r].try(op); done || err != nil {
		return err
	}
	if !wait {
		return ErrFull
	}
	w.beginWait()
	defer w.endWait()
	return w.sleep(ctx, m.sems[r], op)
}

func (w *Writer) beginWait() { w.waiting = true; w.mu.Unlock() }
func (w *Writer) endWait()   { w.mu.Lock(); w.waiting = false }

func (w *Writer) startLocked(block uint64, offset int) {
	m := w.m
	x := m.ended.Load() % maxTransfers
	m.firstBlock[x].Store(block)
	m.firstByte[x].Store(uint64(offset))
	// A reader may still need the entry's old end, if that lies behind us.
	// One that lies ahead is from before a reset, and would cut this transfer.
	if m.lastBlock[x].Load() >= block {
		m.hasEnd[x] = 0
	}
	m.writerState.Store(stateWriting)
	w.inTransfer, w.paused = true, false
}

// Commit publishes the whole of the oldest open block. A block that is only
// partly filled ends a transfer: publish that with [Writer.End].
func (w *Writer) Commit() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch err := w.usable(); {
	case err != nil:
		return err
	case w.opened == w.filled:
		return errors.New("commit: no block is open")
	case w.paused:
		w.filled++
		w.m.filled.Store(w.filled)
		return nil
	}
	return w.publishLocked(w.pace.step() && w.nextSlotReleasedLocked())
}

// nextSlotReleasedLocked reports whether the slot that will be opened next can be
// reclaimed now, with no other call doing so.
func (w *Writer) nextSlotReleasedLocked() bool {
	m := w.m
	for r := range m.readers {
		if m.position[r].Load()+uint64(m.blocks) <= w.opened {
			return false
		}
	}
	return !w.waiting && m.published[m.slot(w.opened)] > 0
}

// publishLocked announces the oldest open block. With reclaimNext it also tries to
// reclaimLocked the next slot, from every reader or from none.
func (w *Writer) publishLocked(reclaimNext bool) (err error) {
	m := w.m
	m.published[m.slot(w.filled)]++
	w.filled++
	m.filled.Store(w.filled)
	reclaimed := 0
	for _, set := range m.sems {
		if reclaimNext, err = set.trade(semFull, semClear, reclaimNext); err != nil {
			return err
		}
		if reclaimNext {
			reclaimed++
		}
	}
	if reclaimNext {
		m.published[m.slot(w.opened)]--
		return nil
	}
	return giveBack(m.sems[:reclaimed], semClear)
}

func (w *Writer) announce(blocks int) error {
	for _, set := range w.m.sems {
		if err := set.add(semFull, blocks); err != nil {
			return err
		}
	}
	return nil
}

// End publishes the first n bytes of the oldest open block as the last of the
// transfer, and gives up any other open blocks. If none is open, n must be 0,
// and End waits for a free block to carry the news; outside a transfer, that
// makes an empty one. The next block opened starts a new transfer.
func (w *Writer) End(ctx context.Context, n int) error {
	w.lock()
	defer w.unlock()
	switch err := w.usable(); {
	case err != nil:
		return err
	case w.paused:
		return errors.New("end of transfer: the writer is paused, so none has started")
	case n < 0 || n > w.m.blockSize:
		return fmt.Errorf("end of transfer: %d bytes don't fit a block of %d", n, w.m.blockSize)
	case w.opened == w.filled && n > 0:
		return fmt.Errorf("end of transfer: no block is open to hold %d bytes", n)
	case w.opened == w.filled:
		if err := w.openLocked(ctx, true); err != nil {
			return err
		}
	}
	m := w.m
	x := m.ended.Load() % maxTransfers
	if first := m.firstByte[x].Load(); m.firstBlock[x].Load() == w.filled && uint64(n) < first {
		return fmt.Errorf("end of transfer: byte %d lies before its start at byte %d", n, first)
	}
	last := w.filled
	if err := w.takeFromAllLocked(ctx, semEndAck, true); err != nil {
		return err
	}
	if w.filled != last {
		return errors.Join(errors.New("end of transfer: its block was committed meanwhile"), giveBack(m.sems, semEndAck))
	}
	m.lastBlock[x].Store(last)
	m.lastSize[x].Store(uint64(n))
	m.hasEnd[x] = 1
	m.ended.Add(1)
	m.writerState.Store(stateIdle)
	w.inTransfer = false
	w.opened = last + 1
	m.opened.Store(w.opened)
	return w.publishLocked(false)
}

func giveBack(sets []semSet, sem int) (err error) {
	for _, set := range sets {
		err = errors.Join(err, set.add(sem, 1))
	}
	return err
}

// Pause makes the ring a look-back buffer: blocks are filled and overwritten
// in turn, and readers get none until [Writer.StartAt]. It is allowed only
// between transfers.
func (w *Writer) Pause() error {
	w.lock()
	defer w.unlock()
	switch err := w.usable(); {
	case err != nil:
		return err
	case w.inTransfer:
		return errors.New("pause: end the transfer first")
	case !w.paused:
		w.paused, w.pausedAt = true, w.filled
	}
	return nil
}

// StartAt ends a pause, and starts a transfer at an offset in the block with
// the given number: one committed during the pause and not yet overwritten, or
// the next to be committed.
func (w *Writer) StartAt(ctx context.Context, block uint64, offset int) error {
	w.lock()
	defer w.unlock()
	blocks := uint64(w.m.blocks)
	oldest := max(w.pausedAt+blocks, w.opened) - blocks
	switch err := w.usable(); {
	case err != nil:
		return err
	case !w.paused:
		return errors.New("start of transfer: the writer is not paused")
	case block < oldest || block > w.filled:
		return fmt.Errorf("start of transfer: block %d is not among blocks %d to %d, which the ring holds", block, oldest, w.filled)
	case offset < 0 || offset > w.m.blockSize:
		return fmt.Errorf("start of transfer: offset %d is outside a block of %d bytes", offset, w.m.blockSize)
	}
	if err := w.takeFromAllLocked(ctx, semStartAck, true); err != nil {
		return err
	}
	for b := block; b < w.filled; b++ {
		w.m.published[w.m.slot(b)]++
	}
	w.startLocked(block, offset)
	return w.announce(int(w.filled - block))
}

// Reset waits until the readers have finished every transfer, and numbers
// blocks and transfers from zero again. It is allowed only between transfers.
// Headers are matched to transfers by count, so reset both rings or neither.
func (w *Writer) Reset(ctx context.Context) error {
	w.lock()
	defer w.unlock()
	if err := w.usable(); err != nil {
		return err
	}
	if w.inTransfer || w.opened != w.filled {
		return errors.New("reset: end the transfer first")
	}
	m := w.m
	for i := range uint64(m.blocks) {
		if err := w.reclaimLocked(ctx, w.opened+i, true); err != nil {
			return err
		}
	}
	for _, set := range m.sems {
		if err := w.sleep(ctx, set, semOp{sem: semEndAck, delta: -maxTransfers}, semOp{sem: semEndAck, delta: maxTransfers}); err != nil {
			return err
		}
	}
	for r := range m.readers {
		m.position[r].Store(0)
		m.finished[r].Store(0)
	}
	for x := range maxTransfers {
		m.hasEnd[x] = 1
		if x > 0 { // a C writer would leave these old ends in force
			m.lastBlock[x].Store(0)
		}
	}
	w.opened = 0
	w.filled = 0
	w.pausedAt = 0
	w.gaps.forgetFrom(0)
	m.opened.Store(0)
	m.filled.Store(0)
	m.ended.Store(0)
	return nil
}

// Close gives up any open blocks and the lock. It does not end the transfer,
// which the next writer may continue.
func (w *Writer) Close() error {
	if w.closed.Swap(true) {
		return nil
	}
	w.lock()
	defer w.unlock()
	w.m.opened.Store(w.filled)
	w.gaps.removeIfRead(w.m)
	return errors.Join(ignoreDestroyed(w.wakeStarvedReaders()), w.gaps.detach(), w.m.locks.unlock(semWrite), w.ring.leave())
}
