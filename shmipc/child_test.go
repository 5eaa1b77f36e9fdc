//go:build linux

package shmipc

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

const roleVariable = "SHMIPC_TEST_ROLE"

// A role is what a child process, this binary again, is to do.
type role struct {
	Name   string
	Config Config
	// Base is added to the ids that a server registers; Bases are those that a
	// client calls.
	Base  uint32
	Bases []uint32
	Seed  uint64
	// With a Signal, the child sends it to itself on reaching Step.
	Signal syscall.Signal
	Step   protocolStep
}

// roles is filled in by the files that have them. A role says "ready", and ends
// with its standard input.
var roles = map[string]func(role) error{}

func TestMain(m *testing.M) {
	encoded := os.Getenv(roleVariable)
	if encoded == "" {
		goleak.VerifyTestMain(m)
		return
	}
	var r role
	err := json.Unmarshal([]byte(encoded), &r)
	if err == nil {
		if r.Signal != 0 {
			stepHook = signalAt(r.Step, r.Signal)
		}
		err = roles[r.Name](r)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "child %s: %v\n", r.Name, err)
		os.Exit(1)
	}
}

func readyUntilEOF() {
	fmt.Println("ready")
	_, _ = io.Copy(io.Discard, os.Stdin)
}

type child struct {
	tb    testing.TB
	cmd   *exec.Cmd
	stdin io.Closer
	lines chan string
	ended chan struct{}
}

func spawn(tb testing.TB, r role, adjust ...func(*exec.Cmd)) *child {
	tb.Helper()
	encoded, err := json.Marshal(r)
	check.OK(tb, err)
	self, err := os.Executable()
	check.OK(tb, err)
	c := &child{tb: tb, cmd: exec.Command(self), lines: make(chan string, 16), ended: make(chan struct{})}
	c.cmd.Env = append(os.Environ(), roleVariable+"="+string(encoded), "GORACE=atexit_sleep_ms=0 halt_on_error=1")
	c.cmd.Stderr = os.Stderr
	c.stdin, err = c.cmd.StdinPipe()
	check.OK(tb, err)
	stdout, err := c.cmd.StdoutPipe()
	check.OK(tb, err)
	for _, f := range adjust {
		f(c.cmd)
	}
	if err := c.cmd.Start(); err != nil && c.cmd.SysProcAttr != nil && (errors.Is(err, os.ErrPermission) || errors.Is(err, syscall.ENOSPC)) {
		tb.Skipf("this host allows no user namespaces: %v", err)
	} else {
		check.OK(tb, err)
	}
	go func() {
		for lines := bufio.NewScanner(stdout); lines.Scan(); {
			c.lines <- lines.Text()
		}
		_ = c.cmd.Wait() // ProcessState has the result
		close(c.lines)
		close(c.ended)
	}()
	tb.Cleanup(c.kill)
	return c
}

func (c *child) line() string {
	c.tb.Helper()
	select {
	case line, ok := <-c.lines:
		if !ok {
			c.tb.Fatalf("the child ended: %v", c.cmd.ProcessState)
		}
		return line
	case <-time.After(check.Patience):
		c.tb.Fatal("the child said nothing")
		return ""
	}
}

func (c *child) ready() *child {
	c.tb.Helper()
	if line := c.line(); line != "ready" {
		c.tb.Fatalf("the child said %q", line)
	}
	return c
}

func (c *child) kill() {
	_ = c.cmd.Process.Kill() // it may have ended already
	<-c.ended
}

func (c *child) killed() bool {
	status, ok := c.cmd.ProcessState.Sys().(syscall.WaitStatus)
	return ok && status.Signaled() && status.Signal() == syscall.SIGKILL
}

// finish has the child close its segment and exit.
func (c *child) finish() {
	c.tb.Helper()
	_ = c.stdin.Close() // Wait may have closed it
	select {
	case <-c.ended:
	case <-time.After(check.Patience):
		c.tb.Fatal("the child didn't exit")
	}
	if !c.cmd.ProcessState.Success() {
		c.tb.Fatalf("the child failed: %v", c.cmd.ProcessState)
	}
}
