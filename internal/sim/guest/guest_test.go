//go:build linux

package guest

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/iotest"
)

func FuzzCopyUntilTrailer(f *testing.F) {
	const trailer = "@END"
	for _, seed := range []string{"", "text\n", "@", "@EN@E@", "\x00\xff@EN"} {
		f.Add(seed, uint8(3))
	}
	f.Fuzz(func(t *testing.T, output string, status uint8) {
		if strings.Contains(output, trailer) {
			t.Skip()
		}
		var got bytes.Buffer
		whole := output + trailer + string('0'+rune(status%10)) + "\nlater"
		n, err := copyUntilTrailer(&got, iotest.OneByteReader(strings.NewReader(whole)), []byte(trailer))
		if got.String() != output || n != int(status%10) || err != nil {
			t.Errorf("from %q came %q, %d, %v", whole, &got, n, err)
		}
		got.Reset()
		if _, err := copyUntilTrailer(&got, strings.NewReader(output), []byte(trailer)); got.String() != output || !errors.Is(err, errStopped) {
			t.Errorf("without a trailer, from %q came %q, %v", output, &got, err)
		}
	})
}

func FuzzPayload(f *testing.F) {
	image := make([]byte, 0x500)
	copy(image[0x202:], "HdrS")
	copy(image[0x400:], "\xfd7zXZ")
	image[0x1f1], image[0x24c] = 1, 20
	if packed, ext := payload(image); len(packed) != 16 || ext != ".xz" {
		f.Errorf("found %q in a %q payload", packed, ext)
	}
	f.Add(image)
	f.Fuzz(func(t *testing.T, image []byte) {
		if packed, ext := payload(image); (packed == nil) != (ext == "") {
			t.Errorf("found %q in a %q payload", packed, ext)
		}
	})
}

func TestUnknownKernel(t *testing.T) {
	if err := Fetch(t.Context(), Config{Kernel: "5.4"}); err == nil || !strings.Contains(err.Error(), "none of 5.10, 6.1, 6.12, host") {
		t.Errorf("got %v", err)
	}
}

func TestFailedBootIsRepeatedOnce(t *testing.T) {
	if _, err := staticBusybox(); err != nil {
		t.Skip(err)
	}
	dir := t.TempDir()
	t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	qemu := filepath.Join(dir, platform.qemu)
	if err := errors.Join(os.WriteFile(filepath.Join(dir, "modules.dep"), nil, 0o644),
		os.WriteFile(qemu, []byte("#!/bin/sh\nprintf x >>\"$0.runs\"; cat \"$0.runs\"\n"), 0o755)); err != nil {
		t.Fatal(err)
	}
	err := boot(t.Context(), &Config{}, &kernel{dir: dir}, func(*machine) error { return nil })
	if !errors.Is(err, errNoBoot) || !strings.HasSuffix(err.Error(), "\nxx") {
		t.Errorf("got %v", err)
	}
}

func TestRouteToTheCard(t *testing.T) {
	const proxy, vfio = "x-pci-proxy-dev options:\n", "vfio-user-pci options:\n"
	for _, c := range []struct {
		devices, version string
		kvm, possible    bool
		want             route
	}{
		{proxy, "7.2.22", false, true, viaProxy},
		{proxy + vfio, "10.1.0", false, true, viaVFIO},
		{proxy, "10.0.13", true, true, viaProxy},
		{proxy, "10.0.13", false, false, 0},
		{"", "7.2.22", true, false, 0},
	} {
		got, err := chooseRoute([]byte(c.devices), []byte("QEMU emulator version "+c.version+"\nCopyright"), c.kvm)
		if got != c.want || (err == nil) != c.possible || err != nil && !strings.Contains(err.Error(), c.version+" can't") {
			t.Errorf("%+v: got %v, %v", c, got, err)
		}
	}
}

func TestUnknownCard(t *testing.T) {
	cfg := Config{Card: "mlx4"}
	if err := cfg.checkCard(t.Context(), &kernel{}); err == nil || !strings.Contains(err.Error(), "neither mlx5 nor mlx5-nowc") {
		t.Errorf("got %v", err)
	}
}
