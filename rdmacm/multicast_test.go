package rdmacm_test

import (
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

var group = netip.MustParseAddr("239.1.2.3")

func member(t *testing.T, source netip.Addr) *rdmacm.Conn {
	c := closing(t, check.Must(rdmacm.Resolve(limited(t), at(group, 0), rdmacm.Config{PortSpace: rdmacm.UDP, Source: source})))
	check.OK(t, c.CreateQP(uverbs.QPConfig{}))
	return c
}

func TestJoinAndLeave(t *testing.T) {
	testenv.CheckLeaks(t)
	a, _ := testenv.Devices()
	ctx, c := limited(t), member(t, a.IPv4)
	for range 2 {
		dest := check.Must(c.Join(ctx, group, false))
		if dest.QPN != uverbs.MulticastQPN || dest.Path.GID.Addr() != group || dest.QKey != 0x01234567 {
			t.Errorf("got %+v", dest)
		}
		_, err := c.Join(ctx, group, true)
		check.Is(t, err, syscall.EADDRINUSE)
		check.OK(t, c.Leave(group))
		check.Is(t, c.Leave(group), syscall.EADDRNOTAVAIL)
	}
	_, err := c.Join(ctx, a.IPv4, false)
	check.Says(t, err, "no multicast address")
	_, err = c.Join(ctx, netip.MustParseAddr("ff0e::1"), false)
	check.Is(t, err, errors.ErrUnsupported, "IPv6")
	check.Must(c.Join(ctx, group, false)) // for Close to leave
}

func TestMulticast(t *testing.T) {
	a, b := testenv.Devices()
	sender, receiver := member(t, a.IPv4), member(t, b.IPv4)
	dest := check.Must(sender.Join(limited(t), group, true))
	check.Must(receiver.Join(limited(t), group, false))
	for range 10 {
		inbox := receive(receiver.QP(), 100)
		sendTo(sender, dest, "to all")
		if done := succeed(receiver.CQ()); string(inbox.Bytes()[work.GRHSize:done.Length]) != "to all" {
			t.Errorf("got %q", inbox.Bytes())
		}
	}
}

func TestMulticastWithMckey(t *testing.T) {
	if testing.Short() {
		t.Skip("mckey sleeps for 3 s")
	}
	const size, complete = 100, "data transfers complete"
	a, b := testenv.Devices()
	mckey := func(group netip.Addr, on testenv.Device, args ...string) *testenv.Process {
		return testenv.Start(t, testenv.Command{Path: "stdbuf", Args: append([]string{"-oL", "mckey", "-m", group.String(), "-b", on.IPv4.String()}, args...)})
	}
	fromMckey, toMckey := group, group.Next()
	beside := mckey(fromMckey, b, "-C", "1")
	theirs := mckey(toMckey, b, "-C", "3")
	ours := member(t, b.IPv4)
	check.Must(ours.Join(limited(t), fromMckey, false))
	receive(ours.QP(), work.GRHSize+size)
	beside.WaitFor("joined dgid")
	theirs.WaitFor("joined dgid")

	sender := member(t, a.IPv4)
	dest := check.Must(sender.Join(limited(t), toMckey, true))
	for range 3 {
		sendTo(sender, dest, strings.Repeat("m", size))
	}

	// mckey exits without waiting for its sends, which on 6.12 may then never leave.
	var done [1]work.Completion
	for attempt := 1; ; attempt++ {
		mckey(fromMckey, a, "-s", "-C", "1000").WaitFor("test complete")
		if n, _ := ours.CQ().Wait(within(t, time.Second), done[:]); n == 1 {
			break
		}
		if reached := strings.Contains(beside.Stdout(), complete); reached || attempt == 5 {
			t.Fatalf("nothing arrived in %d attempts; at the mckey beside us: %v", attempt, reached)
		}
	}
	if done[0].Err() != nil || done[0].Length != work.GRHSize+size {
		t.Errorf("got %+v", done[0])
	}
	beside.WaitFor(complete)
	theirs.WaitFor(complete)
}
