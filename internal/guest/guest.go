//go:build linux

// Package guest runs one program of this machine in a QEMU guest whose kernel
// has Soft-RoCE. The guest sees the host's files read-only at their own paths.
package guest

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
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
	// Kernel is "6.1", "6.12", "host" or the path of a vmlinuz-RELEASE file.
	// Empty means 6.1 on Debian 12, and host elsewhere.
	Kernel    string
	CPUs      int  // 2 by default
	MemoryMiB int  // 2048 by default
	NoRDMA    bool // leaves the RDMA modules unloaded

	// Cable, if set, is a stream socket to another guest, and gives this one
	// a network card with the address MAC.
	Cable *os.File
	MAC   string

	Args, Env []string
	Dir       string
	Writable  []string // folders of the host that the guest may change

	Stdin          io.Reader // never reaches its end in the guest
	Stdout, Stderr io.Writer
	Console        io.Writer           // gets the kernel's messages, if set
	Control        func(io.ReadWriter) // serves ControlPort until reading fails
}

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
const kernelOptions = "panic=-1 oops=panic mitigations=off nokaslr audit=0 init_on_alloc=0 cryptomgr.notests " +
	"no_timer_check tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1 rcupdate.rcu_expedited=1"

// Run boots a guest, runs the program and returns its exit status. If the guest
// stops first, or ctx ends, the error holds the end of the guest's console.
func Run(ctx context.Context, cfg Config) (int, error) {
	qemu, err := lookPath(platform.qemu)
	if err != nil {
		return 0, err
	}
	k, err := findKernel(ctx, cfg.Kernel)
	if err != nil {
		return 0, err
	}
	// A file without a name can't be left behind by a killed run.
	fd, err := unix.MemfdCreate("initramfs", unix.MFD_CLOEXEC)
	if err != nil {
		return 0, fmt.Errorf("memfd_create: %w", err)
	}
	initramfs := os.NewFile(uintptr(fd), "initramfs")
	defer initramfs.Close()
	trailer := "@" + rand.Text()
	if err := writeInitramfs(initramfs, &cfg, k, trailer); err != nil {
		return 0, err
	}

	cmd := exec.CommandContext(ctx, qemu, cfg.qemuArgs(k)...)
	cmd.ExtraFiles = []*os.File{initramfs}
	var ports [portCount]*os.File
	for i := range ports {
		ours, theirs, err := SocketPair()
		if err != nil {
			return 0, err
		}
		defer ours.Close()
		defer theirs.Close()
		ports[i], cmd.ExtraFiles = ours, append(cmd.ExtraFiles, theirs)
	}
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
		return 0, err
	}
	for _, theirs := range cmd.ExtraFiles[:1+portCount] {
		theirs.Close()
	}
	status, err := cfg.relay(ports, []byte(trailer))
	_ = cmd.Process.Kill() // The guest has nothing to save.
	_ = cmd.Wait()
	if err != nil {
		return 0, fmt.Errorf("%w; the end of the console of kernel %s:\n%s", cmp.Or(context.Cause(ctx), err), k.Release, console.data)
	}
	return status, nil
}

// The guest's serial ports, which it numbers from 1.
const (
	stdinPort = iota
	stdoutPort
	stderrPort
	controlPort
	portCount
)

// relay serves the ports until the program's output has ended.
func (cfg *Config) relay(ports [portCount]*os.File, trailer []byte) (int, error) {
	if cfg.Stdin != nil {
		go io.Copy(ports[stdinPort], cfg.Stdin) //nolint:errcheck // Input that the program left unread is no failure.
	}
	if cfg.Control != nil {
		go cfg.Control(ports[controlPort])
	}
	var stderrErr error
	var wg sync.WaitGroup
	wg.Go(func() { _, stderrErr = copyUntilTrailer(cfg.Stderr, ports[stderrPort], trailer) })
	status, err := copyUntilTrailer(cfg.Stdout, ports[stdoutPort], trailer)
	if err != nil && !errors.Is(err, errStopped) {
		ports[stderrPort].Close()
	}
	wg.Wait()
	return status, cmp.Or(err, stderrErr)
}

// qemuArgs expects the initramfs, the ports and the cable from descriptor 3 on.
func (cfg *Config) qemuArgs(k *kernel) []string {
	const initramfsFD, firstPortFD = 3, 4
	accel, cpu := "tcg,thread=multi", platform.emulatedCPU
	if canUseKVM() {
		accel, cpu = "kvm", "host"
	}
	loglevel := "loglevel=5"
	if cfg.Console != nil {
		loglevel = "loglevel=7"
	}
	args := []string{
		"-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio",
		"-machine", platform.machine, "-accel", accel, "-cpu", cpu,
		"-smp", strconv.Itoa(cmp.Or(cfg.CPUs, 2)), "-m", strconv.Itoa(cmp.Or(cfg.MemoryMiB, 2048)),
		"-kernel", k.dir + "/" + imageFile, "-initrd", fmt.Sprint("/proc/self/fd/", initramfsFD),
		"-append", strings.Join([]string{"console=" + platform.console, loglevel, kernelOptions}, " "),
		"-virtfs", "local,path=/,mount_tag=share0,security_model=none,multidevs=remap,readonly=on",
		"-device", fmt.Sprint("virtio-serial-pci,max_ports=", portCount+1),
	}
	for i := range portCount {
		args = append(args,
			"-chardev", fmt.Sprintf("socket,id=port%d,fd=%d", i, firstPortFD+i),
			"-device", fmt.Sprintf("virtserialport,chardev=port%d,nr=%d", i, i+1))
	}
	for i, dir := range cfg.Writable {
		args = append(args, "-virtfs", fmt.Sprintf("local,path=%s,mount_tag=share%d,security_model=none,multidevs=remap",
			strings.ReplaceAll(dir, ",", ",,"), i+1))
	}
	if cfg.Cable != nil {
		args = append(args,
			"-netdev", fmt.Sprint("socket,id=cable,fd=", firstPortFD+portCount),
			"-device", "virtio-net-pci,netdev=cable,romfile=,mac="+cfg.MAC)
	}
	return args
}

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
