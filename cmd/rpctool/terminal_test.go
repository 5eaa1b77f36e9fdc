package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/testenv"
)

// onTerminal starts rpctool on a pseudo-terminal, whose screen is the output.
func onTerminal(t *testing.T, args string, env ...string) *testenv.Process {
	t.Helper()
	return testenv.Start(t, testenv.Command{
		Path: "script", Args: []string{"-qec", `exec "$RPCTOOL" ` + args, "/dev/null"},
		Env: append([]string{"RPCTOOL=" + tool(t).Path, "SHELL=/bin/sh", "TERM=xterm", "NO_COLOR="}, env...),
	})
}

func TestColourOnATerminalUnlessRefused(t *testing.T) {
	if screen := onTerminal(t, "devices").Wait().Stdout; !strings.Contains(screen, "\x1b[32myes\x1b[0m") {
		t.Errorf("no colour in %q", screen)
	}
	if screen := onTerminal(t, "devices", "NO_COLOR=1").Wait().Stdout; !strings.Contains(screen, "yes") || strings.Contains(screen, "\x1b") {
		t.Errorf("under NO_COLOR: %q", screen)
	}
}

func TestTopIsLiveOnATerminal(t *testing.T) {
	top := onTerminal(t, "top --interval 50ms")
	check.Eventually(t, "top to draw twice", func() bool { return strings.Count(top.Stdout(), "\x1b[H") >= 2 })
}

func TestBenchShowsProgressOnlyOnATerminal(t *testing.T) {
	_, url := startServer(t, "serve", "tcp://127.0.0.1:0")
	if r := runTool(t, "bench", url, "--duration", "300ms"); r.Stderr != "" || !strings.Contains(r.Stdout, "LATENCY BELOW") {
		t.Error("there is progress in a pipe, or no histogram")
	}
	bench := onTerminal(t, fmt.Sprintf("bench %s --duration 1m", url))
	check.Eventually(t, "a progress bar", func() bool { return strings.Contains(bench.Stdout(), "calling") })
}
