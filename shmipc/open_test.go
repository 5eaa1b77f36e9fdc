//go:build linux

package shmipc

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
)

func pathOf(cfg Config) string { return filepath.Join(cfg.Dir, filePrefix+testName) }

func openError(tb testing.TB, cfg Config) error {
	s, err := Open(tb.Context(), testName, cfg)
	if err == nil {
		check.OK(tb, s.Close())
	}
	return err
}

func TestNamesStayInTheDirectory(t *testing.T) {
	cfg := testConfig(t, small)
	for _, name := range []string{"", ".", "..", "../x", "a/b", "/x", "a\x00b", "a\n", "-x", "é", strings.Repeat("a", 201)} {
		_, err := Open(t.Context(), name, cfg)
		check.Is(t, err, fs.ErrInvalid)
		_, err = Inspect(cfg.Dir, name)
		check.Is(t, err, fs.ErrInvalid)
	}
}

func TestOnlyAPlainFileIsUsed(t *testing.T) {
	for name, plant := range map[string]func(target, path string) error{
		"symlink":   os.Symlink,
		"hard link": os.Link,
		"fifo":      func(_, path string) error { return unix.Mkfifo(path, 0o600) },
	} {
		cfg := testConfig(t, small)
		target := filepath.Join(cfg.Dir, "precious")
		check.OK(t, os.WriteFile(target, []byte("keep"), 0o600))
		check.OK(t, plant(target, pathOf(cfg)))
		if _, err := Inspect(cfg.Dir, testName); err == nil || openError(t, cfg) == nil {
			t.Errorf("a %s was accepted", name)
		}
		if got, _ := os.ReadFile(target); string(got) != "keep" {
			t.Errorf("through a %s, another file was changed", name)
		}
	}
}

func TestBadConfigNamesTheField(t *testing.T) {
	for field, cfg := range map[string]Config{
		"Align":       {Geometry: Geometry{Align: 48}},
		"Nodes":       {Geometry: Geometry{Nodes: -1}},
		"MaxBatch":    {Geometry: Geometry{Nodes: 4, MaxBatch: 5}},
		"Blocks":      {Geometry: Geometry{Blocks: 1 << 40}},
		"BlockSize":   {Geometry: Geometry{BlockSize: 1000}},
		"Mode":        {Mode: 0o400},
		"MaxHandlers": {MaxHandlers: -1},
	} {
		cfg.Dir = t.TempDir()
		check.Says(t, openError(t, cfg), "."+field+" is")
	}
}

func TestMode(t *testing.T) {
	for asked, want := range map[fs.FileMode]fs.FileMode{0: 0o600, 0o666: 0o666} {
		cfg := testConfig(t, small)
		check.OK(t, os.WriteFile(pathOf(cfg), nil, 0o640))
		cfg.Mode = asked
		mustOpen(t, cfg)
		if info, err := os.Stat(pathOf(cfg)); err != nil || info.Mode() != want {
			t.Errorf("Mode %v: %v, %v", asked, info.Mode(), err)
		}
	}
}

func TestPrivateServerRefusesAnotherUsersSegment(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("giving a file away needs root")
	}
	cfg := testConfig(t, small)
	open := cfg
	open.Mode = 0o666
	mustOpen(t, open)
	check.OK(t, os.Chown(pathOf(cfg), 65534, 65534))
	private := mustOpen(t, cfg)
	check.Is(t, private.Register(1, echo), fs.ErrPermission, "user 65534 made the segment")
	check.OK(t, mustOpen(t, open).Register(1, echo))
	mustEcho(t, private, 1)
}

func TestConcurrentOpenersShareOneSegment(t *testing.T) {
	cfg := testConfig(t, small)
	for round := range 30 {
		if round%2 == 1 {
			check.OK(t, os.WriteFile(pathOf(cfg), []byte("left behind"), 0o600))
		}
		segments := make([]*Segment, 6)
		var wg sync.WaitGroup
		for i := range segments {
			wg.Go(func() {
				// Some come and go meanwhile, and would remove it if they were last.
				err := openError(t, cfg)
				if err == nil {
					segments[i], err = Open(t.Context(), testName, cfg)
				}
				if err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		if t.Failed() {
			return
		}
		check.OK(t, segments[0].Register(1, echo))
		for _, s := range segments {
			mustEcho(t, s, 1)
		}
		for _, s := range segments {
			wg.Go(func() {
				if err := s.Close(); err != nil {
					t.Error(err)
				}
			})
		}
		wg.Wait()
		_, err := os.Stat(pathOf(cfg))
		check.Is(t, err, fs.ErrNotExist)
	}
}

func TestStaleSegmentIsMadeAnew(t *testing.T) {
	cfg := testConfig(t, small)
	spawn(t, role{Name: "server", Config: cfg}).ready().kill()
	if st, err := Inspect(cfg.Dir, testName); err != nil || !st.Stale || len(st.Services) != 0 || st.Owners[0].Alive {
		t.Errorf("after the kill: %+v, %v", st, err)
	}
	cfg.Geometry.Blocks *= 2
	if s := mustOpen(t, cfg); s.Geometry().Blocks != cfg.Geometry.Blocks || statusOf(t, s).Stale {
		t.Errorf("after reopening: %+v", statusOf(t, s))
	}
}

func TestMustExist(t *testing.T) {
	cfg := testConfig(t, small)
	joining := Config{Dir: cfg.Dir, MustExist: true}
	check.Is(t, openError(t, joining), fs.ErrNotExist)
	server := spawn(t, role{Name: "server", Config: cfg}).ready()
	check.OK(t, openError(t, joining))
	server.kill()
	check.Is(t, openError(t, joining), fs.ErrNotExist)
}

func TestLiveSegmentIsNeverReplaced(t *testing.T) {
	cfg := testConfig(t, Geometry{Members: 2, Blocks: 8})
	spawn(t, role{Name: "server", Config: cfg}).ready().stop()
	before, err := os.Stat(pathOf(cfg))
	check.OK(t, err)

	check.Says(t, openError(t, Config{Dir: cfg.Dir, Geometry: Geometry{Blocks: 9}}), "Geometry.Blocks 8")
	s := mustOpen(t, Config{Dir: cfg.Dir})
	check.Says(t, openError(t, cfg), "Geometry.Members")
	check.OK(t, s.Close())

	f, err := os.OpenFile(pathOf(cfg), os.O_RDWR, 0)
	check.OK(t, err)
	defer func() { check.OK(t, f.Close()) }()
	_, err = f.WriteAt(binary.LittleEndian.AppendUint32(nil, 1), 8)
	check.OK(t, err)
	check.Is(t, openError(t, cfg), errors.ErrUnsupported, "layout version 1")
	_, err = f.WriteAt([]byte("junk"), 0)
	check.OK(t, err)
	check.Is(t, openError(t, cfg), ErrCorrupt)

	if after, err := os.Stat(pathOf(cfg)); err != nil || !os.SameFile(before, after) || after.Size() != before.Size() {
		t.Errorf("the live file was replaced: %v", err)
	}
}

func init() {
	roles["small-directory"] = func(r role) error {
		if err := unix.Mount("none", r.Config.Dir, "tmpfs", 0, "size=1m"); err != nil {
			fmt.Println("can't mount:", err)
			return nil
		}
		_, err := Open(context.Background(), testName, r.Config)
		left, _ := os.ReadDir(r.Config.Dir)
		fmt.Println(errors.Is(err, syscall.ENOSPC), len(left), err)
		return nil
	}
}

func TestSmallDirectoryIsAnErrorThatGivesTheSize(t *testing.T) {
	got := spawn(t, role{Name: "small-directory", Config: testConfig(t, Geometry{})}, inNewPIDNamespace).line()
	if strings.HasPrefix(got, "can't mount") {
		t.Skip(got)
	}
	need := fmt.Sprintf("needs %d bytes", newLayout(Geometry{}.withDefaults()).at.End)
	if !strings.HasPrefix(got, "true 0 ") || !strings.Contains(got, need) {
		t.Errorf("ENOSPC, files left, error: %s", got)
	}
}

func TestCloseLeavesNothing(t *testing.T) {
	client, server := pair(t, small)
	mustEcho(t, client, 1)
	check.OK(t, errors.Join(client.Close(), server.Close()))
	dir := client.cfg.Dir
	if maps, err := os.ReadFile("/proc/self/maps"); err != nil || bytes.Contains(maps, []byte(dir)) {
		t.Errorf("a mapping is left (%v)", err)
	}
	fds, err := filepath.Glob("/proc/self/fd/*")
	check.OK(t, err)
	for _, fd := range fds {
		if target, _ := os.Readlink(fd); strings.HasPrefix(target, dir) {
			t.Errorf("%s is still open", target)
		}
	}
	_, err = Inspect(dir, testName)
	check.Is(t, err, fs.ErrNotExist)
}

func TestInspect(t *testing.T) {
	client, server := pair(t, small)
	stuck := newBlocker(t)
	check.OK(t, server.Register(7, stuck.handle))
	callAsync(t.Context(), client, 7, 3*small.BlockSize)
	receive(t, stuck.entered)
	pid := os.Getpid()
	want := Status{
		Name: testName, Path: pathOf(client.cfg), Version: 2, Bytes: int64(len(client.mem)), Geometry: small.withDefaults(),
		SlotsFree: 64, SlotsTotal: 64, NodesFree: 255, NodesTotal: 256, BlocksFree: 509, BlocksTotal: 512,
		Services: []ServiceStatus{{1, uint32(server.id), pid}, {7, uint32(server.id), pid}},
		Owners: []OwnerStatus{
			{ID: uint32(server.id), PID: pid, Alive: true, InService: 1},
			{ID: uint32(client.id), PID: pid, Alive: true, Nodes: 1, Blocks: 3},
		},
	}
	if diff := cmp.Diff(want, statusOf(t, client)); diff != "" {
		t.Error(diff)
	}
}
