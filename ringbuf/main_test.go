package ringbuf_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
)

const roleVariable = "RINGBUF_TEST_ROLE"

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	role := os.Getenv(roleVariable)
	if role == "" {
		os.Exit(m.Run())
	}
	if err := act(role, os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, role+":", err)
		os.Exit(1)
	}
}

// child starts a process that writes blocks stamped with their numbers for
// ever ("write"), or reads a transfer ("read") and checks the stamps ("check").
func child(t testing.TB, role string, ring *ringbuf.Ring) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], ring.Key().String())
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+role), os.Stderr
	check.OK(t, cmd.Start())
	return cmd
}

func act(role, keyText string) error {
	ctx := context.Background()
	key, err := ringbuf.ParseKey(keyText)
	if err != nil {
		return err
	}
	ring, err := ringbuf.Attach(key)
	if err != nil {
		return err
	}
	if role == "write" {
		w, err := ring.LockWriter(ctx)
		for err == nil {
			err = writeStamped(ctx, w)
		}
		return err
	}
	r, err := ring.LockReader(ctx)
	for b := (ringbuf.Block{}); err == nil && !b.Last; {
		if b, err = r.Next(ctx); err == nil && role == "check" {
			err = checkStamp(b)
		}
		if err == nil {
			err = r.Release()
		}
	}
	return err
}

func writeStamped(ctx context.Context, w *ringbuf.Writer) error {
	b, err := w.Next(ctx)
	if err != nil {
		return err
	}
	binary.LittleEndian.PutUint64(b.Data, b.Number)
	return w.Commit()
}

func checkStamp(b ringbuf.Block) error {
	if len(b.Data) >= 8 && binary.LittleEndian.Uint64(b.Data) != b.Number {
		return fmt.Errorf("block %d holds the data of block %d", b.Number, binary.LittleEndian.Uint64(b.Data))
	}
	return nil
}

func lockWriter(t testing.TB, ring *ringbuf.Ring) *ringbuf.Writer {
	t.Helper()
	w, err := ring.LockWriter(ringtest.Context(t))
	check.OK(t, err)
	ringtest.CloseLater(t, w)
	return w
}

func lockReader(t testing.TB, ring *ringbuf.Ring) *ringbuf.Reader {
	t.Helper()
	r, err := ring.LockReader(ringtest.Context(t))
	check.OK(t, err)
	ringtest.CloseLater(t, r)
	return r
}

func write(t *testing.T, w *ringbuf.Writer, blocks int) {
	t.Helper()
	for range blocks {
		check.OK(t, writeStamped(ringtest.Context(t), w))
	}
}

// hold opens the next block, which must be the given one.
func hold(t *testing.T, r *ringbuf.Reader, number uint64) ringbuf.Block {
	t.Helper()
	b, err := r.Next(ringtest.Context(t))
	check.OK(t, err)
	check.OK(t, checkStamp(b))
	if b.Number != number {
		t.Fatalf("got block %d, want %d", b.Number, number)
	}
	return b
}

func read(t *testing.T, r *ringbuf.Reader, numbers ...uint64) {
	t.Helper()
	for _, number := range numbers {
		hold(t, r, number)
		check.OK(t, r.Release())
	}
}

func status(t testing.TB, ring *ringbuf.Ring) ringbuf.Status {
	t.Helper()
	s, err := ring.Status()
	check.OK(t, err)
	return s
}

// wantAtRest checks the semaphores of a ring whose transfers have all been read.
func wantAtRest(t *testing.T, ring *ringbuf.Ring) {
	t.Helper()
	var published uint16
	for _, n := range ring.Segment()[528:][:ring.Blocks()] {
		published += uint16(n)
	}
	sems, err := ring.Sems()
	check.OK(t, err)
	for r, got := range sems[1:] {
		if want := []uint16{8, 8, 0, published}; !slices.Equal(got[:4], want) {
			t.Errorf("reader %d has semaphores %v, want %v", r, got[:4], want)
		}
	}
}
