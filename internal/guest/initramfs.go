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

	"github.com/cavaliergopher/cpio"
)

// initScript returns the guest's first process. It runs the program with the
// host's files as its root, then ends both output streams with a trailer.
func initScript(cfg *Config, k *kernel, trailer string) string {
	var s strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&s, format+"\n", args...) }
	line("#!/bin/busybox sh")
	line("set -e")
	line("export PATH=/bin")
	line("mount() { busybox mount \"$@\"; }")
	line("mount -t devtmpfs dev /dev")
	line("mount -t sysfs sys /sys")
	for _, file := range cfg.moduleFiles(k) {
		line("busybox insmod /%s", file)
	}
	const over9p = "mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000"
	line("%s,ro,cache=loose share0 /host", over9p)
	for i, dir := range cfg.Writable {
		line("%s,cache=mmap share%d %s", over9p, i+1, quote("/host"+dir))
	}
	line(`cd /host
mount -t proc proc proc
mount -t sysfs sys sys
mount -t devtmpfs dev dev
mount -t tmpfs -o mode=755,size=75%% run run
busybox mkdir -p dev/shm dev/pts .%[1]s
busybox mkdir -m 1777 .%[2]s
mount -t tmpfs shm dev/shm
mount -t devpts -o ptmxmode=666 pts dev/pts
busybox ln -s /proc/self/fd dev/fd
busybox ln -s fd/0 dev/stdin
busybox ln -s fd/1 dev/stdout
busybox ln -s fd/2 dev/stderr
busybox cp /modules.dep .%[1]s/
echo /bin/true >proc/sys/kernel/modprobe
for port in 1 2 3 4; do
	until [ -e /dev/vport*p$port ]; do busybox usleep 10000; done
done
busybox ln -s /dev/vport*p4 .%[3]s
exec 4>$(echo /dev/vport*p2) 5>$(echo /dev/vport*p3)
set +e`, StateDir, TempDir, ControlPort)
	stdin := "/dev/null"
	if cfg.Stdin != nil {
		stdin = "$(echo /dev/vport*p1)"
	}
	env := slices.Concat(cfg.Env, []string{"TMPDIR=" + TempDir, "GOTMPDIR=" + TempDir})
	run := slices.Concat([]string{"/bin/sh", "-c", `cd "$0" && exec /usr/bin/env -i -- "$@"`, cfg.Dir}, env, cfg.Args)
	for i := range run {
		run[i] = quote(run[i])
	}
	line("busybox chroot . %s <%s >&4 2>&5 4>&- 5>&-", strings.Join(run, " "), stdin)
	line("status=$?")
	if len(cfg.Writable) > 0 {
		line("busybox sync")
	}
	line("echo %[1]s$status >&4; echo %[1]s$status >&5", trailer)
	line("busybox sleep 1000000")
	return s.String()
}

func quote(s string) string { return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'" }

// moduleFiles lists the modules to load, each once and after its dependencies.
func (cfg *Config) moduleFiles(k *kernel) []string {
	names := slices.Concat(bootModules, wireModules)
	if !cfg.NoRDMA {
		names = append(names, rdmaModules...)
	}
	if cfg.Cable != nil {
		names = append(names, cardModules...)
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

func writeInitramfs(f *os.File, cfg *Config, k *kernel, trailer string) error {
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
	for _, dir := range []string{"bin", "dev", "sys", "host"} {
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
	return errors.Join(add("init", cpio.TypeReg, []byte(initScript(cfg, k, trailer))), archive.Close(), buffered.Flush())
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
