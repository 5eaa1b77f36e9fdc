//go:build linux

package guest

import (
	"bufio"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/cavaliergopher/cpio"
)

// initScript returns the guest's first process. It is the same for every
// program, so that a snapshot can stand in for it: it loads the modules, says
// that it is ready, and runs the job script that arrives on the job port.
func initScript(modules []string) string {
	var cardCase string
	if slices.Contains(modules, "mlx5_core.ko") {
		// Its default profile makes thousands of memory keys in advance.
		cardCase = "\n\tmlx5_core.ko) insmod /$module prof_sel=0 ;;"
	}
	return fmt.Sprintf(`#!/bin/busybox sh
set -e
export PATH=/bin
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in %s; do
	case $module in
	bonding.ko) insmod /$module max_bonds=0 ;;
	dummy.ko) insmod /$module numdummies=0 ;;%s
	*) insmod /$module ;;
	esac
done
for port in $(seq %d); do
	until [ -e /dev/vport*p$port ]; do usleep 10000; done
done
exec 3<>$(echo /dev/vport*p%d)
echo >&3
read -r size <&3
head -c $size <&3 >/job
. /job
`, strings.Join(modules, " "), cardCase, portCount, jobPort+1)
}

// jobScript runs the program with the host's files as its root, then ends both
// output streams with the trailer.
func jobScript(cfg *Config, trailer string) string {
	var s strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&s, format+"\n", args...) }
	device := func(port int) string { return fmt.Sprintf("$(echo /dev/vport*p%d)", port+1) }
	const over9p = "mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000"
	line("date -s @%d >/dev/null", time.Now().Unix())
	line("%s,ro,cache=loose readonly /host", over9p)
	if len(cfg.Writable) > 0 {
		line("%s,cache=mmap writable /writable", over9p)
	}
	for _, dir := range cfg.Writable {
		line("mount --bind %s %s", quote("/writable"+dir), quote("/host"+dir))
	}
	line(`cd /host
mount -t proc proc proc
mount -t sysfs sys sys
mount -t devtmpfs dev dev
mount -t tmpfs -o mode=755,size=75%% run run
mkdir -p dev/shm dev/pts .%[1]s
mkdir -m 1777 .%[2]s
mount -t tmpfs shm dev/shm
mount -t devpts -o ptmxmode=666 pts dev/pts
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
cp /modules.dep .%[1]s/
echo /bin/true >proc/sys/kernel/modprobe`, StateDir, TempDir)
	line("ln -s %s .%s", device(controlPort), ControlPort)
	line("exec 3>&-")
	line("set +e")
	stdin := "/dev/null"
	if cfg.Stdin != nil {
		stdin = device(stdinPort)
	}
	env := slices.Concat(cfg.Env, []string{"TMPDIR=" + TempDir, "GOTMPDIR=" + TempDir})
	run := slices.Concat([]string{"/usr/bin/env", "-i", "-C", cfg.Dir, "--"}, env, cfg.Args)
	for i := range run {
		run[i] = quote(run[i])
	}
	line("job() {")
	line("chroot . %s", strings.Join(run, " "))
	line("status=$?")
	if len(cfg.Writable) > 0 {
		line("sync")
	}
	line("echo %[1]s$status; echo %[1]s$status >&2", trailer)
	line("sleep 1000000")
	line("}")
	// A port can be opened only once, so the program gets pipes, with which
	// /dev/stdin, /dev/stdout and /dev/stderr work.
	line("{ cat %s | job 2>&1 >&4 4>&- | cat >%s; } 4>&1 | cat >%s", stdin, device(stderrPort), device(stdoutPort))
	return s.String()
}

func quote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }

// moduleFiles lists the modules to load, each once and after its dependencies.
func (cfg *Config) moduleFiles(k *kernel) []string {
	var names []string
	switch {
	case cfg.NoRDMA:
		names = bootModules
	case cfg.Cable != nil:
		names = slices.Concat(bootModules, rdmaModules, cableModules)
	case cfg.Card != "":
		names = slices.Concat(bootModules, rdmaModules, wireModules, cableModules, cardModules)
	default:
		names = slices.Concat(bootModules, rdmaModules, wireModules)
	}
	var files []string
	for _, name := range names {
		for _, file := range k.Modules[name] {
			if !slices.Contains(files, file) {
				files = append(files, file)
			}
		}
	}
	return files
}

func writeInitramfs(f *os.File, cfg *Config, k *kernel) error {
	busybox, err := staticBusybox()
	if err != nil {
		return err
	}
	buffered := bufio.NewWriter(f)
	archive := cpio.NewWriter(buffered)
	add := func(name string, mode cpio.FileMode, data []byte) error {
		if err := archive.WriteHeader(&cpio.Header{Name: name, Mode: mode | 0o755, Size: int64(len(data))}); err != nil {
			return err
		}
		_, err := archive.Write(data)
		return err
	}
	for _, dir := range []string{"bin", "dev", "host", "writable"} {
		if err := add(dir, cpio.TypeDir, nil); err != nil {
			return err
		}
	}
	files := map[string]string{"bin/busybox": busybox}
	for _, name := range append(cfg.moduleFiles(k), "modules.dep") {
		files[name] = filepath.Join(k.dir, name)
	}
	for name, path := range files {
		data, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		if err := add(name, cpio.TypeReg, data); err != nil {
			return err
		}
	}
	return errors.Join(add("init", cpio.TypeReg, []byte(initScript(cfg.moduleFiles(k)))), archive.Close(), buffered.Flush())
}

func staticBusybox() (string, error) {
	path, err := lookPath("busybox")
	if err != nil {
		return "", err
	}
	f, err := elf.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	if slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return "", fmt.Errorf("%s is linked dynamically, and the guest needs a static one (on Debian: apt-get install busybox-static)", path)
	}
	return path, nil
}
