//go:build linux

package testenv

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// A Role is a function of the test binary that can run as a process of its own.
type Role struct{ name string }

var roles = map[string]func(args []string) error{}

// NewRole registers main under a name. Call it in a package-level declaration,
// so that it happens before Main. If main returns an error, the process prints
// it and exits with status 1.
func NewRole(name string, main func(args []string) error) Role {
	if name == "" || roles[name] != nil {
		panic(fmt.Sprintf("testenv: the role name %q is empty or taken", name))
	}
	roles[name] = main
	return Role{name}
}

func runRole(name string) (int, error) {
	var err error
	if kind := takeEnv(guestVar); kind != "" {
		err = setUpGuest(kind)
	} else {
		err = inherit()
	}
	if err != nil {
		return 0, err
	}
	main := roles[name]
	if main == nil {
		return 0, fmt.Errorf("role %q was not registered before Main", name)
	}
	if err := main(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1, nil
	}
	return 0, nil
}

// A Command describes a child process. Set either Role or Path.
type Command struct {
	Role  Role
	Path  string // a program, looked up in PATH if it has no slash
	Args  []string
	Env   []string // added to this process's
	Dir   string
	Stdin io.Reader

	// NonRoot runs the child as nobody (65534), without capabilities.
	NonRoot bool
	// Memlock is the child's RLIMIT_MEMLOCK in bytes, which binds only with
	// NonRoot. Zero keeps this process's (8 MiB in a guest); negative means 0.
	Memlock int64
	// Namespace, if set, puts the child across the wire.
	Namespace *Namespace
	// Root, if set, is the child's root folder, in which Path then lies.
	Root string
}

// A Result is how a process ended.
type Result struct {
	Status         int // 128 plus the signal's number, if one ended it
	Stdout, Stderr string
}

// A Process is a running child.
type Process struct {
	t              testing.TB
	name           string
	cmd            *exec.Cmd
	stdout, stderr syncBuffer
	done           chan struct{}
}

// Run starts a child, waits for it, and fails the test unless it succeeds.
func Run(t testing.TB, c Command) Result {
	t.Helper()
	p := Start(t, c)
	r := p.Wait()
	if r.Status != 0 {
		t.Fatalf("testenv: %s ended with status %d", p.name, r.Status)
	}
	return r
}

// Start starts a child. When the test ends, the child and its descendants are
// killed, and its output is logged if the test has failed.
func Start(t testing.TB, c Command) *Process {
	t.Helper()
	if os.Geteuid() != 0 && (c.Memlock != 0 || c.Root != "") {
		t.Skip("testenv: only root can set a child's limits or root folder")
	}
	p := &Process{t: t, done: make(chan struct{})}
	p.name = strings.Join(append([]string{cmp.Or(c.Role.name, filepath.Base(c.Path))}, c.Args...), " ")
	if c.Role.name != "" {
		// Unlike the binary's path, this works for a user who can't enter its folder.
		c.Path, c.Env = "/proc/self/exe", append(slices.Clip(c.Env), roleVar+"="+c.Role.name)
	}
	p.cmd = exec.CommandContext(context.Background(), c.Path, c.Args...)
	p.cmd.Env, p.cmd.Dir = append(os.Environ(), c.Env...), c.Dir
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	p.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Chroot: c.Root}
	if c.Root != "" {
		p.cmd.Dir = cmp.Or(c.Dir, "/")
	}
	if c.NonRoot && os.Geteuid() == 0 {
		const nobody = 65534
		p.cmd.SysProcAttr.Credential = &syscall.Credential{Uid: nobody, Gid: nobody}
	}
	var stdin io.WriteCloser
	if c.Stdin != nil {
		var err error
		stdin, err = p.cmd.StdinPipe()
		must(t, err)
	}
	start := func() error { return startWithMemlock(p.cmd, c.Memlock) }
	if c.Namespace != nil {
		must(t, c.Namespace.Do(start))
	} else {
		must(t, start())
	}
	if stdin != nil {
		// Copied here, since os/exec would make Wait wait for the reader's end.
		go func() {
			defer stdin.Close()
			_, _ = io.Copy(stdin, c.Stdin)
		}()
	}
	go func() {
		defer close(p.done)
		_ = p.cmd.Wait() // Wait reports the status.
	}()
	t.Cleanup(p.cleanUp)
	return p
}

var starting sync.Mutex

// startWithMemlock lends the child's limit to this process while it forks. That
// doesn't hinder this process: root is exempt from the limit.
func startWithMemlock(cmd *exec.Cmd, limit int64) error {
	starting.Lock()
	defer starting.Unlock()
	if limit == 0 {
		return cmd.Start()
	}
	var own unix.Rlimit
	n := uint64(max(limit, 0))
	if err := unix.Prlimit(0, unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: n, Max: n}, &own); err != nil {
		return fmt.Errorf("set the memlock limit: %w", err)
	}
	return errors.Join(cmd.Start(), unix.Setrlimit(unix.RLIMIT_MEMLOCK, &own))
}

func (p *Process) cleanUp() {
	if !p.ended() {
		_ = unix.Kill(-p.Pid(), unix.SIGKILL)
	}
	select {
	case <-p.done:
	case <-time.After(patience):
		p.t.Errorf("testenv: %s outlives SIGKILL", p.name)
	}
	if p.t.Failed() {
		p.t.Logf("output of %s:\n%s%s", p.name, lastPart(p.Stdout()), lastPart(p.Stderr()))
	}
}

func lastPart(output string) string {
	const keep = 8 << 10
	if len(output) > keep {
		output = "..." + output[len(output)-keep:]
	}
	return strings.ToValidUTF8(output, "?")
}

func (p *Process) ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Pid returns the child's process id.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Stdout returns what the child has written to standard output so far.
func (p *Process) Stdout() string { return p.stdout.String() }

// Stderr returns what the child has written to standard error so far.
func (p *Process) Stderr() string { return p.stderr.String() }

// Signal sends the child a signal, such as SIGKILL, SIGSTOP or SIGCONT.
func (p *Process) Signal(sig os.Signal) {
	p.t.Helper()
	if err := p.cmd.Process.Signal(sig); err != nil {
		p.t.Errorf("testenv: signal %v to %s: %v", sig, p.name, err)
	}
}

// Wait waits until the child ends. It fails the test shortly before the test
// binary's timeout would, so that the child's output is seen.
func (p *Process) Wait() Result {
	p.t.Helper()
	var late <-chan time.Time
	if t, ok := p.t.(*testing.T); ok {
		if deadline, ok := t.Deadline(); ok {
			late = time.After(time.Until(deadline) * 19 / 20)
		}
	}
	select {
	case <-p.done:
	case <-late:
		p.t.Fatalf("testenv: %s does not end", p.name)
	}
	return Result{Status: exitStatus(p.cmd.ProcessState), Stdout: p.Stdout(), Stderr: p.Stderr()}
}

// WaitFor waits until the child has written a line that contains text, to either
// stream, and returns the rest of that line. It fails the test if the child ends
// without that, or after a minute.
func (p *Process) WaitFor(text string) string {
	p.t.Helper()
	var rest string
	Eventually(p.t, fmt.Sprintf("%s to print %q", p.name, text), func() bool {
		ended := p.ended()
		for _, output := range []string{p.Stderr(), p.Stdout()} {
			_, after, found := strings.Cut(output, text)
			if line, _, whole := strings.Cut(after, "\n"); found && (whole || ended) {
				rest = strings.TrimSpace(line)
				return true
			}
		}
		if ended {
			p.t.Fatalf("testenv: %s ended with status %d before it printed %q", p.name, exitStatus(p.cmd.ProcessState), text)
		}
		return false
	})
	return rest
}

type syncBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.Write(p)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.String()
}
