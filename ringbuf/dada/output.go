package dada

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// directAlign suits O_DIRECT on disks with sectors of 512 or 4096 bytes.
	directAlign = 4096
	bounceSize  = 4 << 20

	// Cached data is sent on to the disk in steps of this size, so that the
	// sync at the end of a file doesn't hold up the ring.
	writebackStep = 16 << 20

	fileMode = 0o644
)

// syncFile is replaced by tests, which have no other way to see a sync.
var syncFile = (*os.File).Sync

// An output is a .dada file being written.
type output struct {
	name     string
	file     *os.File
	direct   *os.File // the same file with O_DIRECT, if that was asked for
	gaps     *os.File // its list of gaps, once it has any
	length   int64
	dataFrom int64
	sent     int64 // write-back has begun up to here
}

func createOutput(name string, header []byte, direct bool) (*output, error) {
	f, err := createAlone(name)
	if errors.Is(err, fs.ErrExist) {
		return nil, fmt.Errorf("%w; move it away or choose another directory, since no file is overwritten", err)
	} else if err != nil {
		return nil, err
	}
	// Only a hint, for isBeingWritten: some file systems have no locks.
	_ = unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	o := &output{name: name, file: f, dataFrom: int64(len(header))}
	if err = o.put(f, header); err == nil && direct {
		if o.direct, err = os.OpenFile(name, os.O_WRONLY|unix.O_DIRECT, 0); errors.Is(err, unix.EINVAL) {
			err = fmt.Errorf("%w: its file system has no O_DIRECT", err)
		}
	}
	if err != nil {
		return nil, errors.Join(err, o.close(), os.Remove(name))
	}
	return o, nil
}

// createAlone makes a new file, unless another's list of gaps would describe it.
func createAlone(name string) (*os.File, error) {
	if _, err := os.Lstat(name + GapsSuffix); err == nil {
		return nil, &fs.PathError{Op: "create", Path: name + GapsSuffix, Err: unix.EEXIST}
	}
	return os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, fileMode)
}

func (o *output) data() int64 { return o.length - o.dataFrom }

func (o *output) put(f *os.File, p []byte) error {
	n, err := f.WriteAt(p, o.length)
	o.length += int64(n)
	return err
}

// write appends p. With O_DIRECT only whole pages of the file can bypass the
// cache, so the ragged ends of p go through it: nothing is held back here
// after its block has been released.
func (o *output) write(p, bounce []byte) error {
	if o.direct == nil {
		if o.length-o.sent >= writebackStep {
			// Only a hint: the sync in close reports any failure.
			_ = unix.SyncFileRange(int(o.file.Fd()), o.sent, o.length-o.sent, unix.SYNC_FILE_RANGE_WRITE)
			o.sent = o.length
		}
		return o.put(o.file, p)
	}
	head := min(len(p), int(-o.length&(directAlign-1)))
	if err := o.put(o.file, p[:head]); err != nil {
		return err
	}
	for p = p[head:]; len(p) >= directAlign; {
		pages := p[:len(p)&^(directAlign-1)]
		if uintptr(unsafe.Pointer(&p[0]))%directAlign != 0 {
			pages = bounce[:copy(bounce, pages)]
		}
		if err := o.put(o.direct, pages); err != nil {
			return err
		}
		p = p[len(pages):]
	}
	return o.put(o.file, p)
}

// close returns once the file, its gaps and their names are on disk.
func (o *output) close() error {
	err := errors.Join(syncFile(o.file), o.file.Close())
	if o.direct != nil {
		err = errors.Join(err, o.direct.Close())
	}
	if o.gaps != nil {
		err = errors.Join(err, syncFile(o.gaps), o.gaps.Close())
	}
	return errors.Join(err, syncDir(filepath.Dir(o.name)))
}

func syncDir(name string) error {
	dir, err := os.Open(name)
	if err != nil {
		return err
	}
	err = syncFile(dir)
	if errors.Is(err, unix.EINVAL) { // this file system has nothing to sync
		err = nil
	}
	return errors.Join(err, dir.Close())
}
