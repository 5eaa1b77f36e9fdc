//go:build linux

package testenv

import (
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/goverbs/goverbs/internal/kernel/nldev"
)

// CheckLeaks fails the test if, after its other cleanups, the process holds
// more than it does now: goroutines, file descriptors, shared mappings (which
// device rings are), pinned memory, or RDMA objects in the kernel. Call it first,
// in a test that is not parallel.
func CheckLeaks(t testing.TB) {
	t.Helper()
	time.Sleep(time.Nanosecond) // The first timer makes the runtime open its poller's descriptors.
	goroutines := goleak.IgnoreCurrent()
	before, err := holdings()
	must(t, err)
	t.Cleanup(func() {
		if t.Failed() {
			return // A test that stopped early leaks as a matter of course.
		}
		// While we wait, no finalizer may close a forgotten file.
		defer debug.SetGCPercent(debug.SetGCPercent(-1))
		err := poll(leakPatience, func() error {
			return errors.Join(goleak.Find(goroutines), findLeaks(before))
		})
		if err != nil {
			t.Error("testenv: the test leaks:\n", err)
		}
	})
}

// leakPatience is how long things may take to go away after a Close.
var leakPatience = 15 * time.Second

func findLeaks(before []string) error {
	now, err := holdings()
	for _, held := range before {
		if i := slices.Index(now, held); i >= 0 {
			now = slices.Delete(now, i, i+1)
		}
	}
	if err == nil && len(now) > 0 {
		err = errors.New(strings.Join(now, "\n"))
	}
	return err
}

// holdings describes each thing that the process holds.
func holdings() ([]string, error) {
	var all []string
	for _, list := range []func() ([]string, error){descriptors, mappings, pinned, rdmaObjects} {
		held, err := list()
		if err != nil {
			return nil, err
		}
		all = append(all, held...)
	}
	return all, nil
}

func descriptors() ([]string, error) {
	entries, err := os.ReadDir("/proc/self/fd")
	var held []string
	for _, e := range entries {
		// The descriptor that read the folder is gone by now.
		if target, err := os.Readlink("/proc/self/fd/" + e.Name()); err == nil {
			held = append(held, "file descriptor of "+target)
		}
	}
	return held, err
}

// mappings lists the shared ones. Private ones can't be told from the runtime's.
func mappings() ([]string, error) {
	maps, err := os.ReadFile("/proc/self/maps")
	var held []string
	for line := range strings.Lines(string(maps)) {
		if f := strings.Fields(line); len(f) > 5 && strings.HasSuffix(f[1], "s") {
			held = append(held, fmt.Sprintf("mapping %s of %s", f[0], strings.Join(f[5:], " ")))
		}
	}
	return held, err
}

func pinned() ([]string, error) {
	status, err := os.ReadFile("/proc/self/status")
	for line := range strings.Lines(string(status)) {
		if f := strings.Fields(line); len(f) == 3 && f[0] == "VmPin:" && f[1] != "0" {
			return []string{"pinned memory, " + f[1] + " KiB in all"}, nil
		}
	}
	return nil, err
}

func rdmaObjects() ([]string, error) {
	conn, err := nldev.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	devices, err := conn.Devices()
	if err != nil {
		return nil, err
	}
	var held []string
	for _, d := range devices {
		objects, err := conn.Objects(d.Index)
		if err != nil {
			return nil, err
		}
		for _, o := range objects {
			if o.PID == os.Getpid() {
				held = append(held, fmt.Sprintf("%s on %s", o.Kind, d.Name))
			}
		}
	}
	return held, nil
}
