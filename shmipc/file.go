//go:build linux

package shmipc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Liveness rests on open-file-description locks on bytes of the segment's file.
// The kernel drops them when their holder ends, keeps them while it is stopped,
// and knows nothing of pids or namespaces. Every layout version keeps the first
// two rules, so that none takes another's live segment for stale.
const (
	// useLock is shared by all who use the file, and held alone to format or
	// remove it.
	useLock = 0
	// From memberLocks on, a lock means a live member: the byte is its id.
	memberLocks = 1
	// From serviceLocks on, a lock is the registration of an rpc id.
	serviceLocks = 1 << 32
)

var errNotInUse = fmt.Errorf("no process has it open: %w", fs.ErrNotExist)

type segmentFile struct{ *os.File }

func openSegmentFile(path string, flags int) (segmentFile, error) {
	// O_NONBLOCK keeps a FIFO of this name from hanging us.
	f, err := os.OpenFile(path, flags|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0o600)
	if errors.Is(err, fs.ErrPermission) {
		return segmentFile{}, fmt.Errorf("%w (its creator can admit other users with Config.Mode)", err)
	}
	if err != nil {
		return segmentFile{}, err
	}
	file := segmentFile{f}
	st, err := file.stat()
	if err == nil && (st.Mode&unix.S_IFMT != unix.S_IFREG || st.Nlink > 1) {
		err = fmt.Errorf("%s is not a regular file with a single name", path)
	}
	if err != nil {
		return segmentFile{}, errors.Join(err, f.Close())
	}
	return file, nil
}

func (f segmentFile) stat() (st unix.Stat_t, err error) {
	err = os.NewSyscallError("fstat", unix.Fstat(int(f.Fd()), &st))
	return st, err
}

// lock sets or clears a lock on one byte, and reports false if another has it.
func (f segmentFile) lock(kind int16, offset int64) (bool, error) {
	err := unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: kind, Start: offset, Len: 1})
	if errors.Is(err, unix.EAGAIN) || errors.Is(err, unix.EACCES) {
		return false, nil
	}
	return err == nil, os.NewSyscallError("locking the segment's file", err)
}

func (f segmentFile) unlock(offset, length int64) error {
	return os.NewSyscallError("unlocking the segment's file",
		unix.FcntlFlock(f.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_UNLCK, Start: offset, Len: length}))
}

// toEnd as a length covers every byte from the offset on.
const toEnd = 0

// held reports whether another holds a lock in the range. In doubt, one does.
func (f segmentFile) held(offset, length int64) bool {
	probe := unix.Flock_t{Type: unix.F_WRLCK, Start: offset, Len: length}
	return unix.FcntlFlock(f.Fd(), unix.F_OFD_GETLK, &probe) != nil || probe.Type != unix.F_UNLCK
}

// named reports whether the file's path still leads to it.
func (f segmentFile) named() bool {
	mine, err := f.Stat()
	if err != nil {
		return false
	}
	there, err := os.Lstat(f.Name())
	return err == nil && os.SameFile(mine, there)
}

func (f segmentFile) readLayout() (layout, error) {
	raw := make([]byte, headerSize)
	n, err := f.ReadAt(raw, 0)
	if err != nil && !errors.Is(err, io.EOF) {
		return layout{}, err
	}
	st, err := f.stat()
	if err != nil {
		return layout{}, err
	}
	return parseHeader(raw[:n], st.Size)
}

// errRace means that another process is creating or removing the file.
var errRace = errors.New("another process is creating or removing it")

// attach returns a formatted file with useLock shared.
func attach(ctx context.Context, path string, cfg Config) (segmentFile, layout, error) {
	flags := os.O_RDWR
	for {
		f, err := openSegmentFile(path, flags)
		// O_CREAT alone won't do: fs.protected_regular refuses it on another
		// user's file in /dev/shm, whatever the mode.
		if errors.Is(err, fs.ErrNotExist) && !cfg.MustExist {
			f, err = openSegmentFile(path, flags|os.O_CREATE|os.O_EXCL)
		}
		switch {
		case err == nil:
			var l layout
			if l, err = f.adopt(cfg); err == nil {
				return f, l, nil
			}
			_ = f.close() // the error in hand says more
		case errors.Is(err, fs.ErrExist):
			err = errRace
		}
		if !errors.Is(err, errRace) {
			return segmentFile{}, layout{}, err
		}
		select {
		case <-ctx.Done():
			return segmentFile{}, layout{}, fmt.Errorf("%w: %w", err, ctx.Err())
		case <-time.After(rand.N(2 * time.Millisecond)):
		}
	}
}

func (f segmentFile) adopt(cfg Config) (layout, error) {
	if cfg.MustExist && !f.held(memberLocks, toEnd) {
		return layout{}, errNotInUse
	}
	alone, err := f.lock(unix.F_WRLCK, useLock)
	if err != nil {
		return layout{}, err
	}
	if alone {
		if !f.named() || cfg.MustExist {
			return layout{}, errRace
		}
		if err := f.format(cfg); err != nil {
			return layout{}, err
		}
	}
	// Going from exclusive to shared leaves no gap.
	if shared, err := f.lock(unix.F_RDLCK, useLock); !shared || !f.named() {
		return layout{}, cmp.Or(err, errRace)
	}
	l, err := f.readLayout()
	if err == nil {
		err = l.size.covers(cfg.Geometry)
	}
	if err != nil && !alone && !f.held(memberLocks, toEnd) {
		return layout{}, errRace // only openers like us hold it, so one of us will get it alone
	}
	return l, err
}

// checkCreator keeps a server that means to be private out of a segment whose
// name another user took first, and who could read every call.
func (f segmentFile) checkCreator(mode fs.FileMode) error {
	st, err := f.stat()
	trusted := st.Uid == 0 || int(st.Uid) == os.Geteuid()
	if err != nil || trusted || mode&0o077 != 0 {
		return err
	}
	return fmt.Errorf("user %d made the segment, and could read every call; to serve there, set a Config.Mode that admits other users: %w",
		st.Uid, fs.ErrPermission)
}

// format makes an empty segment of a file that nobody else uses.
func (f segmentFile) format(cfg Config) error {
	st, err := f.stat()
	if err != nil {
		return err
	}
	mode := cmp.Or(cfg.Mode, 0o600)
	mine := int(st.Uid) == os.Geteuid()
	if st.Size != 0 || !mine {
		// A new file is best: others may still have the old one open.
		err := os.Remove(f.Name())
		if err == nil {
			return errRace
		}
		if !mine && fs.FileMode(st.Mode).Perm()&^mode != 0 {
			return fmt.Errorf("user %d left it behind with mode %#o, which is more open than Config.Mode: %w", st.Uid, st.Mode&0o777, err)
		}
		if err := f.Truncate(0); err != nil {
			return err
		}
	}
	if mine {
		if err := f.Chmod(mode); err != nil {
			return err
		}
	}
	l := newLayout(cfg.Geometry.withDefaults())
	if err := f.allocate(int64(l.at.End)); err != nil {
		return err
	}
	step(stepSized)
	_, err = f.WriteAt(l.header(), 0)
	step(stepFormatted)
	return err
}

// allocate claims every page now, since a tmpfs that fills up later answers a
// store with SIGBUS.
func (f segmentFile) allocate(size int64) error {
	// A signal undoes a whole fallocate on tmpfs, so each is kept short.
	const piece = 4 << 20
	var dir unix.Statfs_t
	err := unix.Fstatfs(int(f.Fd()), &dir)
	free := int64(dir.Bavail) * dir.Bsize
	if err == nil && dir.Blocks != 0 && free < size {
		err = unix.ENOSPC
	}
	for done := int64(0); done < size && err == nil; {
		if err = unix.Fallocate(int(f.Fd()), 0, done, min(piece, size-done)); errors.Is(err, unix.EINTR) {
			err = nil
			continue
		}
		done += piece
	}
	if err != nil {
		return fmt.Errorf("it needs %d bytes in %s, which has %d free; enlarge that (docker run --shm-size), "+
			"choose another Config.Dir or lower Geometry.Blocks: %w", size, filepath.Dir(f.Name()), free, err)
	}
	return nil
}

// close drops all locks, and removes the file if nobody else uses it.
func (f segmentFile) close() error {
	// Unlocking first lets one of two last users win. It also covers a child
	// between fork and exec, which shares the locks.
	err := f.unlock(0, toEnd)
	if last, _ := f.lock(unix.F_WRLCK, useLock); last {
		if f.named() {
			_ = os.Remove(f.Name()) // another user's file stays, for the next opener to recover
		}
		err = errors.Join(err, f.unlock(0, toEnd))
	}
	return errors.Join(err, f.Close())
}
