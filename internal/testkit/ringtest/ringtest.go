// Package ringtest holds what the tests of rings, files and capture share.
package ringtest

import (
	"bytes"
	"context"
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

// The geometry of the telescope that the tests take for their model: 64
// frames of a 42-byte network header and 6,414 bytes of payload to a block.
const (
	BlockSize = 64 * (42 + 6414)
	Blocks    = 8
)

// Context returns a context that ends long after any working test has.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	t.Cleanup(cancel)
	return ctx
}

// Key returns a key that no ring has. A ring made there ends with the test.
func Key(t testing.TB) ringbuf.Key {
	t.Helper()
	for {
		key := ringbuf.Key(0x10000002 + rand.Uint32N(0xd0000000)&^3)
		r, err := ringbuf.Attach(key)
		if err == nil {
			check.OK(t, r.Close())
			continue
		}
		t.Cleanup(func() {
			if err := ringbuf.Destroy(key); err != nil && !errors.Is(err, fs.ErrNotExist) {
				t.Error(err)
			}
		})
		return key
	}
}

// New makes a ring that ends with the test.
func New(t testing.TB, cfg ringbuf.Config) *ringbuf.Ring {
	t.Helper()
	r, err := ringbuf.Create(Key(t), cfg)
	check.OK(t, err)
	CloseLater(t, r)
	return r
}

// CloseLater closes c when the test ends.
func CloseLater(t testing.TB, c interface{ Close() error }) {
	t.Cleanup(func() {
		if err := c.Close(); err != nil {
			t.Errorf("closing a %T: %v", c, err)
		}
	})
}

// Data returns n bytes that depend only on the seed.
func Data(seed byte, n int) []byte {
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data) // never fails
	return data
}

// Header parses the text of a header.
func Header(t testing.TB, text string) *dada.Header {
	t.Helper()
	h, err := dada.ParseHeader([]byte(text))
	check.OK(t, err)
	return h
}

// WriteFile makes a .dada file with a header of 4096 bytes, and returns its name.
func WriteFile(t testing.TB, header string, data []byte) string {
	t.Helper()
	name := filepath.Join(t.TempDir(), "in.dada")
	padded := append([]byte(header), make([]byte, dada.DefaultHeaderSize-len(header))...)
	check.OK(t, os.WriteFile(name, append(padded, data...), 0o600))
	return name
}

// ReadFiles returns the names of the .dada files in dir, and their data joined.
func ReadFiles(t testing.TB, dir string) (names []string, data []byte) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	check.OK(t, err)
	var joined bytes.Buffer
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) == dada.GapsSuffix {
			continue
		}
		f, err := dada.Open(filepath.Join(dir, entry.Name()))
		check.OK(t, err)
		_, err = joined.ReadFrom(f)
		check.OK(t, errors.Join(err, f.Close()))
		names = append(names, entry.Name())
	}
	return names, joined.Bytes()
}

// Equal fails the test if got is not want, and says where they part.
func Equal(t testing.TB, got, want []byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	t.Fatalf("got %d bytes and want %d; they differ from byte %d", len(got), len(want), at)
}

// Tool returns the path of one of PSRDADA's programs, or skips the test.
func Tool(t testing.TB, name string) string {
	t.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		t.Skipf("PSRDADA's %s is not on PATH", name)
	}
	return path
}

// BuildWithLibrary compiles a C file against the libpsrdada that is installed
// beside dada_db, or skips the test.
func BuildWithLibrary(t testing.TB, source string) string {
	t.Helper()
	prefix := filepath.Dir(filepath.Dir(Tool(t, "dada_db")))
	if _, err := os.Stat(filepath.Join(prefix, "include", "ipcbuf.h")); err != nil {
		t.Skipf("PSRDADA's headers are not installed: %v", err)
	}
	program, lib := filepath.Join(t.TempDir(), "program"), filepath.Join(prefix, "lib")
	out, err := exec.CommandContext(t.Context(), "cc", "-O2", "-o", program, source,
		"-I", filepath.Join(prefix, "include"), "-L", lib, "-Wl,-rpath,"+lib, "-lpsrdada", "-lm").CombinedOutput()
	if err != nil {
		t.Fatalf("compiling %s: %v\n%s", source, err, out)
	}
	return program
}
