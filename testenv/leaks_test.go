//go:build linux

package testenv

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/uverbs"
)

// A recorder is a test whose errors are kept rather than reported.
type recorder struct {
	testing.TB
	errors string
}

func (r *recorder) Error(args ...any) { r.errors += fmt.Sprint(args...) }

func TestLeaksAreFound(t *testing.T) {
	defer func(was time.Duration) { leakPatience = was }(leakPatience)
	leakPatience = 0
	outer := t
	var r recorder
	t.Run("leak", func(t *testing.T) {
		r.TB = t
		CheckLeaks(&r)
		f, err := os.Open(os.DevNull)
		check.OK(t, err)
		undo(outer, f.Close)
		memory, err := unix.Mmap(-1, 0, 4096, unix.PROT_READ, unix.MAP_SHARED|unix.MAP_ANON)
		check.OK(t, err)
		undo(outer, func() error { return unix.Munmap(memory) })
		go func() { <-outer.Context().Done() }()
		leakVerbs(outer)
	})
	a, _ := Devices()
	for _, want := range []string{"descriptor of /dev/null", "mapping", "TestLeaksAreFound.func", "PD on " + a.Name, "MR on " + a.Name, "pinned"} {
		if !strings.Contains(r.errors, want) {
			t.Errorf("%q is missing from the report:\n%s", want, r.errors)
		}
	}
}

// Without -test.timeout, nothing has started the runtime's poller before the test.
func TestTheRuntimesPollerIsNoLeak(t *testing.T) {
	const inner = "POLLER_TEST_INNER"
	if os.Getenv(inner) != "" {
		CheckLeaks(t)
		time.Sleep(time.Millisecond)
		return
	}
	out := Run(t, Command{Path: "/proc/self/exe", Args: []string{"-test.v", "-test.run=^" + t.Name() + "$"}, Env: []string{inner + "=1"}}).Stdout
	if !strings.Contains(out, "--- PASS: "+t.Name()) {
		t.Errorf("the test didn't run in the child:\n%s", out)
	}
}

// leakVerbs holds a registration on the first device until t ends.
func leakVerbs(t *testing.T) {
	a, _ := Devices()
	device, err := uverbs.Open(a.Name)
	check.OK(t, err)
	undo(t, device.Close)
	pd, err := device.AllocPD()
	check.OK(t, err)
	_, err = pd.Alloc(4096, 0)
	check.OK(t, err)
}
