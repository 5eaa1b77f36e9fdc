//go:build linux

package guest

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
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

var platform = map[string]struct {
	qemu, debianPackage, machine, emulatedCPU, console string
}{
	// An emulator runs "rep movsb" a byte at a time, so hiding ERMS and FSRM
	// speeds up every copy; five-level paging and SMAP slow down its MMU.
	"amd64": {"qemu-system-x86_64", "qemu-system-x86", "pc", "max,erms=off,fsrm=off,la57=off,smap=off", "ttyS0"},
	"arm64": {"qemu-system-aarch64", "qemu-system-arm", "virt,gic-version=max", "cortex-a72", "ttyAMA0"},
}[runtime.GOARCH]

// kernelOptions shorten the boot, and keep a guest that the host starves of
// CPU from taking that for a fault.
// Without random addresses, the emulator translates a shared library only once.
const kernelOptions = "panic=-1 oops=panic mitigations=off nokaslr norandmaps audit=0 init_on_alloc=0 cryptomgr.notests " +
	"no_timer_check tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1 rcupdate.rcu_expedited=1"

// The guest's serial ports, which it numbers from 1.
const (
	stdinPort = iota
	stdoutPort
	stderrPort
	controlPort
	jobPort
	portCount
)

// The descriptors that QEMU inherits.
const (
	originFD    = 3 // the initramfs, or the snapshot
	firstPortFD = 4
	monitorFD   = firstPortFD + portCount
	cableFD     = monitorFD + 1
)

// A machine is a running QEMU.
type machine struct {
	ports   []*os.File
	monitor *os.File
}

// boot starts a kernel, and calls use once the guest is ready for its job.
func boot(ctx context.Context, cfg *Config, k *kernel, use func(*machine) error) error {
	// A file without a name can't be left behind by a killed run.
	fd, err := unix.MemfdCreate("initramfs", unix.MFD_CLOEXEC)
	if err != nil {
		return fmt.Errorf("memfd_create: %w", err)
	}
	initramfs := os.NewFile(uintptr(fd), "initramfs")
	defer initramfs.Close()
	if err := writeInitramfs(initramfs, cfg, k); err != nil {
		return err
	}
	args := append(cfg.qemuArgs(k), "-initrd", fmt.Sprint("/proc/self/fd/", originFD))
	start := func() error {
		return withQEMU(ctx, cfg, args, initramfs, func(m *machine) error {
			if _, err := m.ports[jobPort].Read(make([]byte, 1)); err != nil {
				return errNoBoot
			}
			return use(m)
		})
	}
	// No job has run yet, so a boot that an overloaded host upset can be repeated.
	if err = start(); errors.Is(err, errNoBoot) {
		fmt.Fprintf(os.Stderr, "testenv: trying once more, because %v\n", err)
		err = start()
	}
	return err
}

var errNoBoot = errors.New("the guest stopped as it booted")

// withQEMU runs QEMU for as long as use does. An error of use gains the end of
// the guest's console.
func withQEMU(ctx context.Context, cfg *Config, args []string, origin *os.File, use func(*machine) error) (err error) {
	qemu, err := lookPath(platform.qemu)
	if err != nil {
		return err
	}
	var ours, theirs []*os.File
	for range portCount + 1 {
		a, b, err := SocketPair()
		if err != nil {
			return err
		}
		defer a.Close()
		defer b.Close()
		ours, theirs = append(ours, a), append(theirs, b)
	}
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	cards, err := startCards(cfg, fail)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, cards.close()) }()
	theirs = append(theirs, cards.theirs...)
	cmd := exec.CommandContext(ctx, qemu, slices.Concat(args, cards.args)...)
	cmd.ExtraFiles = append([]*os.File{origin}, theirs...)
	if cfg.Cable != nil {
		cmd.ExtraFiles = append(cmd.ExtraFiles, cfg.Cable)
	}
	var console tail
	cmd.Stdout = io.MultiWriter(&console, cmp.Or(cfg.Console, io.Discard))
	cmd.Stderr = cmd.Stdout

	// QEMU dies with the thread that started it, however this process ends.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return err
	}
	for _, f := range theirs {
		f.Close()
	}
	err = use(&machine{ports: ours[:portCount], monitor: ours[portCount]})
	_ = cmd.Process.Kill() // The guest has nothing to save.
	_ = cmd.Wait()
	if err != nil {
		return fmt.Errorf("%w; the end of the guest's console:\n%s", cmp.Or(context.Cause(ctx), err), console.data)
	}
	return nil
}

func (cfg *Config) qemuArgs(k *kernel) []string {
	accel, cpu := "tcg,thread=multi", platform.emulatedCPU
	if canUseKVM() {
		accel, cpu = "kvm", "host"
	}
	cpus := cmp.Or(cfg.CPUs, 2)
	// While one CPU waits for a proxied card, QEMU throws another's access away.
	if cfg.Card != "" && cfg.route == viaProxy {
		if accel == "kvm" {
			cpus = 1
		} else {
			accel = "tcg,thread=single"
		}
	}
	loglevel := "loglevel=5"
	if cfg.Console != nil {
		loglevel = "loglevel=7"
	}
	const root = "local,path=/,security_model=none,multidevs=remap"
	args := []string{
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio",
		"-machine", platform.machine, "-accel", accel, "-cpu", cpu,
		"-smp", strconv.Itoa(cpus), "-m", strconv.Itoa(cfg.memoryMiB()),
		"-kernel", filepath.Join(k.dir, imageFile),
		"-append", strings.Join([]string{"console=" + platform.console, loglevel, kernelOptions}, " "),
		"-virtfs", root + ",mount_tag=readonly,readonly=on", "-virtfs", root + ",mount_tag=writable",
		"-chardev", fmt.Sprint("socket,id=monitor,fd=", monitorFD), "-mon", "monitor,mode=control",
		"-device", fmt.Sprint("virtio-serial-pci,max_ports=", portCount+1),
	}
	for i := range portCount {
		args = append(args,
			"-chardev", fmt.Sprintf("socket,id=port%d,fd=%d", i, firstPortFD+i),
			"-device", fmt.Sprintf("virtserialport,chardev=port%d,nr=%d", i, i+1))
	}
	if cfg.suitsSnapshot() {
		// It tells a resumed kernel to seed its random numbers anew.
		args = append(args, "-device", "vmgenid")
	}
	if cfg.Cable != nil {
		args = append(args,
			"-netdev", fmt.Sprint("socket,id=cable,fd=", cableFD),
			"-device", "virtio-net-pci,netdev=cable,romfile=,mac="+cfg.MAC)
	}
	return args
}

func (cfg *Config) memoryMiB() int { return cmp.Or(cfg.MemoryMiB, 2048) }

// canUseKVM asks the CPU flags too: in some virtual machines /dev/kvm opens
// although the CPU can't nest, and a guest then hangs without a word.
func canUseKVM() bool {
	if unix.Access("/dev/kvm", unix.R_OK|unix.W_OK) != nil {
		return false
	}
	cpuinfo, _ := os.ReadFile("/proc/cpuinfo")
	return runtime.GOARCH == "arm64" || regexp.MustCompile(`(?m)^flags\s*:.* (vmx|svm)\b`).Match(cpuinfo)
}

// A tail keeps the last lines written to it.
type tail struct{ data []byte }

func (t *tail) Write(p []byte) (int, error) {
	const keep = 16 << 10
	t.data = append(t.data, p...)
	if len(t.data) > keep {
		_, t.data, _ = bytes.Cut(t.data[len(t.data)-keep:], []byte("\n"))
	}
	return len(p), nil
}
