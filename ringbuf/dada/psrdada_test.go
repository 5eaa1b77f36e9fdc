package dada_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

// startTool starts one of PSRDADA's programs, and returns a wait for its success.
func startTool(t *testing.T, name string, key ringbuf.Key, args ...string) (wait func()) {
	t.Helper()
	var output strings.Builder
	cmd := exec.CommandContext(ringtest.Context(t), ringtest.Tool(t, name), append([]string{"-k", key.String()}, args...)...)
	cmd.Stdout, cmd.Stderr = &output, &output
	check.OK(t, cmd.Start())
	return func() {
		t.Helper()
		if err := cmd.Wait(); err != nil {
			t.Fatalf("%s: %v\n%s", name, err, &output)
		}
	}
}

// In every mix, the files must equal those of PSRDADA's tools alone, header
// and all.
func TestRoundTripsWithPSRDADA(t *testing.T) {
	ringtest.Tool(t, "dada_db")
	// Small blocks pass fast enough for our side to take its semaphores ahead.
	for size, blockSize := range map[int]int{21*ringtest.BlockSize + 1234: ringtest.BlockSize, 9 * ringtest.BlockSize: ringtest.BlockSize, 2_000_001: 512} {
		data := ringtest.Data(1, size)
		in := ringtest.WriteFile(t, "HDR_VERSION 1.0\nHDR_SIZE 4096 # bytes\n"+start+"OBS_OFFSET 0\nRESOLUTION 1\n", data)
		var reference []byte
		for mix := range 8 {
			who := func(bit int) string { return []string{"C", "Go"}[mix>>bit&1] }
			t.Run(fmt.Sprintf("%d/creator=%s,writer=%s,reader=%s", size, who(0), who(1), who(2)), func(t *testing.T) {
				dir := roundTrip(t, in, blockSize, who(0) == "C", who(1) == "C", who(2) == "C")
				wantFiles(t, dir, data, name(0, 0))
				file, err := os.ReadFile(filepath.Join(dir, name(0, 0)))
				check.OK(t, err)
				if mix == 0 {
					reference = file
				}
				ringtest.Equal(t, file, reference)
			})
		}
	}
}

func roundTrip(t *testing.T, in string, blockSize int, cCreates, cWrites, cReads bool) (dir string) {
	ctx := ringtest.Context(t)
	key := ringtest.Key(t)
	dir = t.TempDir()
	if cCreates {
		startTool(t, "dada_db", key, "-b", strconv.Itoa(blockSize), "-n", "8")()
	} else {
		ring, err := ringbuf.Create(key, ringbuf.Config{BlockSize: blockSize, Blocks: 8})
		check.OK(t, err)
		check.OK(t, ring.Close())
	}
	ring, err := ringbuf.Attach(key)
	check.OK(t, err)
	ringtest.CloseLater(t, ring)
	var wait func()
	if cReads {
		wait = startTool(t, "dada_dbdisk", key, "-D", dir, "-s")
	} else {
		d := startDisk(t, ring, dada.DiskConfig{Dir: dir, Single: true})
		wait = func() { check.OK(t, d.Wait(ctx)) }
	}
	if cWrites {
		startTool(t, "dada_diskdb", key, "-f", in, "-s")()
	} else {
		check.OK(t, dada.LoadFiles(ctx, ring, []string{in}, dada.LoadConfig{}))
	}
	wait()
	if cCreates { // each side removes the other's ring
		check.OK(t, ringbuf.Destroy(key))
	} else {
		startTool(t, "dada_db", key, "-d")()
	}
	if _, err := ringbuf.Attach(key + 1); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the header ring remains: %v", err)
	}
	return dir
}

// One long-running reader of each kind takes more observations than the
// tables hold, from writers of both kinds.
func TestSplitsEqualDbdisks(t *testing.T) {
	ringtest.Tool(t, "dada_dbdisk")
	ctx, ring := ringtest.Context(t), ringtest.New(t, ringbuf.Config{BlockSize: ringtest.BlockSize, Blocks: 8, Readers: 2})
	ours, theirs := t.TempDir(), t.TempDir()
	d := startDisk(t, ring, dada.DiskConfig{Dir: ours})
	dbdisk := exec.CommandContext(ctx, "dada_dbdisk", "-k", ring.Key().String(), "-D", theirs)
	check.OK(t, dbdisk.Start())
	defer func() { _, _ = dbdisk.Process.Kill(), dbdisk.Wait() }()
	for i := range 10 {
		observe(t, ring, fmt.Sprintf("HDR_SIZE 4096\n%sOBS_OFFSET %d\nFILE_SIZE 500000 # planned\nRESOLUTION 6456\n", start, i*1e7), ringtest.Data(byte(i), 1200000))
	}
	// Once dada_dbdisk has got through the ring again, it has closed all those.
	observe(t, ring, "UTC_START last\n", make([]byte, 9*ringtest.BlockSize))
	check.OK(t, d.Shutdown(ctx))
	names, _ := ringtest.ReadFiles(t, ours)
	if len(names) != 31 {
		t.Fatalf("wrote %q", names)
	}
	for _, name := range names[:30] {
		got, err := os.ReadFile(filepath.Join(ours, name))
		check.OK(t, err)
		want, err := os.ReadFile(filepath.Join(theirs, name))
		check.OK(t, err)
		ringtest.Equal(t, got, want)
	}
}
