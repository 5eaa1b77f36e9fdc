package rdmatest

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
)

func TestLargestMessage(t *testing.T) {
	testenv.CheckLeaks(t)
	var cfg rpc.Config
	if testing.Short() {
		cfg.Server.MaxMessageSize = 2 << 20
	}
	_, c := overWire().Pair(t, cfg)
	limit := c.Connections()[0].MaxMessageSize
	_, err := c.Call(t.Context(), "echo", make([]byte, limit+1), nil)
	suite.WantError(t, err, rpc.ResourceExhausted, suite.NotSent)
	suite.Echo(t, c, limit)
}

// demanding is a storage system's file, which asks for more than any device or
// ordinary user has: 144 MiB of pools, 128 SGEs, a CQ shorter than the queues,
// and 2 ms to resolve.
func demanding(t *testing.T) rpc.Config {
	cfg, err := rpc.LoadConfig("../../testdata/storage.json")
	suite.Must(t, err)
	return cfg
}

func limited(t *testing.T, role testenv.Role, j job, memlock int64) testenv.Command {
	a, _ := testenv.Devices()
	j.Config.Client.Source = a.IPv4.String()
	command := j.command(t, role)
	command.NonRoot, command.Memlock = true, memlock
	return command
}

func TestMessageLargerThanTheMemlockLimit(t *testing.T) {
	_, b := testenv.Devices()
	for _, test := range []struct {
		name    string
		cfg     rpc.Config
		memlock int64
		size    int
		stalls  bool
	}{
		{"demanding", demanding(t), 8 << 20, 16 << 20, false},
		{"defaults", rpc.Config{}, 8 << 20, 16 << 20, false},
		{"no room for data", rpc.Config{}, 64 << 10, 200_000, true},
	} {
		t.Run(test.name, func(t *testing.T) {
			if testing.Short() {
				if test.name == "defaults" {
					t.Skip("left to the full run")
				}
				test.memlock, test.size = max(test.memlock/16, 64<<10), test.size/16
			}
			server, url := startServer(t, limited(t, serverRole, job{URL: urlAt(b.IPv4), Config: test.cfg}, test.memlock))
			r := testenv.Run(t, limited(t, clientRole, job{URL: url, Config: test.cfg, Size: test.size}, test.memlock))
			if stalled := !strings.Contains(r.Stdout, "stalls: 0"); stalled != test.stalls {
				t.Errorf("the client reports %s", r.Stdout)
			}
			stop(t, server)
		})
	}
}

func TestMemlockTooLow(t *testing.T) {
	_, b := testenv.Devices()
	s := overWire().Serve(t, rpc.Config{})
	for _, command := range []testenv.Command{
		limited(t, serverRole, job{URL: urlAt(b.IPv4)}, 16<<10), limited(t, clientRole, job{URL: s.URL}, 16<<10),
	} {
		r := testenv.Start(t, command).Wait()
		suite.WantText(t, fmt.Errorf("%s", r.Stderr), "65536", "16384", "ulimit -l")
	}

	// A server that has room for one connection tells the second why.
	server, url := startServer(t, limited(t, serverRole, job{URL: urlAt(b.IPv4)}, 64<<10))
	first := overWire().Dial(t, url, rpc.Config{})
	_, err := overWire().TryDial(t, url, once(rpc.Config{}))
	suite.WantText(t, err, "refused", "65536 more", "limit of 65536", "ulimit -l")
	suite.Echo(t, first, 20_000)
	stop(t, server)
}

// kibibytes reads a line of a process's status, such as VmRSS.
func kibibytes(t testing.TB, p *testenv.Process, name string) int {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid()))
	suite.Must(t, err)
	_, rest, _ := strings.Cut(string(status), name+":")
	n, err := strconv.Atoi(strings.Fields(rest)[0])
	suite.Must(t, err)
	return n
}

func TestManyConnections(t *testing.T) {
	testenv.CheckLeaks(t)
	_, b := testenv.Devices()
	n := 256
	if testing.Short() {
		n = 16
	}
	server, url := startServer(t, job{URL: urlAt(b.IPv4)}.command(t, serverRole))
	before := kibibytes(t, server, "VmRSS")
	clients := make([]*rpc.Client, 4)
	var all sync.WaitGroup
	for i := range clients {
		all.Go(func() {
			cfg := rpc.Config{Client: rpc.ClientConfig{Connections: n / len(clients)}}
			cfg.Client.Receives = 4
			c, err := overWire().TryDial(t, url, cfg)
			if clients[i] = c; err != nil {
				t.Error(err)
				return
			}
			for range cfg.Client.Connections {
				suite.Echo(t, c, 64)
			}
		})
	}
	all.Wait()
	if t.Failed() {
		return
	}
	open := 0
	for _, c := range clients {
		open += len(c.Connections())
	}
	resident, locked := (kibibytes(t, server, "VmRSS")-before)/n, kibibytes(t, server, "VmPin")/n
	t.Logf("%d connections; each takes %d KiB of the server's resident memory, of which %d KiB are locked", open, resident, locked)
	if open != n || locked > (32+16+1)*9+4 {
		t.Errorf("want %d connections, each with at most its 49 blocks", n)
	}
	stop(t, server)
}

// BenchmarkIdleServer reports the share of a core that a server with one idle
// connection uses, keepalive included.
func BenchmarkIdleServer(b *testing.B) {
	_, device := testenv.Devices()
	server, url := startServer(b, job{URL: urlAt(device.IPv4)}.command(b, serverRole))
	suite.Echo(b, overWire().Dial(b, url, rpc.Config{}), 64)
	used := func() (total time.Duration) {
		threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", server.Pid()))
		suite.Must(b, err)
		for _, thread := range threads {
			stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%s/schedstat", server.Pid(), thread.Name()))
			suite.Must(b, err)
			ns, _ := strconv.Atoi(strings.Fields(string(stat))[0])
			total += time.Duration(ns)
		}
		return total
	}
	before := used()
	for b.Loop() {
		time.Sleep(10 * time.Second)
	}
	b.ReportMetric(100*(used()-before).Seconds()/b.Elapsed().Seconds(), "%core")
}
