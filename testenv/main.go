//go:build linux

package testenv

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/sim/guest"
)

// Main runs a package's tests with RDMA devices, and exits with their status.
// Call it first in TestMain: in a guest, the test binary starts again from the top.
func Main(m *testing.M) {
	if name := takeEnv(roleVar); name != "" {
		exit(runRole(name))
	}
	flag.Parse()
	if flagValue("test.list") != "" {
		os.Exit(m.Run())
	}
	// Without this log, go test caches no result. It must not: the log shows
	// neither which kernel ran nor what the guest read.
	_ = flag.Set("test.testlogfile", "")
	limit, _ := time.ParseDuration(flagValue("test.timeout"))
	if limit > 0 && flagValue("test.bench") == "" && flagValue("test.fuzz") == "" {
		// The tests' own timeout, with its stack traces, comes first, and
		// go test's kill, a minute after it, last.
		limit += 50 * time.Second
	} else {
		limit = 0
	}
	exit(enter(guest.Config{Writable: outputDirs()}, limit, m.Run))
}

// Exec runs a program where Main would run tests, and exits with its status.
// Like Main, it starts this binary again in the guest, so call it early in main.
// The program may write to the listed folders of the host. It finds the [Devices]
// in GOVERBS_DEVICE_A and GOVERBS_DEVICE_B, and their addresses in GOVERBS_ADDR_A
// and GOVERBS_ADDR_B.
func Exec(args []string, writable ...string) {
	if len(args) == 0 {
		exit(0, errors.New("there is no program to run"))
	}
	exit(enter(guest.Config{Writable: slices.Clone(writable), Stdin: os.Stdin}, 0, func() int {
		cmd := exec.CommandContext(context.Background(), args[0], args[1:]...)
		cmd.Stdin = os.Stdin
		cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
		a, b := Devices()
		cmd.Env = append(os.Environ(),
			"GOVERBS_DEVICE_A="+a.Name, "GOVERBS_ADDR_A="+cmp.Or(a.IPv4, a.IPv6).String(),
			"GOVERBS_DEVICE_B="+b.Name, "GOVERBS_ADDR_B="+cmp.Or(b.IPv4, b.IPv6).String())
		if err := cmd.Run(); cmd.ProcessState == nil {
			fmt.Fprintln(os.Stderr, "testenv:", err)
			return 127
		}
		return exitStatus(cmd.ProcessState)
	}))
}

func exit(status int, err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, "testenv:", err)
		status = max(status, 1)
	}
	os.Exit(status)
}

// exitStatus reports death by a signal as a shell does.
func exitStatus(state *os.ProcessState) int {
	if ws, ok := state.Sys().(syscall.WaitStatus); ok && ws.Signaled() {
		return 128 + int(ws.Signal())
	}
	return state.ExitCode()
}

// enter calls run where there are devices: in this process if that can be, and
// else in its copy in a guest.
func enter(cfg guest.Config, limit time.Duration, run func() int) (int, error) {
	switch device := os.Getenv(deviceVar); {
	case os.Getenv(guestVar) != "":
		if err := setUpGuest(takeEnv(guestVar)); err != nil {
			return 0, err
		}
	case inherits():
		if err := inherit(); err != nil {
			return 0, err
		}
	case device == "rxe":
		sweep, err := setUpHost()
		if err != nil {
			return 0, err
		}
		status := runWithScratch(run)
		return status, sweep()
	case device != "":
		if err := useDevices(device); err != nil {
			return 0, err
		}
	default:
		return boot(cfg, limit)
	}
	return runWithScratch(run), nil
}

func runWithScratch(run func() int) int {
	defer localHost.close()
	return run()
}

// boot runs this process again, in a guest.
func boot(cfg guest.Config, limit time.Duration) (int, error) {
	cfg.Stdout, cfg.Stderr = os.Stdout, os.Stderr
	cfg.Control = localHost.serve
	defer localHost.close()
	kind := wiredGuest
	cfg.Card = os.Getenv(cardVar)
	if cfg.Card != "" {
		kind = cardGuest
	}
	return runSelf(context.Background(), cfg, limit, os.Args[1:], guestVar+"="+kind)
}

// runSelf runs this binary in a guest, with the user's settings.
func runSelf(ctx context.Context, cfg guest.Config, limit time.Duration, args []string, env ...string) (int, error) {
	if err := readSettings(&cfg, &limit); err != nil {
		return 0, err
	}
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	if cfg.Dir, err = os.Getwd(); err != nil {
		return 0, err
	}
	for i, dir := range cfg.Writable {
		if dir, err = filepath.Abs(dir); err == nil {
			cfg.Writable[i], err = filepath.EvalSymlinks(dir)
		}
		if err != nil {
			return 0, err
		}
	}
	for _, path := range append([]string{self, cfg.Dir}, cfg.Writable...) {
		if resolved, _ := filepath.EvalSymlinks(path); strings.HasPrefix(resolved, "/run/") || strings.HasPrefix(resolved, "/dev/") {
			return 0, fmt.Errorf("the guest has its own /run and /dev, and so can't see %s: move it, or set TMPDIR=/tmp", resolved)
		}
	}
	slices.Sort(cfg.Writable)
	cfg.Writable = slices.Compact(cfg.Writable)
	cfg.Args = append([]string{self}, args...)
	cfg.Env = slices.Concat(os.Environ(), []string{"PATH=" + os.Getenv("PATH") + ":/usr/sbin:/sbin"}, env)
	if err := guest.Fetch(ctx, cfg); err != nil {
		return 0, err
	}
	if limit > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, limit, errors.New("the guest did not finish within "+limit.String()))
		defer cancel()
	}
	return guest.Run(ctx, cfg)
}

// outputDirs lists the folders to which the test flags send profiles, coverage
// and the fuzzer's findings.
func outputDirs() []string {
	var dirs []string
	flag.Visit(func(f *flag.Flag) {
		path := f.Value.String()
		switch {
		case path == "" || !strings.HasPrefix(f.Name, "test."):
		case f.Name == "test.gocoverdir":
			dirs = append(dirs, path)
		case f.Name == "test.fuzzcachedir":
			_ = os.MkdirAll(path, 0o777) // If this fails, sharing the folder says why.
			dirs = append(dirs, path, ".")
		case f.Name == "test.artifacts":
			dirs = append(dirs, filepath.Clean(flagValue("test.outputdir")))
		case f.Name == "test.trace" || strings.HasSuffix(f.Name, "profile"):
			if !filepath.IsAbs(path) {
				path = filepath.Join(flagValue("test.outputdir"), path)
			}
			dirs = append(dirs, filepath.Dir(path))
		}
	})
	return dirs
}

func flagValue(name string) string { return flag.Lookup(name).Value.String() }

// takeEnv reads a variable that is meant for this process and not its children.
func takeEnv(name string) string {
	defer os.Unsetenv(name)
	return os.Getenv(name)
}

// must fails the test if a step of the environment's own work failed.
func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal("testenv:", err)
	}
}

// undo runs f when the test ends.
func undo(t testing.TB, f func() error) {
	t.Cleanup(func() {
		if err := f(); err != nil {
			t.Error("testenv: cleaning up:", err)
		}
	})
}

// patience bounds every wait. It is long because an emulated guest on a busy
// host can stand still for seconds.
const patience = 60 * time.Second

// poll waits until check returns nil, and else returns its last error.
func poll(limit time.Duration, check func() error) error {
	deadline := time.Now().Add(limit)
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		err := check()
		if err == nil || time.Now().After(deadline) {
			return err
		}
		time.Sleep(pause)
	}
}

// Eventually waits until done returns true. After a minute it fails the test,
// saying what it was waiting for.
func Eventually(t testing.TB, what string, done func() bool) {
	t.Helper()
	must(t, poll(patience, func() error {
		if done() {
			return nil
		}
		return fmt.Errorf("waited %v for %s", patience, what)
	}))
}
