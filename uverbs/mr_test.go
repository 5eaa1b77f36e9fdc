package uverbs_test

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func (e *end) write(text string, to work.Remote) work.Status {
	local := e.mr.Local(0, copy(e.mr.Bytes(), text))
	check.Must(e.qp.PostSend([]work.Send{{Op: work.OpWrite, Flags: work.Signaled, Local: []work.Local{local}, Remote: to}}))
	return e.next().Status
}

// growStack moves the goroutine's stack.
func growStack(depth int) byte {
	var frame [1024]byte
	frame[depth] = 1
	if depth == 0 {
		return 0
	}
	return growStack(depth-1) + frame[depth]
}

func TestRegisteredVariableStaysInPlace(t *testing.T) {
	a, b := newPair(t, uverbs.QPConfig{})
	var variable [5]byte
	mr := check.Must(b.pd.Register(variable[:], uverbs.LocalWrite|uverbs.RemoteWrite))
	growStack(500)
	runtime.GC()
	if status := a.write("moved", mr.Remote(0, 5)); status != work.Success || string(variable[:]) != "moved" {
		t.Errorf("%s, and the variable holds %q", status, variable)
	}
}

func TestRegionAtZeroHidesAddresses(t *testing.T) {
	a, b := newPair(t, uverbs.QPConfig{})
	remote := check.Must(b.pd.RegisterAt(b.mr.Bytes(), 0, allAccess)).Remote(5000, 6)
	if status := a.write("hidden", remote); status != work.Success || remote.Addr != 5000 || string(b.mr.Bytes()[5000:5006]) != "hidden" {
		t.Errorf("%s, writing to %+v", status, remote)
	}
}

func TestSlicesAreBoundsChecked(t *testing.T) {
	a, _ := newEnds(t)
	for _, test := range []struct {
		offset, length int
		valid          bool
	}{
		{0, regionSize, true}, {regionSize, 0, true}, {1, regionSize, false}, {regionSize + 1, 0, false},
		{-1, 1, false}, {1, -1, false}, {1, math.MaxInt, false}, {math.MaxInt, 1, false}, {math.MinInt, 0, false}, {0, 1 << 32, false},
	} {
		local, sliced := a.mr.Local(test.offset, test.length), a.mr.Remote(0, regionSize).Slice(test.offset, test.length)
		if local.Valid() != test.valid || sliced.Valid() != test.valid || !test.valid && sliced.Slice(0, 0).Valid() {
			t.Errorf("%+v gives %+v and %+v", test, local, sliced)
		}
	}
}

func TestRefusedRegistrations(t *testing.T) {
	testenv.CheckLeaks(t)
	a, _ := newEnds(t)
	_, err := a.pd.Alloc(0, 0)
	check.Is(t, err, errInvalid, "at least one byte")
	_, err = a.pd.Register(nil, 0)
	check.Is(t, err, errInvalid, "at least one byte")
	_, err = a.pd.Alloc(1, uverbs.RemoteWrite)
	check.Is(t, err, errInvalid, "LocalWrite")
	_, err = a.pd.RegisterAt(a.mr.Bytes(), 1, 0)
	check.Is(t, err, errInvalid, "iova")

	readOnly := check.Must(syscall.Mmap(-1, 0, 4096, syscall.PROT_READ, syscall.MAP_PRIVATE|syscall.MAP_ANONYMOUS))
	defer func() { check.OK(t, syscall.Munmap(readOnly)) }()
	_, err = a.pd.Register(readOnly, uverbs.LocalWrite)
	check.Is(t, err, syscall.EFAULT, "read-only")
}

func TestRefusedFileMappingsNameTheirKind(t *testing.T) {
	const size = 1 << 16
	a, _ := newEnds(t)
	file := check.Must(os.Create(filepath.Join(t.TempDir(), "weights")))
	defer file.Close()
	check.OK(t, file.Truncate(size))
	register := func(length, protection, sharing int, access uverbs.Access) error {
		mem := check.Must(syscall.Mmap(int(file.Fd()), 0, length, protection, sharing))
		defer func() { check.OK(t, syscall.Munmap(mem)) }()
		mr, err := a.pd.Register(mem, access)
		if err != nil {
			return err
		}
		return mr.Close()
	}
	const readWrite = syscall.PROT_READ | syscall.PROT_WRITE
	if err := register(size, syscall.PROT_READ, syscall.MAP_SHARED, uverbs.RemoteRead); err != nil { // as on 6.1
		check.Is(t, err, syscall.EFAULT, "read-only shared mapping", "weights", "PROT_WRITE", "MAP_PRIVATE")
	}
	check.OK(t, register(size, readWrite, syscall.MAP_SHARED, uverbs.RemoteRead))
	check.OK(t, register(size, syscall.PROT_READ, syscall.MAP_PRIVATE, uverbs.RemoteRead))
	check.Is(t, register(size, syscall.PROT_READ, syscall.MAP_SHARED, uverbs.LocalWrite), syscall.EFAULT, "is read-only")
	check.Is(t, register(2*size, readWrite, syscall.MAP_SHARED, uverbs.LocalWrite), syscall.EFAULT, "past the end of the file")
}

// ringsOverMemlock asks for queues whose rings, if they are locked, pass the limit.
var ringsOverMemlock = testenv.NewRole("rings-over-memlock", func(args []string) error {
	e := openEnd(uverbs.Selector{Device: args[0]})
	_, cqErr := e.context.CreateCQ(uverbs.CQConfig{Entries: 1 << 13})
	_, qpErr := e.pd.CreateQP(uverbs.QPConfig{SendCQ: e.cq, SendDepth: 1 << 12})
	_, srqErr := e.pd.CreateSRQ(uverbs.SRQConfig{Depth: 1 << 13})
	for _, err := range []error{cqErr, qpErr, srqErr, e.cq.Resize(1 << 13)} {
		refusal, refused := errors.AsType[*uverbs.MemlockError](err)
		if refused != (e.context.Device().Driver == "mlx5") || refused && refusal.Need+refusal.Locked <= refusal.Limit {
			return fmt.Errorf("got %w", err)
		}
	}
	return e.context.Close()
})

func TestRingsOverTheLimitGiveAMemlockError(t *testing.T) {
	device, _ := testenv.Devices()
	testenv.Run(t, testenv.Command{Role: ringsOverMemlock, Args: []string{device.Name}, NonRoot: true, Memlock: 256 << 10})
}

var overMemlock = testenv.NewRole("over-memlock", func(args []string) error {
	pd := check.Must(check.Must(uverbs.Open(args[0])).AllocPD())
	size := check.Must(strconv.Atoi(args[1]))
	for range 2 {
		if _, err := pd.Alloc(size, 0); err != nil {
			refusal, ok := errors.AsType[*uverbs.MemlockError](err)
			if !ok {
				return err
			}
			_, err = fmt.Fprintln(os.Stdout, refusal)
			return err
		}
	}
	return errors.New("the limit didn't bind")
})

func TestMemlockErrorGivesNeedLimitAndRemedy(t *testing.T) {
	device, _ := testenv.Devices()
	for limit, want := range map[int64]string{
		1 << 20: "cannot lock 786432 bytes on top of 786432, with a memlock limit of 1048576: raise it with `ulimit -l`",
		-1:      "cannot lock 786432 bytes on top of 0, with a memlock limit of 0: raise it with `ulimit -l`",
	} {
		got := testenv.Run(t, testenv.Command{Role: overMemlock, Args: []string{device.Name, "786432"}, NonRoot: true, Memlock: limit}).Stdout
		if len(got) < len(want) || got[:len(want)] != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestSetAccess(t *testing.T) {
	a, b := newPair(t, uverbs.QPConfig{})
	err := b.mr.SetAccess(uverbs.LocalWrite)
	if b.context.Device().Driver == "rxe" && testenv.Kernel() == "6.1" {
		check.Is(t, err, errors.ErrUnsupported)
		return
	}
	check.OK(t, err)
	if status := a.write("denied", b.mr.Remote(0, 6)); status != work.RemoteAccess {
		t.Errorf("the write gave %s", status.String())
	}
}

func TestRegionUnderAWindowStaysOpenOrShutsIt(t *testing.T) {
	testenv.CheckLeaks(t)
	a, b := newPair(t, uverbs.QPConfig{})
	window, err := b.pd.AllocMW(uverbs.MWType1)
	if b.context.Attr().MaxMW == 0 {
		check.Is(t, err, errors.ErrUnsupported)
		return
	}
	remote := check.Must(b.qp.PostBind(window, uverbs.Bind{ID: 1, Flags: work.Signaled, Range: b.mr.Local(8, 4), Access: uverbs.RemoteWrite}))
	wantCompletion(t, b.next(), 1, work.OpBind, work.Success)
	if b.context.Device().Driver != "rxe" {
		check.OK(t, b.mr.Close())
		if status := a.write("shut", remote); status != work.RemoteAccess {
			t.Errorf("the write gave %s", status.String())
		}
		return
	}
	check.Is(t, b.mr.Close(), errInvalid, "bound memory window")
	if status := a.write("open", remote); status != work.Success || string(b.mr.Bytes()[8:12]) != "open" {
		t.Errorf("the write gave %s", status.String())
	}
	check.OK(t, window.Close())
	check.OK(t, b.mr.Close())
}
