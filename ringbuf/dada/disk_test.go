package dada_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/testkit/check"
	"github.com/goverbs/goverbs/internal/testkit/ringtest"
	"github.com/goverbs/goverbs/ringbuf"
	"github.com/goverbs/goverbs/ringbuf/dada"
)

const start = "UTC_START 2024-05-06-07:08:09\n"

var small = ringbuf.Config{BlockSize: 1000, Blocks: 8}

func name(offset, number int) string {
	return fmt.Sprintf("2024-05-06-07:08:09_%016d.%06d.dada", offset, number)
}

func lockWriter(t *testing.T, ring *ringbuf.Ring) *dada.Writer {
	t.Helper()
	w, err := dada.LockWriter(ringtest.Context(t), ring)
	check.OK(t, err)
	ringtest.CloseLater(t, w)
	return w
}

// begin writes a header and data, and leaves the transfer open.
func begin(t *testing.T, w *dada.Writer, header string, data []byte) io.WriteCloser {
	t.Helper()
	ctx := ringtest.Context(t)
	check.OK(t, w.WriteHeader(ctx, ringtest.Header(t, header)))
	stream := w.Data().Stream(ctx)
	_, err := stream.Write(data)
	check.OK(t, err)
	return stream
}

func observe(t *testing.T, ring *ringbuf.Ring, header string, data []byte) {
	t.Helper()
	w := lockWriter(t, ring)
	check.OK(t, errors.Join(begin(t, w, header, data).Close(), w.Close()))
}

func startDisk(t *testing.T, ring *ringbuf.Ring, cfg dada.DiskConfig) *dada.DiskWriter {
	t.Helper()
	d, err := dada.StartDiskWriter(ringtest.Context(t), ring, cfg)
	check.OK(t, err)
	t.Cleanup(func() { _ = d.Close() }) // each test checks how it ended
	return d
}

func wantFiles(t *testing.T, dir string, data []byte, names ...string) {
	t.Helper()
	gotNames, got := ringtest.ReadFiles(t, dir)
	if !slices.Equal(gotNames, names) {
		t.Errorf("got files %q, want %q", gotNames, names)
	}
	ringtest.Equal(t, got, data)
}

func TestNamesAndSplits(t *testing.T) {
	for title, c := range map[string]struct {
		header string
		size   int
		names  []string
	}{
		"no keys":                 {"A 1", 2500, []string{"UNKNOWN_0000000000000000.000000.dada"}},
		"no data":                 {start, 0, nil},
		"no empty last file":      {start + "FILE_SIZE 2000", 4000, []string{name(0, 0), name(2000, 0)}},
		"files within a block":    {start + "FILE_SIZE 300\nOBS_OFFSET 6400000000", 700, []string{name(64e8, 0), name(64e8+300, 0), name(64e8+600, 0)}},
		"ten seconds":             {start + "BYTES_PER_SECOND 1.5e2\nFILE_SIZE unset", 2000, []string{name(0, 0), name(1500, 0)}},
		"resolution":              {start + "FILE_SIZE 500000\nRESOLUTION 6456", 600000, []string{name(0, 0), name(497112, 0)}},
		"resolution above size":   {start + "FILE_SIZE 10\nRESOLUTION 900", 1000, []string{name(0, 0), name(900, 0)}},
		"large header":            {start + "HDR_SIZE 8192\n" + strings.Repeat("# filler\n", 600), 10, []string{name(0, 0)}},
		"header that is outgrown": {start + "HDR_SIZE 48", 10, []string{name(0, 0)}},
		"path in the name":        {"UTC_START ../../x\x1b", 10, []string{"_._.._x__0000000000000000.000000.dada"}},
	} {
		t.Run(title, func(t *testing.T) {
			ring := ringtest.New(t, ringbuf.Config{BlockSize: 1000, HeaderSize: 8192})
			dir := t.TempDir()
			data := ringtest.Data(1, c.size)
			d := startDisk(t, ring, dada.DiskConfig{Dir: dir, Single: true})
			observe(t, ring, c.header, data)
			check.OK(t, d.Wait(ringtest.Context(t)))
			wantFiles(t, dir, data, c.names...)
			if want := (dada.DiskStats{Bytes: int64(c.size), Files: int64(len(c.names)), Observations: 1}); d.Stats() != want {
				t.Errorf("counted %+v, want %+v", d.Stats(), want)
			}
		})
	}
}

func TestDirectIO(t *testing.T) {
	ring, dir := ringtest.New(t, ringbuf.Config{BlockSize: ringtest.BlockSize, Blocks: 8}), t.TempDir()
	data := ringtest.Data(1, 5*ringtest.BlockSize+77)
	observe(t, ring, start+"FILE_SIZE 1000001", data)
	err := startDisk(t, ring, dada.DiskConfig{Dir: dir, Single: true, Direct: true}).Wait(ringtest.Context(t))
	if errors.Is(err, unix.EINVAL) && strings.Contains(err.Error(), "has no O_DIRECT") {
		t.Skip(err)
	}
	check.OK(t, err)
	wantFiles(t, dir, data, name(0, 0), name(1000001, 0), name(2000002, 0))
}

func TestNeverOverwrites(t *testing.T) {
	ctx := ringtest.Context(t)
	ring := ringtest.New(t, small)
	dir := t.TempDir()
	data := ringtest.Data(1, 300)
	d := startDisk(t, ring, dada.DiskConfig{Dir: dir})
	observe(t, ring, start, data[:100])
	observe(t, ring, start, data[100:200])
	check.OK(t, d.Shutdown(ctx))

	observe(t, ring, start, data[200:])
	if err := startDisk(t, ring, dada.DiskConfig{Dir: dir}).Wait(ctx); !errors.Is(err, fs.ErrExist) {
		t.Errorf("got %v", err)
	}
	wantFiles(t, dir, data[:200], name(0, 0), name(0, 1))
	elsewhere := t.TempDir()
	check.OK(t, startDisk(t, ring, dada.DiskConfig{Dir: elsewhere, Single: true}).Wait(ctx))
	wantFiles(t, elsewhere, data[200:], name(0, 0))
}

func TestStoppedWriterFlushesAndSuccessorResumes(t *testing.T) {
	ctx := ringtest.Context(t)
	ring := ringtest.New(t, small)
	dir := t.TempDir()
	data := ringtest.Data(1, 5500)
	w := lockWriter(t, ring)
	stream := begin(t, w, start+"OBS_OFFSET 50", nil)
	check.OK(t, startDisk(t, ring, dada.DiskConfig{Dir: dir}).Close()) // before any data

	_, err := stream.Write(data[:3000])
	check.OK(t, errors.Join(err, startDisk(t, ring, dada.DiskConfig{Dir: dir}).Shutdown(ctx)))
	wantFiles(t, dir, data[:3000], name(50, 0))

	_, err = stream.Write(data[3000:])
	check.OK(t, errors.Join(err, stream.Close(), startDisk(t, ring, dada.DiskConfig{Dir: dir, Single: true}).Wait(ctx)))
	wantFiles(t, dir, data, name(50, 0), name(3050, 0))
}

// A limit on the size of files makes a write fail halfway, as a full disk does.
func TestFullDiskKeepsUnwrittenBlocks(t *testing.T) {
	const block = 1 << 20 // large, so that the limit spares the test's own logs
	ctx := ringtest.Context(t)
	ring := ringtest.New(t, ringbuf.Config{BlockSize: block, Blocks: 8})
	dir := t.TempDir()
	data := ringtest.Data(1, 5*block+500)
	observe(t, ring, start, data)

	signal.Ignore(unix.SIGXFSZ)
	var limit unix.Rlimit
	check.OK(t, unix.Getrlimit(unix.RLIMIT_FSIZE, &limit))
	check.OK(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: 2*block + block/2, Max: limit.Max}))
	err := startDisk(t, ring, dada.DiskConfig{Dir: dir}).Wait(ctx)
	check.OK(t, unix.Setrlimit(unix.RLIMIT_FSIZE, &limit))
	if !errors.Is(err, unix.EFBIG) {
		t.Fatalf("got %v", err)
	}
	wantFiles(t, dir, data[:2*block], name(0, 0))

	check.OK(t, startDisk(t, ring, dada.DiskConfig{Dir: dir, Single: true}).Wait(ctx))
	wantFiles(t, dir, data, name(0, 0), name(2*block, 0))
}

func TestAbandonedObservationIsEnded(t *testing.T) {
	for title, left := range map[string]int{"header only": 0, "two blocks": 2000} {
		t.Run(title, func(t *testing.T) {
			ring := ringtest.New(t, small)
			dir := t.TempDir()
			data := ringtest.Data(1, left+500)
			w := lockWriter(t, ring)
			begin(t, w, start, data[:left])
			check.OK(t, w.Close())
			observe(t, ring, start+"OBS_OFFSET 9000", data[left:])
			check.OK(t, startDisk(t, ring, dada.DiskConfig{Dir: dir}).Shutdown(ringtest.Context(t)))
			wantFiles(t, dir, data, []string{name(0, 0), name(9000, 0)}[1-min(left, 1):]...)
		})
	}
}

func TestEndedHeaderTransfersDoNotStopTheReader(t *testing.T) {
	ctx := ringtest.Context(t)
	ring := ringtest.New(t, small)
	dir := t.TempDir()
	data := ringtest.Data(1, 30)
	headers, err := ring.Headers().LockWriter(ctx)
	check.OK(t, err)
	ringtest.CloseLater(t, headers)
	w, err := ring.LockWriter(ctx)
	check.OK(t, err)
	ringtest.CloseLater(t, w)
	for i, size := range []int{100, 4096, 100} { // 4096 takes a further, empty block
		header := fmt.Appendf(nil, "%sOBS_OFFSET %d\n", start, i)
		for w, content := range map[*ringbuf.Writer][]byte{headers: append(header, make([]byte, size-len(header))...), w: data[10*i:][:10]} {
			stream := w.Stream(ctx)
			_, err := stream.Write(content)
			check.OK(t, errors.Join(err, stream.Close()))
		}
	}
	check.OK(t, startDisk(t, ring, dada.DiskConfig{Dir: dir}).Shutdown(ctx))
	wantFiles(t, dir, data, name(0, 0), name(1, 0), name(2, 0))
}

func TestLoadFiles(t *testing.T) {
	data := ringtest.Data(1, 6000)
	file := func(offset, planned, from, to int) string {
		return ringtest.WriteFile(t, fmt.Sprintf("%sOBS_OFFSET %d\nFILE_SIZE %d\n", start, offset, planned), data[from:to])
	}
	for title, c := range map[string]struct {
		files   []string
		size    int
		offsets []int
	}{
		"short last file":        {[]string{file(0, 2500, 0, 2500), file(2500, 2500, 2500, 3000)}, 3000, []int{0}},
		"a gap":                  {[]string{file(0, 2500, 0, 2500), file(7000, 2500, 2500, 3000)}, 3000, []int{0, 7000}},
		"overshooting file":      {[]string{file(0, 2500, 0, 3000), file(3000, 2500, 3000, 4000)}, 4000, []int{0}},
		"beyond FILE_SIZE":       {[]string{file(0, 2500, 0, 3000)}, 3000, []int{0}},
		"another FREQ":           {[]string{file(0, 2500, 0, 2500), ringtest.WriteFile(t, start+"OBS_OFFSET 2500\nFREQ 800", data[2500:3000])}, 3000, []int{0, 2500}},
		"stored with odd values": {[]string{ringtest.WriteFile(t, start+"HDR_SIZE 4096 B\nFILE_SIZE 1 KB\nRESOLUTION 4 KB\nFREQ 1,4", data)}, 6000, []int{0}},
	} {
		t.Run(title, func(t *testing.T) {
			ctx := ringtest.Context(t)
			ring := ringtest.New(t, small)
			dir := t.TempDir()
			var sent, total int64
			check.OK(t, dada.LoadFiles(ctx, ring, c.files, dada.LoadConfig{Progress: func(s, t int64) { sent, total = s, t }}))
			if sent != int64(c.size) || total != sent {
				t.Errorf("progress ended at %d of %d", sent, total)
			}
			check.OK(t, startDisk(t, ring, dada.DiskConfig{Dir: dir}).Shutdown(ctx))
			var names []string
			for _, offset := range c.offsets {
				names = append(names, name(offset, 0))
			}
			wantFiles(t, dir, data[:c.size], names...)
		})
	}
}

func TestLoadChecksEveryFileFirst(t *testing.T) {
	ring, good := ringtest.New(t, small), ringtest.WriteFile(t, start, []byte("data"))
	tooLong := filepath.Join(t.TempDir(), "long.dada")
	check.OK(t, os.WriteFile(tooLong, marshal(t, ringtest.Header(t, start+strings.Repeat("# filler\n", 600))), 0o600))
	for bad, want := range map[string]string{
		writeTemp(t, start): "cut short",
		t.TempDir():         "not a regular file",
		tooLong:             "larger header blocks",
		ringtest.WriteFile(t, "OBS_OFFSET -1", nil): "negative",
	} {
		if err := dada.LoadFiles(t.Context(), ring, []string{good, bad}, dada.LoadConfig{}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	if s, err := ring.Headers().Status(); err != nil || s.Writer.Written != 0 {
		t.Errorf("something was sent: %+v, %v", s, err)
	}
}

func TestStoppedLoadEndsItsTransfer(t *testing.T) {
	ring := ringtest.New(t, small)
	dir := t.TempDir()
	data := ringtest.Data(1, 6000)
	ctx, stop := context.WithCancel(t.Context())
	err := dada.LoadFiles(ctx, ring, []string{ringtest.WriteFile(t, start, data)}, dada.LoadConfig{Progress: func(int64, int64) { stop() }})
	if !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	check.OK(t, startDisk(t, ring, dada.DiskConfig{Dir: dir, Single: true}).Wait(ringtest.Context(t)))
	wantFiles(t, dir, data[:1000], name(0, 0))
}
