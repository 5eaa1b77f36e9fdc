//go:build linux

package guest

// Each measurement is a server process and a client process, both new.

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/tool/cli"
	"github.com/goverbs/goverbs/internal/tool/rpcload"
	"github.com/goverbs/goverbs/internal/tool/timing"
	"github.com/goverbs/goverbs/rpc"
	"github.com/goverbs/goverbs/testenv"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// warmUp is load that is not counted: an emulator translates code as it first runs.
const warmUp = 300 * time.Millisecond

type job struct {
	Address string
	Load    rpcload.Load
}

// A result has times in microseconds.
type result struct {
	CallsPerS            float64
	Mean, P50, P99, P999 float64
	ServerMiB            float64 // its peak resident memory, above that before any client
}

func newResult(latency *timing.Histogram, elapsed time.Duration) result {
	at := func(q float64) float64 { return timing.Micros(latency.Quantile(q)) }
	return result{
		CallsPerS: float64(latency.Count()) / elapsed.Seconds(),
		Mean:      timing.Micros(latency.Mean()), P50: at(0.5), P99: at(0.99), P999: at(0.999),
	}
}

func newClientRole(name string, run func(job) (result, error)) testenv.Role {
	return testenv.NewRole(name, func(args []string) error {
		var j job
		if err := json.Unmarshal([]byte(args[0]), &j); err != nil {
			return err
		}
		runtime.GC() // of what the packages' initialisation has left
		r, err := run(j)
		if err != nil {
			return err
		}
		return json.NewEncoder(os.Stdout).Encode(r)
	})
}

func measure(b *testing.B, server, client testenv.Command, load rpcload.Load) (r result) {
	b.Helper()
	serving := testenv.Start(b, server)
	load.WarmUp = warmUp
	text, err := json.Marshal(job{Address: serving.WaitFor("listening on "), Load: load})
	if err != nil {
		b.Fatal(err)
	}
	before := mebibytes(b, serving, "VmRSS")
	client.Args = []string{string(text)}
	if err := json.Unmarshal([]byte(testenv.Run(b, client).Stdout), &r); err != nil {
		b.Fatal(err)
	}
	r.ServerMiB = mebibytes(b, serving, "VmHWM") - before
	serving.Signal(syscall.SIGKILL)
	serving.Wait()
	return r
}

func mebibytes(b *testing.B, p *testenv.Process, field string) float64 {
	b.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Pid()))
	if err != nil {
		b.Fatal(err)
	}
	_, rest, _ := strings.Cut(string(status), field+":")
	number, _, _ := strings.Cut(rest, "kB")
	kib, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if err != nil {
		b.Fatal(err)
	}
	return kib / 1024
}

// callFromGoroutines keeps load.Depth echoes in flight, each from a goroutine.
func callFromGoroutines(load rpcload.Load, echo func(request, reply *[]byte) error) (result, error) {
	request := make([]byte, load.Size)
	if err := echo(&request, new([]byte)); err != nil { // connects
		return result{}, err
	}
	latencies, errs := make([]timing.Histogram, load.Depth), make([]error, load.Depth)
	var callers sync.WaitGroup
	start := time.Now().Add(load.WarmUp)
	for i := range load.Depth {
		callers.Go(func() {
			reply := make([]byte, load.Size)
			for before := time.Since(start); errs[i] == nil && before < load.Duration; {
				errs[i] = echo(&request, &reply)
				if errs[i] == nil && len(reply) != load.Size {
					errs[i] = fmt.Errorf("a reply of %d bytes", len(reply))
				}
				now := time.Since(start)
				if now > 0 {
					latencies[i].Record(now - before)
				}
				before = now
			}
		})
	}
	callers.Wait()
	elapsed := time.Since(start)
	var all timing.Histogram
	for i := range latencies {
		all.Merge(&latencies[i])
	}
	return newResult(&all, elapsed), errors.Join(errs...)
}

var rpcServer = testenv.NewRole("rpc-server", func([]string) error {
	server, err := rpc.NewServer(rpc.Config{})
	if err != nil {
		return err
	}
	rpcload.Register(server)
	_, at := testenv.Devices()
	listener, err := server.Listen(context.Background(), "rdma://"+at.IPv4.String()+":0")
	if err != nil {
		return err
	}
	runtime.GC()
	cli.Listening(os.Stderr, listener.URL())
	return listener.Wait()
})

// acrossTheWire is the default settings, but for the source address.
func acrossTheWire() (cfg rpc.Config) {
	from, _ := testenv.Devices()
	cfg.Client.Source = from.IPv4.String()
	return cfg
}

// asyncClient is rpctool bench: one goroutine for each connection.
var asyncClient = newClientRole("async-client", func(j job) (result, error) {
	r, err := rpcload.Run(context.Background(), j.Address, acrossTheWire(), j.Load)
	if err != nil {
		return result{}, err
	}
	return newResult(&r.Latency, r.Elapsed), r.FirstError
})

// blockingClient makes its calls as the gRPC client must.
var blockingClient = newClientRole("blocking-client", func(j job) (result, error) {
	client, err := rpc.Dial(context.Background(), j.Address, acrossTheWire())
	if err != nil {
		return result{}, err
	}
	defer client.Close()
	return callFromGoroutines(j.Load, func(request, reply *[]byte) (err error) {
		*reply, err = client.Call(context.Background(), "echo", *request, *reply)
		return err
	})
})

func overRDMA(b *testing.B, client testenv.Role, load rpcload.Load) result {
	return measure(b, testenv.Command{Role: rpcServer}, testenv.Command{Role: client}, load)
}
