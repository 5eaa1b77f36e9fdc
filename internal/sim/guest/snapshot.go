//go:build linux

package guest

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// An emulated boot takes seconds, so the usual guest boots only once. It is saved
// as it waits for its job, and every run resumes from there.

// suitsSnapshot reports whether cfg asks for the usual guest, under emulation.
func (cfg *Config) suitsSnapshot() bool {
	return cfg.CPUs == 0 && cfg.MemoryMiB == 0 && !cfg.NoRDMA && cfg.Cable == nil && cfg.Card == "" && cfg.Console == nil &&
		runtime.GOARCH == "amd64" && !canUseKVM()
}

// resume is boot, from the snapshot.
func resume(ctx context.Context, cfg *Config, k *kernel, use func(*machine) error) error {
	snapshot, err := openSnapshot(ctx, cfg, k)
	if err != nil {
		return err
	}
	defer snapshot.Close()
	args := append(cfg.qemuArgs(k), "-incoming", fmt.Sprint("fd:", originFD))
	return withQEMU(ctx, cfg, args, snapshot, func(m *machine) error {
		mon := newMonitor(m.monitor)
		mon.await("query-status", "running")
		if mon.err != nil {
			return fmt.Errorf("resume from %s (removing that file is safe): %w", snapshot.Name(), mon.err)
		}
		return use(m)
	})
}

// openSnapshot returns the kernel's snapshot, which it takes if there is none.
func openSnapshot(ctx context.Context, cfg *Config, k *kernel) (*os.File, error) {
	qemu, err := lookPath(platform.qemu)
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(qemu)
	if err != nil {
		return nil, err
	}
	// The guest has measured the host's clock, which holds for this boot of the host.
	hostBoot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	key := sha256.Sum256(fmt.Append(nil, hostBoot, info.ModTime().UnixNano(), cfg.qemuArgs(k), initScript(cfg.moduleFiles(k))))
	path := filepath.Join(k.dir, fmt.Sprintf("snapshot-%x", key[:8]))

	lock, err := Lock(k.dir + ".lock")
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	if !exists(path) {
		outdated, _ := filepath.Glob(filepath.Join(k.dir, "snapshot-*"))
		for _, old := range outdated {
			os.Remove(old)
		}
		if err := takeSnapshot(ctx, cfg, k, path); err != nil {
			return nil, fmt.Errorf("boot kernel %s: %w", k.Release, err)
		}
	}
	return os.Open(path)
}

func takeSnapshot(ctx context.Context, cfg *Config, k *kernel, path string) error {
	ctx, cancel := context.WithTimeoutCause(ctx, 3*time.Minute, errors.New("it was not up within 3 minutes"))
	defer cancel()
	part, err := os.Create(path + ".part")
	if err != nil {
		return err
	}
	defer os.Remove(part.Name())
	err = boot(ctx, cfg, k, func(m *machine) error {
		mon := newMonitor(m.monitor)
		mon.execute("getfd", `{"fdname": "snapshot"}`, unix.UnixRights(int(part.Fd())))
		mon.execute("migrate-set-parameters", `{"max-bandwidth": 10000000000}`, nil)
		mon.execute("migrate", `{"uri": "fd:snapshot"}`, nil)
		mon.await("query-migrate", "completed")
		return mon.err
	})
	if err = errors.Join(err, part.Close()); err != nil {
		return err
	}
	return os.Rename(part.Name(), path)
}

// A monitor speaks QMP. After its first error it does nothing more.
type monitor struct {
	socket  *os.File
	replies *json.Decoder
	err     error
}

func newMonitor(socket *os.File) *monitor {
	mon := &monitor{socket: socket, replies: json.NewDecoder(socket)}
	mon.execute("qmp_capabilities", "{}", nil)
	return mon
}

// execute runs a command, and returns the status in its reply, if it has one.
func (mon *monitor) execute(command, arguments string, rights []byte) string {
	if mon.err != nil {
		return ""
	}
	request := fmt.Appendf(nil, `{"execute": %q, "arguments": %s}`, command, arguments)
	mon.err = unix.Sendmsg(int(mon.socket.Fd()), request, rights, nil, unix.MSG_NOSIGNAL)
	for mon.err == nil {
		var reply struct {
			Return *struct{ Status string }
			Error  *struct{ Desc string }
		}
		mon.err = mon.replies.Decode(&reply)
		switch {
		case reply.Error != nil:
			mon.err = errors.New(reply.Error.Desc)
		case reply.Return != nil:
			return reply.Return.Status
		}
	}
	mon.err = fmt.Errorf("QEMU's %s: %w", command, mon.err)
	return ""
}

// await repeats a query until it gives the status want.
func (mon *monitor) await(query, want string) {
	for mon.err == nil {
		switch mon.execute(query, "{}", nil) {
		case want:
			return
		case "failed":
			mon.err = fmt.Errorf("QEMU's %s reports a failure", query)
		}
		time.Sleep(10 * time.Millisecond)
	}
}
