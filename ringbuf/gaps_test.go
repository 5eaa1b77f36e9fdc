package ringbuf_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
)

func TestGapsBelongToOneBlock(t *testing.T) {
	ctx := ringtest.Context(t)
	ring := ringtest.New(t, ringbuf.Config{BlockSize: 1000, Blocks: 2})
	r := lockReader(t, ring)
	pass := func(w *ringbuf.Writer, marked []ringbuf.Gap, want ...ringbuf.Gap) {
		t.Helper()
		check.Must(w.Next(ctx))
		for _, g := range marked {
			check.OK(t, w.MarkGap(g))
		}
		check.OK(t, w.Commit())
		check.Must(r.Next(ctx))
		if got := check.Must(r.Gaps()); !slices.Equal(got, want) {
			t.Errorf("got the gaps %v, want %v", got, want)
		}
		check.OK(t, r.Release())
	}
	w := lockWriter(t, ring)
	pass(w, nil)
	pass(w, []ringbuf.Gap{gap(0, 10), gap(10, 5), gap(999, 1)}, gap(0, 15), gap(999, 1))
	pass(w, nil)
	pass(w, nil) // in the slot that had gaps

	var many []ringbuf.Gap
	for i := range int64(100) {
		many = append(many, gap(2*i, 1))
	}
	pass(w, many, append(many[:63:63], gap(126, 73))...)

	check.Must(w.Next(ctx))
	check.OK(t, w.MarkGap(gap(5, 5)))
	check.Says(t, w.MarkGap(gap(0, 1)), "before the end of the last gap")
	check.Says(t, w.MarkGap(gap(999, 2)), "don't lie in a block")
	check.OK(t, w.Close())
	pass(lockWriter(t, ring), nil) // the same block, from the next writer

	check.OK(t, ringbuf.Destroy(ring.Key()))
	if n := objectsOf(t, ring.Key()); n != 0 {
		t.Errorf("%d objects outlast the ring", n)
	}
}

// markBlock publishes a block with a gap.
func markBlock(t *testing.T, w *ringbuf.Writer) {
	t.Helper()
	check.Must(w.Next(t.Context()))
	check.OK(t, errors.Join(w.MarkGap(gap(1, 2)), w.Commit()))
}

func wantMarkedBlock(t *testing.T, r *ringbuf.Reader) {
	t.Helper()
	check.Must(r.Next(t.Context()))
	if got := check.Must(r.Gaps()); !slices.Equal(got, []ringbuf.Gap{gap(1, 2)}) {
		t.Errorf("got the gaps %v", got)
	}
	check.OK(t, r.Release())
}

func TestLastToNeedTheGapTableRemovesIt(t *testing.T) {
	ring := ringtest.New(t, ringbuf.Config{Readers: 2})
	bare := objectsOf(t, ring.Key())
	wantTables := func(want int) {
		t.Helper()
		if got := objectsOf(t, ring.Key()) - bare; got != want {
			t.Fatalf("there are %d gap tables, want %d", got, want)
		}
	}
	w := lockWriter(t, ring)
	first, second := lockReader(t, ring), lockReader(t, ring)
	markBlock(t, w)
	wantMarkedBlock(t, first)
	wantMarkedBlock(t, second)
	check.OK(t, w.Close())
	wantTables(0)

	w = lockWriter(t, ring) // the readers still have the old table attached
	markBlock(t, w)
	check.OK(t, w.Close())
	wantMarkedBlock(t, first)
	check.OK(t, first.Close())
	wantTables(1)
	wantMarkedBlock(t, second)
	check.OK(t, second.Close())
	wantTables(0)
}

func TestDestroyRemovesAGapTableThatDadaDBLeft(t *testing.T) {
	ring := ringtest.New(t, ringbuf.Config{})
	markBlock(t, lockWriter(t, ring))
	check.OK(t, ringbuf.DestroyAsDadaDB(ring.Key()))
	left := objectsOf(t, ring.Key())
	check.OK(t, ringbuf.Destroy(ring.Key()))
	if n := objectsOf(t, ring.Key()); left != 1 || n != 0 {
		t.Errorf("dada_db left %d objects, and Destroy %d", left, n)
	}
	check.Is(t, ringbuf.Destroy(ring.Key()), fs.ErrNotExist)
}

func TestOnlyTheOwnerHasARingUnlessItIsShared(t *testing.T) {
	for given, want := range map[fs.FileMode]uint32{0: 0o600, 0o660: 0o660} {
		ring := ringtest.New(t, ringbuf.Config{Permissions: given})
		w := lockWriter(t, ring)
		check.Must(w.Next(t.Context()))
		check.OK(t, w.MarkGap(ringbuf.Gap{Length: 1}))
		seen := 0
		for _, list := range []string{"/proc/sysvipc/shm", "/proc/sysvipc/sem"} {
			for line := range strings.Lines(string(check.Must(os.ReadFile(list)))) {
				var key int32
				var id int
				var mode uint32
				_, err := fmt.Sscanf(line, "%d %d %o", &key, &id, &mode)
				if distance := ringbuf.Key(key) - ring.Key(); err != nil || distance&0xfffe != 0 || distance>>16 > 20 {
					continue
				}
				seen++
				if mode&0o777 != want {
					t.Errorf("%s has the mode %o, want %o", line, mode, want)
				}
			}
		}
		if seen != 19 {
			t.Errorf("saw %d objects", seen)
		}
	}
	_, err := ringbuf.Create(ringtest.Key(t), ringbuf.Config{Permissions: 0o444})
	check.Says(t, err, "permissions 0444")
}

func gap(offset, length int64) ringbuf.Gap { return ringbuf.Gap{Offset: offset, Length: length} }
