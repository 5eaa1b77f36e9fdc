package rdmacm_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/kernel/trace"
	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

const nobody = "192.0.2.200:1" // on the wire, but no host has it

// onCommand calls see for each kernel command that starts with prefix.
func onCommand(t *testing.T, prefix string, see func()) {
	trace.Set(func(line string) {
		if strings.HasPrefix(line, prefix) {
			see()
		}
	})
	t.Cleanup(func() { trace.Set(nil) })
}

func wantRejection(t *testing.T, err error, reason rdmacm.RejectReason) []byte {
	t.Helper()
	rejection, ok := errors.AsType[*rdmacm.RejectError](err)
	if !ok || rejection.Reason != reason || !errors.Is(err, syscall.ECONNREFUSED) {
		t.Fatalf("got %v, want a rejection because %v", err, reason)
	}
	return rejection.Data
}

func TestDialFailsAtEachStepWithoutLeaks(t *testing.T) {
	a, b := testenv.Devices()
	refusal := errors.New("not today")
	from := rdmacm.Config{Source: a.IPv4}
	for _, c := range []struct {
		name, address string
		config        rdmacm.Config
		want          error
		text          string
	}{
		{"settings", nobody, rdmacm.Config{Retries: 8}, nil, "8 retries"},
		{"port space", nobody, rdmacm.Config{PortSpace: 9}, nil, "port space 9"},
		{"syntax", "192.0.2.2", from, nil, "missing port"},
		{"family", at(b.IPv6, 1), from, nil, "family of the source"},
		{"device", nobody, rdmacm.Config{Device: uverbs.Selector{Device: "absent"}}, uverbs.ErrNoDevice, `"absent"`},
		{"bind", nobody, rdmacm.Config{Source: netip.MustParseAddr("192.0.2.201")}, nil, "no RDMA device has that address"},
		{"routing", "198.51.100.1:1", rdmacm.Config{}, syscall.ENETUNREACH, "no route"},
		{"queue pair", at(b.IPv4, 1), rdmacm.Config{Source: a.IPv4, QP: uverbs.QPConfig{SendSGE: 1000}}, syscall.EINVAL, "SendSGE"},
		{"prepare", at(b.IPv4, 1), rdmacm.Config{Source: a.IPv4, Prepare: func(c *rdmacm.Conn) error { receive(c.QP(), 1); return refusal }}, refusal, ""},
		{"data", at(b.IPv4, 1), rdmacm.Config{Source: a.IPv4, Data: make([]byte, 57)}, syscall.EMSGSIZE, ""},
		{"connect", at(b.IPv4, 1), from, syscall.ECONNREFUSED, "nothing listens"},
		{"ready", "", rdmacm.Config{Source: a.IPv4, Prepare: func(c *rdmacm.Conn) error { return c.QP().Close() }}, net.ErrClosed, "modify"},
	} {
		t.Run(c.name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			if c.address == "" {
				l, _ := listenAcross(t, rdmacm.Config{})
				c.address = l.Addr().String()
				accepted := background(func() (*rdmacm.Conn, error) { return l.Accept(t.Context()) })
				t.Cleanup(func() {
					_, err := accepted()
					check.Is(t, err, context.Canceled)
				})
			}
			_, err := rdmacm.Dial(limited(t), c.address, c.config)
			check.Says(t, err, c.text)
			if c.want != nil {
				check.Is(t, err, c.want)
			}
		})
	}
}

func TestDialCancelledAtEachCommandLeaksNothing(t *testing.T) {
	testenv.CheckLeaks(t)
	l, config := listenAcross(t, rdmacm.Config{})
	for _, command := range []string{"CREATE_ID", "RESOLVE_ADDR", "RESOLVE_ROUTE", "INIT_QP_ATTR", "CONNECT"} {
		ctx, cancel := context.WithCancel(limited(t))
		onCommand(t, "rdma_cm "+command, cancel)
		_, err := rdmacm.Dial(ctx, l.Addr().String(), config)
		check.Is(t, err, context.Canceled)
		cancel()
	}
	// Accept passes over the request that was given up.
	client, server := connect(t, l, l.Addr().String(), config)
	exercise(client.QP(), server.QP())
}

func TestResolutionIsRetriedWithinTheDeadline(t *testing.T) {
	testenv.CheckLeaks(t)
	a, _ := testenv.Devices()
	var attempts atomic.Int32
	onCommand(t, "rdma_cm RESOLVE_ADDR", func() { attempts.Add(1) })
	config := rdmacm.Config{Source: a.IPv4, ResolveTimeout: 2 * time.Millisecond}
	_, err := rdmacm.Resolve(within(t, 300*time.Millisecond), nobody, config)
	check.Is(t, err, context.DeadlineExceeded)

	// This neighbour is not in the cache, and answers late.
	slow := testenv.NewNamespace(t)
	testenv.Impair(t, testenv.Faults{Delay: 200 * time.Millisecond})
	attempts.Store(0)
	closing(t, check.Must(rdmacm.Resolve(limited(t), at(slow.IPv4, 1), config)))
	if attempts.Load() < 2 {
		t.Errorf("it took %d attempts", attempts.Load())
	}
}

func TestSilentPeer(t *testing.T) {
	testenv.CheckLeaks(t)
	l, config := listenAcross(t, rdmacm.Config{})
	config.EventTimeout = 50 * time.Millisecond
	_, err := rdmacm.Dial(limited(t), l.Addr().String(), config)
	check.Is(t, err, context.DeadlineExceeded, "event timeout of 50ms")

	config.EventTimeout = 0
	client := check.Must(rdmacm.Resolve(limited(t), l.Addr().String(), config))
	check.OK(t, client.CreateQP(uverbs.QPConfig{}))
	onCommand(t, "rdma_cm CONNECT", func() { go client.Close() })
	check.Is(t, client.Connect(limited(t), nil), net.ErrClosed)
	check.OK(t, client.Close())
}

func TestSilentDialerHoldsUpNoOther(t *testing.T) {
	testenv.CheckLeaks(t)
	var requests atomic.Int32
	l, config := listenAcross(t, rdmacm.Config{Prepare: func(*rdmacm.Conn) error { requests.Add(1); return nil }})
	accepted := background(func() (*rdmacm.Conn, error) { return l.Accept(limited(t)) })

	// An id confirms a connection only when it is told to.
	channel := closing(t, rdmacm.NewChannel())
	silent := check.Must(channel.NewID(rdmacm.TCP))
	await := func(want rdmacm.EventType) {
		if event := check.Must(channel.Next(limited(t))); event.Type != want {
			t.Fatalf("got %v, want %v: %v", event.Type, want, event.Err)
		}
	}
	check.OK(t, silent.ResolveAddr(netip.AddrPortFrom(config.Source, 0), l.Addr(), 10*time.Second))
	await(rdmacm.EventAddrResolved)
	check.OK(t, silent.ResolveRoute(10*time.Second))
	await(rdmacm.EventRouteResolved)
	check.OK(t, silent.Connect(rdmacm.ConnParam{QPN: 0xabcd}))
	await(rdmacm.EventConnectResponse)

	client := closing(t, check.Must(rdmacm.Dial(limited(t), l.Addr().String(), config)))
	exercise(client.QP(), closing(t, check.Must(accepted())).QP())

	accepted = background(func() (*rdmacm.Conn, error) { return l.Accept(limited(t)) })
	check.OK(t, silent.Establish())
	local, _, err := silent.Addrs()
	check.OK(t, err)
	if late := closing(t, check.Must(accepted())); late.RemoteAddr() != local || requests.Load() != 2 {
		t.Errorf("after %d requests the late connection is from %v, want %v", requests.Load(), late.RemoteAddr(), local)
	}
}

func TestReject(t *testing.T) {
	testenv.CheckLeaks(t)
	refusal := errors.New("not you")
	l, config := listenAcross(t, rdmacm.Config{Prepare: func(*rdmacm.Conn) error { return refusal }})
	why := strings.Repeat("r", rdmacm.MaxRejectData)

	dialed := dialing(limited(t), l.Addr().String(), config)
	request := check.Must(l.Request(limited(t)))
	check.Is(t, request.Reject([]byte(why+"!")), syscall.EMSGSIZE, "149 bytes")
	check.OK(t, request.Reject([]byte(why)))
	if _, err := dialed(); string(wantRejection(t, err, rdmacm.RejectApplication)) != why {
		t.Errorf("the data of %v is wrong", err)
	}

	dialed = dialing(limited(t), l.Addr().String(), config)
	_, err := l.Accept(limited(t))
	check.Is(t, err, refusal)
	_, err = dialed()
	wantRejection(t, err, rdmacm.RejectApplication)
}

func TestBacklog(t *testing.T) {
	testenv.CheckLeaks(t)
	l, config := listenAcross(t, rdmacm.Config{Backlog: 2})
	failures := make(chan error)
	for range 3 {
		go func() {
			_, err := rdmacm.Dial(t.Context(), l.Addr().String(), config)
			failures <- err
		}()
	}
	if data := wantRejection(t, <-failures, rdmacm.RejectNoResources); !bytes.Equal(data, padded("", rdmacm.MaxRejectData)) {
		t.Errorf("the rejection shows %q", data)
	}
	for range 2 {
		_, err := l.Accept(within(t, 0))
		check.Is(t, err, context.DeadlineExceeded)
	}
	check.OK(t, check.Must(l.Request(limited(t))).Close()) // still there
	check.OK(t, l.Close())
	wantRejection(t, <-failures, rdmacm.RejectApplication)
	wantRejection(t, <-failures, rdmacm.RejectApplication)
	_, err := l.Accept(limited(t))
	check.Is(t, err, net.ErrClosed)
}

func TestDisconnectOutlastsALostMessage(t *testing.T) {
	if testing.Short() {
		t.Skip("the kernel sends it again only after 4 s")
	}
	client, server := pair(t)
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 100})
	check.Is(t, client.Disconnect(within(t, 50*time.Millisecond)), context.DeadlineExceeded)
	check.Eventually(t, "the loss", func() bool { return loss.Dropped() > 0 })
	loss.Clear()
	check.OK(t, client.Disconnect(limited(t)))
	wantEnd(t, server, rdmacm.ErrDisconnected)
}

func TestDeviceRemoval(t *testing.T) {
	testenv.CheckLeaks(t)
	a, _ := testenv.Devices()
	wildcard := listen(t, ":0", rdmacm.Config{})
	device := testenv.AddDevice(t)
	bound := listen(t, at(device.IPv4, 0), rdmacm.Config{})
	config := rdmacm.Config{Source: a.IPv4}
	_, server := connect(t, wildcard, at(device.IPv4, wildcard.Addr().Port()), config)
	receive(server.QP(), 1)

	// The removal finishes although nothing has been closed.
	check.OK(t, <-device.Remove(t))
	wantEnd(t, server, uverbs.ErrDeviceRemoved)
	for range 2 {
		_, err := bound.Accept(limited(t))
		check.Is(t, err, uverbs.ErrDeviceRemoved)
	}
	client, server := connect(t, wildcard, at(a.IPv4, wildcard.Addr().Port()), config)
	exercise(client.QP(), server.QP())
}

// The kernel gives a request no event before it is accepted, not even this one.
func TestDeviceRemovalUnderWaitingRequests(t *testing.T) {
	testenv.CheckLeaks(t)
	a, _ := testenv.Devices()
	device := testenv.AddDevice(t)
	remove := sync.OnceFunc(func() { check.OK(t, <-device.Remove(t)) })
	l := listen(t, ":0", rdmacm.Config{Prepare: func(*rdmacm.Conn) error { remove(); return nil }})
	config := rdmacm.Config{Source: a.IPv4}

	// One is in the program's hands, one inside Accept and one in the backlog.
	var arrived atomic.Int32
	onCommand(t, "rdma_cm GET_EVENT", func() { arrived.Add(1) })
	ctx, giveUp := context.WithCancel(limited(t))
	for range 3 {
		dialed := dialing(ctx, at(device.IPv4, l.Addr().Port()), config)
		t.Cleanup(func() {
			giveUp()
			if _, err := dialed(); err == nil {
				t.Error("a dial reached the removed device")
			}
		})
	}
	defer giveUp()
	const eventsPerDial = 3 // the address, the route and the request
	check.Eventually(t, "the requests", func() bool { return arrived.Load() == 3*eventsPerDial })
	held := closing(t, check.Must(l.Request(ctx)))
	check.OK(t, held.CreateQP(uverbs.QPConfig{}))

	client, server := connect(t, l, at(a.IPv4, l.Addr().Port()), config)
	exercise(client.QP(), server.QP())
	check.Is(t, held.Accept(ctx, nil), uverbs.ErrDeviceRemoved)
}

// dropper changes its credentials twice, with connections in every stage.
var dropper = testenv.NewRole("dropper", func([]string) error {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	a, b := testenv.Devices()
	l := check.Must(rdmacm.Listen(ctx, at(b.IPv4, 80), rdmacm.Config{}))
	var moved atomic.Int32
	trace.Set(func(line string) {
		if strings.HasPrefix(line, "rdma_cm MIGRATE_ID") {
			moved.Add(1)
		}
	})
	dial := func() func() (*rdmacm.Conn, error) {
		return dialing(ctx, l.Addr().String(), rdmacm.Config{Source: a.IPv4})
	}
	for _, change := range []func() error{
		func() error { return syscall.Setgroups(nil) },
		func() error { return syscall.Setuid(65534) },
	} {
		dialed := dial()
		oldServer, oldClient := check.Must(l.Accept(ctx)), check.Must(dialed())
		dialed = dial()
		pending := check.Must(l.Request(ctx))

		check.Must(0, change())

		check.Must(0, errors.Join(pending.CreateQP(uverbs.QPConfig{}), pending.Accept(ctx, nil)))
		exercise(check.Must(dialed()).QP(), pending.QP())
		exercise(oldClient.QP(), oldServer.QP())
		check.Must(0, oldClient.Disconnect(ctx))
		<-oldServer.Done()
		dialed = dial()
		exercise(check.Must(l.Accept(ctx)).QP(), check.Must(dialed()).QP())
		if moved.Swap(0) == 0 {
			return errors.New("the kernel never refused the old file")
		}
	}
	if _, err := rdmacm.Listen(ctx, ":81", rdmacm.Config{}); !errors.Is(err, syscall.EACCES) || os.Getuid() == 0 {
		return errors.Join(errors.New("the privileges were not dropped"), err)
	}
	if moved.Load() != 0 {
		return errors.New("a privileged port was taken for a change of credentials")
	}
	return l.Close()
})

func TestSetuid(t *testing.T) { testenv.Run(t, testenv.Command{Role: dropper}) }
