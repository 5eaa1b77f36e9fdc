//go:build linux

package guest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
)

// A debianKernel is the package that depends on the newest image of a series.
type debianKernel struct {
	meta  string
	suite string // if it is not Debian 12
}

var debianKernels = map[string]debianKernel{
	"5.10": {meta: "linux-image-" + runtime.GOARCH, suite: "bullseye"},
	"6.1":  {meta: "linux-image-" + runtime.GOARCH},
	"6.12": {meta: "linux-image-6.12-" + runtime.GOARCH},
}

const debianAdvice = "it is a Debian package: on Debian 12, run apt-get update; elsewhere set GOVERBS_KERNEL to host or to a vmlinuz-RELEASE file"

func onDebian12() bool {
	version, err := os.ReadFile("/etc/debian_version")
	return err == nil && bytes.HasPrefix(version, []byte("12."))
}

// unpack downloads the image into dir, without installing it.
func (d debianKernel) unpack(ctx context.Context, dir string) error {
	tree := filepath.Join(dir, "tree")
	if err := os.Mkdir(tree, 0o755); err != nil {
		return err
	}
	defer os.RemoveAll(tree)
	options, err := d.aptOptions(ctx, tree)
	if err != nil {
		return fmt.Errorf("read the package list of Debian %s (%s): %w", d.suite, debianAdvice, err)
	}
	depends, err := output(ctx, "", "apt-cache", slices.Concat(options, []string{"depends", d.meta})...)
	if err != nil {
		return fmt.Errorf("find %s (%s): %w", d.meta, debianAdvice, err)
	}
	_, rest, _ := strings.Cut(string(depends), "Depends: linux-image-")
	release, _, _ := strings.Cut(rest, "\n")
	if release == "" {
		return fmt.Errorf("apt knows no %s (%s)", d.meta, debianAdvice)
	}
	fmt.Fprintf(os.Stderr, "testenv: fetching linux-image-%s into %s, once\n", release, filepath.Dir(dir))
	if _, err := output(ctx, tree, "apt-get", slices.Concat(options, []string{"download", "linux-image-" + release})...); err != nil {
		return fmt.Errorf("download the kernel (%s): %w", debianAdvice, err)
	}
	// Leaving out the bulk of the drivers saves most of depmod's time.
	const unpack = `dpkg-deb --fsys-tarfile ./*.deb | tar -x --exclude=sound --exclude=gpu --exclude=media \
		--exclude=wireless --exclude=scsi --exclude=usb --exclude=iio --exclude=staging
		[ -d lib ] || ln -s usr/lib lib`
	if _, err := output(ctx, tree, "sh", "-ec", unpack); err != nil {
		return err
	}
	if _, err := output(ctx, "", "depmod", "-b", tree, release); err != nil {
		return err
	}
	return collect(ctx, filepath.Join(tree, "boot", "vmlinuz-"+release), tree, release, dir)
}

// aptOptions make apt see only the kernel's suite, on the mirror that this
// machine uses. They keep its list in dir, and change nothing on the machine.
func (d debianKernel) aptOptions(ctx context.Context, dir string) ([]string, error) {
	if d.suite == "" {
		return nil, nil
	}
	mirrors, err := output(ctx, "", "apt-get", "indextargets", "--format", "$(REPO_URI)", "Codename: bookworm", "Label: Debian", "Identifier: Packages")
	if err != nil {
		return nil, err
	}
	mirror, _, _ := strings.Cut(string(mirrors), "\n")
	if mirror == "" {
		return nil, errors.New("apt knows no mirror of Debian 12")
	}
	sources, lists := filepath.Join(dir, "sources.list"), filepath.Join(dir, "lists")
	source := fmt.Appendf(nil, "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n", mirror, d.suite)
	if err := errors.Join(os.WriteFile(sources, source, 0o644), os.MkdirAll(filepath.Join(lists, "partial"), 0o755)); err != nil {
		return nil, err
	}
	options := []string{
		"-oDir::Etc::SourceList=" + sources, "-oDir::Etc::SourceParts=" + os.DevNull,
		"-oDir::State::Lists=" + lists, "-oDir::State::Status=" + os.DevNull, "-oDir::Cache=" + dir,
	}
	_, err = output(ctx, "", "apt-get", slices.Concat(options, []string{"--error-on=any", "update"})...)
	return options, err
}
