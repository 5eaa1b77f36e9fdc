package ringbuf_test

import (
	"encoding/binary"
	"errors"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
)

var small = ringbuf.Config{BlockSize: 64, Blocks: 4}

// Offsets in the sync segment.
const (
	atWriterState = 72
	atEnded       = 80
	atLastBlock   = 392
)

func wantRepair(t *testing.T, repairs []string, part string) {
	t.Helper()
	if !strings.Contains(strings.Join(repairs, "\n"), part) {
		t.Errorf("repairs are %q, want one with %q", repairs, part)
	}
}

func TestWriterKilledWithOpenBlock(t *testing.T) {
	ring := ringtest.New(t, small)
	w, r := lockWriter(t, ring), lockReader(t, ring)
	write(t, w, 1)
	_, err := w.Next(t.Context())
	check.OK(t, errors.Join(err, w.Die()))

	w = lockWriter(t, ring)
	wantRepair(t, w.Repairs(), "took back 1 block")
	write(t, w, 2)
	read(t, r, 0, 1, 2)
}

func TestReaderKilled(t *testing.T) {
	for name, c := range map[string]struct {
		cleared int
		repair  string
		rest    []uint64
	}{
		"holding a block":         {0, "gets 1 block", []uint64{1, 2, 3}},
		"just after releasing it": {1, "past block 1", []uint64{2, 3}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ring := ringtest.New(t, small)
			w, r := lockWriter(t, ring), lockReader(t, ring)
			write(t, w, 3)
			check.OK(t, w.End(t.Context(), 0))
			read(t, r, 0)
			hold(t, r, 1)
			check.OK(t, errors.Join(ring.AddSem(0, ringbuf.SemClear, c.cleared), r.Die()))

			r = lockReader(t, ring)
			wantRepair(t, r.Repairs(), c.repair)
			read(t, r, c.rest...)
			wantAtRest(t, ring)
		})
	}
}

// The writer has taken the dead reader's CLEAR, so the sums alone would say
// that the block was still held.
func TestReaderKilledAfterReleaseWhileWriterWaitsForAnother(t *testing.T) {
	t.Parallel()
	ring := ringtest.New(t, ringbuf.Config{BlockSize: 64, Blocks: 2, Readers: 2})
	w := lockWriter(t, ring)
	r := lockReader(t, ring)
	other := lockReader(t, ring)
	write(t, w, 2)
	hold(t, r, 0)
	check.OK(t, errors.Join(ring.AddSem(0, ringbuf.SemClear, 1), r.Die()))
	written := make(chan error)
	go func() { written <- writeStamped(t.Context(), w) }()
	check.Eventually(t, "the writer waits", func() bool { return ring.HasSleeper(1, ringbuf.SemClear) })

	r = lockReader(t, ring)
	wantRepair(t, r.Repairs(), "past block 0")
	read(t, other, 0)
	check.OK(t, <-written)
	read(t, r, 1, 2)
}

func TestWriterKilledBeforeAnnouncing(t *testing.T) {
	stage := func(t *testing.T) (*ringbuf.Ring, *ringbuf.Reader) {
		t.Parallel()
		ring := ringtest.New(t, small)
		w, r := lockWriter(t, ring), lockReader(t, ring)
		write(t, w, 1)
		check.OK(t, errors.Join(ring.AddSem(0, ringbuf.SemFull, -1), w.Die()))
		return ring, r
	}
	t.Run("the reader notices", func(t *testing.T) {
		ring, r := stage(t)
		read(t, r, 0)
		// Had the writer only been stopped, its announcement would still come.
		check.OK(t, ring.AddSem(0, ringbuf.SemFull, 1))
		wantTimeout(t, r.Next)
	})
	t.Run("the next reader notices", func(t *testing.T) {
		ring, r := stage(t)
		check.OK(t, r.Close())
		r = lockReader(t, ring)
		wantRepair(t, r.Repairs(), "gets 1 block")
		read(t, r, 0)
	})
}

func TestCWriterKilledWaitingToEnd(t *testing.T) {
	ring := ringtest.New(t, small)
	w := lockWriter(t, ring)
	write(t, w, 4)
	binary.LittleEndian.PutUint64(ring.Segment()[atLastBlock:], 4)
	ring.Segment()[atEnded], ring.Segment()[atWriterState] = 1, 0
	check.OK(t, errors.Join(ring.AddSem(0, ringbuf.SemEndAck, -1), w.Die()))

	w = lockWriter(t, ring)
	wantRepair(t, w.Repairs(), "reopened a transfer")
	r := lockReader(t, ring)
	read(t, r, 0, 1, 2, 3)
	check.OK(t, w.End(t.Context(), 0))
	read(t, r, 4)
	wantAtRest(t, ring)
}

func TestDamageIsRefused(t *testing.T) {
	ring := ringtest.New(t, small)
	w := lockWriter(t, ring)
	write(t, w, 4)
	check.OK(t, w.Close())

	check.OK(t, ring.AddSem(0, ringbuf.SemClear, 3))
	if _, err := ring.LockReader(t.Context()); !errors.Is(err, ringbuf.ErrDamaged) {
		t.Errorf("with unread blocks released: %v", err)
	}
	ring.Segment()[atEnded] = 100
	if _, err := ring.LockWriter(t.Context()); !errors.Is(err, ringbuf.ErrDamaged) {
		t.Errorf("with 100 transfers unread: %v", err)
	}
	if s := status(t, ring); s.Writer.Attached || s.Readers[0].Attached {
		t.Errorf("a refusal kept its lock: %+v", s)
	}
}

func TestKillsAtRandomMoments(t *testing.T) {
	t.Parallel()
	killAtRandom(t, 6)
}

func TestSoakKillsAtRandomMoments(t *testing.T) {
	if os.Getenv("GOVERBS_SOAK") == "" {
		t.Skip("set GOVERBS_SOAK=1")
	}
	killAtRandom(t, 200)
}

func killAtRandom(t *testing.T, kills int) {
	ring := ringtest.New(t, ringbuf.Config{BlockSize: 64, Blocks: 4, Readers: 2})
	roles := []string{"write", "check", "check"}
	procs := make([]*exec.Cmd, len(roles))
	for i, role := range roles {
		procs[i] = child(t, role, ring)
	}
	kill := func(i int) {
		from := status(t, ring).Writer.Written
		check.Eventually(t, "blocks flow", func() bool { return status(t, ring).Writer.Written > from+100 })
		check.OK(t, procs[i].Process.Kill())
		if err := procs[i].Wait(); procs[i].ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGKILL {
			t.Fatalf("the %s process was not there to be killed: %v", roles[i], err)
		}
	}
	for n := range kills {
		i := n % len(roles)
		kill(i)
		procs[i] = child(t, roles[i], ring)
	}
	kill(0)
	check.OK(t, lockWriter(t, ring).End(ringtest.Context(t), 0))
	check.OK(t, errors.Join(procs[1].Wait(), procs[2].Wait()))
	wantAtRest(t, ring)
}
