package rdmatest

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
	"github.com/goverbs/goverbs/uverbs/work"
)

func TestUnequalMTUsAndLoss(t *testing.T) { echoOverBadPath(t, 300_000) }

func TestSoakLargestMessageUnderLoss(t *testing.T) {
	soak(t)
	echoOverBadPath(t, 64<<20)
}

// echoOverBadPath dials from either side of a wire that loses 2% each way:
// first between equal ports, and then between MTUs of 4096 and 1024.
func echoOverBadPath(t *testing.T, size int) {
	testenv.CheckLeaks(t)
	a, b := testenv.Devices()
	cfg := rpc.Config{RDMA: rpc.RDMAConfig{ACKTimeout: ms(30)}, Logger: slog.Default()}
	for _, mtu := range []int{4096, 1024} {
		if mtu == 1024 {
			b.SetMTU(t, 1500)
		}
		for _, tr := range []suite.Transport{between(a.IPv4, b.IPv4), between(b.IPv4, a.IPv4)} {
			s, c := tr.Pair(t, cfg)
			suite.Echo(t, c, 6000)
			loss := testenv.Impair(t, testenv.Faults{LossPercent: 2})
			for loss.Dropped() == 0 && !t.Failed() {
				suite.Echo(t, c, size)
			}
			loss.Clear()
			if t.Failed() {
				return
			}
			if client, server := c.Connections()[0].MTU, s.Connections()[0].MTU; client != mtu || server != mtu {
				t.Errorf("the MTUs are %d and %d, want %d", client, server, mtu)
			}
			if n := c.Stats().Connects; n != 1 {
				t.Errorf("%d connections were needed", n)
			}
			check.OK(t, c.Close())
		}
	}
}

func TestErrorOfABlackHoleNamesIt(t *testing.T) {
	_, b := testenv.Devices()
	_, c := overWire().Pair(t, rpc.Config{RDMA: rpc.RDMAConfig{ACKTimeout: ms(30)}})
	b.SetWireMTU(t, 1500)
	_, err := c.Call(suite.Context(t), "echo", make([]byte, 100_000), nil)
	check.Says(t, err, "drop full-size packets")
}

func TestStoppedServer(t *testing.T) {
	testenv.CheckLeaks(t)
	_, b := testenv.Devices()
	server, url := startServer(t, job{URL: urlAt(b.IPv4)}.command(t, serverRole))
	var cfg rpc.Config
	cfg.Client.KeepaliveTimeout = ms(600)
	idle, busy := overWire().Dial(t, url, cfg), overWire().Dial(t, url, cfg)
	call := suite.Go(suite.Context(t), busy, "sleep", []byte("1h"))
	suite.Echo(t, busy, 1)

	// Its device goes on acknowledging, so only the keepalive can tell.
	server.Signal(syscall.SIGSTOP)
	suite.WantError(t, call.Wait(), rpc.Unavailable, suite.MayHaveRun)
	check.Says(t, call.Wait(), "silent")
	check.Eventually(t, "the idle client notices", func() bool { return idle.Stats().ConnectionFailures > 0 })
	server.Signal(syscall.SIGCONT)
	suite.Echo(t, idle, 1)
	suite.Echo(t, busy, 1)
}

func TestACKTimeout(t *testing.T) {
	testenv.CheckLeaks(t)
	var cfg rpc.Config
	cfg.RDMA.ACKTimeout = ms(8)
	cfg.Client.KeepaliveTimeout, cfg.Server.KeepaliveTimeout = ms(3_600_000), ms(3_600_000)
	_, c := overWire().Pair(t, cfg)
	testenv.Impair(t, testenv.Faults{LossPercent: 100})
	if _, err := c.Call(suite.Context(t), "echo", nil, nil); !errors.Is(err, work.RetryExceeded) {
		t.Errorf("got %v", err)
	}
}

func TestFaults(t *testing.T) {
	if testing.Short() {
		runFaults(t, 100, 2)
	} else {
		runFaults(t, 300, len(faults))
	}
}

func soak(t *testing.T) {
	if os.Getenv("GOVERBS_SOAK") == "" {
		t.Skip("make soak runs it")
	}
}

func TestSoakFaults(t *testing.T) {
	soak(t)
	runFaults(t, 100_000, 100)
}

// An arena is a client process and a server process under load.
type arena struct {
	t              *testing.T
	job            job
	client, server *testenv.Process
	all            []*testenv.Process // those that were killed too
	random         *rand.Rand
}

const keepalive = 800 * time.Millisecond

// outage is as often shorter than the keepalive timeout as longer.
func (a *arena) outage() { time.Sleep(time.Duration(a.random.Int64N(int64(2 * keepalive)))) }

func (a *arena) startServer() {
	a.server, a.job.URL = startServer(a.t, a.job.command(a.t, serverRole))
	a.all = append(a.all, a.server)
}

func (a *arena) startClient() {
	a.client = testenv.Start(a.t, a.job.command(a.t, clientRole))
	a.all = append(a.all, a.client)
}

func (a *arena) kill(p *testenv.Process) {
	p.Signal(syscall.SIGKILL)
	if status := p.Wait().Status; status != 128+int(syscall.SIGKILL) {
		a.t.Fatalf("a child had ended by itself, with status %d", status)
	}
}

func (a *arena) pause(p *testenv.Process) {
	p.Signal(syscall.SIGSTOP)
	a.outage()
	p.Signal(syscall.SIGCONT)
}

var faults = []func(*arena){
	func(a *arena) { a.kill(a.server); a.startServer() },
	func(a *arena) { a.pause(a.client) },
	func(a *arena) { a.kill(a.client); a.startClient() },
	func(a *arena) { a.pause(a.server) },
	func(a *arena) {
		one, other := testenv.Devices()
		plug := []testenv.Device{one, other}[a.random.IntN(2)].Unplug(a.t)
		a.outage()
		plug()
	},
}

// runFaults spreads faults evenly over a number of calls that must succeed,
// under 5% loss. GOVERBS_SEED chooses other outages.
func runFaults(t *testing.T, calls, count int) {
	testenv.CheckLeaks(t)
	seed, _ := strconv.ParseUint(os.Getenv("GOVERBS_SEED"), 10, 64)
	from, to := testenv.Devices()
	a := &arena{t: t, random: rand.New(rand.NewPCG(seed, 5))}
	a.job = job{
		URL: urlAt(to.IPv4), Ledger: filepath.Join(t.TempDir(), "ledger"),
		Config: suite.Both(rpc.EndpointConfig{KeepaliveTimeout: rpc.Duration(keepalive)}),
	}
	a.job.Config.Client.Source = from.IPv4.String()
	a.job.Config.RDMA = rpc.RDMAConfig{ACKTimeout: ms(8), CMEventTimeout: ms(400), ConnectRetries: new(100), ConnectRetryInterval: ms(2)}
	if to.IsEmulatedCard() {
		a.job.Config.RDMA.CMEventTimeout = ms(3000) // its firmware commands are slow
	}
	ledger, err := suite.OpenLedger(a.job.Ledger)
	check.OK(t, err)
	defer ledger.Close()

	// A host that starves the guest lets no handshake finish in time.
	ctx, cancel := context.WithCancel(t.Context())
	var watching sync.WaitGroup
	watching.Go(func() { ledger.WatchStalls(ctx, keepalive/4) })
	defer watching.Wait()
	defer cancel()

	a.startServer()
	a.startClient()
	loss := testenv.Impair(t, testenv.Faults{LossPercent: 5})
	progress := func() {
		for goal := ledger.Succeeded() + calls/count; ledger.Succeeded() < goal; time.Sleep(2 * time.Millisecond) {
			before := ledger.Succeeded()
			check.Eventually(t, "calls succeed again", func() bool { return ledger.Succeeded() > before || !ledger.Calm() })
		}
	}
	var longest time.Duration
	for i := range count {
		progress()
		kind := i
		if i >= len(faults) {
			kind = a.random.IntN(len(faults))
		}
		start := time.Now()
		ledger.Disturb(func() { faults[kind](a) })
		longest = max(longest, time.Since(start))
	}
	progress()
	loss.Clear()
	stop(t, a.client)
	stop(t, a.server)
	ledger.Audit(t)
	slips := 0
	for _, p := range a.all {
		slips += strings.Count(p.Stderr(), "other bytes than were offered")
	}
	t.Logf("checksums caught %d Reads", slips)
	t.Logf("%d faults, the longest of %v, and %d packets dropped", count, longest.Round(time.Millisecond), loss.Dropped())
	if loss.Dropped() == 0 {
		t.Error("nothing was lost")
	}
}
