package rdmatest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
)

// kibibytes reads a line of a process's status, such as VmRSS.
func kibibytes(t testing.TB, p *testenv.Process, name string) int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid()))
	check.OK(t, err)
	_, rest, _ := strings.Cut(string(status), name+":")
	return check.Must(strconv.Atoi(strings.Fields(rest)[0]))
}

func descriptors(p *testenv.Process) int {
	return len(check.Must(os.ReadDir(fmt.Sprintf("/proc/%d/fd", p.Pid()))))
}

func goroutines(t testing.TB, c *rpc.Client) int {
	reply, err := c.Call(suite.Context(t), "goroutines", nil, nil)
	check.OK(t, err)
	return check.Must(strconv.Atoi(string(reply)))
}

// crowd connects n clients, a few at a time, and has each make a verified call.
func crowd(t testing.TB, url string, n int) []*rpc.Client {
	cfg := rpc.Config{Logger: suite.Quiet}
	overWire().Configure(&cfg)
	clients := make([]*rpc.Client, n)
	t.Cleanup(func() {
		check.OK(t, each(clients, 16, func(c *rpc.Client) error { return c.Close() }))
	})
	for i := range clients {
		clients[i] = check.Must(rpc.NewClient(url, cfg))
	}
	check.OK(t, each(clients, 4, func(c *rpc.Client) error { return verifiedEcho(t.Context(), c, 64) }))
	return clients
}

func each(clients []*rpc.Client, atOnce int, do func(*rpc.Client) error) error {
	var all errgroup.Group
	all.SetLimit(atOnce)
	for _, c := range clients {
		all.Go(func() error { return do(c) })
	}
	return all.Wait()
}

// deepenBacklog gives a guest's veths room for all the packets in flight. On
// Linux 6.1, Soft-RoCE fails a Read if a veth refuses one of its responses.
func deepenBacklog(t *testing.T) {
	if os.Getenv("GOVERBS_DEVICE") != "" {
		return // the host's settings are not ours to change
	}
	const path = "/proc/sys/net/core/netdev_max_backlog"
	was := check.Must(os.ReadFile(path))
	check.OK(t, os.WriteFile(path, []byte("20000"), 0))
	t.Cleanup(func() { check.OK(t, os.WriteFile(path, was, 0)) })
}

// manyConnections gives a server n connections, under a memlock limit unless that is 0.
func manyConnections(t *testing.T, n int, memlock int64) {
	testenv.CheckLeaks(t)
	deepenBacklog(t)
	_, b := testenv.Devices()
	command := job{URL: urlAt(b.IPv4)}.command(t, serverRole)
	command.NonRoot, command.Memlock = memlock > 0, memlock
	server, url := startServer(t, command)
	t.Cleanup(func() { stop(t, server) })
	first := crowd(t, url, 8)[0]
	fds, running := descriptors(server), goroutines(t, first)
	clients := crowd(t, url, n-8)
	// Many more at once, beside the keepalives of 5,000, are too much for two emulated processors.
	const largeAtOnce = 125
	check.OK(t, each(clients[:min(len(clients), n/8)], largeAtOnce, func(c *rpc.Client) error { return verifiedEcho(t.Context(), c, 100<<10) }))
	check.Eventually(t, "the server has no more goroutines or descriptors than with 8 connections", func() bool {
		return goroutines(t, first) <= running+4 && descriptors(server) <= fds+2
	})
	for _, c := range clients {
		if stats := c.Stats(); stats.Connects != 1 || stats.Connections != 1 {
			t.Fatalf("a connection did not last: %+v", stats)
		}
	}
	t.Logf("%d connections: %d KiB resident, %d KiB locked", n, kibibytes(t, server, "VmRSS"), kibibytes(t, server, "VmPin"))
}

func TestManyConnections(t *testing.T) {
	if testing.Short() {
		manyConnections(t, 24, 1<<20)
	} else {
		manyConnections(t, 128, 2<<20)
	}
}

func TestSoakThousandConnectionsUnder8MiB(t *testing.T) {
	soak(t)
	manyConnections(t, 1000, 8<<20)
}

func TestSoakFiveThousandConnections(t *testing.T) {
	soak(t)
	manyConnections(t, 5000, 0)
}

// manyClientsRole makes Clients clients, and one echo with each.
var manyClientsRole = newRole("clients", func(ctx context.Context, j job, _ *suite.Ledger) error {
	for range j.Clients {
		c, err := rpc.Dial(ctx, j.URL, j.Config)
		if err != nil {
			return err
		}
		defer c.Close()
		if err := verifiedEcho(ctx, c, j.Size); err != nil {
			return err
		}
	}
	return nil
})

func manyClients(t *testing.T, n, size int, memlock int64) {
	s := overWire().Serve(t, rpc.Config{})
	testenv.Run(t, limited(t, manyClientsRole, job{URL: s.URL, Clients: n, Size: size}, memlock))
	if connects := s.Stats().Connects; connects != uint64(n) {
		t.Errorf("%d clients made %d connections", n, connects)
	}
}

func TestClientsShareLockedMemory(t *testing.T) { manyClients(t, 16, 300_000, 1<<20) }

func TestSoakFourHundredClientsUnder8MiB(t *testing.T) {
	soak(t)
	for range 4 { // each within the time that a child may take
		manyClients(t, 400, 64<<10, 8<<20)
	}
	manyClients(t, 20, 4<<20, 8<<20)
}

// dialStorm has n clients dial at once, and again when their server is replaced.
func dialStorm(t *testing.T, n int) {
	testenv.CheckLeaks(t)
	tr := overWire()
	s := tr.Serve(t, rpc.Config{})
	cfg := rpc.Config{Logger: suite.Quiet}
	tr.Configure(&cfg)
	clients := make([]*rpc.Client, n)
	var dials sync.WaitGroup
	errs := make([]error, n)
	for i := range clients {
		dials.Go(func() { clients[i], errs[i] = rpc.Dial(t.Context(), s.URL, cfg) })
	}
	dials.Wait()
	check.OK(t, errors.Join(errs...))
	t.Cleanup(func() { check.OK(t, each(clients, 16, func(c *rpc.Client) error { return c.Close() })) })
	check.OK(t, s.Shutdown(t.Context()))
	tr.ServeAt(t, s.URL, rpc.Config{})
	check.OK(t, each(clients, n, func(c *rpc.Client) error { return verifiedEcho(t.Context(), c, 64) }))
}

func TestDialStorm(t *testing.T) { dialStorm(t, 40) }

func TestSoakDialStorm(t *testing.T) {
	soak(t)
	dialStorm(t, 1000)
}

func cpuTime(p *testenv.Process) (total time.Duration) {
	for _, thread := range check.Must(os.ReadDir(fmt.Sprintf("/proc/%d/task", p.Pid()))) {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/schedstat", p.Pid(), thread.Name()))
		running, _, _ := strings.Cut(string(stat), " ")
		ns, _ := strconv.Atoi(running)
		total += time.Duration(ns)
	}
	return total
}

func meanCall(b *testing.B, c *rpc.Client) (microseconds float64) {
	const calls = 10_000
	request, reply := make([]byte, 64), make([]byte, 64)
	start := time.Now()
	for range calls {
		_, err := c.Call(context.Background(), "echo", request, reply)
		check.OK(b, err)
	}
	return float64(time.Since(start).Microseconds()) / calls
}

// BenchmarkIdleConnections measures what 1,000 idle connections cost a server:
// processor time over two rounds of keepalives, memory, and the time of a call.
func BenchmarkIdleConnections(b *testing.B) {
	const n, idle = 1000, 15 * time.Second
	_, device := testenv.Devices()
	for b.Loop() {
		server, url := startServer(b, job{URL: urlAt(device.IPv4)}.command(b, serverRole))
		c := crowd(b, url, 1)[0]
		meanCall(b, c)
		b.ReportMetric(meanCall(b, c), "alone-us")
		// Not VmRSS, which has the provider's rings: on Soft-RoCE they are the kernel's.
		memory := kibibytes(b, server, "RssAnon")
		crowd(b, url, n)
		time.Sleep(idle / 3)
		before := cpuTime(server)
		time.Sleep(idle)
		b.ReportMetric(100*float64(cpuTime(server)-before)/float64(idle), "%core")
		b.ReportMetric(float64(kibibytes(b, server, "RssAnon")-memory)/n, "KiB/conn")
		meanCall(b, c) // warms up, as above
		b.ReportMetric(meanCall(b, c), "beside-us")
	}
}
