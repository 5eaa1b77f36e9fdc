package ringbuf

import (
	"context"
	"fmt"
	"log/slog"
	"time"
)

// A process can die between any semaphore operation and the store that goes
// with it. Taking a lock therefore compares the semaphores with the counters.
// For each reader, with unread derived from the counters,
//
//	FULL + (1 if it holds a block) = unread = published - CLEAR
//
// A live peer between two steps looks just like a dead one, so while there is
// one a difference counts only once it has lasted for settleTime.
const settleTime = 500 * time.Millisecond

// An audit is the counters and the semaphores at one moment.
type audit struct {
	progress
	locks semValues
	sems  [MaxReaders]semValues
}

// audit reads the ring's state, and reports whether it held still meanwhile.
func (m *mapping) audit() (a audit, steady bool, err error) {
	a.progress = m.progress()
	if a.locks, err = m.locks.values(); err != nil {
		return a, false, err
	}
	for r, set := range m.sems {
		if a.sems[r], err = set.values(); err != nil {
			return a, false, err
		}
	}
	return a, a.progress == m.progress(), nil
}

func (a *audit) hasWriter() bool      { return a.locks[semWrite] == 0 }
func (a *audit) hasReader(r int) bool { return a.sems[r][semAttached] == 0 }

// owed gives what each of reader r's semaphores lacks, if it holds no block.
func (a *audit) owed(r int) (owed [readerSems]int) {
	start, end := a.acks(r)
	due := [readerSems]int{semStartAck: start, semEndAck: end, semFull: a.unread(r), semClear: a.published - a.unread(r)}
	for sem := range semAttached {
		owed[sem] = due[sem] - int(a.sems[r][sem])
	}
	return owed
}

func (a *audit) check(m *mapping, r int) error {
	if a.finished[r] > a.ended || a.ended-a.finished[r] > maxTransfers || a.unread(r) > m.blocks+1 {
		return fmt.Errorf("%w: reader %d is at block %d of transfer %d, and the writer at block %d of transfer %d",
			ErrDamaged, r, a.position[r], a.finished[r], a.filled, a.ended)
	}
	return nil
}

// settle returns a steady audit in which suspect finds nothing that a live
// peer could explain, or else the one taken after settleTime.
func (p *member) settle(ctx context.Context, suspect func(*audit) bool) (audit, error) {
	for start := time.Now(); ; {
		a, steady, err := p.m.audit()
		if err != nil || steady && (!suspect(&a) || time.Since(start) > settleTime) {
			return a, err
		}
		if err := p.pause(ctx, time.Millisecond); err != nil {
			return a, err
		}
	}
}

func (p *member) pause(ctx context.Context, d time.Duration) error {
	time.Sleep(d)
	return p.mayWait(ctx)
}

func logRepair(key Key, what string) string {
	slog.Warn("repaired the ring after a process left it mid-step", "key", key, "repair", what)
	return what
}

var semNames = [readerSems]string{"SODACK", "EODACK", "FULL", "CLEAR"}

// repay corrects the given semaphores of reader r.
func (p *member) repay(r int, owed [readerSems]int, repairs *[]string) error {
	for sem, n := range owed {
		if n == 0 {
			continue
		}
		if err := p.m.sems[r].add(sem, n); err != nil {
			return err
		}
		what := fmt.Sprintf("corrected %s of reader %d by %+d", semNames[sem], r, n)
		if sem == semFull && n > 0 {
			what = fmt.Sprintf("reader %d gets %d block(s) that it had not released", r, n)
		}
		*repairs = append(*repairs, logRepair(p.ring.key, what))
	}
	return nil
}

func (w *Writer) recover(ctx context.Context) error {
	if err := w.recoverCounters(); err != nil {
		return err
	}
	// FULL is the reader's to mend, since only it knows what it holds. So is a
	// CLEAR too many, from a reader that died before it moved its position.
	debts := func(a *audit, r int) [readerSems]int {
		owed := a.owed(r)
		owed[semFull], owed[semClear] = 0, max(owed[semClear], 0)
		return owed
	}
	a, err := w.settle(ctx, func(a *audit) bool {
		for r := range w.m.readers {
			if a.hasReader(r) && debts(a, r) != [readerSems]int{} {
				return true
			}
		}
		return false
	})
	for r := 0; r < w.m.readers && err == nil; r++ {
		if err = a.check(w.m, r); err == nil {
			err = w.repay(r, debts(&a, r), &w.repairs)
		}
	}
	if err != nil {
		return err
	}
	return w.wakeStarvedReaders()
}

// recoverCounters mends the fields that belong to the writer.
func (w *Writer) recoverCounters() error {
	m, p := w.m, w.m.progress()
	note := func(what string) { w.repairs = append(w.repairs, logRepair(w.ring.key, what)) }
	if p.opened < p.filled || p.afterLastEnd() > p.filled+1 {
		return fmt.Errorf("%w: %d blocks were opened, %d filled and %d ended", ErrDamaged, p.opened, p.filled, p.afterLastEnd())
	}
	if p.afterLastEnd() > p.filled {
		// C writers record an end and then wait for the block to carry it.
		m.hasEnd[(p.ended-1)%maxTransfers] = 0
		m.ended.Store(p.ended - 1)
		m.writerState.Store(stateWriting)
		note("reopened a transfer whose last block was never published")
		p = m.progress()
	}
	if p.opened > p.filled {
		m.opened.Store(p.filled)
		note(fmt.Sprintf("took back %d block(s) that the last writer opened and never published", p.opened-p.filled))
	}
	w.opened = p.filled
	w.filled = p.filled
	w.inTransfer = p.writing()
	state := int32(stateIdle)
	if w.inTransfer {
		state = stateWriting
	}
	if m.writerState.Swap(state) != state && p.writerState != stateIdle {
		note(fmt.Sprintf("cleared state %d, left by a PSRDADA 1.1 writer", p.writerState))
	}
	return nil
}

// wakeStarvedReaders announces blocks to readers that are asleep although
// some are unread. A sleeping reader holds none, so those announcements died
// with an earlier writer or reader.
func (w *Writer) wakeStarvedReaders() error {
	for r, set := range w.m.sems {
		before := w.m.progress()
		if before.unread(r) == 0 || !set.hasSleeper(semFull) {
			continue
		}
		a, steady, err := w.m.audit()
		if err == nil && steady && a.progress == before && a.sems[r][semFull] == 0 && a.check(w.m, r) == nil {
			var repairs []string
			err = w.repay(r, [readerSems]int{semFull: a.unread(r)}, &repairs)
			if !w.closed.Load() {
				w.repairs = append(w.repairs, repairs...)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *Reader) recover(ctx context.Context) error {
	m, i := r.m, r.index
	// A writer asleep on a later reader has taken our CLEAR and not yet
	// counted it.
	clearTaken := 0
	a, err := r.settle(ctx, func(a *audit) bool {
		owed := a.owed(i)
		for _, set := range m.sems[i+1:] {
			if set.hasSleeper(semClear) {
				clearTaken = 1
			}
		}
		return a.hasWriter() && (owed[semFull] != 0 || owed[semClear] < 0)
	})
	if err != nil {
		return err
	}
	if err := a.check(m, i); err != nil {
		return err
	}
	transfer := a.finished[i]
	x := transfer % maxTransfers
	r.inTransfer = a.reading(i)
	r.first = origin{a.firstBlock[x], m.firstByte[x].Load(), a.knowsStart(transfer) && a.firstBlock[x] <= a.position[i]}

	owed := a.owed(i)
	if a.hasWriter() { // it may hold an acknowledgement while it waits for another reader's
		owed[semStartAck], owed[semEndAck] = 0, 0
	}
	if r.inTransfer && owed[semFull] > 0 && owed[semClear]-clearTaken == -1 {
		last := transfer < a.ended && a.lastBlock[x] == a.position[i]
		if err := r.advance(a.position[i], last); err != nil {
			return err
		}
		r.repairs = append(r.repairs, logRepair(r.ring.key, fmt.Sprintf("moved reader %d past block %d, which it had released", i, a.position[i])))
		owed[semFull]--
		owed[semClear]++
	}
	if owed[semClear] < 0 || owed[semFull] < 0 && owed[semClear] > 0 {
		return fmt.Errorf("%w: reader %d has %d unread blocks of %d published, but FULL is %d and CLEAR is %d",
			ErrDamaged, i, a.unread(i), a.published, a.sems[i][semFull], a.sems[i][semClear])
	}
	owed[semClear] = 0 // a lack is the writer's to mend
	state := int32(stateIdle)
	if r.inTransfer {
		state = stateReading
	}
	m.readerState[i].Store(state)
	return r.repay(i, owed, &r.repairs)
}
