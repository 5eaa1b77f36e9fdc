package main

import (
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/testenv"
)

func TestServeCallAndBench(t *testing.T) {
	a, b := testenv.Devices()
	server, url := startServer(t, "serve", "rdma://"+b.IPv4.String()+":0")
	call := func(request string, args ...string) testenv.Result {
		command := tool(t, append([]string{"call", url, "--source", a.IPv4.String()}, args...)...)
		command.Stdin = strings.NewReader(request)
		return testenv.Start(t, command).Wait()
	}

	file, err := os.ReadFile(testenv.Build(t, "."))
	if err != nil {
		t.Fatal(err)
	}
	request := string(file[:3<<20])
	if testing.Short() {
		request = request[:300_000]
	}
	if r := call(request, "echo"); r.Status != 0 || r.Stdout != request {
		t.Errorf("echo ended with status %d, and returned %d of %d bytes", r.Status, len(r.Stdout), len(request))
	}

	r := runTool(t, "bench", url, "--source", a.IPv4.String(), "--size", "20k", "--depth", "3", "--conns", "2",
		"--duration", "100ms", "--verify", "--registered", "--json")
	report := decode[map[string]float64](t, r.Stdout)
	for _, field := range []string{"calls", "errors", "corrupt", "calls_per_s", "mean_us", "p50_us", "p99_us", "mb_per_s"} {
		if value, ok := report[field]; !ok || (value == 0) != (field == "errors" || field == "corrupt") {
			t.Errorf("%s is wrong or missing in %s", field, r.Stdout)
		}
	}

	if !testing.Short() {
		if r := call("1h\n", "sleep", "--timeout", "500ms"); r.Status != 1 || !strings.Contains(r.Stderr, "deadline exceeded") {
			t.Errorf("a call that times out: %+v", r)
		}
		wantFailure(t, 1, `no method "absent"`, "bench", url, "--method", "absent", "--duration", "1ms")
		wantFailure(t, 2, "bad URL", "call", "192.0.2.2:7471", "echo")
		wantFailure(t, 2, "--depth is 0", "bench", url, "--depth", "0")
	}
	server.Signal(syscall.SIGTERM)
	if r := server.Wait(); r.Status != 0 {
		t.Errorf("serve ended with status %d", r.Status)
	}
}
