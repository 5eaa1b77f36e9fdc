//go:build linux

package guest

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// The modules of a guest, by what they are for. rdma_rxe needs crc32_generic
// on 6.1 without listing it as a dependency. The cache holds only these, so a
// change here needs a new cacheDir.
var (
	bootModules  = []string{"virtio_pci", "virtio_console", "9pnet_virtio", "9p"}
	wireModules  = []string{"veth", "bridge", "sch_netem", "dummy", "bonding", "macvlan", "8021q"}
	rdmaModules  = []string{"crc32_generic", "rdma_rxe", "rdma_ucm"}
	cableModules = []string{"virtio_net"}
	cardModules  = []string{cardModule}

	// A kernel may lack these. Later kernels neither have nor need the first.
	optionalModules = []string{"crc32_generic", cardModule}
)

const cardModule = "mlx5_ib"

// A kernel is a bootable image and its modules, unpacked in the cache.
type kernel struct {
	dir     string
	Release string
	// Modules lists for each module the files to load, dependencies first.
	Modules map[string][]string
}

const (
	cacheDir     = "goverbs/kernels-v3"
	manifestFile = "kernel.json"
	imageFile    = "image"
)

// Fetch puts a guest's kernel in the cache, and its snapshot if there is to be
// one, so that no guest has to wait for them.
func Fetch(ctx context.Context, cfg Config) error {
	k, err := findKernel(ctx, cfg.Kernel)
	if err != nil || !cfg.suitsSnapshot() {
		return err
	}
	snapshot, err := openSnapshot(ctx, &cfg, k)
	if err != nil {
		return err
	}
	return snapshot.Close()
}

func findKernel(ctx context.Context, name string) (*kernel, error) {
	if name == "" {
		name = "host"
		if onDebian12() {
			name = "6.1"
		}
	}
	if debian, ok := debianKernels[name]; ok {
		return cached(name, func(dir string) error { return debian.unpack(ctx, dir) })
	}
	image, release, err := installedKernel(name)
	if err != nil {
		return nil, err
	}
	info, err := os.Stat(image)
	if err != nil {
		return nil, err
	}
	stamp := sha256.Sum256(fmt.Append(nil, image, info.Size(), info.ModTime().UnixNano()))
	return cached(fmt.Sprintf("%s-%x", release, stamp[:4]), func(dir string) error {
		root := "/"
		if tree := filepath.Dir(filepath.Dir(image)); exists(filepath.Join(tree, "lib/modules", release)) {
			root = tree
		}
		return collect(ctx, image, root, release, dir)
	})
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// installedKernel finds the image and release of "host" or of an image's path.
func installedKernel(name string) (image, release string, err error) {
	if name != "host" {
		release, ok := strings.CutPrefix(filepath.Base(name), "vmlinuz-")
		if !ok {
			return "", "", fmt.Errorf("kernel %q is none of 5.10, 6.1, 6.12, host, or the path of a vmlinuz-RELEASE file", name)
		}
		image, err = filepath.Abs(name)
		return image, release, err
	}
	var uts unix.Utsname
	if err := unix.Uname(&uts); err != nil {
		return "", "", err
	}
	release = unix.ByteSliceToString(uts.Release[:])
	for _, image := range []string{"/boot/vmlinuz-" + release, "/lib/modules/" + release + "/vmlinuz"} {
		if exists(image) {
			return image, release, nil
		}
	}
	return "", "", fmt.Errorf("the running kernel %s has no image in /boot or /lib/modules: set GOVERBS_KERNEL to the path of a vmlinuz-RELEASE file", release)
}

// cached returns the kernel stored under key, which fill makes if it is missing.
func cached(key string, fill func(dir string) error) (*kernel, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return nil, err
	}
	k := &kernel{dir: filepath.Join(cache, cacheDir, key)}
	if err := os.MkdirAll(filepath.Dir(k.dir), 0o755); err != nil {
		return nil, err
	}
	lock, err := Lock(k.dir + ".lock")
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	if !exists(k.dir) {
		part := k.dir + ".part"
		defer os.RemoveAll(part)
		if err := errors.Join(os.RemoveAll(part), os.Mkdir(part, 0o755)); err != nil {
			return nil, err
		}
		if err := fill(part); err != nil {
			return nil, fmt.Errorf("prepare kernel %s: %w", key, err)
		}
		if err := os.Rename(part, k.dir); err != nil {
			return nil, err
		}
	}
	manifest, err := os.ReadFile(filepath.Join(k.dir, manifestFile))
	if err == nil {
		err = json.Unmarshal(manifest, k)
	}
	if err != nil {
		return nil, fmt.Errorf("damaged cache (remove %s): %w", k.dir, err)
	}
	return k, nil
}

// Lock waits for an exclusive lock on path, which lasts until the file is
// closed or the process ends.
func Lock(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o644)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX); err != nil {
		f.Close()
		return nil, &os.PathError{Op: "lock", Path: path, Err: err}
	}
	return f, nil
}

// collect copies an image, and the modules under root that a guest needs, to dir.
func collect(ctx context.Context, image, root, release, dir string) error {
	k := kernel{Release: release, Modules: map[string][]string{}}
	for _, name := range slices.Concat(bootModules, wireModules, rdmaModules, cableModules, cardModules) {
		plan, err := output(ctx, "", "modprobe", "-C", os.DevNull, "-d", root, "-S", release, "--show-depends", name)
		if err != nil {
			if slices.Contains(optionalModules, name) {
				continue
			}
			return fmt.Errorf("kernel %s lacks the module %s; set GOVERBS_KERNEL to one that has it: %w", release, name, err)
		}
		for line := range strings.Lines(string(plan)) {
			path, ok := strings.CutPrefix(strings.TrimSpace(line), "insmod ")
			if !ok {
				continue // Built in.
			}
			base, _, _ := strings.Cut(filepath.Base(path), ".ko")
			k.Modules[name] = append(k.Modules[name], base+".ko")
			if err := unpackFile(ctx, path, filepath.Join(dir, base+".ko")); err != nil {
				return err
			}
		}
	}
	if err := unpackImage(ctx, image, dir); err != nil {
		return err
	}
	if err := unpackFile(ctx, filepath.Join(root, "lib/modules", release, "modules.dep"), filepath.Join(dir, "modules.dep")); err != nil {
		return err
	}
	manifest, err := json.Marshal(k)
	if err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, manifestFile), manifest, 0o644)
}

// unpackFile copies a file, decompressing it if its name says that it is compressed.
func unpackFile(ctx context.Context, from, to string) error {
	var data []byte
	var err error
	if tool, ok := map[string]string{".xz": "xz", ".zst": "zstd", ".gz": "gzip"}[filepath.Ext(from)]; ok {
		data, err = output(ctx, "", tool, "-dc", from)
	} else {
		data, err = os.ReadFile(from)
	}
	if err != nil {
		return err
	}
	return os.WriteFile(to, data, 0o644)
}

// output runs a program in dir and returns its standard output.
func output(ctx context.Context, dir, name string, args ...string) ([]byte, error) {
	path, err := lookPath(name)
	if err != nil {
		return nil, err
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(os.Environ(), "LC_ALL=C")
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w: %s", name, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return out, nil
}

// lookPath also searches the sbin folders, which a user's PATH often lacks.
func lookPath(name string) (string, error) {
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not installed (on Debian: apt-get install %s busybox-static kmod xz-utils zstd)", name, platform.debianPackage)
}
