package park

import (
	"context"
	"errors"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func newFile(t *testing.T, fd int) *File {
	t.Helper()
	f, err := New(fd, t.Name())
	check.OK(t, err)
	t.Cleanup(func() { check.OK(t, f.Close()) })
	return f
}

// newCounter returns a file that gives one read for each call of raise.
func newCounter(t *testing.T) (f *File, raise func()) {
	t.Helper()
	fd, err := unix.Eventfd(0, unix.EFD_SEMAPHORE|unix.EFD_CLOEXEC)
	check.OK(t, err)
	one := []byte{1, 0, 0, 0, 0, 0, 0, 0}
	return newFile(t, fd), func() { _, _ = unix.Write(fd, one) }
}

func readEvent(ctx context.Context, f *File) error {
	_, err := f.Read(ctx, make([]byte, 8))
	return err
}

func TestEachEventWakesOneOfManyReaders(t *testing.T) {
	const readers, each = 8, 200
	f, raise := newCounter(t)
	var group sync.WaitGroup
	for range readers {
		group.Go(func() {
			for range each {
				ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
				if err := readEvent(ctx, f); err != nil {
					t.Error(err)
				}
				cancel()
			}
		})
	}
	for range readers * each {
		raise()
		runtime.Gosched()
	}
	group.Wait()
}

func TestAContextEndsOnlyItsOwnWait(t *testing.T) {
	f, raise := newCounter(t)
	brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if err := readEvent(brief, f); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("got %v", err)
	}

	earlier, cancel := context.WithCancel(t.Context())
	raise()
	check.OK(t, readEvent(earlier, f))
	time.AfterFunc(time.Millisecond, func() {
		cancel()
		time.AfterFunc(5*time.Millisecond, raise)
	})
	check.OK(t, readEvent(context.Background(), f))
}

func TestAReaderThatWaitsForItsTurnCanGiveUp(t *testing.T) {
	f, raise := newCounter(t)
	first := make(chan error)
	go func() { first <- readEvent(t.Context(), f) }()
	for len(f.turn) == 0 {
		runtime.Gosched()
	}
	brief, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	if err := readEvent(brief, f); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
	raise()
	check.OK(t, <-first)
}

func TestCloseWakesEveryReader(t *testing.T) {
	f, _ := newCounter(t)
	var group sync.WaitGroup
	for range 4 {
		group.Go(func() {
			if err := readEvent(t.Context(), f); !errors.Is(err, net.ErrClosed) {
				t.Errorf("got %v", err)
			}
		})
	}
	time.Sleep(time.Millisecond)
	check.OK(t, f.Close())
	group.Wait()
	if err := f.Control(func(uintptr) { t.Error("it used a closed descriptor") }); !errors.Is(err, net.ErrClosed) {
		t.Errorf("got %v", err)
	}
}

// A full pipe with no reader reports an error and nothing else, as the event
// file of a removed card does.
func TestAFailedFileKeepsGivingItsOwnError(t *testing.T) {
	var pipe [2]int
	check.OK(t, unix.Pipe2(pipe[:], unix.O_CLOEXEC))
	f := newFile(t, pipe[1])
	page := make([]byte, 4096)
	var result error
	write := func(fd uintptr) bool {
		for result = nil; result == nil; {
			_, result = unix.Write(int(fd), page)
		}
		return !errors.Is(result, unix.EAGAIN)
	}
	check.OK(t, f.Control(func(fd uintptr) { write(fd) }))
	check.OK(t, unix.Close(pipe[0]))
	for range 3 {
		time.Sleep(time.Millisecond) // the poller notices meanwhile
		if err := f.Until(t.Context(), write); err != nil || !errors.Is(result, unix.EPIPE) {
			t.Fatalf("got %v, and %v from the file", err, result)
		}
	}
}

// newTicker returns a file with events that cost this process no system call.
func newTicker(t *testing.T, period time.Duration) *File {
	t.Helper()
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC)
	check.OK(t, err)
	every := unix.NsecToTimespec(int64(period))
	check.OK(t, unix.TimerfdSettime(fd, 0, &unix.ItimerSpec{Interval: every, Value: every}, nil))
	return newFile(t, fd)
}

func TestAGoroutineThatARawReadWokeIsStillPreempted(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	f := newTicker(t, time.Millisecond)
	f.UseRawReads()
	for range 3 {
		for rawInARow := 0; rawInARow < 3; {
			until := rawUntil.Load()
			check.OK(t, readEvent(t.Context(), f))
			rawInARow++
			if time.Since(epoch) >= time.Duration(until) {
				rawInARow = 0
			}
		}
		var ran atomic.Bool
		go ran.Store(true)
		for start := time.Now(); !ran.Load(); {
			if time.Since(start) > 10*time.Second {
				t.Fatal("no other goroutine got the processor")
			}
		}
	}
}

func TestWaitingAllocatesNothing(t *testing.T) {
	f, event := newTicker(t, 200*time.Microsecond), make([]byte, 8)
	f.UseRawReads()
	if n := testing.AllocsPerRun(200, func() {
		_, err := f.Read(t.Context(), event)
		check.OK(t, err)
	}); n != 0 {
		t.Errorf("%v allocations for each wait", n)
	}
}
