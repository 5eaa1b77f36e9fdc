package ringbuf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/wait/spin"
)

// starvedAfter is how long a reader waits for the announcement of a block
// that it can see is published, before it concludes that the writer died.
const starvedAfter = time.Second

// A Reader is one of a ring's consumers. It holds one block at a time.
type Reader struct {
	member
	index   int
	sems    semSet
	repairs []string
	spinner spin.Waiter

	mu         sync.Mutex
	inTransfer bool
	atEnd      bool
	first      origin
	block      Block
	held, lent bool // block is open; Next has returned it
	announced  bool // Release has taken the next block's announcement
	pace       pace
}

// An origin is where a transfer starts.
type origin struct {
	block, offset uint64
	known         bool
}

// LockReader waits for a vacant place among the ring's readers, and takes the
// one that is furthest behind. It goes on where that place's last reader
// stopped, with the block that it had not released.
func (r *Ring) LockReader(ctx context.Context) (*Reader, error) {
	rd := new(Reader)
	if err := rd.join(r); err != nil {
		return nil, err
	}
	err := rd.take(ctx, rd.m.locks, lockOp(semRead))
	if err == nil {
		if err = rd.claim(ctx); err == nil {
			if err = rd.recover(ctx); err == nil {
				return rd, nil
			}
			err = errors.Join(err, rd.sems.unlock(semAttached))
		}
		err = errors.Join(err, rd.m.locks.unlock(semRead))
	}
	return nil, fmt.Errorf("lock ring %v for reading: %w", r.key, errors.Join(err, r.leave()))
}

func (r *Reader) claim(ctx context.Context) error {
	order := make([]int, r.m.readers)
	var positions [MaxReaders]uint64
	for i := range order {
		order[i], positions[i] = i, r.m.position[i].Load()
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(positions[a], positions[b]) })
	// The kernel frees a dead reader's two locks one after the other, so its
	// place may become vacant only a moment after we were let in.
	for range time.Second / time.Millisecond {
		for _, i := range order {
			if done, err := r.m.sems[i].try(lockOp(semAttached)); done || err != nil {
				r.index, r.sems = i, r.m.sems[i]
				return err
			}
		}
		if err := r.pause(ctx, time.Millisecond); err != nil {
			return err
		}
	}
	return fmt.Errorf("%w: it admits a reader but has no place for one", ErrDamaged)
}

// Index returns the reader's place in [Status.Readers].
func (r *Reader) Index() int { return r.index }

// Repairs describes what LockReader mended after a killed process.
func (r *Reader) Repairs() []string { return r.repairs }

// Next waits for the next block, which must be released before another is
// asked for. After a transfer's last block it returns io.EOF, until
// [Reader.NextTransfer].
func (r *Reader) Next(ctx context.Context) (Block, error) { return r.next(ctx, true) }

// Peek is like Next, but leaves the block for Next to return.
func (r *Reader) Peek(ctx context.Context) (Block, error) { return r.next(ctx, false) }

func (r *Reader) next(ctx context.Context, lend bool) (Block, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch err := r.mayWait(ctx); {
	case err != nil:
		return Block{}, err
	case r.lent:
		return Block{}, errors.New("next block: release the previous one first")
	case r.atEnd:
		return Block{}, io.EOF
	}
	for !r.held {
		if err := r.awaitLocked(ctx); err != nil {
			return Block{}, err
		}
		if err := r.openLocked(); err != nil {
			return Block{}, errors.Join(err, r.sems.add(semFull, 1))
		}
	}
	r.lent = lend
	return r.block, nil
}

// awaitLocked takes the announcement of a block.
func (r *Reader) awaitLocked(ctx context.Context) (err error) {
	if r.announced {
		r.announced = false
		return nil
	}
	m, op := r.m, semOp{sem: semFull, delta: -1}
	position, done := m.position[r.index].Load(), false
	// Watching the writer's counter costs less than asking the kernel, and
	// spares the writer from waking us.
	announced := func() bool {
		done, err = r.sems.try(op)
		return done || err != nil
	}
	if r.inTransfer && r.spinner.Until(func() bool { return m.filled.Load() > position && announced() }) {
		return err
	}
	for starved := time.Duration(0); starved < starvedAfter; {
		if done, err = r.sems.sleep(ctx, op); done || err != nil {
			return err
		}
		if err := r.mayWait(ctx); err != nil {
			return err
		}
		if p := m.progress(); p.unread(r.index) > 0 {
			starved += sleepSlice
		} else {
			starved = 0
		}
	}
	logRepair(r.ring.key, "read a block that its writer published but never announced")
	return nil
}

// openLocked holds the block that was announced. If there is none, the announcement
// is one that recovery had given up for lost, and nothing is held.
func (r *Reader) openLocked() error {
	m, i := r.m, r.index
	transfer := m.finished[i].Load()
	x := transfer % maxTransfers
	number := m.position[i].Load()
	if !r.inTransfer {
		first := origin{m.firstBlock[x].Load(), m.firstByte[x].Load(), true}
		if stale := first.block < number || transfer > 0 && first.block == 0; stale || first.block >= m.filled.Load() {
			if stale && m.filled.Load() > m.lastBlock[(transfer-1)%maxTransfers].Load()+1 {
				return fmt.Errorf("%w: its writer published blocks without starting a transfer", ErrDamaged)
			}
			return nil
		}
		r.first = first
		r.inTransfer = true
		number = first.block
		m.position[i].Store(number)
		m.readerState[i].Store(stateReading)
		if err := r.sems.add(semStartAck, 1); err != nil {
			return err
		}
	} else if number >= m.filled.Load() {
		return nil
	}
	block, err := m.trim(m.block(number), transfer, r.first)
	r.block, r.held = block, err == nil
	return err
}

// trim cuts a block down to the part that belongs to its transfer.
func (m *mapping) trim(b Block, transfer uint64, first origin) (Block, error) {
	x := transfer % maxTransfers
	start, end := uint64(0), uint64(m.blockSize)
	b.Last = m.ended.Load() > transfer && m.lastBlock[x].Load() == b.Number
	if b.Last {
		end = m.lastSize[x].Load()
	}
	switch {
	case !first.known:
		b.Offset = -1
	case b.Number == first.block:
		start = first.offset
	default:
		b.Offset = int64((b.Number-first.block)*uint64(m.blockSize) - first.offset)
	}
	if start > end || end > uint64(m.blockSize) {
		return Block{}, fmt.Errorf("%w: block %d claims bytes %d to %d of %d", ErrDamaged, b.Number, start, end, m.blockSize)
	}
	b.Data = b.Data[start:end:end]
	return b, nil
}

// Release gives the block from Next back to the writer.
func (r *Reader) Release() (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.usable(); err != nil {
		return err
	}
	if !r.lent {
		return errors.New("release: no block is held")
	}
	r.held = false
	r.lent = false
	r.atEnd = r.block.Last
	ahead := r.pace.step() && !r.block.Last && r.m.filled.Load() > r.block.Number+1
	if r.announced, err = r.sems.trade(semClear, semFull, ahead); err != nil {
		return err
	}
	return r.advance(r.block.Number, r.block.Last)
}

// advance records that a block has been released.
func (r *Reader) advance(number uint64, last bool) error {
	m, i := r.m, r.index
	if !last {
		m.position[i].Store(number + 1)
		return nil
	}
	r.inTransfer = false
	m.readerState[i].Store(stateIdle)
	m.finished[i].Add(1)
	return r.sems.add(semEndAck, 1)
}

// NextTransfer lets Next go on after io.EOF. At any other time it does nothing.
func (r *Reader) NextTransfer() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.atEnd = false
}

// Close gives up the reader's place. A block that was not released is the
// first that the next reader gets.
func (r *Reader) Close() error {
	if r.closed.Swap(true) {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	var err error
	if r.held || r.announced {
		err = ignoreDestroyed(r.sems.add(semFull, 1))
	}
	return errors.Join(err, r.closeGaps(), r.sems.unlock(semAttached), r.m.locks.unlock(semRead), r.ring.leave())
}
