package ringbuf_test

import (
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
)

func wantSem(t *testing.T, ring *ringbuf.Ring, reader, sem int, want uint16) {
	t.Helper()
	sems, err := ring.Sems()
	check.OK(t, err)
	if got := sems[1+reader][sem]; got != want {
		t.Fatalf("semaphore %d of reader %d is %d, want %d", sem, reader, got, want)
	}
}

func TestFastReaderLeavesNoBlockBehind(t *testing.T) {
	for name, c := range map[string]struct {
		leave   func(*ringbuf.Reader) error
		repairs int
	}{"closed": {(*ringbuf.Reader).Close, 0}, "killed": {(*ringbuf.Reader).Die, 1}} {
		t.Run(name, func(t *testing.T) {
			ring := ringtest.New(t, small)
			w, r := lockWriter(t, ring), lockReader(t, ring)
			write(t, w, 3)
			check.OK(t, w.End(t.Context(), 0))
			check.OK(t, w.Close())
			r.Hurry()
			read(t, r, 0, 1)
			wantSem(t, ring, 0, ringbuf.SemFull, 1)
			check.OK(t, c.leave(r))

			r = lockReader(t, ring)
			if len(r.Repairs()) != c.repairs {
				t.Errorf("repairs: %q", r.Repairs())
			}
			r.Hurry()
			read(t, r, 2, 3)
			wantAtRest(t, ring)
		})
	}
}

func TestFastWriterReclaimsFromAllReadersOrNone(t *testing.T) {
	ring := ringtest.New(t, ringbuf.Config{BlockSize: 64, Blocks: 2, Readers: 2})
	w := lockWriter(t, ring)
	first := lockReader(t, ring)
	second := lockReader(t, ring)
	w.Hurry()
	write(t, w, 1)
	read(t, first, 0)
	read(t, second, 0)
	write(t, w, 1)
	wantSem(t, ring, 0, ringbuf.SemClear, 0)
	wantSem(t, ring, 1, ringbuf.SemClear, 0)

	read(t, first, 1)
	read(t, second, 1)
	check.OK(t, ring.AddSem(1, ringbuf.SemClear, -1)) // its position says released, its semaphore doesn't
	write(t, w, 1)
	wantSem(t, ring, 0, ringbuf.SemClear, 1)
	wantTimeout(t, w.Next)
	check.OK(t, ring.AddSem(1, ringbuf.SemClear, 1))
	check.OK(t, w.End(t.Context(), 0))
	read(t, first, 2, 3)
	read(t, second, 2, 3)
	wantAtRest(t, ring)
}
