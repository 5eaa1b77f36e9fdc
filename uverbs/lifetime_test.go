package uverbs_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"runtime"
	"sync"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// furnish makes one object of every kind, with as many ties between them as
// there can be.
func furnish(t *testing.T, e *end) []io.Closer {
	t.Helper()
	channel := check.Must(e.context.CreateChannel())
	cq := check.Must(e.context.CreateCQ(uverbs.CQConfig{Channel: channel}))
	srq := check.Must(e.pd.CreateSRQ(uverbs.SRQConfig{}))
	datagrams := check.Must(e.pd.CreateQP(uverbs.QPConfig{Type: uverbs.UD, SendCQ: e.cq, RecvCQ: cq, SRQ: srq}))
	check.OK(t, datagrams.Connect(datagrams.Endpoint(e.address), uverbs.Endpoint{}, uverbs.ConnectConfig{}))
	check.OK(t, datagrams.AttachMulticast(uverbs.GIDOf(netip.MustParseAddr("ff0e::1234")), 0))
	local := e.makeQP(uverbs.QPConfig{}).endpoint()
	check.OK(t, e.qp.Connect(local, local, uverbs.ConnectConfig{}))
	objects := []io.Closer{e.context, e.pd, e.cq, e.qp, channel, cq, srq, datagrams, check.Must(e.pd.Register(make([]byte, 100), 0))}
	if ah, err := e.pd.CreateAH(check.Must(e.context.PathTo(local, local))); !errors.Is(err, errors.ErrUnsupported) { // Soft-RoCE on 5.10
		objects = append(objects, check.Must(ah, err))
	}
	if e.context.Attr().MaxMW > 0 {
		window := check.Must(e.pd.AllocMW(uverbs.MWType2))
		check.Must(e.qp.PostBind(window, uverbs.Bind{Flags: work.Signaled, Range: e.mr.Local(0, 8), Access: uverbs.RemoteRead}))
		wantCompletion(t, e.next(), 0, work.OpBind, work.Success)
		objects = append(objects, window)
	}
	return objects
}

func TestAnyObjectMayBeClosedFirstAndTwice(t *testing.T) {
	testenv.CheckLeaks(t)
	device, _ := testenv.Devices()
	for first := 0; ; first++ {
		objects := furnish(t, newEnd(t, device))
		if first == len(objects) {
			return
		}
		check.OK(t, objects[first].Close())
		var group sync.WaitGroup
		for _, object := range objects {
			group.Go(func() {
				if err := object.Close(); err != nil {
					t.Errorf("closing %T after %T: %v", object, objects[first], err)
				}
			})
		}
		group.Wait()
	}
}

// uses has a call of each kind that can race with the end of its objects.
func uses(e *end) map[string]func() error {
	completions := func() []work.Completion { return make([]work.Completion, 4) }
	ignoreFull := func(_ int, err error) error {
		if errors.Is(err, work.ErrQueueFull) {
			return nil
		}
		return err
	}
	write := []work.Send{{Op: work.OpWrite, Flags: work.Signaled}}
	return map[string]func() error{
		"PostSend":  func() error { return ignoreFull(e.qp.PostSend(write)) },
		"PostRecv":  func() error { return ignoreFull(e.qp.PostRecv([]work.Recv{{}})) },
		"Poll":      func() error { return ignoreFull(e.cq.Poll(completions())) },
		"Wait":      func() error { return ignoreFull(e.cq.Wait(context.Background(), completions())) },
		"Query":     func() error { _, err := e.qp.Query(); return err },
		"NextEvent": func() error { _, err := e.context.NextEvent(context.Background()); return err },
		"Alloc": func() error {
			mr, err := e.pd.Alloc(1, 0)
			if err != nil {
				return err
			}
			return mr.Close()
		},
	}
}

// raceUses repeats every use while finish runs, and checks how each then fails.
func raceUses(t *testing.T, e *end, want error, finish func()) {
	t.Helper()
	var group sync.WaitGroup
	for name, use := range uses(e) {
		started := make(chan struct{})
		group.Go(func() {
			close(started)
			err := use()
			for ; err == nil; err = use() {
				runtime.Gosched()
			}
			if !errors.Is(err, want) {
				t.Errorf("%s: got %q, want %q", name, err, want)
			}
		})
		<-started
	}
	finish()
	group.Wait()
}

func TestCloseRacingWithUseGivesAnError(t *testing.T) {
	testenv.CheckLeaks(t)
	for range 4 {
		a, _ := newPair(t, uverbs.QPConfig{})
		raceUses(t, a, net.ErrClosed, func() { check.OK(t, a.context.Close()) })
		if a.mr.Bytes() != nil {
			t.Error("a closed region still offers its memory")
		}
	}
}

func TestRemovalEndsInErrorsAndIsNotHeldUp(t *testing.T) {
	testenv.CheckLeaks(t)
	device := testenv.AddDevice(t)
	_, other := testenv.Devices()
	e, bystander := newEnd(t, device), newEnd(t, other)
	furnish(t, e)
	copy(e.mr.Bytes(), "still mapped")
	raceUses(t, e, uverbs.ErrDeviceRemoved, func() { check.OK(t, <-device.Remove(t)) })
	if got := string(e.mr.Bytes()[:12]); got != "still mapped" {
		t.Errorf("the region holds %q", got)
	}
	check.Must(bystander.context.AllocPD())
}

var afterSetuid = testenv.NewRole("after-setuid", func(names []string) error {
	a := openEnd(uverbs.Selector{Device: names[0]}).makeQP(uverbs.QPConfig{})
	if err := syscall.Setuid(65534); err != nil {
		return err
	}
	// A write would work on one thread at most, so use several.
	results := make(chan error)
	for range 4 {
		go func() {
			runtime.LockOSThread()
			b := openEnd(uverbs.Selector{Device: names[1]}).makeQP(uverbs.QPConfig{})
			results <- errors.Join(connect(a.makeQP(uverbs.QPConfig{}), b), deliver(a, b, "nobody"), b.context.Close())
		}()
		if err := <-results; err != nil {
			return fmt.Errorf("as user %d: %w", syscall.Getuid(), err)
		}
	}
	return a.context.Close()
})

func TestEverythingWorksAfterSetuid(t *testing.T) {
	if syscall.Getuid() != 0 {
		t.Skip("a run on the host's devices without root has no privileges to drop")
	}
	a, b := testenv.Devices()
	testenv.Run(t, testenv.Command{Role: afterSetuid, Args: []string{a.Name, b.Name}, Memlock: 8 << 20}) // 5.10's default is 64 KiB
}
