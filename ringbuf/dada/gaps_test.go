package dada_test

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

// observeWithGaps writes an observation in which the given parts are filler.
func observeWithGaps(t *testing.T, ring *ringbuf.Ring, header string, data []byte, gaps ...ringbuf.Gap) {
	t.Helper()
	in := ringtest.WriteFile(t, header, data)
	var list []byte
	for _, g := range gaps {
		list = fmt.Appendf(list, "%d %d\r\n", g.Offset, g.Length)
	}
	check.OK(t, os.WriteFile(in+dada.GapsSuffix, list, 0o600))
	check.OK(t, dada.LoadFiles(ringtest.Context(t), ring, []string{in}, dada.LoadConfig{}))
}

func wantGaps(t *testing.T, name string, want ...ringbuf.Gap) {
	t.Helper()
	f := check.Must(dada.Open(name))
	defer f.Close()
	if got := check.Must(f.Gaps()); !slices.Equal(got, want) {
		t.Errorf("%s has the gaps %v, want %v", name, got, want)
	}
}

func gap(offset, length int64) ringbuf.Gap { return ringbuf.Gap{Offset: offset, Length: length} }

func TestGapsAreListedBesideEachFile(t *testing.T) {
	ring, dir := ringtest.New(t, small), t.TempDir()
	w := lockWriter(t, ring)
	begin(t, w, start+"FILE_SIZE 2500", nil)
	stream := w.Data().Stream(ringtest.Context(t))
	for i, length := range []int{10, 20, 870, 1700, 3400} {
		stream.SetFiller(i%2 == 1)
		check.Must(stream.Write(make([]byte, length)))
	}
	check.OK(t, errors.Join(stream.Close(), w.Close())) // the gaps outlast their writer
	d := startDisk(t, ring, dada.DiskConfig{Dir: dir, Single: true})
	check.OK(t, d.Wait(ringtest.Context(t)))
	wantGaps(t, filepath.Join(dir, name(0, 0)), gap(10, 20), gap(900, 1600))
	wantGaps(t, filepath.Join(dir, name(2500, 0)), gap(0, 100))
	_, err := os.Stat(filepath.Join(dir, name(5000, 0)+dada.GapsSuffix))
	check.Is(t, err, fs.ErrNotExist)
	if d.Stats().GapBytes != 1720 {
		t.Errorf("counted %+v", d.Stats())
	}

	again := t.TempDir()
	check.OK(t, dada.LoadFiles(ringtest.Context(t), ring, check.Must(filepath.Glob(dir+"/*.dada")), dada.LoadConfig{}))
	check.OK(t, startDisk(t, ring, dada.DiskConfig{Dir: again, Single: true}).Wait(ringtest.Context(t)))
	wantGaps(t, filepath.Join(again, name(0, 0)), gap(10, 20), gap(900, 1700))
}

func TestResumesAfterATornBlock(t *testing.T) {
	data := ringtest.Data(1, 2500)
	record := func(t *testing.T, dir string) error {
		ring := ringtest.New(t, small)
		observeWithGaps(t, ring, start, data, gap(100, 50), gap(2000, 1))
		return startDisk(t, ring, dada.DiskConfig{Dir: dir, Single: true}).Wait(ringtest.Context(t))
	}
	for _, left := range []int64{0, 30, 4096, 4097, 4096 + 999} {
		dir := t.TempDir()
		file := filepath.Join(dir, name(0, 0))
		check.OK(t, errors.Join(record(t, dir), os.Truncate(file, left)))
		check.OK(t, record(t, dir))
		wantFiles(t, dir, data, name(0, 0))
		wantGaps(t, file, gap(100, 50), gap(2000, 1))
	}
	for what, spoil := range map[string]func(file []byte) []byte{
		"other data":          func(file []byte) []byte { return append(file[:4096+10], ^data[10]) },
		"another header":      func(file []byte) []byte { return append([]byte("FREQ 1\n"), append(file[:4089:4089], data[:10]...)...) },
		"more than the block": func(file []byte) []byte { return file[:4096+1001] },
		"not a .dada file":    func([]byte) []byte { return []byte("notes") },
	} {
		dir := t.TempDir()
		file := filepath.Join(dir, name(0, 0))
		check.OK(t, record(t, dir))
		content := spoil(check.Must(os.ReadFile(file)))
		check.OK(t, os.WriteFile(file, content, 0o600))
		check.Is(t, record(t, dir), fs.ErrExist)
		if !bytes.Equal(check.Must(os.ReadFile(file)), content) {
			t.Errorf("a file with %s was changed", what)
		}
	}
}

func TestTornBlockLeavesTheFilesThatItSpans(t *testing.T) {
	const header = start + "FILE_SIZE 1300"
	ctx, data := ringtest.Context(t), ringtest.Data(1, 1900)
	ring, dir := ringtest.New(t, small), t.TempDir()
	observe(t, ring, header, data[:1500]) // the files as a writer killed in the second block leaves them
	check.OK(t, startDisk(t, ring, dada.DiskConfig{Dir: dir, Single: true}).Wait(ctx))

	observe(t, ring, header, data)
	r := check.Must(dada.LockReader(ctx, ring))
	check.Must(r.ReadHeader(ctx))
	check.Must(r.Data().Next(ctx))
	check.OK(t, errors.Join(r.Data().Release(), r.Close()))
	check.OK(t, startDisk(t, ring, dada.DiskConfig{Dir: dir, Single: true}).Wait(ctx))
	wantFiles(t, dir, data, name(0, 0), name(1000, 0))
}

func FuzzGaps(f *testing.F) {
	f.Add("# title\n0 10\n10 5\n90 20\n")
	f.Add("5 5\n0 1")
	file := ringtest.WriteFile(f, start, make([]byte, 100))
	f.Fuzz(func(t *testing.T, list string) {
		check.OK(t, os.WriteFile(file+dada.GapsSuffix, []byte(list), 0o600))
		opened := check.Must(dada.Open(file))
		defer opened.Close()
		gaps, _ := opened.Gaps()
		end := int64(-1)
		for _, g := range gaps {
			if g.Offset <= end || g.Length <= 0 || g.End() > 100 {
				t.Fatalf("%q gave %v", list, gaps)
			}
			end = g.End()
		}
	})
}
