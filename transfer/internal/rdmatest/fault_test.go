package rdmatest

import (
	"context"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/transfer"
	"github.com/goverbs/goverbs/transfer/internal/suite"
)

// twoCardsEach returns ends with two devices each, and those of the owner.
func twoCardsEach(t *testing.T) (suite.Ends, [2]testenv.Device) {
	a, b := testenv.Devices()
	c, d := testenv.AddDevice(t), testenv.AddDevice(t)
	ends := acrossTheWire(t)
	ends.Holder.Devices = namesOf(a, c)
	ends.Owner.Devices = namesOf(b, d)
	return ends, [2]testenv.Device{b, d}
}

// pathTo returns the first path to one of the owner's devices.
func pathTo(t *testing.T, remote *transfer.Remote, device testenv.Device) transfer.PathInfo {
	t.Helper()
	for _, path := range remote.Paths() {
		if strings.Contains(path.Name, "to "+device.Name+" ") {
			return path
		}
	}
	t.Fatalf("no path leads to %s", device.Name)
	return transfer.PathInfo{}
}

func TestUnpluggedPathIsLeftAndTakenBack(t *testing.T) {
	ends, owners := twoCardsEach(t)
	r := suite.NewRig(t, ends, 1<<20)
	check.Eventually(t, "both paths to carry bytes", func() bool {
		r.RoundTrip(t)
		return pathTo(t, r.Remote, owners[0]).Bytes > 0 && pathTo(t, r.Remote, owners[1]).Bytes > 0
	})

	plug := owners[0].Unplug(t)
	check.Eventually(t, "the path to fail", func() bool {
		r.RoundTrip(t)
		return !pathTo(t, r.Remote, owners[0]).Up
	})
	before := pathTo(t, r.Remote, owners[0]).Bytes
	plug()
	check.Eventually(t, "the path to carry bytes again", func() bool {
		r.RoundTrip(t)
		return pathTo(t, r.Remote, owners[0]).Bytes > before
	})
}

func TestPortThatWasDownAtOpenIsTakenUp(t *testing.T) {
	ends := acrossTheWire(t)
	a, _ := testenv.Devices()
	ends.Owner.Devices, ends.Holder.Devices = nil, nil
	ends.Owner.Timeout, ends.Holder.Timeout = 3*time.Second, 3*time.Second
	plug := a.Unplug(t)
	r := suite.NewRig(t, ends, 1<<20)
	if paths := r.Remote.Paths(); len(paths) != 1 {
		t.Fatalf("with one port down, the paths are %+v", paths)
	}
	r.RoundTrip(t)

	// The region and the ticket are older than the port.
	plug()
	check.Eventually(t, "both ends to have both ports", func() bool {
		time.Sleep(200 * time.Millisecond)
		check.OK(t, r.Remote.Close())
		r.Remote = suite.Connect(t, r.Holder, r.Ticket.String())
		return len(r.Remote.Paths()) == 4
	})
	check.Eventually(t, "the new port to carry bytes", func() bool {
		r.RoundTrip(t)
		path := pathTo(t, r.Remote, a)
		return path.Device == a.Name && path.Bytes > 0
	})
}

func TestRemovedDevicesAreTakenBack(t *testing.T) {
	r := suite.NewRig(t, acrossTheWire(t), 100_000)
	a, b := testenv.Devices()
	for _, device := range []testenv.Device{a, b} {
		_, before := suite.Totals(r.Remote)
		batch := transfer.Batch{Op: transfer.Write, Items: []transfer.Item{r.Whole()}}
		t.Run(device.Name, func(subtest *testing.T) { // the device returns when this ends
			check.OK(subtest, <-device.Remove(subtest))
			suite.Scramble(r.Local.Bytes())
			r.Remote.Go(t.Context(), &batch)
			check.Eventually(subtest, "the path to fail", func() bool { return r.Remote.Paths()[0].Failures > before })
		})
		// A card may take longer to return than a batch waits.
		if err := batch.Wait(); err != nil {
			check.Is(t, err, transfer.ErrUnreachable)
		} else {
			suite.Same(t, "after the device returned", r.Owned.Bytes(), r.Local.Bytes())
		}
		suite.AwaitPaths(t, r.Remote)
		r.RoundTrip(t)
	}
}

// Each of the two paths loses one end, so that only a standby path is left.
func TestStandbyPathTakesOver(t *testing.T) {
	skipIfShort(t)
	a, b := testenv.Devices()
	c, d := testenv.AddDevice(t), testenv.AddDevice(t)
	ends := acrossTheWire(t)
	ends.Holder.Devices = namesOf(a, c)
	ends.Owner.Devices = namesOf(b, d)
	r := suite.NewRig(t, ends, 1<<20)
	partnerOfC := b
	if pathTo(t, r.Remote, d).Device == c.Name {
		partnerOfC = d
	}
	plugs := []func(){a.Unplug(t), partnerOfC.Unplug(t)}
	r.RoundTrip(t)
	if paths := r.Remote.Paths(); paths[2].Bytes+paths[3].Bytes == 0 {
		t.Fatalf("the paths are %+v", paths)
	}
	for _, plug := range plugs {
		plug()
	}
	suite.AwaitPaths(t, r.Remote)
	r.RoundTrip(t)
}

// The wire holds a path's writes for longer than the holder waits.
func TestDelayedWritesNeverLand(t *testing.T) {
	skipIfShort(t)
	const delay = 1500 * time.Millisecond
	ends, owners := twoCardsEach(t)
	r := suite.NewRig(t, ends, 1<<20)
	slow := testenv.Impair(t, testenv.Faults{Delay: delay}, owners[0])
	check.Eventually(t, "the path to fail", func() bool {
		check.OK(t, r.Remote.Write(t.Context(), r.Whole()))
		return !pathTo(t, r.Remote, owners[0]).Up
	})
	suite.Same(t, "after the write", r.Owned.Bytes(), r.Local.Bytes())
	// Without the Remote, no new connection replaces the failed one.
	check.OK(t, r.Remote.Close())
	clear(r.Owned.Bytes())
	time.Sleep(delay)
	slow.Clear()
	suite.Same(t, "after the delayed packets arrived", r.Owned.Bytes(), make([]byte, 1<<20))
}

// Another path could finish the batch, but nobody can say that the first is dead.
func TestBatchNeverSucceedsWithoutAFence(t *testing.T) {
	skipIfShort(t)
	ends, owners := twoCardsEach(t)
	proxy := suite.NewProxy(t)
	ends.Holder.Timeout = 2 * time.Second
	r := suite.NewRig(t, suite.Behind(t, ends, proxy), 1<<20)
	proxy.Cut()
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 100}, owners[0])
	check.Eventually(t, "a batch to use the broken path", func() bool {
		err := r.Remote.Write(t.Context(), r.Whole())
		if loss.Dropped() > 0 && !pathTo(t, r.Remote, owners[0]).Up {
			check.Is(t, err, transfer.ErrUnreachable)
			return true
		}
		return false
	})
}

func TestUnderLoss(t *testing.T) {
	ends := acrossTheWire(t)
	ends.Holder.ACKTimeout = 16 * time.Millisecond
	r := suite.NewRig(t, ends, 300_000)
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 3, DuplicatePercent: 1})
	check.Eventually(t, "packets to be lost", func() bool {
		r.RoundTrip(t)
		return loss.Dropped() > 10
	})
}

var ownerRole = testenv.NewRole("owner", func([]string) error {
	_, b := testenv.Devices()
	engine := check.Must(transfer.Open(transfer.Config{Devices: namesOf(b), Listen: "127.0.0.1:0"}))
	region := check.Must(engine.Alloc(1<<20, suite.ReadWrite))
	ticket := check.Must(engine.Export(suite.ReadWrite, region.All()))
	fmt.Println("ticket", ticket)
	_, err := ticket.Receive(context.Background())
	return err
})

func TestStoppedOwnerServesAndKilledOwnerFails(t *testing.T) {
	const size = 1 << 19
	holder := suite.Open(t, acrossTheWire(t).Holder)
	owner := testenv.Start(t, testenv.Command{Role: ownerRole})
	remote := suite.Connect(t, holder, owner.WaitFor("ticket "))
	source, target := suite.Random(t, holder, size, transfer.Local), suite.Random(t, holder, size, transfer.Local)

	owner.Signal(syscall.SIGSTOP)
	check.Eventually(t, "the owner to stop", func() bool {
		return strings.Contains(string(check.Must(os.ReadFile(fmt.Sprintf("/proc/%d/stat", owner.Pid())))), ") T ")
	})
	check.OK(t, remote.Write(t.Context(), transfer.Item{Local: source, Length: size}))
	check.OK(t, remote.Read(t.Context(), transfer.Item{Local: target, Length: size}))
	suite.Same(t, "with the owner stopped", target.Bytes(), source.Bytes())

	batch := suite.Endless(t, t.Context(), remote, transfer.Write, transfer.Item{Local: source, Length: size})
	owner.Signal(syscall.SIGKILL)
	check.Is(t, batch.Wait(), transfer.ErrOwnerGone)
	check.Is(t, remote.Read(t.Context(), transfer.Item{Local: target, Length: size}), transfer.ErrOwnerGone)
	owner.Wait()
}
