//go:build linux

package testenv

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/sim/guest"
)

// Build compiles a Go main package on the host, since compiling in a guest is
// slow, and returns the path of the static binary. The package is an import path
// or a path relative to the test's folder; flags go to go build. Each is built
// once in a run, without debugging information unless flags have -ldflags.
func Build(t testing.TB, pkg string, flags ...string) string {
	t.Helper()
	name := filepath.Base(pkg)
	if name == "." || name == ".." {
		name = "program"
	}
	return build(t, name, slices.Concat([]string{"env", "CGO_ENABLED=0", "go", "build", "-ldflags=-w", "-o", outputArg}, flags, []string{pkg}))
}

// BuildC is Build for a C file; flags, such as -libverbs, go to cc.
func BuildC(t testing.TB, source string, flags ...string) string {
	t.Helper()
	name := strings.TrimSuffix(filepath.Base(source), ".c")
	return build(t, name, slices.Concat([]string{"cc", "-O2", "-o", outputArg, source}, flags))
}

func build(t testing.TB, name string, args []string) string {
	t.Helper()
	reply, err := localHost.call(request{Build: args, Name: name})
	must(t, err)
	return reply.Path
}

// A Guest describes a separate virtual machine that runs one role.
type Guest struct {
	Kernel string // as GOVERBS_KERNEL, which is the default
	NoRDMA bool   // the RDMA modules are left unloaded, and there is no device
	Role   Role
	Args   []string
}

// RunGuests boots one or two further guests, waits for their roles to end, and
// returns their results. Two guests are joined by a cable: in each role, Devices
// returns the guest's own device and then the other's. They start at different
// times, so a client must try again until its server is up. It skips the test
// if the user asked for the host's devices.
func RunGuests(t testing.TB, guests ...Guest) []Result {
	t.Helper()
	mustHaveDevices()
	if !env.Guest {
		t.Skip("testenv: this test boots guests, and the user asked for the host's devices")
	}
	if len(guests) < 1 || len(guests) > 2 {
		t.Fatal("testenv: RunGuests takes one or two guests")
	}
	var req request
	for _, g := range guests {
		req.Guests = append(req.Guests, guestRequest{g.Kernel, g.NoRDMA, g.Role.name, g.Args})
	}
	reply, err := localHost.call(req)
	must(t, err)
	return reply.Results
}

// A request is work that the tests, wherever they run, want done on the host.
type request struct {
	Build  []string // a command that writes the file outputArg
	Name   string   // of that file
	Guests []guestRequest
}

const outputArg = "<output>"

type guestRequest struct {
	Kernel string
	NoRDMA bool
	Role   string
	Args   []string
}

type reply struct {
	Path    string
	Results []Result
	Error   string
}

// A host does requests itself, or in a guest passes them to the process that
// booted it.
type host struct {
	mu      sync.Mutex
	port    *os.File // to the process that booted this guest
	scratch string
	built   map[string]string
}

var localHost = host{built: map[string]string{}}

func (h *host) connect() (err error) {
	h.port, err = os.OpenFile(guest.ControlPort, os.O_RDWR, 0)
	return err
}

func (h *host) serve(port io.ReadWriter) {
	for requests := json.NewDecoder(port); ; {
		var req request
		if requests.Decode(&req) != nil {
			return
		}
		r, err := h.do(req)
		if err != nil {
			r.Error = err.Error()
		}
		if json.NewEncoder(port).Encode(r) != nil {
			return
		}
	}
}

func (h *host) call(req request) (r reply, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	key := fmt.Sprintf("%q", req.Build)
	if path, ok := h.built[key]; ok {
		return reply{Path: path}, nil
	}
	if h.port == nil {
		r, err = h.do(req)
	} else {
		r, err = h.forward(req)
	}
	if err == nil && req.Build != nil {
		h.built[key] = r.Path
	}
	return r, err
}

func (h *host) forward(req request) (r reply, err error) {
	if err := json.NewEncoder(h.port).Encode(req); err != nil {
		return r, err
	}
	if err := json.NewDecoder(h.port).Decode(&r); err != nil {
		return r, err
	}
	if r.Error != "" {
		return r, errors.New(r.Error)
	}
	return r, nil
}

func (h *host) do(req request) (r reply, err error) {
	if req.Build != nil {
		r.Path, err = h.build(req.Build, req.Name)
	} else {
		r.Results, err = runGuests(req.Guests)
	}
	return r, err
}

func (h *host) build(args []string, name string) (path string, err error) {
	if h.scratch == "" {
		if h.scratch, err = os.MkdirTemp("", "testenv"); err != nil {
			return "", err
		}
	}
	dir, err := os.MkdirTemp(h.scratch, "")
	if err != nil {
		return "", err
	}
	path = filepath.Join(dir, name)
	args[slices.Index(args, outputArg)] = path
	if output, err := exec.CommandContext(context.Background(), args[0], args[1:]...).CombinedOutput(); err != nil {
		return "", fmt.Errorf("%s: %w\n%s", strings.Join(args, " "), err, output)
	}
	// A child that is not root must be able to run it.
	return path, errors.Join(os.Chmod(h.scratch, 0o755), os.Chmod(dir, 0o755), os.Chmod(path, 0o755))
}

func (h *host) close() {
	if h.scratch != "" {
		os.RemoveAll(h.scratch)
	}
}

func runGuests(guests []guestRequest) ([]Result, error) {
	const limit = 5 * time.Minute
	var cable [2]*os.File
	if len(guests) == 2 {
		var err error
		if cable[0], cable[1], err = guest.SocketPair(); err != nil {
			return nil, err
		}
		defer cable[0].Close()
		defer cable[1].Close()
	}
	results := make([]Result, len(guests))
	errs := make([]error, len(guests))
	ctx, cancel := context.WithCancelCause(context.Background())
	defer cancel(nil)
	var wg sync.WaitGroup
	for i, g := range guests {
		kind := strconv.Itoa(i)
		if g.NoRDMA {
			kind = bareGuest
		} else if len(guests) == 1 {
			kind = wiredGuest
		}
		wg.Go(func() {
			var stdout, stderr bytes.Buffer
			cfg := guest.Config{Kernel: g.Kernel, NoRDMA: g.NoRDMA, Cable: cable[i], MAC: slotMAC(i).String(), Stdout: &stdout, Stderr: &stderr}
			status, err := runSelf(ctx, cfg, limit, g.Args, guestVar+"="+kind, roleVar+"="+g.Role)
			results[i] = Result{Status: status, Stdout: stdout.String(), Stderr: stderr.String()}
			if err != nil {
				cancel(errors.New("the other guest failed"))
				errs[i] = fmt.Errorf("role %s: %w\nits output:\n%s%s", g.Role, err, &stdout, &stderr)
			}
		})
	}
	wg.Wait()
	return results, errors.Join(errs...)
}
