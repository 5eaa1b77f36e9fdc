package ringbuf_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
)

func wantTimeout[T any](t *testing.T, wait func(context.Context) (T, error)) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	if _, err := wait(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v, want the context's error", err)
	}
}

// objectsOf counts the segments and semaphore sets whose keys could be a ring's.
func objectsOf(t *testing.T, key ringbuf.Key) (n int) {
	for _, table := range []string{"shm", "sem"} {
		text, err := os.ReadFile("/proc/sysvipc/" + table)
		check.OK(t, err)
		for line := range strings.Lines(string(text)) {
			var k int32
			if _, err := fmt.Sscan(line, &k); err == nil && (ringbuf.Key(k)-key)&^0xff0001 == 0 {
				n++
			}
		}
	}
	return n
}

func foreignSegment(t *testing.T, key ringbuf.Key, size int) []byte {
	id, err := unix.SysvShmGet(int(int32(key)), size, unix.IPC_CREAT|unix.IPC_EXCL|0o600)
	check.OK(t, err)
	segment, err := unix.SysvShmAttach(id, 0, 0)
	check.OK(t, err)
	t.Cleanup(func() {
		_, err := unix.SysvShmCtl(id, unix.IPC_RMID, nil)
		check.OK(t, errors.Join(err, unix.SysvShmDetach(segment)))
	})
	return segment
}

func TestCreateAndDestroy(t *testing.T) {
	ring := ringtest.New(t, ringbuf.Config{BlockSize: ringtest.BlockSize, Blocks: 5, Readers: 8})
	if got, want := objectsOf(t, ring.Key()), (1+5+1+8)+(1+8+1+8); got != want {
		t.Errorf("made %d objects, want %d", got, want)
	}
	if h := ring.Headers(); h.Blocks() != 8 || h.BlockSize() != 4096 || len(status(t, h).Readers) != 8 {
		t.Errorf("header ring: %+v", status(t, h))
	}
	if _, err := ringbuf.Create(ring.Key(), small); !errors.Is(err, fs.ErrExist) {
		t.Errorf("creating it again: %v", err)
	}
	other, err := ringbuf.Attach(ring.Key())
	check.OK(t, err)
	ringtest.CloseLater(t, other)
	data := ringtest.Data(1, 5*ring.Stride())
	copy(ring.Memory(), data)
	ringtest.Equal(t, other.Memory(), data)

	r, waited := lockReader(t, ring), make(chan error)
	go func() { _, err := r.Next(t.Context()); waited <- err }()
	check.OK(t, ringbuf.Destroy(ring.Key()))
	if err := <-waited; !errors.Is(err, ringbuf.ErrDestroyed) {
		t.Errorf("the waiting reader got %v", err)
	}
	if _, err := ringbuf.Attach(ring.Key()); !errors.Is(err, fs.ErrNotExist) || objectsOf(t, ring.Key()) != 0 {
		t.Errorf("after Destroy: %v, and %d objects", err, objectsOf(t, ring.Key()))
	}
}

func TestFailedCreateLeavesNothing(t *testing.T) {
	key := ringtest.Key(t)
	foreignSegment(t, key+13*0x10000, 100) // where the last block goes
	for _, cfg := range []ringbuf.Config{small, {Readers: 9}, {Blocks: -1}, {Blocks: 1 << 20}, {BlockSize: -1}, {BlockSize: 1 << 40, Blocks: 1000}} {
		if _, err := ringbuf.Create(key, cfg); err == nil || objectsOf(t, key) != 1 {
			t.Errorf("%+v: %v, and %d objects", cfg, err, objectsOf(t, key))
		}
	}
}

func TestOtherLayoutsAreRefusedByName(t *testing.T) {
	for size, want := range map[int]string{520: "2017 to 2020", 512: "2012 to 2017", 4096: "not a PSRDADA ring", 528: "GPU 0"} {
		key := ringtest.Key(t)
		segment := foreignSegment(t, key, size+5*4)
		binary.LittleEndian.PutUint64(segment[40:], 4)
		binary.LittleEndian.PutUint64(segment[48:], 4096)
		_, err := ringbuf.Attach(key)
		if err == nil || !strings.Contains(err.Error(), want) || errors.Is(err, errors.ErrUnsupported) != (size != 4096) {
			t.Errorf("layout %d: %v", size, err)
		}
		if ringbuf.Destroy(key) == nil {
			t.Errorf("destroyed a segment of layout %d", size)
		}
	}
}

func TestParseKey(t *testing.T) {
	for text, want := range map[string]ringbuf.Key{"dada": 0xdada, "0xDADA": 0xdada, "0Xdada": 0xdada, "10": 16, "fffffff0": 0xfffffff0, "0": 0, "": 0, "dadg": 0, "-1": 0, "1ffffffff": 0} {
		if got, err := ringbuf.ParseKey(text); got != want || (err == nil) != (want != 0) {
			t.Errorf("%q: %v, %v", text, got, err)
		}
	}
}

func TestStreamsCarryManyTransfersToEightReaders(t *testing.T) {
	ctx, ring := ringtest.Context(t), ringtest.New(t, ringbuf.Config{BlockSize: 100, Blocks: 21, Readers: 8})
	sizes := []int{0, 1, 99, 100, 101, 5000, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 200, 12345}
	results := make(chan error)
	for i := range 8 {
		r := lockReader(t, ring)
		go func() {
			var err error
			for n, size := range sizes {
				var got bytes.Buffer
				from := r.Stream(ctx)
				if i%2 == 0 {
					from = iotest.HalfReader(from)
				}
				if _, err = io.Copy(&got, from); err == nil && !bytes.Equal(got.Bytes(), ringtest.Data(byte(n), size)) {
					err = fmt.Errorf("transfer %d of %d bytes arrived as %d other bytes", n, size, got.Len())
				}
				if err != nil {
					break
				}
			}
			results <- err
		}()
	}
	w := lockWriter(t, ring)
	for n, size := range sizes {
		from := io.Reader(bytes.NewReader(ringtest.Data(byte(n), size)))
		if n%2 == 0 {
			from = iotest.HalfReader(from)
		}
		stream := w.Stream(ctx)
		_, err := io.Copy(stream, from)
		check.OK(t, errors.Join(err, stream.Close(), stream.Close()))
	}
	for range 8 {
		check.OK(t, <-results)
	}
	wantAtRest(t, ring)
}

func TestEndGivesUpBlocksOpenedAhead(t *testing.T) {
	ctx, ring := ringtest.Context(t), ringtest.New(t, small)
	w, r := lockWriter(t, ring), lockReader(t, ring)
	for range 4 {
		_, err := w.TryNext()
		check.OK(t, err)
	}
	if _, err := w.Next(ctx); err == nil {
		t.Error("a slot was handed out twice")
	}
	check.OK(t, w.End(ctx, 0))
	write(t, w, 2) // in C these would vanish, or land in the wrong slots
	read(t, r, 0)
	r.NextTransfer()
	read(t, r, 1, 2)
}

func TestOldEndsDoNotCutTransfersAfterReset(t *testing.T) {
	ctx, ring := ringtest.Context(t), ringtest.New(t, small)
	w, r := lockWriter(t, ring), lockReader(t, ring)
	for _, lengths := range [][]int{{0, 1}, {0, 3}} {
		next := uint64(0)
		for _, blocks := range lengths {
			r.NextTransfer()
			for range blocks {
				write(t, w, 1)
				read(t, r, next)
				next++
			}
			check.OK(t, w.End(ctx, 0))
			read(t, r, next)
			next++
		}
		check.OK(t, w.Reset(ctx))
	}
}

func TestWaitsEndWithTheirContextAndLoseNothing(t *testing.T) {
	ring := ringtest.New(t, ringbuf.Config{BlockSize: 64, Blocks: 2, Readers: 2})
	w := lockWriter(t, ring)
	fast := lockReader(t, ring)
	slow := lockReader(t, ring)
	wantTimeout(t, ring.LockWriter)
	wantTimeout(t, ring.LockReader)
	wantTimeout(t, fast.Next)
	write(t, w, 2)
	read(t, fast, 0, 1)
	wantTimeout(t, w.Next)
	if _, err := w.TryNext(); !errors.Is(err, ringbuf.ErrFull) {
		t.Errorf("TryNext on a full ring: %v", err)
	}
	s := status(t, ring)
	if s.UsedBytes != 128 || s.FreeBytes != 0 || s.Readers[0].UnreadBlocks != 0 || s.Writer.PID != os.Getpid() || !s.Writer.InTransfer {
		t.Errorf("status: %+v", s)
	}
	hold(t, slow, 0)
	if s := status(t, ring); s.FreeBlocks != 0 {
		t.Errorf("a held block counts as free: %+v", s)
	}
	check.OK(t, slow.Close())
	slow = lockReader(t, ring)
	if len(slow.Repairs()) != 0 {
		t.Errorf("Close left something to repair: %q", slow.Repairs())
	}
	read(t, slow, 0, 1)
	write(t, w, 2)
	read(t, fast, 2, 3)
}

func TestCloseWakesWaitersAndKeepsLentBlocks(t *testing.T) {
	ring := ringtest.New(t, ringbuf.Config{BlockSize: 64, Blocks: 1})
	w, r := lockWriter(t, ring), lockReader(t, ring)
	write(t, w, 1)
	b, waited := hold(t, r, 0), make(chan error)
	go func() { _, err := w.Next(t.Context()); waited <- err }()
	check.OK(t, ring.Close())
	check.OK(t, checkStamp(b))
	_, statusErr := ring.Status()
	_, viewErr := ring.View()
	check.OK(t, errors.Join(w.Close(), r.Close()))
	for i, err := range []error{<-waited, statusErr, viewErr, w.Commit(), w.End(t.Context(), 0), w.Pause(), r.Release()} {
		if !errors.Is(err, net.ErrClosed) {
			t.Errorf("call %d: %v", i, err)
		}
	}
}

func TestMisuseIsAnError(t *testing.T) {
	ctx, ring := ringtest.Context(t), ringtest.New(t, small)
	w, r := lockWriter(t, ring), lockReader(t, ring)
	refused := func(what string, err error) {
		t.Helper()
		if err == nil {
			t.Errorf("%s was allowed", what)
		}
	}
	refused("Commit with no block", w.Commit())
	refused("End of 5 bytes with no block", w.End(ctx, 5))
	refused("Release with no block", r.Release())
	refused("StartAt without Pause", w.StartAt(ctx, 0, 0))
	check.OK(t, w.Pause())
	write(t, w, 6)
	refused("End while paused", w.End(ctx, 0))
	refused("StartAt an overwritten block", w.StartAt(ctx, 1, 0))
	refused("StartAt a future block", w.StartAt(ctx, 7, 0))
	check.OK(t, w.StartAt(ctx, 2, 0))
	refused("End beyond the block", w.End(ctx, 65))
	refused("Pause within a transfer", w.Pause())
	refused("Reset within a transfer", w.Reset(ctx))
	hold(t, r, 2)
	_, err := r.Next(ctx)
	refused("Next before Release", err)
}

func TestViewer(t *testing.T) {
	ctx, ring := ringtest.Context(t), ringtest.New(t, small)
	w, r := lockWriter(t, ring), lockReader(t, ring)
	write(t, w, 2)
	before := bytes.Clone(ring.Segment())
	v, err := ring.View()
	check.OK(t, err)
	ringtest.CloseLater(t, v)
	see := func(number uint64, size int) {
		t.Helper()
		b, err := v.Next(ctx)
		check.OK(t, errors.Join(err, checkStamp(b)))
		if b.Number != number || len(b.Data) != size || b.Last != (size < 64) || b.Offset != int64(64*number) {
			t.Errorf("saw %+v, want %d bytes of block %d", b, size, number)
		}
	}
	see(1, 64)
	wantTimeout(t, v.Next)
	ringtest.Equal(t, ring.Segment(), before)
	read(t, r, 0, 1)
	for n := range uint64(8) {
		write(t, w, 1)
		read(t, r, 2+n)
	}
	see(9, 64)
	b, err := w.Next(ctx)
	check.OK(t, err)
	binary.LittleEndian.PutUint64(b.Data, b.Number)
	check.OK(t, w.End(ctx, 9))
	see(10, 9)
}

func TestViewerSkipsABlockWhoseSlotWasGivenUp(t *testing.T) {
	ring := ringtest.New(t, ringbuf.Config{BlockSize: 64, Blocks: 1})
	w, r := lockWriter(t, ring), lockReader(t, ring)
	write(t, w, 1)
	read(t, r, 0)
	b, err := w.Next(t.Context())
	check.OK(t, err)
	copy(b.Data, "never published")
	check.OK(t, w.Close())
	v, err := ring.View()
	check.OK(t, err)
	ringtest.CloseLater(t, v)
	wantTimeout(t, v.Next)
}

func TestHandOffAllocatesNothing(t *testing.T) {
	ctx, ring := t.Context(), ringtest.New(t, small)
	w, r := lockWriter(t, ring), lockReader(t, ring)
	allocs := testing.AllocsPerRun(1000, func() {
		check.OK(t, writeStamped(ctx, w))
		_, err := r.Next(ctx)
		check.OK(t, err)
		check.OK(t, r.Release())
	})
	if allocs != 0 {
		t.Errorf("%v allocations for each block", allocs)
	}
}
