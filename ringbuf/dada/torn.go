package dada

import (
	"bytes"
	"errors"
	"io"
	"log/slog"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// A tornFile holds a part of a block that a killed writer never released.
type tornFile struct {
	name       string
	headerSize int64
	keep       int64 // bytes of data from before the block
	complete   bool  // it goes on to the end of the block
}

// discardTorn takes the block that this writer begins with out of the files
// where a killed writer left it. It removes only bytes that equal the block's,
// under the same header, so it can lose nothing.
func (d *DiskWriter) discardTorn(block []byte) error {
	entries, err := os.ReadDir(d.cfg.Dir)
	if err != nil {
		return err
	}
	var torn []tornFile
	for _, entry := range entries {
		offset, number, ok := d.plan.parseName(entry.Name())
		if !ok || !entry.Type().IsRegular() || offset >= d.plan.offset+int64(len(block)) {
			continue
		}
		t, isTorn := d.examine(filepath.Join(d.cfg.Dir, entry.Name()), offset-d.plan.offset, block)
		if !isTorn {
			continue
		}
		if t.complete && len(d.reader.data.Repairs()) == 0 {
			return nil // nobody was killed: this is an earlier copy of the observation
		}
		if offset == d.plan.offset {
			d.firstNumber = number
		}
		torn = append(torn, t)
	}
	for _, t := range torn {
		slog.Warn("taking a torn block out of a file, to write it again", "file", t.name)
		if err := cutOutput(t.name, t.headerSize, t.keep); err != nil {
			return err
		}
	}
	return nil
}

// examine reports whether a file, whose data starts so many bytes after the
// block does, ends in a part of the block. One that can't be read does not.
func (d *DiskWriter) examine(name string, start int64, block []byte) (tornFile, bool) {
	t := tornFile{name: name, keep: max(-start, 0)}
	f, err := Open(name)
	if err != nil {
		return t, start >= 0 && d.hasTornHeader(name)
	}
	defer f.Close()
	end := start + f.Size()
	if end > int64(len(block)) || start < 0 && end <= 0 || !sameObservation(f.Header, d.header) || isBeingWritten(f.file) {
		return t, false
	}
	t.headerSize = f.headerSize
	t.complete = end == int64(len(block))
	tail := io.NewSectionReader(f, t.keep, f.Size()-t.keep)
	buffer := make([]byte, 1<<20)
	for want := block[max(start, 0):end]; len(want) > 0; {
		n, err := io.ReadFull(tail, buffer[:min(len(buffer), len(want))])
		if err != nil || !bytes.Equal(buffer[:n], want[:n]) {
			return t, false
		}
		want = want[n:]
	}
	return t, true
}

// hasTornHeader reports whether a file holds only the start of our header.
func (d *DiskWriter) hasTornHeader(name string) bool {
	header, err := d.fileHeader(0)
	if err != nil {
		return false
	}
	f, err := os.Open(name)
	if err != nil {
		return false
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(f, int64(len(header))))
	return err == nil && len(text) < len(header) && bytes.HasPrefix(header, text) && !isBeingWritten(f)
}

// isBeingWritten reports whether a live DiskWriter has the file.
func isBeingWritten(f *os.File) bool {
	return errors.Is(unix.Flock(int(f.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
}

// cutOutput shortens a file and its list of gaps to so much data. With none,
// it removes them.
func cutOutput(name string, headerSize, keep int64) error {
	if keep == 0 {
		return errors.Join(os.Remove(name), trimGaps(name, 0))
	}
	return errors.Join(os.Truncate(name, headerSize+keep), trimGaps(name, keep))
}
