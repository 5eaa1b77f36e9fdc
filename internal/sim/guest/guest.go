//go:build linux

// Package guest runs one program of this machine in a QEMU guest whose kernel
// has Soft-RoCE, and
// the drivers for an emulated card. The guest sees the host's files read-only at their own paths.
package guest

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
)

// Places inside the guest.
const (
	// StateDir is writable, and holds the kernel's modules.dep.
	StateDir = "/run/testenv"
	// TempDir is the guest's TMPDIR, in its memory.
	TempDir = "/run/tmp"
	// ControlPort is the guest's end of the stream that Config.Control serves.
	ControlPort = StateDir + "/control"
)

// Config describes a guest and its program.
type Config struct {
	// Kernel is "5.10", "6.1", "6.12", "host" or the path of a vmlinuz-RELEASE file.
	// Empty means 6.1 on Debian 12, and host elsewhere.
	Kernel    string
	CPUs      int  // 2 by default
	MemoryMiB int  // 2048 by default
	NoRDMA    bool // leaves the RDMA modules unloaded

	// Card, if set, gives the guest two emulated cards. The cable of each ends
	// at a virtio interface of the same guest. It excludes Cable and NoRDMA.
	Card  string
	route route

	// Cable, if set, is a stream socket to another guest, and gives this one
	// a network card with the address MAC.
	Cable *os.File
	MAC   string

	Args, Env []string
	Dir       string
	Writable  []string // folders of the host that the guest may change

	Stdin          io.Reader
	Stdout, Stderr io.Writer
	Console        io.Writer           // gets the kernel's messages, if set
	Control        func(io.ReadWriter) // serves ControlPort until reading fails
}

// Run starts a guest, runs the program and returns its exit status. If the guest
// stops first, or ctx ends, the error holds the end of the guest's console.
func Run(ctx context.Context, cfg Config) (int, error) {
	k, err := findKernel(ctx, cfg.Kernel)
	if err != nil {
		return 0, err
	}
	if err := cfg.checkCard(ctx, k); err != nil {
		return 0, err
	}
	with := boot
	if cfg.suitsSnapshot() {
		with = resume
	}
	var status int
	err = with(ctx, &cfg, k, func(m *machine) (err error) {
		status, err = cfg.run(m)
		return err
	})
	return status, err
}

// run hands the job to a machine that is ready, and serves its ports until the
// program's output has ended.
func (cfg *Config) run(m *machine) (int, error) {
	trailer := "@" + rand.Text()
	job := jobScript(cfg, trailer)
	if _, err := fmt.Fprintf(m.ports[jobPort], "%d\n%s", len(job), job); err != nil {
		return 0, errStopped
	}
	if cfg.Stdin != nil {
		go feed(m.ports[stdinPort], cfg.Stdin)
	}
	if cfg.Control != nil {
		go cfg.Control(m.ports[controlPort])
	}
	var stderrErr error
	var wg sync.WaitGroup
	wg.Go(func() { _, stderrErr = copyUntilTrailer(cfg.Stderr, m.ports[stderrPort], []byte(trailer)) })
	status, err := copyUntilTrailer(cfg.Stdout, m.ports[stdoutPort], []byte(trailer))
	if err != nil && !errors.Is(err, errStopped) {
		m.ports[stderrPort].Close()
	}
	wg.Wait()
	return status, cmp.Or(err, stderrErr)
}
