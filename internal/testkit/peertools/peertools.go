// Package peertools runs the C verbs tools, and rpctool at the same work, for
// tests and benchmarks. Each run is two processes, from the first of
// testenv.Devices to the second.
package peertools

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
)

// Port is the TCP port on which the tools meet by default.
const Port = 18515

// StartServer starts a program, and waits until it listens on Port. The C tools
// don't say when they do, and would take a probe for their client.
func StartServer(t testing.TB, path string, args ...string) *testenv.Process {
	t.Helper()
	server := testenv.Start(t, testenv.Command{Path: path, Args: args})
	check.Eventually(t, path+" to listen", func() bool {
		v4, _ := os.ReadFile("/proc/net/tcp")
		v6, _ := os.ReadFile("/proc/net/tcp6")
		for line := range strings.Lines(string(v4) + string(v6)) {
			const listening = "0A"
			if f := strings.Fields(line); strings.HasSuffix(f[1], fmt.Sprintf(":%04X", Port)) && f[3] == listening {
				return true
			}
		}
		return false
	})
	return server
}

// Output waits for a process that must succeed, and returns its standard output.
func Output(t testing.TB, p *testenv.Process) string {
	t.Helper()
	r := p.Wait()
	if r.Status != 0 {
		t.Fatalf("the process ended with status %d", r.Status)
	}
	return r.Stdout
}

// run runs both ends of a tool, and returns what the client printed.
func run(t testing.TB, path, gidFlag string, args ...string) string {
	t.Helper()
	a, b := testenv.Devices()
	on := func(d testenv.Device) []string {
		return slices.Concat(args, []string{"-d", d.Name, gidFlag, strconv.Itoa(d.GIDIndex(t, d.IPv4))})
	}
	server := StartServer(t, path, on(b)...)
	client := testenv.Run(t, testenv.Command{Path: path, Args: append(on(a), b.IPv4.String())})
	Output(t, server)
	return client.Stdout
}

func number(t testing.TB, pattern, output string) float64 {
	t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(output)
	if match == nil {
		t.Fatalf("no result in:\n%s", output)
	}
	n, err := strconv.ParseFloat(match[1], 64)
	if err != nil {
		t.Fatal(err)
	}
	return n
}

func decode[T any](t testing.TB, output string) (result T) {
	t.Helper()
	if err := json.Unmarshal([]byte(output), &result); err != nil {
		t.Fatalf("%v in:\n%s", err, output)
	}
	return result
}

func rpctool(t testing.TB) string {
	return testenv.Build(t, "github.com/goverbs/goverbs/cmd/rpctool")
}

// Game is a run of an RC ping-pong.
type Game struct {
	Size, Iters int
	Events      bool
}

func (g Game) args() []string {
	args := []string{"-s", strconv.Itoa(g.Size), "-n", strconv.Itoa(g.Iters)}
	if g.Events {
		args = append(args, "-e")
	}
	return args
}

// Theirs returns the mean round trip of ibv_rc_pingpong, in microseconds.
func (g Game) Theirs(t testing.TB) float64 {
	t.Helper()
	return number(t, `([0-9.]+) usec/iter`, run(t, "ibv_rc_pingpong", "-g", g.args()...))
}

// RoundTrips are in microseconds.
type RoundTrips struct {
	Mean float64 `json:"mean_us"`
	P50  float64 `json:"p50_us"`
	P99  float64 `json:"p99_us"`
}

// Ours returns the round trips of rpctool pingpong.
func (g Game) Ours(t testing.TB) RoundTrips {
	t.Helper()
	return decode[RoundTrips](t, run(t, rpctool(t), "-g", append([]string{"pingpong", "--json"}, g.args()...)...))
}

// LibfabricRoundTrip returns the mean round trip of fi_pingpong on connected
// endpoints, in microseconds. Both ends use the one device.
func LibfabricRoundTrip(t testing.TB, d testenv.Device, size, iters int) float64 {
	t.Helper()
	args := []string{"-p", "verbs", "-e", "msg", "-d", d.Name, "-S", strconv.Itoa(size), "-I", strconv.Itoa(iters)}
	server := StartServer(t, "fi_pingpong", slices.Concat(args, []string{"-B", strconv.Itoa(Port)})...)
	client := testenv.Run(t, testenv.Command{Path: "fi_pingpong", Args: append(args, "-P", strconv.Itoa(Port), d.IPv4.String())})
	Output(t, server)
	// The last column but one is the time of a transfer, which is half a round trip.
	return 2 * number(t, `(?m)([0-9.]+) +[0-9.]+ *$`, client.Stdout)
}

// Bulk is a run of a bandwidth test on one RC queue pair, with 128 operations
// in flight.
type Bulk struct {
	Verb        string // send, write or read
	Size, Iters int
}

func (k Bulk) args() []string {
	return []string{"-s", strconv.Itoa(k.Size), "-n", strconv.Itoa(k.Iters)}
}

// Theirs returns perftest's mean bandwidth, in 10^6 bytes a second.
func (k Bulk) Theirs(t testing.TB) float64 {
	t.Helper()
	// Its megabytes are 2^20 bytes. -F and -N spare it a clock check and the peak.
	output := run(t, "ib_"+k.Verb+"_bw", "-x", append(k.args(), "-F", "-N")...)
	return number(t, fmt.Sprintf(`(?m)^\s*%d\s+%d\s+\S+\s+(\S+)`, k.Size, k.Iters), output) * (1 << 20) / 1e6
}

// Ours returns that of rpctool perf.
func (k Bulk) Ours(t testing.TB) float64 {
	t.Helper()
	return decode[struct {
		Rate float64 `json:"mb_per_s"`
	}](t, run(t, rpctool(t), "-g", append([]string{"perf", k.Verb, "--json"}, k.args()...)...)).Rate
}
