package rdmatest

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/signal"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/tool/rpcload"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/rpc/internal/link/rdma"
	"github.com/goverbs/goverbs/rpc/internal/suite"
	"github.com/goverbs/goverbs/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

func urlAt(addr netip.Addr) string { return "rdma://" + netip.AddrPortFrom(addr, 0).String() }

// between is the transport from one address to another, across the wire.
func between(client, server netip.Addr) suite.Transport {
	return suite.Transport{
		URL:        func(testing.TB) string { return urlAt(server) },
		Configure:  func(cfg *rpc.Config) { cfg.Client.Source = client.String() },
		CheckLeaks: testenv.CheckLeaks,
		Network:    rdma.Network{}, Bulk: true, RDMA: true, Emulated: true,
	}
}

func overWire() suite.Transport {
	a, b := testenv.Devices()
	return between(a.IPv4, b.IPv4)
}

func ms(n int) rpc.Duration { return rpc.Duration(time.Duration(n) * time.Millisecond) }

func TestSuite(t *testing.T) {
	testenv.CheckLeaks(t)
	tr := overWire()
	tr.CheckLeaks = func(testing.TB) {} // once for all, since it is slow here
	suite.Run(t, tr)
}

// TestOneConnectionNeverOutrunsTheReceives leaves the device's retries to
// the case of many senders.
func TestOneConnectionNeverOutrunsTheReceives(t *testing.T) {
	testenv.CheckLeaks(t)
	before := notReady(t)
	s, c := overWire().Pair(t, suite.Both(rpc.EndpointConfig{Receives: 4, MetadataBlockSize: 1024}))
	burst(t, 1500, c)
	if c.Stats().CreditStalls+s.Stats().CreditStalls == 0 {
		t.Error("the credits never ran out")
	}
	if n := notReady(t) - before; n > 0 {
		t.Errorf("the devices counted %d RNR errors", n)
	}
}

func TestRunningOutOfSharedReceivesFailsNobody(t *testing.T) {
	testenv.CheckLeaks(t)
	cfg := rpc.Config{RDMA: rpc.RDMAConfig{MaxRecvWR: 4}}
	cfg.Server.MetadataBlockSize = 256
	s := overWire().Serve(t, cfg)
	var clients []*rpc.Client
	for range 8 {
		clients = append(clients, overWire().Dial(t, s.URL, rpc.Config{}))
	}
	before := notReady(t)
	check.Eventually(t, "a Send has found no receive", func() bool {
		burst(t, 400, clients...)
		return notReady(t) > before
	})
	if n := s.Stats().ConnectionFailures; n > 0 {
		t.Errorf("%d connections failed", n)
	}
}

// notReady counts the Sends that found no receive.
func notReady(t *testing.T) (n uint64) {
	a, b := testenv.Devices()
	for _, d := range []testenv.Device{a, b} {
		n += d.Counter(t, "send_rnr_err") + d.Counter(t, "rcvd_rnr_err")
	}
	return n
}

func burst(t *testing.T, n int, clients ...*rpc.Client) {
	var calls []*rpc.Call
	for i := range n {
		calls = append(calls, suite.Go(context.Background(), clients[i%len(clients)], "echo", make([]byte, 64)))
	}
	for _, call := range calls {
		check.OK(t, call.Wait())
	}
}

// A job is the argument of a role.
type job struct {
	URL           string
	Config        rpc.Config
	Ledger        string // the path of a fault test's
	Size, Clients int
}

func (j job) command(t testing.TB, role testenv.Role) testenv.Command {
	text, err := json.Marshal(j)
	check.OK(t, err)
	return testenv.Command{Role: role, Args: []string{string(text)}}
}

// newRole makes a role that runs until SIGTERM at the latest, and then must
// have no goroutine or descriptor left.
func newRole(name string, run func(context.Context, job, *suite.Ledger) error) testenv.Role {
	return testenv.NewRole(name, func(args []string) (err error) {
		var j job
		if err := json.Unmarshal([]byte(args[0]), &j); err != nil {
			return err
		}
		j.Config.Logger = slog.New(slog.NewTextHandler(os.Stderr, nil))
		var ledger *suite.Ledger
		if j.Ledger != "" {
			if ledger, err = suite.OpenLedger(j.Ledger); err != nil {
				return err
			}
		}
		ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
		defer stop()
		goroutines := goleak.IgnoreCurrent()
		if err := run(ctx, j, ledger); err != nil {
			return err
		}
		return errors.Join(goleak.Find(goroutines), rdmaFilesLeft())
	})
}

func rdmaFilesLeft() error {
	fds, err := os.ReadDir("/proc/self/fd")
	for _, fd := range fds {
		target, _ := os.Readlink("/proc/self/fd/" + fd.Name())
		if strings.Contains(target, "infiniband") {
			return fmt.Errorf("%s is still open", target)
		}
	}
	return err
}

func holdsNothing(stats rpc.Stats) error {
	if stats.InFlight+stats.OpenStreams+stats.Connections+stats.MetadataPoolBytes+stats.DataPoolBytes != 0 {
		return fmt.Errorf("something is still held at the end: %+v", stats)
	}
	return nil
}

var serverRole = newRole("server", func(ctx context.Context, j job, ledger *suite.Ledger) error {
	s, err := rpc.NewServer(j.Config)
	if err != nil {
		return err
	}
	rpcload.Register(s)
	s.Handle("ledger", ledger.Handle)
	s.HandleStream("ledger", ledger.HandleStream)
	s.HandleStream("echo", suite.EchoStream)
	s.Handle("goroutines", func(context.Context, *rpc.Request) ([]byte, error) {
		return fmt.Append(nil, runtime.NumGoroutine()), nil
	})
	l, err := s.Listen(ctx, j.URL)
	if err != nil {
		return err
	}
	fmt.Println("listening on", l.URL())
	<-ctx.Done()
	ctx, cancel := context.WithTimeout(context.Background(), suite.Patience)
	defer cancel()
	return errors.Join(s.Shutdown(ctx), holdsNothing(s.Stats()))
})

// clientRole loads a ledger, or without one makes one echo.
var clientRole = newRole("client", func(ctx context.Context, j job, ledger *suite.Ledger) error {
	c, err := rpc.Dial(ctx, j.URL, j.Config)
	if err != nil {
		return err
	}
	if ledger != nil {
		err = ledger.Load(ctx, c, 8)
	} else {
		err = verifiedEcho(ctx, c, j.Size)
		fmt.Println("stalls:", c.Stats().PoolStalls)
	}
	return errors.Join(err, c.Close(), holdsNothing(c.Stats()))
})

func verifiedEcho(ctx context.Context, c *rpc.Client, size int) error {
	ctx, cancel := context.WithTimeout(ctx, 2*suite.Patience)
	defer cancel()
	request := suite.Pattern(size, rand.Uint64())
	reply, err := c.Call(ctx, "echo", request, nil)
	if err == nil && !bytes.Equal(reply, request) {
		return errors.New("a wrong reply")
	}
	return err
}

func startServer(t testing.TB, command testenv.Command) (server *testenv.Process, url string) {
	server = testenv.Start(t, command)
	return server, server.WaitFor("listening on ")
}

// stop ends a role, which must succeed.
func stop(t testing.TB, p *testenv.Process) {
	t.Helper()
	p.Signal(syscall.SIGTERM)
	if r := p.Wait(); r.Status != 0 {
		t.Errorf("a child ended with status %d", r.Status)
	}
}

func TestExample(t *testing.T) {
	example := testenv.Command{Path: testenv.Build(t, "../../../examples/rpc"), Args: []string{"rdma://localhost:0"}}
	if got := testenv.Run(t, example).Stdout; got != "HELLO\nONE\nTWO\nthe hashes agree: true\n" {
		t.Errorf("it printed:\n%s", got)
	}
}

func TestTutorial(t *testing.T) {
	source := string(check.Must(os.ReadFile("../../../examples/greeter/main.go")))
	page := string(check.Must(os.ReadFile("../../../docs/tutorials/rpc-tutorial.md")))
	for _, block := range strings.Split(page, "```go\n")[1:] {
		if code, _, _ := strings.Cut(block, "```"); !strings.Contains(source, code) {
			t.Errorf("the example lacks this code of the tutorial:\n%s", code)
		}
	}
	_, b := testenv.Devices()
	greeter := testenv.Build(t, "../../../examples/greeter")
	_, url := startServer(t, testenv.Command{Path: greeter, Args: []string{"serve", urlAt(b.IPv4)}})
	if got := testenv.Run(t, testenv.Command{Path: greeter, Args: []string{"call", url, "Ada"}}).Stdout; got != "\"Hello, Ada\"\n" {
		t.Errorf("it printed %s", got)
	}
}
