package dada_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

// TestMain doubles as a disk writer that is to be killed.
func TestMain(m *testing.M) {
	key, dir, isChild := strings.Cut(os.Getenv("DADA_TEST_WRITER"), " ")
	if !isChild {
		os.Exit(m.Run())
	}
	ring := check.Must(ringbuf.Attach(check.Must(ringbuf.ParseKey(key))))
	d := check.Must(dada.StartDiskWriter(context.Background(), ring, dada.DiskConfig{Dir: dir}))
	fmt.Println(d.Wait(context.Background()))
	os.Exit(1)
}

// Each writer is killed as soon as it has made a file, and so mostly within a
// block: the first of a file, or one that several files share.
func TestKilledWritersLeaveEachByteOnce(t *testing.T) {
	for _, fileSize := range []int{2 * killedBlock, 3 * killedBlock / 5} {
		check.Eventually(t, "a writer is killed within an observation", func() bool { return recordWithKills(t, fileSize) })
	}
}

const killedBlock = 2 << 20

// recordWithKills reports whether a kill came before the end.
func recordWithKills(t *testing.T, fileSize int) (interrupted bool) {
	ring, dir := ringtest.New(t, ringbuf.Config{BlockSize: killedBlock, Blocks: 12}), t.TempDir()
	data := ringtest.Data(1, 11*killedBlock+5)
	observe(t, ring, fmt.Sprint(start, "FILE_SIZE ", fileSize), data)
	for range 3 {
		files := check.Must(filepath.Glob(dir + "/*"))
		child := exec.CommandContext(ringtest.Context(t), os.Args[0])
		child.Env = append(os.Environ(), "DADA_TEST_WRITER="+ring.Key().String()+" "+dir)
		child.Stdout = os.Stdout
		check.OK(t, child.Start())
		check.Eventually(t, "the writer makes a file", func() bool {
			return len(check.Must(filepath.Glob(dir+"/*"))) > len(files) || check.Must(ring.Status()).UsedBlocks == 0
		})
		check.OK(t, child.Process.Kill())
		check.Says(t, child.Wait(), "killed")
		interrupted = interrupted || check.Must(ring.Status()).UsedBlocks > 0
	}
	check.OK(t, startDisk(t, ring, dada.DiskConfig{Dir: dir}).Shutdown(ringtest.Context(t)))
	_, got := ringtest.ReadFiles(t, dir)
	ringtest.Equal(t, got, data)
	return interrupted
}
